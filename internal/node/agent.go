package node

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/node/monitor"
	"github.com/gpupack/gpupack/internal/node/owner"
	"github.com/gpupack/gpupack/internal/node/publish"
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

// agent converges on what the node should be. Each pass looks at everything
// afresh, so no change needs code of its own and none needs a restart.
type agent struct {
	program string
	mode    v1alpha1.Mode
	opts    *options
	service Service

	// cluster is nil if the agent runs without one.
	cluster      *publish.Cluster
	claimant     *owner.Claimant
	inventory    *inventory
	instructions *instructionStore
	holders      *holders.Tracker
	rivals       *rivalWatch
	notices      *notices
	monitor      *monitor.Monitor
	wakeups      chan struct{}

	// config is the last good one, and configErr what is wrong with a later one.
	config    *config.Config
	configErr error

	delivery deliveryCheck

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
		if err := a.pass(ctx); err != nil && ctx.Err() == nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(minPassGap):
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(pollInterval - minPassGap):
		case <-a.wakeups:
		case event := <-a.inventory.driverEvents():
			a.inventory.events = append(a.inventory.events, event)
		}
	}
}

// pass returns an error only if the process should end.
func (a *agent) pass(ctx context.Context) error {
	state := &State{Node: a.listen(ctx)}
	pods, podsKnown := a.apiPods(ctx)
	held := holdings{Snapshot: a.holders.Refresh(ctx), podsKnown: podsKnown}
	a.notices.warn(ctx, "HoldersRecordFailed", held.RecordErr)
	state.Pods = held.Pods
	rival := a.rivals.check(ctx, pods, time.Now())
	state.Displaced = a.rivals.displaces(time.Now())

	record, waiting := a.claim(ctx, state.Node, held)
	if record.Owner != a.mode {
		a.standBy(ctx, state, waiting, "the node belongs to the other agent")
		return nil
	}
	a.notices.warn(ctx, "InstructionsNotStored", a.instructions.save())
	a.loadConfig(ctx)

	problem := cmp.Or(rival, a.refusal(), a.leftByOther(held))
	if problem == nil {
		var err error
		if problem, err = a.activate(ctx, state, record); errors.Is(err, errNoGPUs) {
			a.standBy(ctx, &State{Node: state.Node, Pods: state.Pods}, nil, err.Error())
			a.releaseIfAsked(ctx, record)
			return nil
		} else if err != nil {
			return err
		}
	}
	if ctx.Err() != nil {
		return nil //nolint:nilerr // What failed just now failed because we are stopping.
	}
	report := a.sync(ctx, state)
	problem = cmp.Or(problem, report.Problem)
	if a.mode == v1alpha1.ModeDevicePlugin && problem == nil && held.DevicesErr != nil {
		// The plugin lets no container start while it cannot tell who has what.
		problem = &Problem{Reason: "HoldersUnknown", Message: held.DevicesErr.Error()}
	}
	if a.mode == v1alpha1.ModeDRA {
		a.notices.warn(ctx, "KubeletPurgeFailed", a.holders.PurgeEndedPods(ctx))
	}

	if record.Next == "" {
		a.idleSince = time.Time{}
	} else {
		var drained bool
		if problem, drained = a.drain(record.Next, slices.Concat(report.Busy, held.blocking(a.mode))); drained {
			a.standBy(ctx, &State{Displaced: state.Displaced, Node: state.Node, Pods: state.Pods}, nil, "the node was handed over")
			a.releaseIfAsked(ctx, record)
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

func (a *agent) loadConfig(ctx context.Context) {
	var loaded *config.Config
	loaded, a.configErr = a.opts.configs.Load(a.instructions.current.Config)
	if machine := a.inventory.verdict.Machine; a.configErr == nil && loaded != a.config && machine != nil {
		a.configErr = a.service.CheckConfig(loaded, machine)
	}
	a.notices.warn(ctx, "InvalidConfig", a.configErr)
	if a.configErr == nil && loaded != a.config {
		klog.FromContext(ctx).Info("Config loaded", "label", a.instructions.current.Config)
		a.config = loaded
	}
}

// refusal says why the node cannot be served as it is configured.
func (a *agent) refusal() *Problem {
	if workload := a.instructions.current.Workload; workload == "vm-vgpu" || workload == "vm-passthrough" {
		return &Problem{Reason: "Unsupported", Message: fmt.Sprintf("label %s is %s, and gpupack does not support vGPU or passthrough", schema.LabelWorkload, workload)}
	}
	if a.config == nil {
		return &Problem{Reason: "InvalidConfig", Message: a.configErr.Error()}
	}
	return nil
}

// activate gives an owner's state its role, config and hardware.
func (a *agent) activate(ctx context.Context, state *State, record owner.Record) (*Problem, error) {
	state.Role, state.Config = Serving, a.config
	if record.Next != "" {
		state.Role = Draining
	}
	problem, err := a.readHardware(ctx)
	if problem == nil && err == nil {
		problem = a.delivery.run(ctx, a.opts, a.mode, a.config, a.inventory)
		state.Undeliverable = problem
	}
	if problem != nil {
		a.inventory.withdrawAll(problem)
	}
	a.inventory.fill(state)
	return problem, err
}

func (a *agent) readHardware(ctx context.Context) (*Problem, error) {
	if err := a.inventory.configure(ctx, a.config); err != nil {
		return nil, err
	}
	spec := &a.instructions.current.Spec
	first := !a.triedDriver
	a.triedDriver = true
	if spec.ReleaseDriver {
		return &Problem{Reason: "DriverReleased", Message: "NVML is closed, as the GPUNode's spec.releaseDriver asks"}, nil
	}
	err := a.inventory.refresh(ctx, a.config, spec.GPUs, func(err error) { a.notices.warn(ctx, "HealthRecordFailed", err) })
	noGPUs := errors.Is(err, nvml.ErrNoDriver) && a.inventory.verdict.Machine == nil && !a.inventory.client.Load().HasGPUs()
	switch {
	case err == nil:
		return nil, nil
	case errors.Is(err, nvml.ErrRestartRequired):
		return nil, err
	case noGPUs && a.opts.nodeName != "":
		// One config serves all of a cluster's nodes, and most have no driver to fail.
		return nil, errNoGPUs
	case first && a.config.Flags.FailOnInitError:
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
	if state.Role == Standby || a.instructions.current.Spec.ReleaseDriver {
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
func (a *agent) standBy(ctx context.Context, state *State, problem *Problem, why string) {
	if a.cluster != nil {
		a.cluster.Publish(nil)
	}
	a.sync(ctx, state)
	a.idleSince = time.Time{}
	a.notices.readiness(ctx, problem, "standing by: "+why, false)
	a.monitor.Set(readiness(problem, "standing by: "+why), nil)
}

func (a *agent) releaseIfAsked(ctx context.Context, record owner.Record) {
	if record.Next != "" {
		a.notices.warn(ctx, "NodeNotReleased", a.claimant.Release(record.Next))
	}
}
