package scorer

import (
	"maps"

	corev1 "k8s.io/api/core/v1"
	fwk "k8s.io/kube-scheduler/framework"
)

// resources is amounts in the scheduler's own units.
type resources map[corev1.ResourceName]int64

func resourcesOf(r fwk.Resource, pods int) resources {
	amounts := resources{
		corev1.ResourceCPU: r.GetMilliCPU(), corev1.ResourceMemory: r.GetMemory(),
		corev1.ResourceEphemeralStorage: r.GetEphemeralStorage(), corev1.ResourcePods: int64(pods),
	}
	maps.Copy(amounts, r.GetScalarResources())
	maps.DeleteFunc(amounts, func(_ corev1.ResourceName, amount int64) bool { return amount == 0 })
	return amounts
}

func requestOf(pod fwk.PodInfo) resources { return resourcesOf(pod.CalculateResource().Resource, 1) }

// freeOn leaves out what the node has none of, such as a limit that DRA serves.
func freeOn(node fwk.NodeInfo) resources {
	free := resourcesOf(node.GetAllocatable(), node.GetAllocatable().GetAllowedPodNumber())
	free.subtract(resourcesOf(node.GetRequested(), len(node.GetPods())))
	return free
}

// take subtracts a request if it fits.
func (r resources) take(request resources) bool {
	for name, amount := range request {
		if free, counted := r[name]; counted && amount > free {
			return false
		}
	}
	r.subtract(request)
	return true
}

func (r resources) subtract(request resources) {
	for name, amount := range request {
		if _, counted := r[name]; counted {
			r[name] -= amount
		}
	}
}
