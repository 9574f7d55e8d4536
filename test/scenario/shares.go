package scenario

import (
	"slices"

	"github.com/gpupack/gpupack/test/lab"
)

func memoryShares() Case {
	return Case{
		Name:  "MemoryShares",
		Title: "Two 30Gi claims share one 80GB GPU, and a third gets another",
		Need:  lab.Need{DRA: 1},
		Run: func(e *lab.Env) {
			got := start(e, e.Example("memory-shares.yaml")...)
			for _, c := range got {
				wantGPUs(e, c, 1)
			}
			first, second, third := got[0], got[1], got[2]
			if !slices.Equal(first.GPUs, second.GPUs) || slices.Equal(first.GPUs, third.GPUs) {
				e.T.Errorf("GPUs are %v, %v and %v, want only the first two the same",
					first.GPUs, second.GPUs, third.GPUs)
			}

			e.DeletePods(first.Pod)
			e.T.Logf("After deleting %s:", first.Pod)
			for _, before := range got[1:] {
				if after := show(e, before.Pod); after.ID != before.ID || !slices.Equal(after.Devices, before.Devices) {
					e.T.Errorf("%s was disturbed: it was %+v and is %+v", before.Pod, before, after)
				}
			}
		},
	}
}
