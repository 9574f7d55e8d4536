package clusterstate

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// A Node's allocatable follows its device plugin only at the kubelet's next status update,
// and meanwhile the kubelet fails every pod for which it has no device. So the GPUNode
// overrules the Node. If the kubelet still offers the devices well after our agent has
// withdrawn them, another plugin serves them, and the Node is believed again.
const (
	// takeoverAfterExit allows for an agent that serves on for a moment as it stops.
	takeoverAfterExit = 15 * time.Second
	// takeoverBesideAgent is longer, since a running agent is rarely wrong.
	takeoverBesideAgent = 2 * time.Minute
)

// service is what a GPUNode says of whether its GPUs are handed out.
type service struct {
	mode v1alpha1.Mode
	// notReady is the reason of a false Ready condition, and otherwise empty.
	notReady string
	// agent is zero if the GPUNode does not name its writer.
	agent v1alpha1.Agent
	// withdrawnAt is when the node or one of its devices was last withdrawn, in Unix seconds.
	withdrawnAt int64
}

func newService(status *v1alpha1.GPUNodeStatus) service {
	s := service{mode: status.Mode}
	if status.Agent != nil {
		s.agent = *status.Agent
	}
	if c := notReadyCondition(status); c != nil {
		s.notReady, s.withdrawnAt = c.Reason, c.LastTransitionTime.Unix()
		if s.notReady == "" {
			s.notReady = string(metav1.ConditionUnknown)
		}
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

func notReadyCondition(status *v1alpha1.GPUNodeStatus) *metav1.Condition {
	if !meta.IsStatusConditionFalse(status.Conditions, v1alpha1.ConditionReady) {
		return nil
	}
	return meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionReady)
}

func (s *service) isReady() bool { return s.notReady == "" }

// Agent returns the container that wrote the status, or nil if that is not known.
func (s *AgentStatus) Agent() *v1alpha1.Agent {
	if s == nil || s.service.agent.Pod == "" {
		return nil
	}
	return &s.service.agent
}

// AgentRuns reports whether the status names its agent, and that is taken to be running.
func (s *AgentStatus) AgentRuns() bool {
	return s.Agent() != nil && s.service.notReady != v1alpha1.ReasonAgentNotRunning
}

// withoutAgent returns the status as it stands now that its agent has ended.
func (s *AgentStatus) withoutAgent(now time.Time) *AgentStatus {
	if s.isNVIDIAServing() {
		return s
	}
	gone := *s
	if s.service.isReady() {
		gone.service.withdrawnAt = now.Unix()
	}
	gone.service.notReady = v1alpha1.ReasonAgentNotRunning
	return &gone
}

func (s *AgentStatus) isNVIDIAServing() bool {
	return s.service.notReady == v1alpha1.ReasonNVIDIAAgentServing
}

// problem says why the agent does not serve, or is empty. The status may be nil.
func (s *AgentStatus) problem() string {
	if s == nil || s.service.isReady() {
		return ""
	}
	if c := notReadyCondition(&s.Object.Status); c != nil {
		return c.Reason + ": " + c.Message
	}
	return s.service.notReady + ": the container that wrote its GPUNode has ended"
}

// serves reports whether the agent of a mode takes new pods on the node. An agent
// that has yet to hear of a change of the node's label soon will not.
func (s *AgentStatus) serves(node *corev1.Node, mode v1alpha1.Mode) bool {
	if wanted, _ := schema.ModeOf(node); s.AgentRuns() && wanted != "" && wanted != mode {
		return false
	}
	return s.service.isReady() && (s.service.mode == mode || s.service.mode == "")
}

// offered counts the devices of a resource that the kubelet could give to pods now. The status may be nil.
func (s *AgentStatus) offered(node *corev1.Node, name corev1.ResourceName) int {
	count := allocatable(node, name)
	if count == 0 || !s.overrulesKubelet(node) {
		return count
	}
	healthy, listed := s.healthy[name]
	ours := listed || isGPUResource(name)
	switch {
	// A status that names no resource may be about any, as a config can rename GPUs.
	case !s.service.isReady() && (ours || len(s.healthy) == 0):
		return 0
	case s.AgentRuns() && ours && !s.serves(node, v1alpha1.ModeDevicePlugin):
		return 0
	case listed || s.AgentRuns() && ours:
		return min(count, healthy)
	}
	// NVIDIA's other plugins, such as that for network cards, use the same prefix.
	return count
}

func (s *AgentStatus) overrulesKubelet(node *corev1.Node) bool {
	if s == nil || s.isNVIDIAServing() {
		return false
	}
	withdrawnAt := time.Unix(s.service.withdrawnAt, 0)
	if !s.AgentRuns() {
		return !kubeletReportedAfter(node, withdrawnAt.Add(takeoverAfterExit))
	}
	// While the agent lists healthy devices, ready or not, what the kubelet offers may be those.
	for _, count := range s.healthy {
		if count > 0 {
			return true
		}
	}
	return s.service.isReady() || !kubeletReportedAfter(node, withdrawnAt.Add(takeoverBesideAgent))
}

// describesPlugin reports whether the devices that the kubelet hands out are those of the
// status. Where it names no agent, it may be left over, so the counts must match as well.
func (s *AgentStatus) describesPlugin(node *corev1.Node) bool {
	if s == nil || !s.serves(node, v1alpha1.ModeDevicePlugin) {
		return false
	}
	if s.AgentRuns() {
		return true
	}
	if _, listed := s.healthy[schema.ResourceGPU]; !listed && s.offered(node, schema.ResourceGPU) > 0 {
		return false
	}
	return !slices.ContainsFunc(s.set.devices, func(d *Device) bool {
		return d.isOfferedWhole() && s.offered(node, d.Resource) != s.healthy[d.Resource]
	})
}

// AnotherPluginServes reports whether the kubelet still offers GPUs well after our agent has gone.
func AnotherPluginServes(node *corev1.Node, agentGoneSince time.Time) bool {
	for name := range node.Status.Allocatable {
		if isGPUResource(name) && allocatable(node, name) > 0 {
			return kubeletReportedAfter(node, agentGoneSince.Add(takeoverAfterExit))
		}
	}
	return false
}

// kubeletReportedAfter goes by when the kubelet last wrote the Node's status. Its clock is the agent's.
func kubeletReportedAfter(node *corev1.Node, moment time.Time) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.LastHeartbeatTime.After(moment)
	})
}

func isGPUResource(name corev1.ResourceName) bool {
	return strings.TrimSuffix(string(name), schema.SharedSuffix) == string(schema.ResourceGPU) ||
		strings.HasPrefix(string(name), schema.ResourceMIGPrefix)
}

func allocatable(node *corev1.Node, name corev1.ResourceName) int {
	return workload.Count(node.Status.Allocatable[name])
}
