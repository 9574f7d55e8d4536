package node

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/tools/record"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node/publish"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// instant is the smallest step by which the tests move the clock.
const instant = time.Millisecond

// fakeService records what the agent asks of it.
type fakeService struct {
	report  Report
	state   *State
	stopped bool
	// synced, if set, gets a value at each Sync.
	synced chan struct{}
}

func (s *fakeService) Sync(_ context.Context, state *State) Report {
	s.state = state
	if s.synced != nil {
		s.synced <- struct{}{}
	}
	return s.report
}

func (*fakeService) CheckConfig(*config.Config, *gpu.Machine) error { return nil }
func (*fakeService) Suspend()                                       {}
func (s *fakeService) Stop()                                        { s.stopped = true }

// fakeCluster holds the API objects that the agent reads, and what it last published.
type fakeCluster struct {
	node       corev1.Node
	gpuNode    v1alpha1.GPUNode
	pods       []corev1.Pod
	unadmitted bool
	// away is set if the API server has never answered.
	away bool

	published *publish.Publication
	stopping  bool
}

func (*fakeCluster) Run(context.Context, record.EventBroadcaster)      {}
func (*fakeCluster) WaitForCacheSync(context.Context, time.Duration)   {}
func (c *fakeCluster) GPUNode(context.Context) *v1alpha1.GPUNode       { return c.gpuNode.DeepCopy() }
func (c *fakeCluster) Pods(context.Context) ([]corev1.Pod, bool)       { return c.pods, !c.away }
func (c *fakeCluster) HasUnadmittedPods(context.Context) (bool, error) { return c.unadmitted, nil }
func (c *fakeCluster) Publish(p *publish.Publication)                  { c.published = p }

func (c *fakeCluster) Node(context.Context) *corev1.Node {
	if c.away {
		return nil
	}
	return c.node.DeepCopy()
}

func (c *fakeCluster) PublishStopping() bool {
	c.stopping = true
	return c.published != nil
}

func (c *fakeCluster) setMode(mode v1alpha1.Mode) {
	c.node.Labels = map[string]string{schema.LabelMode: string(mode)}
}

// testAgent is a real agent with a simulated GPU, a fake service, a fake cluster and a fake clock.
type testAgent struct {
	t       *testing.T
	agent   *agent
	service *fakeService
	cluster *fakeCluster
	clock   *clocktesting.FakeClock
}

// newAgentOnNewNode returns a device plugin that has yet to run.
func newAgentOnNewNode(t *testing.T) *testAgent {
	t.Helper()
	root := t.TempDir()
	must(t, os.WriteFile(filepath.Join(root, "machine.yaml"), []byte("model: T4\ncount: 1\n"), 0o600))
	return newTestAgent(t, v1alpha1.ModeDevicePlugin, root, &fakeCluster{}, clocktesting.NewFakeClock(time.Now()))
}

// newServingAgent returns a device plugin that owns and serves a new node.
func newServingAgent(t *testing.T) *testAgent {
	t.Helper()
	a := newAgentOnNewNode(t)
	a.reconcileAfter(0)
	a.want("at the start", Serving, v1alpha1.ReasonServing)
	return a
}

// beside returns another process on the same node.
func (a *testAgent) beside(mode v1alpha1.Mode) *testAgent {
	a.t.Helper()
	return newTestAgent(a.t, mode, a.agent.opts.kubeletRoot, &fakeCluster{node: a.cluster.node}, a.clock)
}

func newTestAgent(
	t *testing.T, mode v1alpha1.Mode, root string, cluster *fakeCluster, clock *clocktesting.FakeClock,
) *testAgent {
	t.Helper()
	opts, flags := &options{}, pflag.NewFlagSet("", pflag.ContinueOnError)
	opts.addFlags(flags)
	opts.kubeletRoot, opts.procRoot, opts.simulate = root, t.TempDir(), filepath.Join(root, "machine.yaml")
	agent, err := newAgent(&Program{Name: string(mode), Mode: mode}, opts, clock, &record.FakeRecorder{})
	must(t, err)
	a := &testAgent{t: t, agent: agent, service: &fakeService{}, cluster: cluster, clock: clock}
	agent.service, agent.cluster = a.service, cluster
	t.Cleanup(func() {
		must(t, agent.inventory.closeNVML())
		must(t, agent.leader.Release())
		agent.close()
	})
	return a
}

// reconcileAfter moves the clock, and runs one round of the agent's loop.
func (a *testAgent) reconcileAfter(d time.Duration) {
	a.t.Helper()
	a.clock.Step(d)
	must(a.t, a.agent.runOnce(a.t.Context()))
}

// unpublished stands for the Ready reason of an agent that publishes nothing.
const unpublished = "(nothing published)"

// want checks the role that the service was last given, and the Ready reason that was last published.
func (a *testAgent) want(when string, role Role, reason string) {
	a.t.Helper()
	got := unpublished
	if p := a.cluster.published; p != nil {
		got = p.Ready.Reason
	}
	if a.service.state.Role != role || got != reason {
		a.t.Fatalf("%s: the role is %d and the reason %s, want %d and %s",
			when, a.service.state.Role, got, role, reason)
	}
}

// awaitTimers waits until goroutines have started that many timers.
func (a *testAgent) awaitTimers(count int) {
	a.t.Helper()
	eventually(a.t, func() bool { return a.clock.Waiters() == count })
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	must(t, wait.PollUntilContextTimeout(t.Context(), time.Millisecond, time.Minute, true,
		func(context.Context) (bool, error) { return condition(), nil }))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
