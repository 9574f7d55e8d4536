package dra

import (
	"context"
	"maps"
	"sync"
	"time"

	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/dra/prepare"
	"github.com/gpupack/gpupack/internal/node/health"
)

// healthRepeat is how often unchanged health is reported. It is well within the
// 30 seconds after which the kubelet calls a device's health unknown.
const healthRepeat = 10 * time.Second

type healthByDevice map[string]kubeletplugin.DeviceHealth

// deviceHealth covers the prepared devices, which are those that the kubelet
// shows in pods' status. That includes any that are no longer published.
func deviceHealth(pool string, snapshot prepare.Snapshot, faults health.Faults) healthByDevice {
	devices := healthByDevice{}
	for _, claim := range snapshot.Claims {
		for i := range claim.Grants {
			grant := &claim.Grants[i]
			device := kubeletplugin.DeviceHealth{
				PoolName: pool, DeviceName: grant.Device, Health: kubeletplugin.HealthStatusHealthy,
			}
			switch fault := grant.Fault(faults); {
			case snapshot.Machine == nil, fault != nil && fault.Reason == v1alpha1.FaultDriverUnavailable:
				device.Health = kubeletplugin.HealthStatusUnknown
			case fault != nil && fault.Reason != v1alpha1.FaultCordoned: // A cordon spares running pods.
				device.Health, device.Message = kubeletplugin.HealthStatusUnhealthy, fault.Message
			case grant.Kind != catalog.WholeGPU && uuidOf(grant, snapshot) == "":
				device.Health, device.Message = kubeletplugin.HealthStatusUnhealthy, "The MIG instance no longer exists"
			}
			devices[grant.Device] = device
		}
	}
	return devices
}

// healthFeed passes health on to the kubelet's watches. Only set triggers a
// report, so health decays to unknown if the agent's loop hangs.
type healthFeed struct {
	clock clock.PassiveClock

	mutex   sync.Mutex
	devices healthByDevice
	updated time.Time
	// stale is closed when there is a newer report.
	stale chan struct{}
}

func newHealthFeed(clock clock.PassiveClock) *healthFeed {
	return &healthFeed{clock: clock, stale: make(chan struct{})}
}

func (f *healthFeed) set(devices healthByDevice) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if maps.Equal(devices, f.devices) && f.clock.Since(f.updated) < healthRepeat {
		return
	}
	f.devices, f.updated = devices, f.clock.Now()
	close(f.stale)
	f.stale = make(chan struct{})
}

func (f *healthFeed) latest() (report kubeletplugin.DeviceHealthReport, stale <-chan struct{}) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	for _, device := range f.devices {
		device.LastUpdated = f.updated
		report.Devices = append(report.Devices, device)
	}
	return report, f.stale
}

func (f *healthFeed) watch(ctx context.Context, reports chan<- kubeletplugin.DeviceHealthReport) {
	for {
		report, stale := f.latest()
		select {
		case reports <- report:
		case <-ctx.Done():
			return
		}
		select {
		case <-stale:
		case <-ctx.Done():
			return
		}
	}
}
