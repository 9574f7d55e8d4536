package sim

import (
	"fmt"
	"math"
	"slices"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

const supportedEvents = gonvml.EventTypeXidCriticalError | gonvml.EventTypeGpuRecoveryAction |
	gonvml.EventMigConfigChange

// eventSet is guarded by the simulator's lock.
type eventSet struct {
	gonvml.EventSet
	lib           *library
	subscriptions []*subscription
}

// subscription is what one set has been told of one GPU.
type subscription struct {
	device device
	types  uint64
	raised []xid
	// last holds, for the other types of event, what would have to change.
	last map[uint64]string
}

func (v view) eventSubjects() map[uint64]string {
	return map[uint64]string{
		gonvml.EventTypeGpuRecoveryAction: fmt.Sprint(recoveryActions[v.Recovery], v.state.Resets),
		gonvml.EventMigConfigChange:       fmt.Sprint(v.state.Enabled, v.state.Instances),
	}
}

func (l *library) EventSetCreate() (gonvml.EventSet, gonvml.Return) {
	l.sim.mu.Lock()
	defer l.sim.mu.Unlock()
	set := &eventSet{lib: l}
	l.sim.eventSets[set] = true
	return set, gonvml.SUCCESS
}

func (e *eventSet) Free() gonvml.Return {
	e.lib.sim.mu.Lock()
	defer e.lib.sim.mu.Unlock()
	delete(e.lib.sim.eventSets, e)
	return gonvml.SUCCESS
}

func (d device) GetSupportedEventTypes() (uint64, gonvml.Return) {
	return ask(d, func(v view) (uint64, gonvml.Return) {
		if d.lib.old {
			return supported[uint64](supportedEvents&^gonvml.EventTypeGpuRecoveryAction, !v.lacks(noEvents))
		}
		return supported[uint64](supportedEvents, !v.lacks(noEvents))
	})
}

func (d device) RegisterEvents(types uint64, set gonvml.EventSet) gonvml.Return {
	_, code := ask(d, func(v view) (none struct{}, _ gonvml.Return) {
		e, ok := set.(*eventSet)
		if !ok || v.lacks(noEvents) || types&^supportedEvents != 0 {
			return none, gonvml.ERROR_NOT_SUPPORTED
		}
		e.subscriptions = append(e.subscriptions,
			&subscription{device: d, types: types, raised: slices.Clone(v.state.Raised), last: v.eventSubjects()})
		return none, gonvml.SUCCESS
	})
	return code
}

// forgetRemovedXIDs forgets the XIDs that have left the file, so that they can come again.
func (e *eventSet) forgetRemovedXIDs(st *state) {
	if e.lib.status() != gonvml.SUCCESS {
		return
	}
	for _, sub := range e.subscriptions {
		sub.raised = common(sub.raised, sub.device.view(st).XIDs)
	}
}

func (e *eventSet) Wait(timeoutMillis uint32) (gonvml.EventData, gonvml.Return) {
	deadline := time.Now().Add(time.Duration(timeoutMillis) * time.Millisecond)
	for {
		event, code := e.poll()
		left := time.Until(deadline)
		if code != gonvml.ERROR_TIMEOUT || left <= 0 {
			return event, code
		}
		time.Sleep(min(left, 2*pollInterval))
	}
}

func (e *eventSet) poll() (gonvml.EventData, gonvml.Return) {
	s := e.lib.sim
	s.mu.Lock()
	defer s.mu.Unlock()
	e.lib.refresh()
	if code := e.lib.status(); code != gonvml.SUCCESS {
		return gonvml.EventData{}, code
	}
	for _, sub := range e.subscriptions {
		if event, ok := sub.next(s); ok {
			return event, gonvml.SUCCESS
		}
	}
	return gonvml.EventData{}, gonvml.ERROR_TIMEOUT
}

func (sub *subscription) next(s *simulator) (gonvml.EventData, bool) {
	v := sub.device.view(s.state)
	event := gonvml.EventData{Device: sub.device, GpuInstanceId: math.MaxUint32, ComputeInstanceId: math.MaxUint32}
	if due := without(v.XIDs, sub.raised); len(due) > 0 && sub.types&gonvml.EventTypeXidCriticalError != 0 {
		x := due[0]
		event.EventType, event.EventData = gonvml.EventTypeXidCriticalError, uint64(x.Code)
		instance, compute := v.state.find(func(c computeInstance) bool { return c.Index == x.Instance })
		if compute != nil {
			event.GpuInstanceId, event.ComputeInstanceId = uint32(instance.ID), uint32(compute.ID)
		}
		sub.raised = append(sub.raised, x)
		// If this cannot be stored, the next process is told again.
		_ = s.change(func(st *state) {
			if g := st.GPUs[v.uuid]; g != nil {
				g.Raised = slices.Clone(sub.raised)
			}
		})
		return event, true
	}
	for eventType, subject := range v.eventSubjects() {
		if sub.types&eventType != 0 && sub.last[eventType] != subject {
			sub.last[eventType], event.EventType = subject, eventType
			return event, true
		}
	}
	return event, false
}
