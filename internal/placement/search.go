package placement

import (
	"slices"

	"github.com/gpupack/gpupack/internal/clusterstate"
)

// maxSearchSteps bounds the devices that one search tries. Kubernetes' own has no such bound, and decides.
const maxSearchSteps = 1024

// search tries the choices of devices in order, as Kubernetes' allocator does, and takes the first that works.
func (p *planner) search(steps []step) Reason {
	budget := maxSearchSteps
	switch {
	case p.searchSteps(steps, &budget):
		return Fits
	case budget <= 0 || slices.ContainsFunc(steps, mayUseOtherDevices):
		return NoPlacementFound
	}
	return ConstraintsUnsatisfiable
}

func mayUseOtherDevices(s step) bool {
	return slices.ContainsFunc(s, func(o option) bool { return o.mayUseOtherDevices() })
}

func (p *planner) searchSteps(steps []step, budget *int) bool {
	if len(steps) == 0 {
		return true
	}
	for i := range steps[0] {
		o := &steps[0][i]
		if p.searchDevices(o, slices.Concat(o.WholeGPUs, o.MIGDevices), o.needed(), steps[1:], budget) {
			return true
		}
	}
	return false
}

// searchDevices chooses an option's remaining devices among some candidates, and then the later steps'.
func (p *planner) searchDevices(o *option, candidates []*clusterstate.Device, needed int, later []step, budget *int) bool {
	if needed == 0 {
		return p.searchSteps(later, budget)
	}
	candidates = slices.DeleteFunc(slices.Clone(candidates), func(d *clusterstate.Device) bool { return !p.canUse(o, d) })
	for i := 0; i+needed <= len(candidates) && *budget > 0; i++ {
		*budget--
		trial := *p
		if trial.placeDevice(o, candidates[i]) && trial.searchDevices(o, candidates[i+1:], needed-1, later, budget) {
			*p = trial
			return true
		}
	}
	return false
}
