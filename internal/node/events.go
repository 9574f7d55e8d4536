package node

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
)

// eventReporter logs and records Events for what reconciles find, once for each change.
type eventReporter struct {
	recorder record.EventRecorder
	node     *corev1.ObjectReference
	// gpuNodeUID is that of the GPUNode as last seen.
	gpuNodeUID types.UID

	// warnings has the last message of each reason whose error persists.
	warnings map[string]string
	// state is the last readiness that was reported: a Ready condition's reason, or StandingBy.
	state string
	// faulted has the fault reason of each withdrawn device, by UUID.
	faulted map[string]string
	// reported has the faults for which a pod has had an Event.
	reported map[podFault]bool
}

// podFault identifies a fault of a device that a pod holds.
type podFault struct {
	pod            types.UID
	device, reason string
}

func newEventReporter(recorder record.EventRecorder, node *corev1.ObjectReference) *eventReporter {
	return &eventReporter{recorder: recorder, node: node, warnings: map[string]string{}}
}

// warn reports an error unless it is the last one reported for that reason. A nil error clears the reason.
func (e *eventReporter) warn(ctx context.Context, reason string, err error) {
	if err == nil {
		delete(e.warnings, reason)
		return
	}
	if message := truncate(err.Error()); e.warnings[reason] != message {
		e.warnings[reason] = message
		klog.FromContext(ctx).Error(err, "Continuing despite an error", "reason", reason)
		e.recorder.Event(e.node, corev1.EventTypeWarning, reason, message)
	}
}

// unknownGPUs reports UUIDs in the GPUNode's spec that are not the node's.
func (e *eventReporter) unknownGPUs(ctx context.Context, uuids []string) {
	const reason = "UnknownGPU"
	if len(uuids) == 0 {
		e.warn(ctx, reason, nil)
		return
	}
	before := e.warnings[reason]
	e.warn(ctx, reason, fmt.Errorf("the GPUNode's spec.gpus names GPUs that node %s does not have, to no effect: %q",
		e.node.Name, uuids))
	if message := e.warnings[reason]; message != before {
		gpuNode := &corev1.ObjectReference{
			APIVersion: v1alpha1.GroupVersion.String(), Kind: "GPUNode", Name: e.node.Name, UID: e.gpuNodeUID,
		}
		e.recorder.Event(gpuNode, corev1.EventTypeWarning, reason, message)
	}
}

// readiness reports a change between serving, standing by, and each problem.
func (e *eventReporter) readiness(ctx context.Context, problem *Problem, otherwise string, owner bool) {
	state, kind, message := "StandingBy", corev1.EventTypeNormal, otherwise
	switch {
	case problem != nil:
		state, kind, message = problem.Reason, corev1.EventTypeWarning, truncate(problem.Message)
	case owner:
		state = v1alpha1.ReasonServing
	}
	if state == e.state {
		return
	}
	e.state = state
	klog.FromContext(ctx).Info("State changed", "state", state, "message", message)
	// A bad config has its own Event, and most nodes have an agent standing by.
	if state != "StandingBy" && state != v1alpha1.ReasonInvalidConfig {
		e.recorder.Event(e.node, kind, state, message)
	}
}

// faults reports the devices that were withdrawn or have recovered, to the node and to the pods that hold them.
func (e *eventReporter) faults(ctx context.Context, status *v1alpha1.GPUNodeStatus) {
	faulted, reported := map[string]string{}, map[podFault]bool{}
	for i := range status.GPUs {
		g := &status.GPUs[i]
		for j, device := range schema.Devices(g) {
			name := fmt.Sprintf("GPU %d (%s)", g.Index, g.UUID)
			if j > 0 {
				name = fmt.Sprintf("MIG device %s (%s) of GPU %d", g.MIGDevices[j-1].Profile, device.UUID, g.Index)
			}
			switch fault := device.Fault; {
			case j > 0 && g.Fault != nil: // The GPU's Event covers its MIG devices.
			case fault == nil && e.faulted[device.UUID] != "":
				e.nodeEvent(ctx, corev1.EventTypeNormal, "GPURecovered", name+" is offered again")
			case fault == nil:
			case fault.Reason == v1alpha1.FaultDriverUnavailable:
				// The readiness Event has reported this once, for all GPUs.
				faulted[device.UUID] = e.faulted[device.UUID]
			default:
				faulted[device.UUID] = fault.Reason
				holders := device.Holders
				if j == 0 {
					holders = allHolders(g)
				}
				e.withdrawn(ctx, name, device, holders, reported)
			}
		}
	}
	e.faulted, e.reported = faulted, reported
}

func (e *eventReporter) withdrawn(
	ctx context.Context, name string, device *v1alpha1.DeviceStatus,
	holders []v1alpha1.Holder, reported map[podFault]bool,
) {
	fault := device.Fault
	message := fmt.Sprintf("%s is withdrawn: %s: %s", name, fault.Reason, fault.Message)
	if fault.Reason == v1alpha1.FaultCordoned || v1alpha1.IsWithheld(fault.Reason) {
		if e.faulted[device.UUID] != fault.Reason {
			e.nodeEvent(ctx, corev1.EventTypeNormal, "GPUWithheld", message)
		}
		return
	}
	var pods []string
	for _, holder := range holders {
		pods = append(pods, holder.Namespace+"/"+holder.Name)
		key := podFault{pod: holder.UID, device: device.UUID, reason: fault.Reason}
		// Without its UID, an Event would not show under the pod.
		if holder.UID != "" && !e.reported[key] && !reported[key] {
			pod := &corev1.ObjectReference{
				APIVersion: "v1", Kind: "Pod", Namespace: holder.Namespace, Name: holder.Name, UID: holder.UID,
			}
			e.recorder.Event(pod, corev1.EventTypeWarning, "GPUUnhealthy",
				fmt.Sprintf("On node %s, this pod's %s", e.node.Name, message))
		}
		reported[key] = true
	}
	if e.faulted[device.UUID] != fault.Reason {
		if len(pods) > 0 {
			message += "; affected pods: " + summarize(pods)
		}
		e.nodeEvent(ctx, corev1.EventTypeWarning, "GPUUnhealthy", message)
	}
}

func (e *eventReporter) nodeEvent(ctx context.Context, kind, reason, message string) {
	klog.FromContext(ctx).Info("Health changed", "reason", reason, "message", message)
	e.recorder.Event(e.node, kind, reason, message)
}

func allHolders(g *v1alpha1.GPUStatus) []v1alpha1.Holder {
	var holders []v1alpha1.Holder
	for _, device := range schema.Devices(g) {
		holders = slices.Concat(holders, device.Holders)
	}
	return holders
}
