package clusterstate

import (
	"cmp"
	"slices"
)

// Charge is what a claim would take of one of a node's counters.
type Charge struct {
	// Counter is unique within the node. Its Name, such as memory or memory-slice-0, is not.
	Counter int
	Name    string
	// Value is the amount, and Left what the counter has now.
	Value, Left int64
}

// Charges lists what one more claim with these requests would take of a device, each in the order of the names.
// Every holder takes its own part of the consumable capacities. Only the first takes the shared counters.
func (u *Usage) Charges(d *Device, requests []Capacity) (own, shared []Charge) {
	charge := func(counter int, value int64) Charge {
		return Charge{Counter: counter, Name: u.set.names[counter], Value: value, Left: u.left[counter]}
	}
	for i := range d.capacities {
		own = append(own, charge(d.capacities[i].counter, d.capacities[i].consumedBy(requests)))
	}
	if !u.InUse(d) {
		shared = slices.Grow(shared, len(d.consumes))
		for _, c := range d.consumes {
			shared = append(shared, charge(c.counter, c.value))
		}
	}
	byName := func(a, b Charge) int { return cmp.Compare(a.Name, b.Name) }
	slices.SortFunc(own, byName)
	slices.SortFunc(shared, byName)
	return own, shared
}
