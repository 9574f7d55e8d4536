package scorer

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/lru"

	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// openPredictions bounds those that wait for a node's report.
const openPredictions = 1 << 14

// predictions counts how often a kubelet hands out the GPUs that the scheduler
// expected. A miss leaves other GPUs free than waiting pods were refused for.
type predictions struct {
	byPod *lru.Cache
}

type prediction struct {
	gpus allocator.Set
	// reported is how many of them a complete report lists.
	reported int
}

func newPredictions() predictions { return predictions{lru.New(openPredictions)} }

func (p predictions) expect(pod *corev1.Pod, gpus allocator.Set) {
	p.byPod.Add(pod.UID, prediction{gpus, min(cluster.LastingGPUs(pod), gpus.Len())})
}

func (p predictions) check(report *cluster.Report) (missed bool) {
	for holder, gpus := range report.Holders() {
		value, _ := p.byPod.Get(holder.UID) // Nil when absent.
		expected, open := value.(prediction)
		if !open || gpus.Len() < expected.reported {
			continue
		}
		p.byPod.Remove(holder.UID)
		result := resultHit
		if gpus&^expected.gpus != 0 {
			result, missed = resultMissed, true
		}
		predictionResults.WithLabelValues(result).Inc()
	}
	return missed
}
