package scorer

import (
	"maps"

	corev1 "k8s.io/api/core/v1"
	fwk "k8s.io/kube-scheduler/framework"
)

// resources is amounts as upstream's NodeResourcesFit counts them. That filter decides which
// victims upstream reprieves, so predicting them takes its numbers rather than the model's.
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

// freeOn leaves out the resources that the node has none of, such as a limit that DRA serves.
func freeOn(node fwk.NodeInfo) resources {
	free := resourcesOf(node.GetAllocatable(), node.GetAllocatable().GetAllowedPodNumber())
	free.subtract(resourcesOf(node.GetRequested(), len(node.GetPods())))
	return free
}

// fits ignores the resources that r leaves out, as subtract does.
func (r resources) fits(requests resources) bool {
	for name, amount := range requests {
		if free, counted := r[name]; counted && amount > free {
			return false
		}
	}
	return true
}

func (r resources) subtract(requests resources) {
	for name, amount := range requests {
		if _, counted := r[name]; counted {
			r[name] -= amount
		}
	}
}
