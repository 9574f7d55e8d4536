package scorer

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
)

// A device plugin chooses GPUs as pods reach the kubelet, and bindings run in
// parallel. A pod that overtook another could so break up the linked set on which
// the scheduler had counted. Where that matters, a pod is bound only once the
// kubelet has admitted those that were placed before it.
const (
	admissionPollInterval = 50 * time.Millisecond
	// admissionPatience ends the wait for a pod whose binding has failed.
	admissionPatience = 10 * time.Second
)

// mustFollow returns the pods that have to reach a device plugin's node before this one.
func mustFollow(pod *corev1.Pod, e *entry) []*corev1.Pod {
	if !e.report.AgentRuns() {
		return nil
	}
	var earlier []*corev1.Pod
	for _, info := range e.pods {
		if other := info.GetPod(); awaitsAdmission(other) && cluster.LastingGPUs(other) > 0 {
			earlier = append(earlier, other)
		}
	}
	if len(earlier) == 0 || !needsNVLink(pod) && !slices.ContainsFunc(earlier, needsNVLink) || e.report.EvenlyLinked() {
		return nil
	}
	return earlier
}

func awaitsAdmission(pod *corev1.Pod) bool {
	return pod.Status.StartTime == nil && pod.DeletionTimestamp == nil
}

// PreBindPreFlight spares all other pods PreBind.
func (*packPlugin) PreBindPreFlight(_ context.Context, state fwk.CycleState, _ *corev1.Pod, _ string) (*fwk.PreBindPreFlightResult, *fwk.Status) {
	result := &fwk.PreBindPreFlightResult{AllowParallel: true}
	if c := readCycle(state); c == nil || len(c.follows) == 0 {
		return result, fwk.NewStatus(fwk.Skip)
	}
	return result, nil
}

// PreBind waits for the pods that [mustFollow] named.
func (p *packPlugin) PreBind(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, _ string) *fwk.Status {
	c := readCycle(state)
	if c == nil {
		return nil
	}
	pods := p.handle.SharedInformerFactory().Core().V1().Pods().Lister()
	pending := func(earlier *corev1.Pod) bool {
		current, err := pods.Pods(earlier.Namespace).Get(earlier.Name)
		return err == nil && current.UID == earlier.UID && awaitsAdmission(current)
	}
	if err := wait.PollUntilContextTimeout(ctx, admissionPollInterval, admissionPatience, true, func(context.Context) (bool, error) {
		return !slices.ContainsFunc(c.follows, pending), nil
	}); err != nil {
		klog.FromContext(ctx).V(2).Info("Binding before the node's earlier pods have been admitted", "pod", klog.KObj(pod))
	}
	return nil
}
