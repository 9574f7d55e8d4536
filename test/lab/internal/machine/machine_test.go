package machine

import (
	"context"
	"log"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// TestMain lets the test's program stand in for labd.
func TestMain(m *testing.M) {
	if len(os.Args) > 1 && slices.Contains([]string{roleControl, roleEnter, roleNode}, os.Args[1]) {
		if err := Main(os.Args[1:]); err != nil {
			log.Fatal(err)
		}
		return
	}
	os.Exit(m.Run())
}

func TestNodeHasTheControllersThatAKubeletNeeds(t *testing.T) {
	m := startMachines(t)
	// Version 2 lists them in a file, and version 1 has a folder for each.
	const script = `cd /sys/fs/cgroup
		if [ -e cgroup.subtree_control ]; then cat cgroup.subtree_control; else ls; fi`
	result, err := m.node.Exec(t.Context(), []string{"sh", "-c", script})
	must(t, err)
	got := strings.Fields(string(result.Stdout))
	for _, controller := range kubeletControllers {
		if !slices.Contains(got, controller) {
			t.Errorf("the node has the controllers %v, want %s too", got, controller)
		}
	}
}

func TestRebootedNodeHasNoOldCgroups(t *testing.T) {
	m := startMachines(t)
	const script = "cd /sys/fs/cgroup; [ -e cgroup.controllers ] || cd memory; mkdir kubepods"
	for _, boot := range []string{"first", "second"} {
		m.boot(t)
		result, err := m.node.Exec(t.Context(), []string{"sh", "-ec", script})
		must(t, err)
		if result.Status != 0 {
			t.Errorf("in the %s boot: %s", boot, result.Stderr)
		}
		must(t, m.control.Stop(t.Context(), m.node.Name))
	}
}

func TestLabLeavesNoCgroup(t *testing.T) {
	for name, signal := range map[string]unix.Signal{"stopped": unix.SIGTERM, "killed": unix.SIGKILL} {
		t.Run(name, func(t *testing.T) {
			m := startMachines(t)
			m.end(t, signal)
			groups, err := cgroupsOf(m.control.Dir)
			must(t, err)
			for _, h := range groups.hierarchies {
				if _, err := os.Stat(groups.path(h)); !os.IsNotExist(err) {
					t.Errorf("%s is left: %v", groups.path(h), err)
				}
			}
		})
	}
}

type machines struct {
	control, node Client
	labd          int
}

// startMachines starts a control machine and one node, until the test ends.
func startMachines(t *testing.T) *machines {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("making namespaces and cgroups needs root")
	}
	ctx, dir := t.Context(), t.TempDir()
	m := &machines{control: Client{Dir: dir, Name: ControlName}, node: Client{Dir: dir, Name: "node"}}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer listener.Close()
	launch := Launch{Dir: dir, Log: os.Stderr}
	launch.Labd, err = os.Executable()
	must(t, err)
	launch.Listener, err = listener.File()
	must(t, err)
	defer launch.Listener.Close()
	launch.Lock, err = os.Create(filepath.Join(dir, "lock"))
	must(t, err)
	defer launch.Lock.Close()
	must(t, unix.Flock(int(launch.Lock.Fd()), unix.LOCK_EX))
	var lifeline *os.File
	launch.Lifeline, lifeline, err = os.Pipe()
	must(t, err)
	defer launch.Lifeline.Close()
	t.Cleanup(func() { lifeline.Close() })
	must(t, launch.Start())

	eventually(t, func() (err error) { m.labd, err = m.control.PID(ctx); return err })
	t.Cleanup(func() { m.end(t, unix.SIGTERM) })
	m.boot(t)
	return m
}

func (m *machines) boot(t *testing.T) {
	t.Helper()
	dir := m.control.Dir
	node := Node{Name: m.node.Name, Number: 1, Root: filepath.Join(dir, "disk"), Log: filepath.Join(dir, "log")}
	must(t, os.MkdirAll(node.Root, 0o755))
	must(t, m.control.Boot(t.Context(), node))
	eventually(t, func() error { _, err := m.node.PID(t.Context()); return err })
}

// end signals the control machine and clears up after it, as the lab does.
func (m *machines) end(t *testing.T, signal unix.Signal) {
	t.Helper()
	if m.labd == 0 {
		return
	}
	must(t, unix.Kill(m.labd, signal))
	m.labd = 0
	lock, err := os.Open(filepath.Join(m.control.Dir, "lock"))
	must(t, err)
	defer lock.Close()
	eventually(t, func() error { return unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB) })
	must(t, RemoveCgroups(m.control.Dir))
}

func eventually(t *testing.T, condition func() error) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(t.Context()), time.Minute)
	defer cancel()
	for err := condition(); err != nil; err = condition() {
		if ctx.Err() != nil {
			t.Fatal(err)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
