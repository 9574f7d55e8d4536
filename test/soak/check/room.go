package check

import (
	"cmp"
	"slices"
)

// Room returns how many more pods with the given ask surely fit on a healthy
// node. It counts an idle GPU as one MIG device and a partly sliced GPU as none,
// so that it needs nothing of the allocator that it checks.
func (c *Checker) Room(l *Snapshot, ask Ask, dra bool) int {
	if dra && ask.Limit && ask.Profile != "" || !dra && !ask.Limit {
		return 0
	}
	holders := l.holders()
	kept := c.keptForInit(holders)
	var idleGPUs, idleInstances, shares int
	for index, gpu := range l.GPUs {
		users := slices.DeleteFunc(slices.Clone(holders), func(h holder) bool {
			return !slices.Contains(h.GPUs, index)
		})
		for id, instance := range gpu.Instances {
			if instance.Profile == ask.Profile &&
				!slices.ContainsFunc(users, func(h holder) bool { return h.instanceID == id }) {
				idleInstances++
			}
		}
		switch {
		case gpu.MIGEnabled:
			continue
		case len(users) == 0 && kept > 0:
			kept--
			continue
		case len(users) == 0:
			idleGPUs++
		}
		free, compute := gpu.MemoryBytes, 100
		for _, h := range users {
			free, compute = free-cmp.Or(h.shareBytes, gpu.MemoryBytes), compute-h.computePercent
		}
		switch {
		case ask.ShareBytes == 0:
		case ask.ComputePercent != 0:
			shares += min(int(max(free, 0)/ask.ShareBytes), max(compute, 0)/ask.ComputePercent)
		default:
			shares += int(max(free, 0) / ask.ShareBytes)
		}
	}
	switch {
	case ask.ShareBytes != 0:
		return shares
	case ask.Profile == "":
		return idleGPUs / max(ask.GPUs, ask.InitGPUs)
	case ask.Limit:
		return idleInstances
	default:
		return idleInstances + idleGPUs
	}
}

// keptForInit counts the GPUs that no container has, but that Kubernetes holds
// for a pod's ended init container until the pod ends.
func (c *Checker) keptForInit(holders []holder) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	kept := 0
	for _, h := range holders {
		if p := c.pods[h.Pod]; p != nil {
			kept += max(p.InitGPUs-len(h.GPUs), 0)
		}
	}
	return kept
}
