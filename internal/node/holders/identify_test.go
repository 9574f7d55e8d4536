package holders

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/test/fakenode"
)

func TestIdentify(t *testing.T) {
	uid := fakenode.UID(1)
	inPod := "0::/kubepods/pod" + string(uid) + "/id\n"
	for name, tc := range map[string]struct {
		cgroups, mounts string
		pod             types.UID
		container       string
	}{
		"a container":           {inPod, fakenode.Mounts(uid, "main"), uid, "main"},
		"a sandbox":             {inPod, fakenode.Mounts(uid, ""), uid, ""},
		"another pod's mounts":  {inPod, fakenode.Mounts(fakenode.UID(2), "main"), uid, ""},
		"no cgroups for pods":   {"0::/k8s.io/id\n", fakenode.Mounts(uid, "main"), uid, "main"},
		"a service of the host": {"0::/system.slice/a.service\n", fakenode.Mounts("", ""), "", ""},
	} {
		node := fakenode.New(t, t.TempDir())
		node.Spawn(tc.cgroups, tc.mounts)
		p, err := ProcFS(node.ProcRoot).Identify(node.LastPID())
		if err != nil || p.Pod != tc.pod || p.Container != tc.container {
			t.Errorf("%s: got %+v and %v, want pod %q and container %q", name, p, err, tc.pod, tc.container)
		}
	}
}

func TestIdentifyTellsAReusedPID(t *testing.T) {
	node := fakenode.New(t, t.TempDir())
	spawn := func() Process {
		node.SetNextPID(7)
		node.Spawn("0::/kubepods/pod"+string(fakenode.UID(1))+"/id\n", "")
		p, err := ProcFS(node.ProcRoot).Identify(7)
		if err != nil {
			t.Fatal(err)
		}
		return p
	}
	if first, second := spawn(), spawn(); first == second {
		t.Error("two processes with one PID and cgroup are equal")
	}
}

func TestIdentifyWhenTheFirstThreadHasExited(t *testing.T) {
	node := fakenode.New(t, t.TempDir())
	node.Spawn("5:memory:/\n", "")
	leader := filepath.Join(node.ProcRoot, "2")
	node.Run(fakenode.UID(1), "main")
	for _, err := range []error{
		os.WriteFile(filepath.Join(leader, "stat"), []byte("2 (a) Z 1 1 1 0 -1 4194564 0 0 0 0 0 0 0 0 20 0 2 0 5 0\n"), 0o600),
		os.Mkdir(filepath.Join(leader, "task"), 0o700),
		os.Rename(filepath.Join(node.ProcRoot, "3"), filepath.Join(leader, "task", "3")),
	} {
		if err != nil {
			t.Fatal(err)
		}
	}
	if p, err := ProcFS(node.ProcRoot).Identify(2); err != nil || p.Pod != fakenode.UID(1) {
		t.Errorf("got %+v and %v, want the pod of its other thread", p, err)
	}
}

func TestIdentifyARealProcess(t *testing.T) {
	child := exec.CommandContext(t.Context(), "sleep", "3600")
	if err := child.Start(); err != nil {
		t.Fatal(err)
	}
	pid := child.Process.Pid
	p, err := ProcFS("/proc").Identify(pid)
	if ticks, _ := strconv.Atoi(p.StartTime); err != nil || p.PID != pid || ticks == 0 {
		t.Errorf("while it runs: got %+v and %v", p, err)
	}
	_ = child.Process.Kill()
	for errors.Is(unix.Waitid(unix.P_PID, pid, &unix.Siginfo{}, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
		continue
	}
	if p, err := ProcFS("/proc").Identify(pid); err == nil {
		t.Errorf("a zombie is known as %+v", p)
	}
	_ = child.Wait()
	if p, err := ProcFS("/proc").Identify(pid); err == nil {
		t.Errorf("an ended process is known as %+v", p)
	}
}

func TestCheckHostPID(t *testing.T) {
	node := fakenode.New(t, t.TempDir())
	if err := ProcFS(node.ProcRoot).CheckHostPID(); err != nil {
		t.Errorf("in the host's namespace: %v", err)
	}
	if err := os.WriteFile(filepath.Join(node.ProcRoot, "self", "status"), []byte("NSpid:\t4321\t1\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if ProcFS(node.ProcRoot).CheckHostPID() == nil {
		t.Error("a container's own namespace passed for the host's")
	}
}
