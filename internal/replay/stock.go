package replay

import (
	"math"
	"math/rand/v2"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// stockScheduler follows the default profile of kube-scheduler 1.37. It scores
// a rotating sample of the nodes that fit, by CPU and memory alone, and breaks
// ties at random. On the node, the first GPUs that fit are taken, as upstream's
// DRA allocator does.
type stockScheduler struct {
	nodes  []Node
	random *rand.Rand
	// start is where the next sample begins.
	start int
}

func newStockScheduler(nodes []Node, seed uint64) *stockScheduler {
	return &stockScheduler{nodes: nodes, random: newRandom(seed, tieStream)}
}

func (s *stockScheduler) chooseNode(nodes []*clusterstate.Node, r *request) int {
	best, bestScore, ties := unplaced, -1, 0
	wanted := sampleSize(len(s.nodes))
	for tried := 0; tried < len(s.nodes) && wanted > 0; tried++ {
		node := s.start
		s.start = (s.start + 1) % len(s.nodes)
		free := nodes[node].Free()
		if r.CPU > free.CPU || r.Memory > free.Memory || !r.allows(s.nodes[node].Model) ||
			firstFit(free, r).Len() < r.GPUs {
			continue
		}
		wanted--
		score := stockScore(&s.nodes[node], free, r)
		if score > bestScore {
			bestScore, ties = score, 0
		}
		if score == bestScore {
			ties++
			if s.random.IntN(ties) == 0 {
				best = node
			}
		}
	}
	return best
}

// sampleSize is the default of percentageOfNodesToScore.
func sampleSize(nodes int) int {
	return max(nodes*max(50-nodes/125, 5)/100, 100)
}

// stockScore adds the scores of NodeResourcesFit (LeastAllocated) and
// NodeResourcesBalancedAllocation.
func stockScore(n *Node, free *allocator.Node, r *request) int {
	if n.CPU == 0 || n.Memory == 0 {
		return 0
	}
	balance := func(cpu, memory int64) int {
		gap := math.Abs(float64(cpu)/float64(n.CPU) - float64(memory)/float64(n.Memory))
		return int((1 - gap/2) * 100)
	}
	cpu, memory := free.CPU-r.CPU, free.Memory-r.Memory
	leastAllocated := int(cpu*100/n.CPU+memory*100/n.Memory) / 2
	return leastAllocated + 50 + (50+balance(cpu, memory)-balance(free.CPU, free.Memory))/2
}

// firstFit returns the first GPUs that have the pod's share free. They are too few if the pod does not fit.
func firstFit(free *allocator.Node, r *request) allocator.Set {
	var gpus allocator.Set
	for i := 0; i < len(free.GPUs) && gpus.Len() < r.GPUs; i++ {
		if free.GPUs[i].Free >= r.Share {
			gpus |= allocator.SetOf(i)
		}
	}
	return gpus
}

// withGPUs returns the node once a pod has been allocated its share of the given GPUs.
func withGPUs(n *clusterstate.Node, pod *corev1.Pod, r *request, gpus allocator.Set) *clusterstate.Node {
	share := []clusterstate.Capacity{{Name: schema.CapacityMemory, Value: int64(r.Share)}}
	var claimed []clusterstate.ClaimedDevice
	for i := range gpus.All() {
		d := n.GPUs[i].Devices[0]
		claimed = append(claimed, clusterstate.ClaimedDevice{Device: d, Amount: d.AmountFor(share)})
	}
	return n.With(pod, r.resolved.Resources(), claimed)
}
