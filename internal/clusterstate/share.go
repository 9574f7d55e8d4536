package clusterstate

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// This file has the one rule for how much of a GPU a MIG device is.
//
// MIG cuts most GPUs into seven compute slices and eight memory slices, and either can run
// out first: seven 1g.10gb fill an H100, and so do four 1g.20gb. So a device counts as the
// larger of its two parts. Those sums come to between 0.89 and 1.11 for a GPU that has no
// room left, and its devices are then scaled so that they add up to 1.
const (
	usualComputeSlices = 7
	usualMemorySlices  = 8
)

// migProfile is what a profile's name says of its size.
type migProfile struct {
	// instanceSlices is the 3 of "3g.40gb". computeSlices is the same, or the 1 of "1c.3g.40gb".
	instanceSlices, computeSlices int
}

// parseProfile takes a name of another form for the smallest profile.
func parseProfile(name string) migProfile {
	leadingDigit := func(s string) int {
		if len(s) > 1 && s[0] >= '1' && s[0] <= '8' {
			return int(s[0] - '0')
		}
		return 1
	}
	p := migProfile{leadingDigit(name), leadingDigit(name)}
	if len(name) > 3 && strings.HasPrefix(name[1:], "c.") {
		p.instanceSlices = max(leadingDigit(name[3:]), p.computeSlices)
	}
	return p
}

// instanceShare is the part of a GPU that the profile's GPU instance is. It takes size of the
// GPU's memorySlices. Either may be 0 if it is not known.
func (p migProfile) instanceShare(size, memorySlices int) float64 {
	memorySlices = cmp.Or(memorySlices, usualMemorySlices)
	if size == 0 && p.instanceSlices == 3 {
		size = 4 // Every 3g profile has half of the memory.
	}
	compute := float64(p.instanceSlices) / float64(min(usualComputeSlices, memorySlices))
	return min(max(compute, float64(size)/float64(memorySlices)), 1)
}

// share is instanceShare, or a compute instance's part of that.
func (p migProfile) share(size, memorySlices int) float64 {
	return p.instanceShare(size, memorySlices) * float64(p.computeSlices) / float64(p.instanceSlices)
}

// nominalShare is the part of the GPU that a device is, before migScale.
func (g *GPU) nominalShare(d *Device) float64 {
	if !d.IsMIG() {
		return 1
	}
	return parseProfile(d.Profile).share(d.Placement.Size, g.memorySlices)
}

// NominalThousandths is the size by which a device is packed while it is yet to be allocated.
func (g *GPU) NominalThousandths(d *Device) int { return thousandths(g.nominalShare(d)) }

// migScale returns the factor that makes the MIG devices of a full GPU add up to 1.
func (g *GPU) migScale(existing []*Device) float64 {
	computeSlices := min(usualComputeSlices, cmp.Or(g.memorySlices, usualMemorySlices))
	sum, covered := 0.0, 0
	for i, d := range existing {
		at := d.Placement
		// The compute instances of one GPU instance have the same placement.
		if at == (gpu.Placement{}) {
			sum += g.nominalShare(d)
		} else if !slices.ContainsFunc(existing[:i], func(other *Device) bool { return other.Placement == at }) {
			sum += parseProfile(d.Profile).instanceShare(at.Size, g.memorySlices)
			// No instance can start at the eighth memory slice, which has no compute slice.
			covered += max(min(at.Start+at.Size, computeSlices)-at.Start, 0)
		}
	}
	if sum > 1 || covered >= computeSlices {
		return 1 / sum
	}
	return 1
}

func thousandths(share float64) int { return int(math.Round(share * allocator.Whole)) }

// Rounded cuts a share of a GPU, or a sum of them, to thousandths.
func Rounded(share float64) float64 { return float64(thousandths(share)) / allocator.Whole }
