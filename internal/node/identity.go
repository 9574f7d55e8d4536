package node

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// pod returns the agent's own pod, or zero unless the flags give both its namespace and its name.
func (o *options) pod() types.NamespacedName {
	if o.podNamespace == "" || o.podName == "" {
		return types.NamespacedName{}
	}
	return types.NamespacedName{Namespace: o.podNamespace, Name: o.podName}
}

// identity names the agent's own container, or returns nil if the flags do not name its pod.
func (a *agent) identity(ctx context.Context) *v1alpha1.Agent {
	if a.opts.pod().Name == "" {
		return nil
	}
	pods, _ := a.apiPods(ctx)
	self := &v1alpha1.Agent{Namespace: a.opts.podNamespace, Pod: a.opts.podName}
	for i := range pods {
		if pod := &pods[i]; pod.Namespace == self.Namespace && pod.Name == self.Pod {
			self.ContainerID = containerID(pod, a.program)
		}
	}
	return self
}

// containerID picks the container that is named after the program from among
// injected sidecars. A pod's only container may have any name.
func containerID(pod *corev1.Pod, program string) string {
	for _, status := range pod.Status.ContainerStatuses {
		if status.Name == program || len(pod.Status.ContainerStatuses) == 1 {
			return status.ContainerID
		}
	}
	return ""
}
