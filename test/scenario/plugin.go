package scenario

import (
	"slices"
	"strings"

	"github.com/gpupack/gpupack/test/lab"
)

// crossedPairs is a machine on which neighbouring indexes are the wrong choice.
const crossedPairs = `model: A100-80GB
topology: |2
        GPU0  GPU1  GPU2  GPU3
  GPU0  X     PIX   NV12  PHB
  GPU1  PIX   X     PHB   NV12
  GPU2  NV12  PHB   X     PIX
  GPU3  PHB   NV12  PIX   X
`

func linkedPair() Case {
	return Case{
		Name:  "LinkedPair",
		Title: "A pod that asks for 2 GPUs gets an NVLink pair: here 0-2 or 1-3",
		Need:  lab.Need{Plugin: 1, Machine: crossedPairs},
		Run: func(e *lab.Env) {
			got := start(e, e.Example("two-gpus.yaml")...)
			pair, none := got[0], got[1]
			if !slices.Equal(pair.GPUs, []int{0, 2}) && !slices.Equal(pair.GPUs, []int{1, 3}) {
				e.T.Errorf("%s has GPUs %v, want 0 and 2, or 1 and 3", pair.Pod, pair.GPUs)
			}
			if len(none.Devices) > 0 {
				e.T.Errorf("%s has %v, want no device", none.Pod, none.Devices)
			}
		},
	}
}

const slicedMachine = `model: H100-80GB
count: 2
gpus:
- index: 1
  mig: [3g.40gb, 2g.20gb, 1g.10gb]
`

func migSlice() Case {
	return Case{
		Name:  "MIGSlice",
		Title: "A pod gets one MIG slice by its resource name: here the 2g.20gb of GPU 1",
		Need:  lab.Need{Plugin: 1, Machine: slicedMachine},
		Run: func(e *lab.Env) {
			c := start(e, e.Example("mig-slice.yaml")...)[0]
			if !slices.Equal(c.GPUs, []int{1}) {
				e.T.Errorf("%s has GPUs %v, want only the slice's parent, 1", c.Pod, c.GPUs)
			}
			// A MIG device needs two capability nodes: one for its GPU instance and one for its compute instance.
			capabilities := slices.DeleteFunc(slices.Clone(c.Devices), func(device string) bool {
				return !strings.HasPrefix(device, "/dev/nvidia-caps/")
			})
			if len(capabilities) != 2 {
				e.T.Errorf("%s has capabilities %v, want the two of one slice", c.Pod, capabilities)
			}
		},
	}
}
