// Package fakenode writes the files from which an agent learns who holds a GPU,
// for unit tests. That a real kubelet and runtime leave the same is tested on the lab.
package fakenode

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/kubernetes/pkg/kubelet/cm/devicemanager/checkpoint"
)

// Node is a kubelet's root and a /proc.
type Node struct {
	KubeletRoot, ProcRoot string

	tb      testing.TB
	lastPID int
	// ticks stands for the time at which a process starts.
	ticks int
}

// New returns a node on which only init runs.
func New(tb testing.TB, kubeletRoot string) *Node {
	tb.Helper()
	n := &Node{KubeletRoot: kubeletRoot, ProcRoot: tb.TempDir(), tb: tb}
	n.Spawn("0::/init.scope\n", "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n")
	n.write(filepath.Join(n.ProcRoot, "self", "status"), "NSpid:\t1\n")
	return n
}

// LastPID returns the PID of the process that was added last.
func (n *Node) LastPID() int { return n.lastPID }

// SetNextPID chooses the PID of the next process. One that had it before is replaced.
func (n *Node) SetNextPID(pid int) { n.lastPID = pid - 1 }

// UID returns the UID of the pod with the given number.
func UID(pod int) types.UID { return types.UID(fmt.Sprintf("aaaaaaaa-0000-4000-8000-%012d", pod)) }

// Entry gives device IDs to a pod's container.
func Entry(pod types.UID, container, resource string, ids ...string) checkpoint.PodDevicesEntry {
	return checkpoint.PodDevicesEntry{
		PodUID: string(pod), ContainerName: container, ResourceName: resource,
		DeviceIDs: checkpoint.DevicesPerNUMA{-1: ids},
	}
}

// Checkpoint returns the kubelet's checkpoint, from the kubelet's own code. No
// plugin is registered in it.
func Checkpoint(tb testing.TB, entries ...checkpoint.PodDevicesEntry) []byte {
	tb.Helper()
	content, err := checkpoint.New(entries, map[string][]string{}).MarshalCheckpoint()
	if err != nil {
		tb.Fatal(err)
	}
	return content
}

// Allocate replaces the kubelet's checkpoint.
func (n *Node) Allocate(entries ...checkpoint.PodDevicesEntry) {
	n.tb.Helper()
	n.write(filepath.Join(n.KubeletRoot, "device-plugins", "kubelet_internal_checkpoint"),
		string(Checkpoint(n.tb, entries...)))
}

// Run starts a pod's container or, with no name, its sandbox.
func (n *Node) Run(pod types.UID, container string) (end func()) {
	n.tb.Helper()
	return n.Spawn(fmt.Sprintf("0::/kubepods/besteffort/pod%s/%064d\n", pod, n.lastPID), Mounts(pod, container))
}

// Mounts returns the mountinfo of a pod's container or, with no name, its sandbox.
func Mounts(pod types.UID, container string) string {
	mounts := "700 600 0:50 / / rw - overlay overlay rw\n"
	if container != "" {
		mounts += fmt.Sprintf("701 700 8:1 /var/lib/kubelet/pods/%s/containers/%s/1f2e3d4c /dev/termination-log rw - "+
			"ext4 /dev/sda1 rw\n", pod, container)
	}
	return mounts
}

// Spawn adds a process with the given cgroup and mountinfo files.
func (n *Node) Spawn(cgroups, mounts string) (end func()) {
	n.tb.Helper()
	n.lastPID++
	n.ticks++
	dir := filepath.Join(n.ProcRoot, strconv.Itoa(n.lastPID))
	n.write(filepath.Join(dir, "mountinfo"), mounts)
	n.write(filepath.Join(dir, "cgroup"), cgroups)
	n.write(filepath.Join(dir, "status"), "State:\tS (sleeping)\nThreads:\t1\n")
	n.write(filepath.Join(dir, "stat"),
		fmt.Sprintf("%d (a) b) S 1 1 1 0 -1 4194560 0 0 0 0 0 0 0 0 20 0 1 0 %d 0 0\n", n.lastPID, n.ticks))
	return func() { n.must(os.RemoveAll(dir)) }
}

func (n *Node) write(path, content string) {
	n.tb.Helper()
	n.must(os.MkdirAll(filepath.Dir(path), 0o750))
	n.must(os.WriteFile(path, []byte(content), 0o600))
}

func (n *Node) must(err error) {
	n.tb.Helper()
	if err != nil {
		n.tb.Fatal(err)
	}
}
