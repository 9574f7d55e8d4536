package sampler

import (
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

const (
	// A GPU counts as used outside Kubernetes after samplesToSet samples in a row that find it so, and
	// no longer after samplesToClear that do not. A brief check or a gap between two jobs thus changes nothing.
	samplesToSet, samplesToClear = 2, 4

	// displayBytes is the memory up to which processes that do no work are overlooked. A display
	// server keeps a few MiB on every GPU of its machine, and a CUDA context takes more than this.
	displayBytes = 64 << 20
)

// outsideTracker knows which GPUs are used outside Kubernetes.
type outsideTracker struct {
	used sets.Set[string]
	// dissent counts, by GPU, the samples in a row that have disagreed with used.
	dissent map[string]int
}

func newOutsideTracker(published []v1alpha1.GPUStatus) outsideTracker {
	t := outsideTracker{used: sets.New[string](), dissent: map[string]int{}}
	for i := range published {
		if published[i].UsedOutsideKubernetes {
			t.used.Insert(published[i].UUID)
		}
	}
	return t
}

func (t *outsideTracker) update(s *sample) {
	for _, g := range s.gpus {
		uuid, found := g.status.UUID, g.isUsedOutside()
		t.dissent[uuid]++
		switch {
		case found && t.dissent[uuid] >= samplesToSet:
			t.used.Insert(uuid)
		case !found && t.dissent[uuid] >= samplesToClear:
			t.used.Delete(uuid)
		}
		if found == t.used.Has(uuid) {
			delete(t.dissent, uuid)
		}
	}
}

func isOutside(p process) bool { return p.owner == ownerHost }

// outsideMemory is what the processes that are in no pod use, or nil if that is unknown.
func (g *gpuSample) outsideMemory() *int64 {
	if !g.processesKnown {
		return nil
	}
	return g.memoryOf(isOutside)
}

func (g *gpuSample) isUsedOutside() bool {
	if !slices.ContainsFunc(g.processes, isOutside) {
		return false
	}
	memory := g.outsideMemory()
	percent, _ := g.activityOf(isOutside)
	return memory == nil || *memory > displayBytes || percent > 0
}
