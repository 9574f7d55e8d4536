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
	"github.com/gpupack/gpupack/internal/node/monitor"
	"github.com/gpupack/gpupack/internal/node/owner"
	"github.com/gpupack/gpupack/internal/node/publish"
	"github.com/gpupack/gpupack/internal/node/seat"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/nvml"
)

const (
	// pollInterval bounds how long anything that sends no event goes unnoticed.
	pollInterval = 2 * time.Second
	// minPassGap makes one pass of a burst of changes.
	minPassGap = 200 * time.Millisecond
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

// agent converges on what the node should be. Each pass looks at everything
// afresh, so no change needs code of its own and none needs a restart.
type agent struct {
	program string
	mode    v1alpha1.Mode
	opts    *options
	service Service
	clock   clock.WithTickerAndDelayedExecution

	// cluster is nil if the agent runs without one.
	cluster      cluster
	podResources *grpc.ClientConn
	seat         *seat.Seat
	claimant     *owner.Claimant
	configs      *configStore
	inventory    *inventory
	instructions *instructionStore
	holders      *holders.Tracker
	rivals       *rivalWatch
	notices      *notices
	monitor      *monitor.Monitor
	wakeups      chan struct{}

	orders   orderBook
	delivery deliveryCheck

	// offering is set while the GPUNode tells schedulers that the node takes pods.
	offering bool
	// onTrial is set for the first pass beside a spare. One that fails is not
	// repeated before nextTrial.
	onTrial   bool
	nextTrial time.Time

	triedDriver bool
	// idleSince is when a draining agent last saw something held.
	idleSince time.Time
}

func (a *agent) wake() {
	select {
	case a.wakeups <- struct{}{}:
	default:
	}
}

func (a *agent) loop(ctx context.Context) error {
	defer func() {
		a.service.Stop()
		a.notices.warn(ctx, "DriverNotReleased", a.inventory.letGo())
	}()
	for {
		if err := a.turn(ctx); err != nil && ctx.Err() == nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-a.clock.After(minPassGap):
		}
		select {
		case <-ctx.Done():
			return nil
		case <-a.clock.After(pollInterval - minPassGap):
		case <-a.wakeups:
		case event := <-a.inventory.driverEvents():
			a.inventory.events = append(a.inventory.events, event)
		}
	}
}

// pass returns an error only if the process should end.
func (a *agent) pass(ctx context.Context) error {
	pods, podsKnown := a.apiPods(ctx)
	state := &State{Node: a.listen(ctx), APIPods: pods, OnTrial: a.onTrial}
	a.onTrial = false
	held := holdings{Snapshot: a.holders.Refresh(ctx), podsKnown: podsKnown}
	a.notices.warn(ctx, "HoldersRecordFailed", held.RecordErr)
	state.Pods = held.Pods
	rival := a.rivals.check(ctx, pods, a.clock.Now())
	state.Displaced = a.rivals.displaces(a.clock.Now())

	ownership, waiting := a.claim(ctx, state.Node, held)
	if ownership.Owner != a.mode {
		a.standBy(ctx, state, waiting, "the node belongs to the other agent")
		return nil
	}
	a.notices.warn(ctx, "InstructionsNotStored", a.instructions.save())
	a.loadConfig(ctx)
	a.takeOrders(ctx, ownership.Next)

	problem := cmp.Or(rival, a.refusal(state.OnTrial), a.leftByOther(held))
	if problem == nil {
		var err error
		if problem, err = a.activate(ctx, state); errors.Is(err, errNoGPUs) {
			a.standBy(ctx, &State{Node: state.Node, Pods: state.Pods}, nil, err.Error())
			a.releaseIfAsked(ctx, ownership.Next)
			return nil
		} else if err != nil {
			return err
		}
	}
	if ctx.Err() != nil {
		return nil //nolint:nilerr // What failed just now failed because we are stopping.
	}
	return a.serve(ctx, state, held, problem)
}

// serve is the second half of an owner's pass. The problem is what the first found.
func (a *agent) serve(ctx context.Context, state *State, held holdings, problem *Problem) error {
	var blind *Problem
	if a.mode == v1alpha1.ModeDevicePlugin && held.DevicesErr != nil {
		// The plugin lets no container start while it cannot tell who has what.
		blind = &Problem{Reason: v1alpha1.ReasonHoldersUnknown, Message: held.DevicesErr.Error()}
	}
	if known := cmp.Or(problem, blind); known != nil && state.OnTrial {
		return a.failTrial(ctx, known)
	}
	report := a.sync(ctx, state)
	if problem = cmp.Or(problem, report.Problem, blind); problem != nil && state.OnTrial {
		return a.failTrial(ctx, problem)
	}
	if a.mode == v1alpha1.ModeDRA {
		a.notices.warn(ctx, "KubeletPurgeFailed", a.holders.PurgeEndedPods(ctx))
	}

	if next := a.orders.inForce.next; next == "" {
		a.idleSince = time.Time{}
	} else {
		var drained bool
		if problem, drained = a.drain(next, slices.Concat(report.Busy, held.blocking(a.mode))); drained {
			last := a.standBy(ctx, &State{Displaced: state.Displaced, Node: state.Node, Pods: state.Pods}, nil, "the node was handed over")
			// Until it stood by, the service could still hand something out.
			if len(last.Busy) == 0 {
				a.releaseIfAsked(ctx, next)
			}
			return nil
		}
	}
	a.tell(ctx, state, &report, problem)
	return nil
}

// apiPods returns the API server's side of the node's pods. Without a cluster
// there is nothing more to know.
func (a *agent) apiPods(ctx context.Context) (pods []corev1.Pod, known bool) {
	if a.cluster == nil {
		return nil, true
	}
	return a.cluster.Pods(ctx)
}

// refusal says why the node cannot be served as it is configured.
func (a *agent) refusal(onTrial bool) *Problem {
	if workload := a.instructions.current.Workload; workload == "vm-vgpu" || workload == "vm-passthrough" {
		return &Problem{Reason: v1alpha1.ReasonUnsupported, Message: fmt.Sprintf("label %s is %s, and gpupack does not support vGPU or passthrough", schema.LabelWorkload, workload)}
	}
	// An upgrade that brings a bad config should stop at the first node.
	if a.configs.err != nil && (a.configs.current == nil || onTrial) {
		return &Problem{Reason: v1alpha1.ReasonInvalidConfig, Message: a.configs.err.Error()}
	}
	return nil
}

// activate gives an owner's state its role, config and hardware.
func (a *agent) activate(ctx context.Context, state *State) (*Problem, error) {
	state.Role, state.Config = Serving, a.orders.inForce.config
	if a.orders.inForce.next != "" {
		state.Role = Draining
	}
	problem, err := a.readHardware(ctx)
	if problem == nil && err == nil {
		problem = a.delivery.run(ctx, a.opts, a.mode, state, a.inventory)
		state.Undeliverable = problem
	}
	if problem != nil {
		a.inventory.withdrawAll(problem)
	}
	a.inventory.fill(state)
	return problem, err
}

func (a *agent) readHardware(ctx context.Context) (*Problem, error) {
	cfg, spec := a.orders.inForce.config, &a.orders.inForce.spec
	if err := a.inventory.configure(ctx, cfg); err != nil {
		return nil, err
	}
	first := !a.triedDriver
	a.triedDriver = true
	if spec.ReleaseDriver {
		return &Problem{Reason: v1alpha1.ReasonDriverReleased, Message: "NVML is closed, as the GPUNode's spec.releaseDriver asks"}, nil
	}
	err := a.inventory.refresh(ctx, cfg, spec.GPUs, func(err error) { a.notices.warn(ctx, "HealthRecordFailed", err) })
	noGPUs := errors.Is(err, nvml.ErrNoDriver) && a.inventory.verdict.Machine == nil && !a.inventory.client.Load().HasGPUs()
	switch {
	case err == nil:
		return nil, nil
	case errors.Is(err, nvml.ErrRestartRequired):
		return nil, err
	case noGPUs && a.opts.nodeName != "":
		// One config serves all of a cluster's nodes, and most have no driver to fail.
		return nil, errNoGPUs
	case first && cfg.Flags.FailOnInitError:
		return nil, fmt.Errorf("%w (--fail-on-init-error=false waits for a driver instead)", err)
	case noGPUs:
		return nil, errNoGPUs
	}
	return driverProblem(err), nil
}

// sync tells the service, and then closes whatever it may no longer use.
func (a *agent) sync(ctx context.Context, state *State) Report {
	report := a.service.Sync(ctx, state)
	err := a.inventory.closeRetired()
	// A driver that merely failed stays open, so that its events still arrive.
	if state.Role == Standby || a.orders.inForce.spec.ReleaseDriver {
		err = errors.Join(err, a.inventory.letGo())
	}
	a.notices.warn(ctx, "DriverNotReleased", err)
	if state.Role == Standby {
		a.inventory.forget()
	}
	return report
}

// standBy is the pass of an agent that has nothing to serve or to publish. With
// no problem, that is as it should be.
func (a *agent) standBy(ctx context.Context, state *State, problem *Problem, why string) Report {
	if a.cluster != nil {
		a.cluster.Publish(nil)
	}
	report := a.sync(ctx, state)
	a.idleSince, a.offering = time.Time{}, false
	a.notices.readiness(ctx, problem, "standing by: "+why, false)
	a.monitor.Set(readiness(problem, "standing by: "+why), nil)
	return report
}

func (a *agent) releaseIfAsked(ctx context.Context, next v1alpha1.Mode) {
	if next != "" {
		a.notices.warn(ctx, "NodeNotReleased", a.claimant.Release(next))
	}
}
