package holders

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

// Process is one process of the node.
type Process struct {
	PID int
	// StartTime tells it from another process that has had its PID, or will.
	StartTime string
	// Pod is the kubelet's UID of its pod, and empty for a process that is in no pod.
	Pod types.UID
	// Container is empty for a sandbox, and if the process's mounts do not tell.
	Container string
}

// nestedPID matches the status of a process in a PID namespace below that of the /proc which shows it.
var nestedPID = regexp.MustCompile(`(?m)^NSpid:\t\d+\t`)

// CheckHostPID says why this program cannot see the host's processes. The NVIDIA driver then
// lists none of them, and a PID from the driver would mean another process in the host's /proc.
func (root ProcFS) CheckHostPID() error {
	if err := root.check(); err != nil {
		return fmt.Errorf("the agent needs hostPID, and the host's /proc at --proc-root: %w", err)
	}
	status, err := os.ReadFile(filepath.Join(string(root), "self", "status"))
	if err != nil || nestedPID.Match(status) {
		return errors.New("the agent is not in the host's PID namespace: its pod needs hostPID")
	}
	return nil
}

// Identify finds a process's pod and container. An error means that they are unknown, as for a
// process that has ended. That is no sign that the process is outside Kubernetes.
func (root ProcFS) Identify(pid int) (Process, error) {
	// An open folder of /proc stays that of one process, even if its PID is reused between two reads.
	dir, err := os.OpenRoot(filepath.Join(string(root), strconv.Itoa(pid)))
	if err != nil {
		return Process{}, err
	}
	defer func() { _ = dir.Close() }()
	p, err := identify(dir.FS())
	if err != nil {
		return Process{}, fmt.Errorf("process %d: %w", pid, err)
	}
	p.PID = pid
	return p, nil
}

func identify(dir fs.FS) (Process, error) {
	leader, err := readThread(dir, ".")
	if err != nil {
		return Process{}, err
	}
	live := leader
	if leader.exiting {
		// A process runs on after its first thread has exited.
		if live, err = findLiveThread(dir); err != nil {
			return Process{}, err
		}
	}
	p := Process{Pod: podOf(live.cgroups), StartTime: leader.startTime}
	// The cgroup outranks the mounts, which a process with a user namespace can change.
	// A kubelet with cgroupsPerQOS off makes no cgroup for a pod.
	if match := terminationLog.FindStringSubmatch(live.mounts); match != nil && (p.Pod == "" || p.Pod == types.UID(match[1])) {
		p.Pod, p.Container = types.UID(match[1]), match[2]
	}
	return p, nil
}

// thread is what /proc says of one thread.
type thread struct {
	// exiting is set once it has begun to exit. It then has no mounts and, on cgroup v1, seems to be in the root cgroup.
	exiting                    bool
	startTime, cgroups, mounts string
}

// The fields of a thread's file "stat" that follow its name, counted from 0, and the kernel's flag PF_EXITING.
const (
	statFlags     = 6
	statStartTime = 19
	flagExiting   = 0x4
)

func readThread(dir fs.FS, name string) (thread, error) {
	cgroups, cgroupsErr := fs.ReadFile(dir, path.Join(name, "cgroup"))
	mounts, mountsErr := fs.ReadFile(dir, path.Join(name, "mountinfo"))
	// This is read last: a thread that is not exiting now was not exiting then.
	stat, err := fs.ReadFile(dir, path.Join(name, "stat"))
	if err != nil {
		return thread{}, err
	}
	// A program chooses its own name, which may have spaces and brackets.
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(fields) <= statStartTime {
		return thread{}, errors.New("its file stat is too short")
	}
	flags, err := strconv.ParseUint(fields[statFlags], 10, 64)
	t := thread{
		exiting: flags&flagExiting != 0, startTime: fields[statStartTime], cgroups: string(cgroups), mounts: string(mounts),
	}
	switch {
	case t.exiting:
		return t, nil
	case podOf(t.cgroups) != "":
		// A pod's process cannot become unknown by making its mounts unreadable, as with chroot.
		return t, err
	}
	return t, errors.Join(err, cgroupsErr, mountsErr)
}

func findLiveThread(dir fs.FS) (thread, error) {
	entries, _ := fs.ReadDir(dir, "task") // It has no thread left, then.
	for _, entry := range entries {
		if t, err := readThread(dir, path.Join("task", entry.Name())); err == nil && !t.exiting {
			return t, nil
		}
	}
	return thread{}, errors.New("it is exiting")
}
