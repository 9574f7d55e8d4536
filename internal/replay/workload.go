package replay

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
)

// The random streams of one seed.
const (
	workloadStream = iota
	tieStream
	movableStream
)

func newRandom(seed, stream uint64) *rand.Rand {
	return rand.New(rand.NewPCG(seed, stream))
}

// workload returns the pods that the protocol offers for one seed, in order.
func workload(nodes []Node, pods []*request, seed uint64) ([]*request, error) {
	demand, target := totalDemand(pods), capacity(nodes)*protocolDemand/100
	if demand == 0 {
		return nil, errors.New("no pod asks for a GPU")
	}
	random := newRandom(seed, workloadStream)
	list := slices.Clone(pods)
	random.Shuffle(len(list), func(i, j int) { list[i], list[j] = list[j], list[i] })
	// After a shuffle, the last pod is a random one.
	for demand-list[len(list)-1].demand() >= max(target, 1) {
		demand -= list[len(list)-1].demand()
		list = list[:len(list)-1]
	}
	for demand < target {
		if len(list) == maxPods {
			return nil, fmt.Errorf("filling these nodes takes more than the limit of %d pods", maxPods)
		}
		pod := pods[random.IntN(len(pods))]
		list, demand = append(list, pod), demand+pod.demand()
	}
	return slices.Clone(list), nil
}
