// Package catalog decides which DRA devices a machine has, and lays them out
// as ResourceSlices. It is pure: the same machine always gives the same names
// in the same order, so what was published can be looked up again at Prepare.
package catalog

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// Kind is the kind of a Device.
type Kind string

// The kinds. Checkpoints store these values.
const (
	// WholeGPU is a GPU outside MIG mode, taken by one claim or shared by memory.
	WholeGPU Kind = "gpu"
	// FixedMIG is a MIG device that someone else made.
	FixedMIG Kind = "fixed-mig"
	// OnDemandMIG is a MIG device that exists only while a claim holds it.
	OnDemandMIG Kind = "on-demand-mig"
)

// Device is something that a claim can be allocated.
type Device struct {
	Name string
	Kind Kind
	GPU  *gpu.GPU
	// MIG is zero for a whole GPU. An on-demand device has only a profile, a
	// placement and resources.
	MIG gpu.MIGInstance
}

// MemoryBytes is how much memory a claim that has the device to itself gets.
func (d *Device) MemoryBytes() int64 {
	if d.Kind == WholeGPU {
		return schema.InShareSteps(d.GPU.MemoryBytes)
	}
	return d.MIG.Resources.MemoryBytes
}

// Fault returns why the device must not be handed out, or nil.
func (d *Device) Fault(faults health.Faults) *health.Fault {
	if d.Kind == WholeGPU {
		return faults.OfGPU(d.GPU.UUID)
	}
	return faults.OfSlices(d.GPU.UUID, d.MIG.Placement)
}

// Inventory is the hardware from which devices are published.
type Inventory struct {
	// Machine lists only the MIG instances that the driver did not make. It is
	// nil while the hardware is unknown.
	Machine *gpu.Machine
	// Hidden has the indexes of the GPUs that are kept from Kubernetes.
	Hidden allocator.Set
	// LastResort has the indexes of the GPUs that are listed after the others.
	LastResort allocator.Set
	// OnDemand adds the MIG devices that the GPUs could make.
	OnDemand bool
	Mode     ShareMode
	// Closed has the UUIDs of the GPUs that take no claim until those of an earlier Mode have ended,
	// with the equal shares that those hold.
	Closed map[string]int
	// Enforcement has each GPU's level, by UUID.
	Enforcement map[string]v1alpha1.Enforcement
}

// Devices lists the inventory GPU by GPU, in the order in which a scheduler
// that takes the first fit should try them.
func (inv Inventory) Devices() []Device {
	var first, last []Device
	for _, g := range inv.offeredGPUs() {
		if devices := devicesOf(g, inv.OnDemand && g.MIG.Capable); inv.LastResort.Has(g.Index) {
			last = append(last, devices...)
		} else {
			first = append(first, devices...)
		}
	}
	return append(first, last...)
}

func (inv Inventory) offeredGPUs() []*gpu.GPU {
	if inv.Machine == nil {
		return nil
	}
	var gpus []*gpu.GPU
	for i := range inv.Machine.GPUs {
		g := &inv.Machine.GPUs[i]
		// For a GPU that was lost before it was read, the health record may give the
		// UUID but not the minor. Its devices would get another GPU's names.
		unread := g.UUID == "" || g.Lost && g.Architecture == "" && g.MemoryBytes == 0
		if !unread && !inv.Hidden.Has(i) {
			gpus = append(gpus, g)
		}
	}
	return gpus
}

// GPUOf returns the GPU that a device name belongs to, or nil. The device itself need not exist.
func (inv Inventory) GPUOf(name string) *gpu.GPU {
	for _, g := range inv.offeredGPUs() {
		if strings.HasPrefix(name+"-", fmt.Sprintf("gpu-%d-", g.Minor)) {
			return g
		}
	}
	return nil
}

// Find returns the named device, or nil.
func (inv Inventory) Find(name string) *Device {
	g := inv.GPUOf(name)
	if g == nil {
		return nil
	}
	devices := devicesOf(g, inv.OnDemand && g.MIG.Capable)
	if i := slices.IndexFunc(devices, func(d Device) bool { return d.Name == name }); i >= 0 {
		return &devices[i]
	}
	return nil
}

func devicesOf(g *gpu.GPU, onDemand bool) []Device {
	switchable := onDemand && !g.MIG.ModeChangeNeedsReset
	var devices []Device
	if !g.MIG.Enabled || switchable && len(g.MIG.Instances) == 0 {
		devices = append(devices, Device{Name: fmt.Sprintf("gpu-%d", g.Minor), Kind: WholeGPU, GPU: g})
	}
	for _, instance := range g.MIG.Instances {
		devices = append(devices, migDevice(g, FixedMIG, instance))
	}
	if switchable || onDemand && g.MIG.Enabled {
		devices = append(devices, onDemandDevices(g)...)
	}
	return devices
}

// onDemandDevices lists what fits beside the fixed instances: small profiles
// first, so that a claim for "any slice" wastes least, and each profile's
// placements by how little they take from the larger profiles.
func onDemandDevices(g *gpu.GPU) []Device {
	var used []gpu.Placement
	for _, instance := range g.MIG.Instances {
		used = append(used, instance.Placement)
	}
	profiles := slices.Clone(g.MIG.Profiles)
	slices.SortStableFunc(profiles, func(a, b gpu.MIGProfile) int {
		return cmp.Or(
			cmp.Compare(a.ComputeSlices, b.ComputeSlices),
			cmp.Compare(a.Resources.MemoryBytes, b.Resources.MemoryBytes),
			cmp.Compare(a.Name, b.Name),
		)
	})

	left := countersLeft(g)
	var devices []Device
	for _, profile := range profiles {
		costs := map[gpu.Placement]int64{}
		first := len(devices)
		for _, at := range profile.Placements {
			instance := gpu.MIGInstance{
				Profile: profile.Name, ProfileID: profile.ID, Placement: at, Resources: profile.Resources,
			}
			cost, free := allocator.MIGCost(profiles, used, at)
			if free && left.covers(countersOfInstance(g, &instance)) {
				costs[at] = cost
				devices = append(devices, migDevice(g, OnDemandMIG, instance))
			}
		}
		slices.SortStableFunc(devices[first:], func(a, b Device) int {
			return cmp.Compare(costs[a.MIG.Placement], costs[b.MIG.Placement])
		})
	}
	return devices
}

var profileInName = strings.NewReplacer(".", "", "+", "-", ",", "-")

// migDevice names a device as NVIDIA's driver does.
func migDevice(g *gpu.GPU, kind Kind, instance gpu.MIGInstance) Device {
	profile := profileInName.Replace(strings.ToLower(instance.Profile))
	name := fmt.Sprintf("gpu-%d-mig-%s-%d-%d", g.Minor, profile, instance.ProfileID, instance.Placement.Start)
	if instance.ComputeInstanceSlices < instance.GPUInstanceSlices {
		// The compute instances of one GPU instance have the same placement.
		name += fmt.Sprintf("-ci%d", instance.ComputeInstanceID)
	}
	return Device{Name: name, Kind: kind, GPU: g, MIG: instance}
}
