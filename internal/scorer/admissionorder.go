package scorer

import (
	"context"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/workload"
)

// A device plugin chooses GPUs as pods reach the kubelet, and bindings run in parallel. So a
// pod that overtakes another can break up the linked set on which the scheduler has counted.
// Where that matters, a pod is bound only once the kubelet has admitted those placed before it.
const (
	admissionPollInterval = 50 * time.Millisecond
	// admissionTimeout ends the wait for a pod whose binding has failed.
	admissionTimeout = 10 * time.Second
)

// podsToAdmitFirst returns the pods that must reach a device plugin's node before this one.
func podsToAdmitFirst(pod *corev1.Pod, node *clusterstate.Node) []*corev1.Pod {
	if !node.Status.AgentRuns() {
		return nil
	}
	var earlier []*corev1.Pod
	for _, other := range node.Pods {
		if awaitsAdmission(other) && workload.LongRunningGPUCount(other) > 0 {
			earlier = append(earlier, other)
		}
	}
	linksMatter := workload.NeedsNVLink(pod) || slices.ContainsFunc(earlier, workload.NeedsNVLink)
	if len(earlier) == 0 || !linksMatter || node.Status.EvenlyLinked() {
		return nil
	}
	return earlier
}

func awaitsAdmission(pod *corev1.Pod) bool {
	return pod.Status.StartTime == nil && pod.DeletionTimestamp == nil
}

// PreBindPreFlight skips PreBind for a pod that has no other to wait for.
func (*packPlugin) PreBindPreFlight(
	_ context.Context, state fwk.CycleState, _ *corev1.Pod, _ string,
) (*fwk.PreBindPreFlightResult, *fwk.Status) {
	result := &fwk.PreBindPreFlightResult{AllowParallel: true}
	if c := readCycle(state); c == nil || len(c.admitFirst) == 0 {
		return result, fwk.NewStatus(fwk.Skip)
	}
	return result, nil
}

// PreBind waits for the pods that [podsToAdmitFirst] named.
func (p *packPlugin) PreBind(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, _ string) *fwk.Status {
	c := readCycle(state)
	if c == nil {
		return nil
	}
	stillAwaitsAdmission := func(earlier *corev1.Pod) bool {
		current, err := p.pods.Pods(earlier.Namespace).Get(earlier.Name)
		return err == nil && current.UID == earlier.UID && awaitsAdmission(current)
	}
	start := p.clock.Now()
	for slices.ContainsFunc(c.admitFirst, stillAwaitsAdmission) {
		if p.clock.Since(start) >= admissionTimeout {
			klog.FromContext(ctx).V(2).Info("Binding before the node's earlier pods have been admitted",
				"pod", klog.KObj(pod))
			break
		}
		select {
		case <-ctx.Done():
			return nil
		case <-p.clock.After(admissionPollInterval):
		}
	}
	return nil
}
