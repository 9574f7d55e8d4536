package cluster

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
)

// A Node's allocatable follows its device plugin only at the kubelet's next report,
// and the kubelet fails every pod that it cannot give a device meanwhile. So the
// GPUNode has the last word, until the kubelet has reported well after a withdrawal
// and still offers the devices: then another plugin serves them.
const (
	// takeoverAfterExit allows for an agent that serves on for a moment as it stops.
	takeoverAfterExit = 15 * time.Second
	// takeoverBesideAgent is longer, since a running agent is rarely wrong.
	takeoverBesideAgent = 2 * time.Minute
)

// service is what a GPUNode says of whether its GPUs are handed out.
type service struct {
	mode v1alpha1.Mode
	// ready is also set if there is no such condition.
	ready bool
	// byNVIDIA is set if NVIDIA's agent serves the node.
	byNVIDIA bool
	// agent is zero if the GPUNode does not name its writer.
	agent     v1alpha1.Agent
	agentGone bool
	// withdrawnAt is when the node or one of its devices was last withdrawn, in Unix seconds.
	withdrawnAt int64
}

func newService(status *v1alpha1.GPUNodeStatus) service {
	s := service{mode: status.Mode, ready: true}
	if status.Agent != nil {
		s.agent = *status.Agent
	}
	if ready := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionReady); ready != nil && ready.Status == metav1.ConditionFalse {
		s.ready, s.withdrawnAt = false, ready.LastTransitionTime.Unix()
		s.byNVIDIA, s.agentGone = ready.Reason == v1alpha1.ReasonNVIDIAAgentServing, ready.Reason == v1alpha1.ReasonAgentNotRunning
		return s
	}
	for i := range status.GPUs {
		for _, device := range schema.Devices(&status.GPUs[i]) {
			if device.Fault != nil {
				s.withdrawnAt = max(s.withdrawnAt, device.Fault.Since.Unix())
			}
		}
	}
	return s
}

// Agent returns the container that wrote the report, or nil if that is not known.
func (r *Report) Agent() *v1alpha1.Agent {
	if r == nil || r.service.agent.Pod == "" {
		return nil
	}
	return &r.service.agent
}

// WithoutAgent returns the report as it stands now that its agent has ended.
func (r *Report) WithoutAgent(now time.Time) *Report {
	gone := *r
	if gone.service.ready {
		gone.service.withdrawnAt = now.Unix()
	}
	gone.service.ready, gone.service.agentGone = false, true
	return &gone
}

// AgentRuns reports whether the report's agent is known, and taken to be running.
func (r *Report) AgentRuns() bool { return r.Agent() != nil && !r.service.agentGone }

// serves reports whether the agent of a mode takes new pods on the node. An agent
// that has yet to hear of a change of the node's label soon will not.
func (r *Report) serves(node *corev1.Node, mode v1alpha1.Mode) bool {
	if wanted, err := schema.ModeOf(node); r.AgentRuns() && err == nil && wanted != mode {
		return false
	}
	return r.service.ready && (r.service.mode == mode || r.service.mode == "")
}

// offered counts the devices of a resource that the kubelet could give to pods now.
func (r *Report) offered(node *corev1.Node, name corev1.ResourceName) int {
	count := allocatable(node, name)
	if count == 0 || !isNVIDIAResource(name) || !r.overrulesKubelet(node) {
		return count
	}
	healthy, known := r.healthy[name]
	switch {
	// A report that names no resource may be about any, as a config can rename GPUs.
	case !r.service.ready && (known || isGPUResource(name) || len(r.healthy) == 0):
		return 0
	case r.AgentRuns() && (known || isGPUResource(name)) && !r.serves(node, v1alpha1.ModeDevicePlugin):
		return 0
	case known || r.AgentRuns() && isGPUResource(name):
		return min(count, healthy)
	}
	// NVIDIA's other plugins, such as that for network cards, use the same prefix.
	return count
}

func (r *Report) overrulesKubelet(node *corev1.Node) bool {
	switch {
	case r == nil || r.service.byNVIDIA:
		return false
	case !r.AgentRuns():
		return !reportedAfter(node, time.Unix(r.service.withdrawnAt, 0).Add(takeoverAfterExit))
	case r.service.ready || r.listsHealthyDevices():
		return true
	}
	return !reportedAfter(node, time.Unix(r.service.withdrawnAt, 0).Add(takeoverBesideAgent))
}

// listsHealthyDevices is true if what the kubelet offers may be the agent's own, ready or not.
func (r *Report) listsHealthyDevices() bool {
	for _, count := range r.healthy {
		if count > 0 {
			return true
		}
	}
	return false
}

// AnotherPluginServes reports whether the kubelet still offers GPUs well after our agent has gone.
func AnotherPluginServes(node *corev1.Node, agentGoneSince time.Time) bool {
	for name := range node.Status.Allocatable {
		if isGPUResource(name) && allocatable(node, name) > 0 {
			return reportedAfter(node, agentGoneSince.Add(takeoverAfterExit))
		}
	}
	return false
}

// reportedAfter goes by when the kubelet last wrote the Node's status. Its clock is the agent's.
func reportedAfter(node *corev1.Node, moment time.Time) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.LastHeartbeatTime.After(moment)
	})
}

func isGPUResource(name corev1.ResourceName) bool {
	return strings.TrimSuffix(string(name), schema.SharedSuffix) == string(schema.ResourceGPU) ||
		strings.HasPrefix(string(name), schema.ResourceMIGPrefix)
}

// withdrawals is what Kubernetes still offers on a node, but its agent does not.
type withdrawals struct {
	// closed has the resources of which no device is left, and reduced those that have fewer.
	closed, reduced []corev1.ResourceName
	// claims is set if nobody would prepare a claim for the published GPUs.
	claims bool
	// allDevices is set if our DRA driver publishes no device at all, and some may be sick.
	allDevices bool
}

func newWithdrawals(node *corev1.Node, report *Report, devices *Devices) withdrawals {
	if report == nil {
		return withdrawals{}
	}
	w := withdrawals{
		claims:     devices.arePublishedByUs() && !report.serves(node, v1alpha1.ModeDRA),
		allDevices: (devices == nil || len(devices.pool.current) == 0) && report.hasSickDRAGPUs(),
	}
	for name := range node.Status.Allocatable {
		switch offered := report.offered(node, name); offered {
		case allocatable(node, name):
		case 0:
			w.closed = append(w.closed, name)
		default:
			w.reduced = append(w.reduced, name)
		}
	}
	return w
}

func (r *Report) hasSickDRAGPUs() bool {
	return r.service.mode == v1alpha1.ModeDRA && !r.service.byNVIDIA && slices.ContainsFunc(r.gpus, func(g reportedGPU) bool { return g.sick })
}

func (d *Devices) arePublishedByUs() bool { return d.hasGPUs() && !d.pool.isNVIDIAs() }

// Overstated reports whether Kubernetes offers more on the node than its agent does.
func (n *Node) Overstated() bool {
	return n.withdrawn.claims || len(n.withdrawn.closed)+len(n.withdrawn.reduced) > 0
}

// IsWithdrawn is [Devices.IsWithdrawn], and also knows a node that has no slices,
// because all of its GPUs are left out or it is draining.
func (n *Node) IsWithdrawn(result *resourceapi.DeviceRequestAllocationResult) bool {
	return n.withdrawn.allDevices && !ptr.Deref(result.AdminAccess, false) || n.devices.IsWithdrawn(result)
}

func (d *Demand) hasLimitOn(names []corev1.ResourceName) bool {
	return slices.ContainsFunc(d.limits, func(l limitDemand) bool { return slices.Contains(names, l.name) })
}
