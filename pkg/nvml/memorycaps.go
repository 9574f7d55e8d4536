package nvml

import (
	"errors"
	"fmt"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

var errNoMemoryCaps = errors.New("the NVIDIA driver cannot cap a cgroup's GPU memory")

// HasMemoryCaps reports whether NVML is open and has the calls of [MemoryCaps]. A GPU may still refuse them.
func (c *Client) HasMemoryCaps() bool {
	s := c.session.Load()
	return s != nil && s.has.memoryCaps
}

// MemoryCaps limits the GPU memory of cgroups. Unlike a [Client] it waits for the driver as
// long as that takes, so it suits a short-lived process that its parent can kill.
type MemoryCaps struct{ lib gonvml.Interface }

// OpenMemoryCaps opens NVML, until Close.
func OpenMemoryCaps(backend Backend) (*MemoryCaps, error) {
	lib, err := backend.Open()
	if err != nil {
		return nil, fmt.Errorf("open NVML: %w", explain(err))
	}
	caps := &MemoryCaps{lib}
	if !findCapabilities(lib).memoryCaps {
		return nil, errors.Join(errNoMemoryCaps, caps.Close())
	}
	return caps, nil
}

// Close closes NVML. The caps stay until their cgroups are removed.
func (m *MemoryCaps) Close() error { return check("close NVML", m.lib.Shutdown()) }

// Set caps what the processes of a version 2 cgroup, given by its folder, can allocate on a GPU.
func (m *MemoryCaps) Set(uuid, cgroup string, bytes int64) error {
	device, err := m.find(uuid)
	if err != nil {
		return err
	}
	// A soft limit would stay on the cgroup's ancestors after it is gone.
	if err := check("set the cap", device.SetMemoryLimits_v1(cgroup, 0, uint64(bytes))); err != nil {
		return err
	}
	limits, code := device.GetMemoryLimits_v1(cgroup)
	if code == gonvml.SUCCESS && limits.HardLimit > uint64(bytes) {
		return fmt.Errorf("the cap was set to %d bytes, and reads back as %d", bytes, limits.HardLimit)
	}
	return check("read the cap back", code)
}

func (m *MemoryCaps) find(uuid string) (gonvml.Device, error) {
	device, code := m.lib.DeviceGetHandleByUUID(uuid)
	if code == gonvml.SUCCESS {
		return device, nil
	}
	// NVML refuses every lookup by UUID while any GPU is lost.
	count, _ := m.lib.DeviceGetCount()
	for index := range count {
		if device, code := m.lib.DeviceGetHandleByIndex(index); code == gonvml.SUCCESS {
			if found, _ := device.GetUUID(); found == uuid {
				return device, nil
			}
		}
	}
	return nil, check("find the GPU", code)
}
