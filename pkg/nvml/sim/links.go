package sim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

// linkLockFileName holds the nanoseconds for which the link lock has been held.
const linkLockFileName = "simulated-link-lock"

// LinkLockHeld returns for how long a simulator with the given state directory
// has held the lock on all GPUs, which on hardware makes every tenant wait. It
// is for one process to measure another.
func LinkLockHeld(stateDir string) (time.Duration, error) {
	var held time.Duration
	content, err := os.ReadFile(filepath.Join(stateDir, linkLockFileName))
	if err == nil {
		_, err = binary.Decode(content, binary.BigEndian, &held)
	}
	if err != nil {
		return 0, fmt.Errorf("read the time of the link lock: %w", err)
	}
	return held, nil
}

func (s *simulator) countLinkLock(held time.Duration) {
	s.linkLockHeld += held
	if s.store.dir == "" {
		return
	}
	// Written in place, so that a reader never finds the file empty.
	file, err := os.OpenFile(filepath.Join(s.store.dir, linkLockFileName), os.O_WRONLY|os.O_CREATE, 0o600)
	if err == nil {
		// Only measurements read the file.
		_ = errors.Join(binary.Write(file, binary.BigEndian, s.linkLockHeld), file.Close())
	}
}

// awaitLinkLock waits for the link call that is running. It is called with the
// simulator's lock held.
func (s *simulator) awaitLinkLock() {
	s.mu.Unlock()
	s.linkLock.RLock()
	s.mu.Lock()
	s.linkLock.RUnlock()
}

// askLink answers a call about one NVLink, given the slot at its far end. As in
// the driver, the call needs every GPU: it waits while any hangs, and then keeps
// all other calls waiting.
func askLink[T any](d device, link int, answer func(v view, peer int) (T, gonvml.Return)) (T, gonvml.Return) {
	return ask(d, func(v view) (none T, code gonvml.Return) {
		if len(v.links) == 0 || v.lacks(noNVLink) {
			return none, gonvml.ERROR_NOT_SUPPORTED
		}
		if code := d.lib.holdAllGPUs(); code != gonvml.SUCCESS {
			return none, code
		}
		v = d.view(d.lib.sim.state)
		switch {
		case v.state.Enabled:
			return none, gonvml.ERROR_NOT_SUPPORTED
		case link < 0 || link >= len(v.links):
			return none, gonvml.ERROR_INVALID_ARGUMENT
		}
		return answer(v, v.links[link])
	})
}

// holdAllGPUs simulates a link call's latency under the lock on all GPUs. The caller holds the simulator's lock.
func (l *library) holdAllGPUs() gonvml.Return {
	s := l.sim
	anyHangs := func(m *machine) bool { return slices.ContainsFunc(m.slots(), m.hangs) }
	if code := l.waitWhile(anyHangs); code != gonvml.SUCCESS {
		return code
	}
	s.mu.Unlock()
	s.linkLock.Lock()
	defer s.linkLock.Unlock()
	start := time.Now()
	s.mu.Lock()
	l.delay(func(m *machine) time.Duration { return m.latency.link })
	s.countLinkLock(time.Since(start))
	return l.status()
}

func (d device) GetNvLinkState(link int) (gonvml.EnableState, gonvml.Return) {
	return askLink(d, link, func(v view, peer int) (gonvml.EnableState, gonvml.Return) {
		m := v.machine
		dead := slices.Contains(v.DeadLinks, whole(link))
		if peer == toSwitch {
			// Before Hopper, it is the fabric manager that trains these links.
			dead = dead || m.fabric != "" && !v.model.reportsFabric()
		} else {
			// The links between two GPUs are in the same order at both ends.
			other := &m.cards[peer]
			far := slices.Index(other.links, d.slot) + link - slices.Index(v.links, peer)
			dead = dead || other.removed || slices.Contains(m.conditions[peer].DeadLinks, whole(far)) ||
				d.lib.sim.state.GPUs[other.uuid].Enabled
		}
		return enableState(!dead), gonvml.SUCCESS
	})
}

func (d device) GetNvLinkRemoteDeviceType(link int) (gonvml.IntNvLinkDeviceType, gonvml.Return) {
	return askLink(d, link, func(_ view, peer int) (gonvml.IntNvLinkDeviceType, gonvml.Return) {
		if peer == toSwitch {
			return gonvml.NVLINK_DEVICE_TYPE_SWITCH, gonvml.SUCCESS
		}
		return gonvml.NVLINK_DEVICE_TYPE_GPU, gonvml.SUCCESS
	})
}

func (d device) GetNvLinkRemotePciInfo(link int) (gonvml.PciInfo, gonvml.Return) {
	return askLink(d, link, func(v view, peer int) (gonvml.PciInfo, gonvml.Return) {
		if peer == toSwitch {
			return gonvml.PciInfo{}, gonvml.ERROR_NOT_SUPPORTED
		}
		return v.machine.cards[peer].pciInfo()
	})
}
