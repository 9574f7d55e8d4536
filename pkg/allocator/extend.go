package allocator

// Extend returns size GPUs as the device plugin would choose them for a container that must
// reuse those of held before it takes any that are free.
func (w *Wiring) Extend(free, held Set, size int, last LastResort) Set {
	switch {
	case held == 0 && free&last.GPUs == 0:
		return w.Best(free, size)
	case held.Len() >= size:
		return w.Best(held, size)
	}
	wholeGPUs := func(gpus Set) []Device {
		devices := make([]Device, 0, gpus.Len())
		for i := range gpus.All() {
			devices = append(devices, Device{GPU: i, Instance: WholeGPU})
		}
		return devices
	}
	return GPUsOf(w.Prefer(Preference{
		Available: wholeGPUs(free | held), MustInclude: wholeGPUs(held), Size: size, LastResort: last,
	}))
}
