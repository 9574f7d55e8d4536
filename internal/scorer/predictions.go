package scorer

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/lru"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// maxPredictions bounds the predictions that no GPUNode has confirmed or refuted yet.
const maxPredictions = 1 << 14

// predictions counts how often a kubelet hands out the GPUs that the scheduler expected.
type predictions struct {
	byPod *lru.Cache
}

type prediction struct {
	gpus allocator.Set
	// listed is how many of them the GPUNode will list. It leaves out those of init containers.
	listed int
}

func newPredictions() predictions { return predictions{lru.New(maxPredictions)} }

func (p predictions) expect(pod *corev1.Pod, gpus allocator.Set) {
	p.byPod.Add(pod.UID, prediction{gpus, min(workload.LongRunningGPUCount(pod), gpus.Len())})
}

// check settles the predictions for the pods that a status lists in full. It reports whether any was wrong.
func (p predictions) check(status *clusterstate.AgentStatus) (missed bool) {
	for uid, gpus := range status.WholeGPUsByPod() {
		value, _ := p.byPod.Get(uid) // Nil when absent.
		expected, open := value.(prediction)
		if !open || gpus.Len() < expected.listed {
			continue
		}
		p.byPod.Remove(uid)
		result := resultHit
		if gpus&^expected.gpus != 0 {
			result, missed = resultMissed, true
		}
		predictionResults.WithLabelValues(result).Inc()
	}
	return missed
}
