package node

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// inventory keeps the NVML client, and the last reading of the GPUs and their health.
type inventory struct {
	opts    *options
	clock   clock.PassiveClock
	tracker *health.Tracker

	// client is read by the service's goroutines, for the boot ID.
	client atomic.Pointer[nvml.Client]
	host   nvml.HostOptions
	// retired is a client for an earlier config, which the service may still use.
	retired *nvml.Client
	// marked is the client that has been given the stored reset marks, by which it detects a GPU reset.
	marked *nvml.Client
	// links remembers the NVLinks for the next client.
	links *linkStore
	// outdated is set if another agent or process may have changed the GPUs since the client cached them.
	outdated bool

	// published is the GPUNode's list of GPUs as last seen. It stands in for a lost health record.
	published []v1alpha1.GPUStatus

	// observed is the last reading of the hardware, and events has the driver's events since then.
	observed *health.Observation
	events   []gpu.Event
	// listening is set if NVML has been open since that reading, so that no XID was missed.
	listening  bool
	evaluation health.Evaluation
	// unavailable is every GPU's fault while NVML cannot be used.
	unavailable *health.Fault
	// lastUnavailable is the fault that the last refresh cleared. markUnavailable reuses
	// it, so that a problem which is found anew in every reconcile keeps its start time.
	lastUnavailable *health.Fault
}

func newInventory(opts *options, clock clock.PassiveClock) *inventory {
	stateDir := opts.stateDir()
	return &inventory{opts: opts, clock: clock, tracker: health.NewTracker(stateDir), links: newLinkStore(stateDir)}
}

// configure makes the client that the config calls for. It does not open NVML.
func (inv *inventory) configure(ctx context.Context, cfg *config.Config) error {
	host := hostOptions(inv.opts, cfg)
	if inv.client.Load() != nil && !inv.outdated && (inv.opts.simulate != "" || reflect.DeepEqual(host, inv.host)) {
		return nil
	}
	backend, err := newBackend(ctx, inv.opts, inv.opts.stateDir(), host)
	if err != nil {
		return err
	}
	client := nvml.New(backend)
	inv.links = newLinkStore(inv.opts.stateDir())
	client.RestoreLinks(inv.links.load())
	inv.host, inv.outdated, inv.listening, inv.retired = host, false, false, inv.client.Swap(client)
	return nil
}

func (inv *inventory) bootID() (string, error) {
	if client := inv.client.Load(); client != nil {
		return client.BootID()
	}
	return nvml.NewHost(nvml.HostOptions{}).BootID()
}

// driverEvents returns a channel whose values must be added to inv.events.
func (inv *inventory) driverEvents() <-chan gpu.Event {
	if client := inv.client.Load(); client != nil {
		return client.Events()
	}
	return nil
}

// refresh reads the hardware and evaluates its health. Errors that do not
// spoil the reading, such as a failure to store it, go to warn.
func (inv *inventory) refresh(
	ctx context.Context, cfg *config.Config, specs []v1alpha1.GPUSpec, warn func(error),
) error {
	client := inv.client.Load()
	machine, err := client.Discover(ctx)
	inv.collectEvents(client)
	if err != nil {
		// A GPU that dies can take the whole driver with it, so its XIDs are evaluated against the last reading.
		if inv.observed != nil {
			warn(inv.evaluateHealth())
		}
		inv.listening = false
		return err
	}
	var previous *gpu.Machine
	if inv.listening && inv.observed != nil {
		previous = inv.observed.Machine
	}
	// A missing boot ID is no reason to stop: faults then only outlive a reboot.
	bootID, bootErr := client.BootID()
	inv.observed = &health.Observation{
		Machine: machine, Previous: previous, BootID: bootID, Specs: specs, Overrides: &cfg.Health,
		Published: inv.published, ResetMark: client.ResetMark,
	}
	inv.listening = true
	err = inv.evaluateHealth()
	if inv.marked != client {
		inv.marked = client
		for uuid, mark := range inv.tracker.ResetMarks() {
			client.RestoreResetMark(uuid, mark)
		}
	}
	warn(errors.Join(bootErr, err, inv.links.save(client.Links())))
	inv.lastUnavailable, inv.unavailable = inv.unavailable, nil
	return nil
}

func (inv *inventory) collectEvents(client *nvml.Client) {
	for range len(client.Events()) {
		inv.events = append(inv.events, <-client.Events())
	}
}

// evaluateHealth evaluates the last reading with the pending events. It consumes the
// events and the previous reading, so that a second call does not count them again.
func (inv *inventory) evaluateHealth() error {
	observation := *inv.observed
	observation.Events, observation.Now, inv.events = inv.events, inv.clock.Now(), nil
	inv.observed.Previous = nil
	evaluation, err := inv.tracker.Evaluate(&observation)
	// Services detect a change of hardware by comparing pointers.
	if reflect.DeepEqual(evaluation.Machine, inv.evaluation.Machine) {
		evaluation.Machine = inv.evaluation.Machine
	}
	inv.evaluation = evaluation
	return err
}

// markUnavailable gives every known GPU a fault, until the next refresh.
func (inv *inventory) markUnavailable(problem *Problem) {
	inv.unavailable = cmp.Or(inv.unavailable, inv.lastUnavailable)
	if inv.unavailable == nil {
		inv.unavailable = &health.Fault{
			Reason: v1alpha1.FaultDriverUnavailable, Since: inv.clock.Now().UTC().Truncate(time.Second),
		}
	}
	inv.unavailable.Message = problem.Message
}

// fillState sets the state's Machine and Faults and, unless the driver is unavailable, its Hardware.
func (inv *inventory) fillState(state *State) {
	state.Machine, state.Faults = inv.evaluation.Machine, inv.evaluation.Faults
	if inv.unavailable == nil {
		state.Hardware = inv.client.Load()
		return
	}
	state.Faults = health.Faults{}
	for _, g := range inv.gpus() {
		state.Faults[g.UUID] = append(append([]health.Fault{}, inv.evaluation.Faults[g.UUID]...), *inv.unavailable)
	}
}

// gpus lists the GPUs last seen, and then the missing ones.
func (inv *inventory) gpus() []gpu.GPU {
	if inv.evaluation.Machine == nil {
		return nil
	}
	return append(append([]gpu.GPU{}, inv.evaluation.Machine.GPUs...), inv.evaluation.Missing...)
}

// closeRetired closes the client of an earlier config. The service must have been given the new one.
func (inv *inventory) closeRetired() error {
	retired := inv.retired
	if retired == nil {
		return nil
	}
	inv.retired = nil
	defer inv.collectEvents(retired)
	return retired.Close()
}

// closeNVML closes NVML until the next refresh. That may be another process's,
// so XIDs that came since the last one are stored now.
func (inv *inventory) closeNVML() error {
	client := inv.client.Load()
	if client == nil {
		return nil
	}
	inv.listening = false
	// XIDs are stored first too, because closing a driver that has just failed may outlast the pod's grace period.
	err := inv.recordXIDs(client)
	return errors.Join(err, inv.closeRetired(), client.Close(), inv.recordXIDs(client))
}

// recordXIDs evaluates the last reading again if an XID has come since.
func (inv *inventory) recordXIDs(client *nvml.Client) error {
	inv.collectEvents(client)
	if inv.observed == nil ||
		!slices.ContainsFunc(inv.events, func(e gpu.Event) bool { return e.Kind == gpu.EventXID }) {
		return nil
	}
	return inv.evaluateHealth()
}

// flushHealth brings the health record up to date, and leaves it alone until the
// next refresh. NVML stays open, so that refresh misses no XID.
func (inv *inventory) flushHealth() (err error) {
	if client := inv.client.Load(); client != nil {
		err = inv.recordXIDs(client)
	}
	inv.observed = nil
	return err
}

// reset drops all that was read of the GPUs, since another agent or process may change them from now on.
func (inv *inventory) reset() {
	inv.outdated = inv.outdated || inv.evaluation.Machine != nil
	inv.evaluation, inv.observed, inv.events = health.Evaluation{}, nil, nil
	inv.unavailable, inv.lastUnavailable = nil, nil
}

func driverProblem(err error) *Problem {
	problem := &Problem{Reason: v1alpha1.ReasonDriverError, Message: err.Error()}
	switch {
	case errors.Is(err, nvml.ErrNoDriver):
		problem.Reason = v1alpha1.ReasonNoDriver
	case errors.Is(err, nvml.ErrDriverMismatch):
		problem.Reason = v1alpha1.ReasonDriverMismatch
	case errors.Is(err, nvml.ErrUnsupported):
		problem.Reason = v1alpha1.ReasonUnsupported
	}
	return problem
}
