package allocator

import (
	"fmt"
	"math"
)

// Policy is a rule for choosing among nodes. Any value but the three below
// acts as BestFit.
type Policy string

const (
	// BestFit takes the tightest device, then the node with the least GPU left.
	BestFit Policy = "best-fit"
	// Lookahead takes the place that strands the least GPU, given a Forecast.
	Lookahead Policy = "lookahead"
	// Spread takes the emptiest node and device.
	Spread Policy = "spread"
)

// ParsePolicy reads a policy's name. Its error lists the valid ones.
func ParsePolicy(name string) (Policy, error) {
	switch p := Policy(name); p {
	case BestFit, Lookahead, Spread:
		return p, nil
	}
	return "", fmt.Errorf("unknown policy %q: want %s, %s or %s", name, BestFit, Lookahead, Spread)
}

// Placement is what a request would get on a node.
type Placement struct {
	// GPUs holds those of all containers.
	GPUs Set
	Cost Cost
}

// Place says which GPUs a request would get on a node, and at what cost, if it
// fits. Only Lookahead reads the forecast, and without one it acts as BestFit.
//
// Whole GPUs are those that Wiring.Extend picks, whatever the policy, since that
// is what the node's agent does. Under BestFit and Lookahead, a set that is as well
// linked as its machine's best costs less than any set that is not. Under
// every policy, each GPU that is a last resort outweighs all of that.
//
// Place changes nothing and depends on its arguments alone, so it may be called
// concurrently and its result cached.
func (p Policy) Place(n *Node, r *Request, f *Forecast) (placement Placement, fits bool) {
	if r.CPU > max(n.CPU, 0) || r.Memory > max(n.Memory, 0) {
		return Placement{}, false
	}
	eligible := n.eligible(r)
	slotsLeft, hasSlots := n.slotsLeft(r)
	if !hasSlots || eligible.Len() < r.gpuCount() {
		return Placement{}, false
	}
	c := p.chooseGPUs(n, r, eligible)

	var cost Cost
	switch {
	case p == Spread:
		cost = spreadCost(n, r, c.gpus, slotsLeft)
	case p == Lookahead && f != nil:
		c.gpus = f.chooseShared(n, r, n.withoutLastResort(eligible), c.gpus)
		cost = lookaheadCost(n, r, c.gpus, slotsLeft, f)
	default:
		cost = bestFitCost(n, r, c.gpus, slotsLeft)
	}
	if p != Spread {
		cost.linkShortfall = int8(math.Ceil((1 - c.linkRatio) * 100))
	}
	cost.placed, cost.noNVLink = true, !c.nvlinked
	cost.lastResorts = n.LastResortCost(c.gpus).lastResorts
	return Placement{GPUs: c.gpus, Cost: cost}, true
}

// leftOn sums what the request leaves free on its GPUs.
func (n *Node) leftOn(r *Request, gpus Set) int {
	left := 0
	for i := range gpus.All() {
		left += n.GPUs[i].Free - r.shareOn(n.GPUs[i].MemoryBytes)
	}
	return left
}

// slotsLeft sums the share that stays free in the slots that the request takes from.
func (n *Node) slotsLeft(r *Request) (left int, ok bool) {
	for _, want := range r.Slots {
		if want.Count <= 0 {
			continue
		}
		have := n.slots(want.Name)
		if have == nil || have.Count < want.Count {
			return 0, false
		}
		// A slot of unknown size still counts, so that the node with fewer left is the tighter.
		left += (have.Count - want.Count) * max(have.Share, 1)
	}
	return left, true
}

// choice has the GPUs of all containers. Its links are those of the container with the worst.
type choice struct {
	gpus      Set
	linkRatio float64
	nvlinked  bool
}

func (p Policy) chooseGPUs(n *Node, r *Request, eligible Set) choice {
	c := choice{linkRatio: 1, nvlinked: true}
	for _, count := range r.GPUs {
		var set Set
		if r.wantsShare() {
			set = p.chooseShared(n, r, eligible, count)
		} else {
			set = n.Wiring.Extend(eligible, 0, count, LastResort{GPUs: n.LastResort})
		}
		eligible &^= set
		c.gpus |= set
		if count > 1 {
			c.linkRatio = min(c.linkRatio, n.Wiring.linkRatio(set))
			c.nvlinked = c.nvlinked && n.Wiring.NVLinked(set)
		}
	}
	return c
}

// chooseShared takes the fullest GPUs, or under Spread the emptiest. Among
// equally full ones, it takes the best linked.
func (p Policy) chooseShared(n *Node, r *Request, eligible Set, count int) Set {
	var chosen Set
	for chosen.Len() < count {
		var tied Set
		best := math.MaxInt
		for i := range n.withoutLastResort(eligible &^ chosen).All() {
			left := n.leftOn(r, SetOf(i))
			if p == Spread {
				left = -left
			}
			if left < best {
				tied, best = 0, left
			}
			if left == best {
				tied |= SetOf(i)
			}
		}
		chosen |= n.Wiring.Best(tied, count-chosen.Len())
	}
	return chosen
}
