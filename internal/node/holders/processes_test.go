package holders

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/test/fakenode"
)

func TestFindsAPodsProcesses(t *testing.T) {
	uid := fakenode.UID(1)
	const static, id = "0123456789abcdef0123456789abcdef", "5d41402abc4b2a76b9719d911017c592"
	systemd := "kubepods-burstable-pod" + strings.ReplaceAll(string(uid), "-", "_") + ".slice"
	for name, tc := range map[string]struct {
		cgroups string
		pod     types.UID
	}{
		"cgroupfs on v1": {"5:memory:/kubepods/pod" + string(uid) + "/" + id + "\n0::/\n", uid},
		"systemd on v2": {
			"0::/kubepods.slice/kubepods-burstable.slice/" + systemd + "/cri-containerd-" + id + ".scope\n", uid,
		},
		"from a cgroup namespace": {"0::/../../pod" + string(uid) + "/" + id + "\n", uid},
		"in the pod's own cgroup": {"0::/kubepods/pod" + string(uid) + "\n", uid},
		"a static pod":            {"0::/kubepods/burstable/pod" + static + "/" + id + "\n", static},
		"a cluster within the pod": {
			"0::/kubepods/pod" + string(uid) + "/" + id + "/kubepods/pod" + string(fakenode.UID(2)) + "/x\n", uid,
		},
		"no cgroups for pods": {"0::/k8s.io/" + id + "\n", uid},
	} {
		t.Run(name, func(t *testing.T) {
			node := fakenode.New(t, t.TempDir())
			end := node.Spawn(tc.cgroups, fakenode.Mounts(tc.pod, "main"))
			knownCgroups := map[types.UID]cgroup{}
			now := func() *processes { return &processes{root: ProcFS(node.ProcRoot), knownCgroups: knownCgroups} }
			if p := now(); !p.podRuns(tc.pod) || !p.containerRuns(tc.pod, "main") {
				t.Error("the container was not found")
			}
			if p := now(); p.podRuns(fakenode.UID(2)) || p.containerRuns(tc.pod, "other") {
				t.Error("a container that does not run was found")
			}
			if p := now(); !p.podRuns(tc.pod) || p.scanned != nil {
				t.Error("a pod whose process is known took a scan")
			}
			end()
			if now().podRuns(tc.pod) {
				t.Error("the pod was found after its end")
			}
		})
	}
}

func TestProcessesThatAreEnding(t *testing.T) {
	node, exiting, zombie := fakenode.New(t, t.TempDir()), fakenode.UID(1), fakenode.UID(2)
	node.Spawn("0::/kubepods/pod"+string(exiting)+"/id\n", "")
	if err := os.Remove(filepath.Join(node.ProcRoot, "2", "mountinfo")); err != nil {
		t.Fatal(err)
	}
	node.Spawn("0::/kubepods/pod"+string(zombie)+"/id (deleted)\n", "")
	p := &processes{root: ProcFS(node.ProcRoot), knownCgroups: map[types.UID]cgroup{}}
	if !p.containerRuns(exiting, "main") {
		t.Error("a container that hangs while exiting does not count")
	}
	if p.podRuns(zombie) {
		t.Error("a zombie counts")
	}
}

func TestSaysWhenProcessesAreHidden(t *testing.T) {
	node := fakenode.New(t, t.TempDir())
	if err := ProcFS(node.ProcRoot).check(); err != nil {
		t.Errorf("the host's /proc: %v", err)
	}
	if ProcFS(t.TempDir()).check() == nil {
		t.Error("an empty folder passed for /proc")
	}
	// A container's first process is its own.
	mounts := fakenode.Mounts(fakenode.UID(1), "device-plugin")
	if err := os.WriteFile(filepath.Join(node.ProcRoot, "1", "mountinfo"), []byte(mounts), 0o600); err != nil {
		t.Fatal(err)
	}
	if ProcFS(node.ProcRoot).check() == nil {
		t.Error("a container's /proc passed for the host's")
	}
}
