package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/node/leader"
	"github.com/gpupack/gpupack/internal/node/monitor"
	"github.com/gpupack/gpupack/internal/node/owner"
	"github.com/gpupack/gpupack/internal/node/publish"
	"github.com/gpupack/gpupack/internal/node/sampler"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/nvml"
)

const (
	// pollInterval bounds how long anything that sends no event goes unnoticed.
	pollInterval = 2 * time.Second
	// minReconcileGap is the least time between reconciles, so that one handles a whole burst of changes.
	minReconcileGap = 200 * time.Millisecond
)

// errNoGPUs says that the node has nothing to serve.
var errNoGPUs = errors.New("the node has no NVIDIA GPU")

// cluster is what an agent needs of the API server. [publish.Cluster] implements it.
type cluster interface {
	Run(ctx context.Context, events record.EventBroadcaster)
	WaitForCacheSync(ctx context.Context, timeout time.Duration)
	Node(ctx context.Context) *corev1.Node
	GPUNode(ctx context.Context) *v1alpha1.GPUNode
	Pods(ctx context.Context) (pods []corev1.Pod, known bool)
	HasUnadmittedPods(ctx context.Context) (bool, error)
	Publish(p *publish.Publication)
	PublishStopping() bool
}

// agent is the node's controller. Each reconcile reads all of its inputs
// afresh, so no change needs code of its own and none needs a restart.
type agent struct {
	program string
	mode    v1alpha1.Mode
	opts    *options
	service Service
	clock   clock.WithTickerAndDelayedExecution

	// cluster is nil if the agent runs without an API server.
	cluster      cluster
	podResources *grpc.ClientConn
	leader       *leader.Lock
	ownership    *owner.Candidate
	configs      *configStore
	inventory    *inventory
	instructions *instructionStore
	holders      *holders.Tracker
	conflicts    *conflictDetector
	events       *eventReporter
	monitor      *monitor.Monitor
	sampler      *sampler.Sampler
	wakeups      chan struct{}

	settings stagedSettings
	delivery deliveryCheck

	// offering is set while the GPUNode tells schedulers that the node takes pods.
	offering bool
	// preflight is set for the first reconcile after taking over from a process that
	// still serves the kubelet. A failed preflight is not repeated before nextPreflight.
	preflight     bool
	nextPreflight time.Time
	// handoverSeenAt is when a backup first saw that the node is being handed over.
	handoverSeenAt time.Time

	// triedDriver is set after the first attempt to read the GPUs, the only one that failOnInitError applies to.
	triedDriver bool
	// idleSince is when a draining agent first saw that no pod holds a GPU, and zero while one does.
	idleSince time.Time
}

// wake asks for a reconcile soon. It does not block.
func (a *agent) wake() {
	select {
	case a.wakeups <- struct{}{}:
	default:
	}
}

// loop reconciles at every wakeup, driver event and poll, until the context ends.
func (a *agent) loop(ctx context.Context) error {
	defer func() {
		a.service.Stop()
		a.events.warn(ctx, "DriverNotReleased", a.inventory.closeNVML())
	}()
	for {
		if err := a.runOnce(ctx); err != nil && ctx.Err() == nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-a.clock.After(minReconcileGap):
		}
		select {
		case <-ctx.Done():
			return nil
		case <-a.clock.After(pollInterval - minReconcileGap):
		case <-a.wakeups:
		case event := <-a.inventory.driverEvents():
			a.inventory.events = append(a.inventory.events, event)
		}
	}
}

// reconcile decides whether this agent owns the node, and then serves it or
// stands by. It returns an error only if the process should end.
func (a *agent) reconcile(ctx context.Context) error {
	pods, podsKnown := a.apiPods(ctx)
	state := &State{Node: a.readAPIObjects(ctx), APIPods: pods, Preflight: a.preflight}
	a.preflight = false
	held := holderSnapshot{Snapshot: a.holders.Refresh(ctx), podsKnown: podsKnown}
	a.events.warn(ctx, "HoldersRecordFailed", held.RecordErr)
	state.Pods = held.Pods
	conflict := a.conflicts.check(ctx, pods, a.clock.Now())
	state.NameConflict = a.conflicts.hasNameConflict(a.clock.Now())

	current, waiting := a.acquireOwnership(ctx, state.Node, held)
	if current.Owner != a.mode {
		a.standBy(ctx, state, waiting, "the node belongs to the other agent")
		return nil
	}
	a.events.warn(ctx, "InstructionsNotStored", a.instructions.save())
	a.loadConfig(ctx)
	a.updateSettings(ctx, current.Next, state.Preflight)

	problem := cmp.Or(conflict, a.configProblem(state.Preflight), a.otherModeInUse(held))
	if problem == nil {
		var err error
		problem, err = a.activate(ctx, state)
		if errors.Is(err, errNoGPUs) {
			a.standBy(ctx, &State{Node: state.Node, Pods: state.Pods}, nil, err.Error())
			a.releaseIfAsked(ctx, current.Next)
			return nil
		}
		if err != nil {
			return err
		}
	}
	if ctx.Err() != nil {
		return nil //nolint:nilerr // What failed just now failed because we are stopping.
	}
	return a.serve(ctx, state, held, problem)
}

// serve hands an owner's state to the service and publishes the result, or hands the node
// over once it is drained. problem is why the node cannot serve, if that is known already.
func (a *agent) serve(ctx context.Context, state *State, held holderSnapshot, problem *Problem) error {
	var holdersUnknown *Problem
	if a.mode == v1alpha1.ModeDevicePlugin && held.DevicesErr != nil {
		// The plugin lets no container start while it cannot tell who has what.
		holdersUnknown = &Problem{Reason: v1alpha1.ReasonHoldersUnknown, Message: held.DevicesErr.Error()}
	}
	if known := cmp.Or(problem, holdersUnknown); known != nil && state.Preflight {
		return a.failPreflight(ctx, known)
	}
	a.sampler.Start(a.inventory.published)
	state.UsedOutside = a.sampler.UsedOutside()
	report := a.sync(ctx, state)
	problem = cmp.Or(problem, report.Problem, holdersUnknown)
	if problem != nil && state.Preflight {
		return a.failPreflight(ctx, problem)
	}
	if a.mode == v1alpha1.ModeDRA {
		a.events.warn(ctx, "KubeletPurgeFailed", a.holders.PurgeEndedPods(ctx))
	}

	if next := a.settings.applied.next; next == "" {
		a.idleSince = time.Time{}
	} else {
		var drained bool
		problem, drained = a.drain(next, slices.Concat(report.Busy, held.blockers(a.mode)))
		if drained {
			a.handOver(ctx, state, next)
			return nil
		}
	}
	a.publishStatus(ctx, state, &report, problem)
	return nil
}

// apiPods returns the node's pods from the informer's cache, and whether that
// has synced. Without a cluster, the list counts as known and empty.
func (a *agent) apiPods(ctx context.Context) (pods []corev1.Pod, known bool) {
	if a.cluster == nil {
		return nil, true
	}
	return a.cluster.Pods(ctx)
}

// configProblem says why the node cannot be served as it is configured.
func (a *agent) configProblem(preflight bool) *Problem {
	if workload := a.instructions.current.Workload; workload == "vm-vgpu" || workload == "vm-passthrough" {
		return problemf(v1alpha1.ReasonUnsupported, "label %s is %s, and gpupack does not support vGPU or passthrough",
			schema.LabelWorkload, workload)
	}
	// An upgrade that brings a bad config should stop at the first node.
	if a.configs.err != nil && (a.configs.current == nil || preflight) {
		return &Problem{Reason: v1alpha1.ReasonInvalidConfig, Message: a.configs.err.Error()}
	}
	return nil
}

// activate fills in the role, config and hardware of an owner's state. It
// returns a problem if no GPU can be served.
func (a *agent) activate(ctx context.Context, state *State) (*Problem, error) {
	state.Role, state.Config = Serving, a.settings.applied.config
	state.MPSHost = mpsHost(a.opts, state.Config)
	if a.settings.applied.next != "" {
		state.Role = Draining
	}
	problem, err := a.readHardware(ctx)
	if problem == nil && err == nil {
		problem = a.delivery.run(ctx, a.opts, a.mode, state, a.inventory)
		state.Undeliverable, state.Runtime = problem, a.delivery.runtime
	}
	if problem != nil {
		a.inventory.markUnavailable(problem)
	}
	a.inventory.fillState(state)
	return problem, err
}

// readHardware refreshes the inventory. It returns a problem that the agent
// should wait out, errNoGPUs, or an error that ends the process.
func (a *agent) readHardware(ctx context.Context) (*Problem, error) {
	cfg, spec := a.settings.applied.config, &a.settings.applied.spec
	if err := a.inventory.configure(ctx, cfg); err != nil {
		return nil, err
	}
	first := !a.triedDriver
	a.triedDriver = true
	if spec.ReleaseDriver {
		return problemf(v1alpha1.ReasonDriverReleased, "NVML is closed, as the GPUNode's spec.releaseDriver asks"), nil
	}
	err := a.inventory.refresh(ctx, cfg, spec.GPUs, func(err error) { a.events.warn(ctx, "HealthRecordFailed", err) })
	noGPUs := errors.Is(err, nvml.ErrNoDriver) &&
		a.inventory.evaluation.Machine == nil && !a.inventory.client.Load().HasGPUs()
	switch {
	case err == nil:
		return nil, nil
	case errors.Is(err, nvml.ErrRestartRequired):
		return nil, err
	case noGPUs && a.opts.nodeName != "":
		// The agent runs on every node of a cluster, and must not exit on those that have no GPU.
		return nil, errNoGPUs
	case first && cfg.Flags.FailOnInitError:
		return nil, fmt.Errorf("%w (--fail-on-init-error=false waits for a driver instead)", err)
	case noGPUs:
		return nil, errNoGPUs
	}
	return driverProblem(err), nil
}

// sync passes the state to the service, and then closes the NVML clients that the service no longer uses.
func (a *agent) sync(ctx context.Context, state *State) Report {
	report := a.service.Sync(ctx, state)
	err := a.inventory.closeRetired()
	// A driver that merely failed stays open, so that its events still arrive.
	if state.Role == Standby || a.settings.applied.spec.ReleaseDriver {
		err = errors.Join(err, a.inventory.closeNVML())
	}
	a.events.warn(ctx, "DriverNotReleased", err)
	if state.Role == Standby {
		a.inventory.reset()
	}
	return report
}

// standBy stops offering and publishing the node's GPUs. The agent's pod stays ready unless there is a problem.
func (a *agent) standBy(ctx context.Context, state *State, problem *Problem, why string) Report {
	if a.cluster != nil {
		a.cluster.Publish(nil)
	}
	a.sampler.Stop()
	report := a.sync(ctx, state)
	a.idleSince, a.offering = time.Time{}, false
	a.events.readiness(ctx, problem, "standing by: "+why, false)
	a.monitor.Set(readiness(problem, "standing by: "+why), nil)
	return report
}
