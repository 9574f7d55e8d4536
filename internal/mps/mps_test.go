package mps

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

const (
	uuid     = "GPU-00000000-0000-0000-0000-000000000001"
	patience = 2 * time.Minute
)

type testNode struct {
	*Requests

	t      *testing.T
	dir    string
	driver Driver
}

func newNode(t *testing.T) *testNode {
	t.Helper()
	t.Parallel()
	n := &testNode{t: t, dir: t.TempDir()}
	n.Requests = NewRequests(n.dir, v1alpha1.ModeDRA)
	file := filepath.Join(n.dir, "machine.yaml")
	n.must(os.WriteFile(file, []byte("model: T4\ncount: 1\ngpus: [{index: 0, uuid: "+uuid+"}]"), 0o600))
	backend, err := sim.New(sim.Options{File: file, StateDir: n.dir})
	n.must(err)
	n.driver = nvml.New(backend)
	return n
}

func (n *testNode) must(err error) {
	n.t.Helper()
	if err != nil {
		n.t.Fatal(err)
	}
}

// supervise starts a supervisor. signal is its SIGTERM, and ended is closed when it has returned.
func (n *testNode) supervise() (signal func(), ended <-chan struct{}) {
	ctx, cancel := context.WithCancel(n.t.Context())
	done := make(chan struct{})
	supervisor := &Supervisor{
		StateDir: n.dir, ProcRoot: filepath.Join(n.dir, "proc"), NewDriver: func(Host) (Driver, error) { return n.driver, nil },
	}
	go func() { defer close(done); supervisor.Run(ctx) }()
	n.t.Cleanup(func() { n.endContainer(); <-done })
	return cancel, done
}

func (n *testNode) request(name string) Request {
	return Request{
		Name: name, Host: Host{Root: filepath.Join(n.dir, "run")}, Devices: []Device{{uuid, 3000}}, ThreadPercent: 25,
	}
}

func (n *testNode) ask(request Request) *Request {
	n.t.Helper()
	asked, err := n.Ask(n.t.Context(), request)
	n.must(err)
	return asked
}

func (n *testNode) start(name string) (request *Request, pid int) {
	n.t.Helper()
	request = n.ask(n.request(name))
	n.must(n.Await(n.t.Context(), request, patience))
	return request, n.waitStatus(name, "it to be ready", func(s Status) bool { return s.Ready }).PID
}

// runContainer shows a process that has the daemon's pipe folder mounted.
func (n *testNode) runContainer(request *Request) {
	var pipe unix.Stat_t
	n.must(unix.Stat(request.PipeDir(), &pipe))
	n.must(os.MkdirAll(filepath.Join(n.dir, "proc/42"), 0o700))
	mounts := fmt.Sprintf("7 1 %d:%d / %s rw - tmpfs mps rw\n", unix.Major(pipe.Dev), unix.Minor(pipe.Dev), ClaimPipePath)
	n.must(os.WriteFile(filepath.Join(n.dir, "proc/42/mountinfo"), []byte(mounts), 0o600))
}

func (n *testNode) endContainer() { n.must(os.RemoveAll(filepath.Join(n.dir, "proc/42"))) }

func (n *testNode) eventually(what string, condition func() bool) {
	n.t.Helper()
	met := func(context.Context) (bool, error) { return condition(), nil }
	if wait.PollUntilContextTimeout(n.t.Context(), awaitInterval, patience, true, met) != nil {
		n.t.Fatalf("waited in vain for %s; the daemons are %+v", what, n.Statuses())
	}
}

func (n *testNode) waitStatus(name, what string, condition func(Status) bool) (status Status) {
	n.t.Helper()
	n.eventually(what, func() bool {
		var err error
		status, err = n.Status(name)
		return err == nil && condition(status)
	})
	return status
}

func (n *testNode) wantReply(request *Request, command, want string) {
	n.t.Helper()
	if got, err := sim.MPSCommand(request.PipeDir(), command); err != nil || strings.TrimSpace(got) != want {
		n.t.Fatalf("%s: got %q and %v, want %q", command, got, err, want)
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func TestADaemonLastsAsLongAsItsRequest(t *testing.T) {
	n := newNode(t)
	request := n.ask(n.request("a"))
	if err := n.Check(request); !errors.Is(err, ErrNoSupervisor) {
		t.Errorf("got %v, want %v", err, ErrNoSupervisor)
	}
	n.supervise()
	again, pid := n.start("a")
	if again.ID != request.ID || !exists(n.ReadyFile("a")) {
		t.Errorf("the request is %+v, want %+v and a ready file", again, request)
	}
	n.wantReply(request, "simulate_client 1 1000", "25% 3000M")
	n.wantReply(request, "simulate_client 2 2000", "waiting")

	n.must(n.Withdraw(t.Context(), "a"))
	n.AwaitEnd(t.Context(), "a", patience)
	if syscall.Kill(pid, 0) == nil || exists(request.folder()) || exists(n.ReadyFile("a")) || len(n.Statuses()) > 0 {
		t.Errorf("the daemon, a folder or a file is left; the statuses are %+v", n.Statuses())
	}
}

func TestADaemonThatEndsIsStartedAgain(t *testing.T) {
	n := newNode(t)
	n.supervise()
	request, pid := n.start("a")
	before, err := os.Stat(request.PipeDir())
	n.must(err)
	n.must(syscall.Kill(pid, syscall.SIGKILL))
	n.waitStatus("a", "another daemon", func(s Status) bool { return s.Ready && s.PID != pid })
	n.wantReply(request, "simulate_client 1 0", "25% 3000M")
	if after, _ := os.Stat(request.PipeDir()); !os.SameFile(before, after) {
		t.Error("containers have another pipe folder than the new daemon")
	}
	if first, second := n.NewIncidents(), n.NewIncidents(); !strings.Contains(first["a"], "signal: killed") || len(second) > 0 {
		t.Errorf("the incidents are %q and then %q, want one", first, second)
	}
}

func TestLimitsThatAClientChangesAreSetBack(t *testing.T) {
	n := newNode(t)
	n.supervise()
	request, _ := n.start("a")
	n.wantReply(request, "set_default_active_thread_percentage 100\nset_default_device_pinned_mem_limit 0 9G\n"+
		"simulate_client 1 0", "100.0\n100% 9216M")
	n.waitStatus("a", "an incident", func(s Status) bool { return s.Ready && strings.Contains(s.LastIncident, "were changed") })
	n.wantReply(request, "simulate_client 2 0", "25% 3000M")
}

func TestAFaultedServerIsNotReady(t *testing.T) {
	n := newNode(t)
	n.supervise()
	request, pid := n.start("a")
	n.wantReply(request, "simulate_client 1 0\nsimulate_fault", "25% 3000M")
	n.waitStatus("a", "the fault", func(s Status) bool { return !s.Ready && s.Message == errFault.Error() })
	if exists(n.ReadyFile("a")) {
		t.Error("a container could start")
	}
	n.wantReply(request, "simulate_client_exit 1", "")
	n.waitStatus("a", "the same daemon to recover", func(s Status) bool { return s.Ready && s.PID == pid })
}

func TestALimitThatIsIgnoredIsNotReady(t *testing.T) {
	n := newNode(t)
	n.supervise()
	request := n.request("a")
	request.Devices[0].UUID = "GPU-gone"
	asked := n.ask(request)
	n.waitStatus("a", "the limits to be missed", func(s Status) bool { return strings.Contains(s.Message, `replies "25.0 0M"`) })
	if n.Check(asked) == nil {
		t.Error("the daemon is ready")
	}
}

func TestAnUpdateWaitsForEachDaemonsContainers(t *testing.T) {
	n := newNode(t)
	signal, ended := n.supervise()
	request, pid := n.start("a")
	n.runContainer(request)
	signal()
	n.supervise()
	n.start("b")
	n.waitStatus("a", "the first daemon to stay", func(s Status) bool { return s.Ready && s.PID == pid })

	n.endContainer()
	<-ended
	n.waitStatus("a", "the next supervisor's daemon", func(s Status) bool { return s.Ready && s.PID != pid })
	if incidents := n.NewIncidents(); len(incidents) > 0 {
		t.Errorf("the update was reported: %q", incidents)
	}
}

func TestAnUpdateWaitsForAPodsNextContainer(t *testing.T) {
	n := newNode(t)
	request := n.ask(n.request("a"))
	n.must(makeFolders(request, false))
	d := &daemon{status: Status{Request: *request}, clients: clientFinder{procRoot: filepath.Join(n.dir, "proc")}}
	n.runContainer(request)
	if !d.isNeeded(false) {
		t.Fatal("the container is not found")
	}
	n.endContainer()
	if !d.isNeeded(true) || d.isNeeded(false) {
		t.Error("the daemon must stay only while it is asked for")
	}
	d.clients.lastSeen = d.clients.lastSeen.Add(-containerGap)
	if d.isNeeded(true) {
		t.Error("an idle daemon is not handed over")
	}
}

func TestADaemonWithAContainerOutlivesItsRecord(t *testing.T) {
	n := newNode(t)
	n.supervise()
	request, pid := n.start("a")
	n.runContainer(request)
	file := n.store.request("a").Path
	n.must(os.WriteFile(file, []byte("{"), 0o600))
	n.eventually("the request to be set aside", func() bool { return !exists(file) })

	changed := n.request("a")
	changed.ThreadPercent = 50
	if err := n.Await(t.Context(), n.ask(changed), 3*pollInterval); err == nil {
		t.Error("the daemon was replaced under its container")
	}
	if _, now := n.start("a"); now != pid {
		t.Errorf("the daemon is process %d, want %d", now, pid)
	}
}

// movedDriver has its programs at another path, or none if that is empty.
type movedDriver string

func (d movedDriver) Command(ctx context.Context, _ nvml.Program, _ ...string) (*exec.Cmd, error) {
	if d == "" {
		return nil, errors.New("it is not under the driver root")
	}
	return exec.CommandContext(ctx, string(d)), nil
}

func TestOnlyASilentDaemonIsReplaced(t *testing.T) {
	for driver, replaced := range map[movedDriver]bool{"": false, "/missing": false, "false": true} {
		t.Run(string(driver), func(t *testing.T) {
			n := newNode(t)
			d := &daemon{
				Supervisor: &Supervisor{NewDriver: func(Host) (Driver, error) { return n.driver, nil }},
				status:     Status{Request: n.request("a")},
			}
			n.must(d.start(t.Context()))
			running := d.process
			defer running.kill()
			n.eventually("it to be ready", func() bool { d.keepRunning(t.Context()); return d.status.Ready })

			running.control.driver = driver
			d.silentSince, d.nextProbe = time.Now().Add(-2*silenceLimit), time.Time{}
			d.keepRunning(t.Context())
			if running.runs() == replaced || d.status.Ready {
				t.Errorf("the daemon runs: %t, with the status %+v", running.runs(), d.status)
			}
		})
	}
}

func TestTerminateClient(t *testing.T) {
	n := newNode(t)
	n.supervise()
	request, _ := n.start("a")
	n.wantReply(request, "simulate_client 1 0\nsimulate_client 11 0", "25% 3000M\n25% 3000M")
	for _, pid := range []int{1, 99} {
		n.must(n.TerminateClient(t.Context(), n.driver, uuid, pid))
	}
	n.must(n.TerminateClient(t.Context(), n.driver, "GPU-other", 11))
	server, err := sim.MPSCommand(request.PipeDir(), "get_server_list")
	n.must(err)
	n.wantReply(request, "get_client_list "+server, "11")
}

func TestRefusesARequestThatWouldNotStayText(t *testing.T) {
	n := newNode(t)
	for what, spoil := range map[string]func(*Request){
		"a name that leaves the root": func(r *Request) { r.Name = "a/../../b" },
		"a UUID with a command":       func(r *Request) { r.Devices[0].UUID = "GPU-a 1M\nquit" },
		"no root":                     func(r *Request) { r.Host.Root = "" },
	} {
		request := n.request("a")
		spoil(&request)
		if _, err := n.Ask(t.Context(), request); err == nil {
			t.Errorf("%s is accepted", what)
		}
	}
}

func TestReadsVersion1(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata/v1")); err != nil {
		t.Fatal(err)
	}
	requests := NewRequests(dir, v1alpha1.ModeDevicePlugin)
	request := Request{
		ID: "A", Name: "nvidia.com/gpu", Owner: v1alpha1.ModeDevicePlugin,
		Host:    Host{"/run/nvidia/mps", "/driver-root", "/dev-root"},
		Devices: []Device{{"GPU-a", 3000}}, ThreadPercent: 25, MultiUser: true,
	}
	status := Status{Request: request, PID: 7, Ready: true, Incidents: 1, LastIncident: "it ended"}
	if diff := cmp.Diff([]*Request{&request}, requests.List()) + cmp.Diff([]Status{status}, requests.Statuses()); diff != "" {
		t.Errorf("records (-want +got):\n%s", diff)
	}
	if err := requests.Check(&request); !errors.Is(err, ErrNoSupervisor) {
		t.Errorf("a dead supervisor's status gives %v, want %v", err, ErrNoSupervisor)
	}
}
