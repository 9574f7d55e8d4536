package prepare

import (
	"errors"
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

var (
	// ErrInUse refuses to release a claim whose containers may still be running.
	ErrInUse = errors.New("a pod that had the claim is still running, as after a forced deletion")

	errStandby = errors.New("the DRA driver no longer serves this node and prepares no new claims; " +
		"delete the pod to have it scheduled again")
)

// reserve checks a claim and adds it to the ledger in one step, so that of two
// concurrent claims that conflict only one gets through.
func (l *Ledger) reserve(allocated *resourceapi.ResourceClaim) (*Claim, error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	// The conditions may have changed while the call waited for a GPU.
	if _, known := l.claims[allocated.UID]; l.conditions.Standby && !known {
		return nil, errStandby
	}
	inventory := l.inventoryLocked()
	claim, err := l.resolve(allocated, inventory)
	if err != nil {
		return nil, err
	}
	if err := checkHealth(claim, allocated, l.conditions.Faults); err != nil {
		return nil, err
	}
	if err := l.checkConflictsLocked(claim, inventory.Machine); err != nil {
		return nil, err
	}
	if err := checkNoInstanceRemains(claim, l.mig.state.unneeded(l.neededMarkersLocked())); err != nil {
		return nil, err
	}
	l.claims[claim.UID] = entry{claim, preparing}
	return claim, nil
}

// resolve validates a claim's allocation and config, and returns its checkpoint.
func (l *Ledger) resolve(allocated *resourceapi.ResourceClaim, inventory catalog.Inventory) (*Claim, error) {
	claim := l.newClaim(allocated)
	for _, r := range ourResults(allocated) {
		device := l.find(inventory, r)
		if device == nil {
			return nil, fmt.Errorf("request %q: node %s does not offer device %s of pool %s",
				r.Request, l.opts.Pool, r.Device, r.Pool)
		}
		config, err := configFor(allocated.Status.Allocation.Devices.Config, r.Request, device.Kind)
		if err != nil {
			return nil, err
		}
		grant := grantOf(allocated, r, device, config, inventory.Mode)
		if grant.ShareID != "" && !grant.Admin && grant.MemoryBytes <= 0 && !inventory.Mode.DividesEqually() {
			return nil, fmt.Errorf("request %q: capacity.requests.memory: only admin access may ask for no memory",
				r.Request)
		}
		if err := grant.decideCap(l.conditions.Caps, device.GPU); err != nil {
			return nil, fmt.Errorf("device %s: %w; the kubelet will try again", grant.Device, err)
		}
		claim.Grants = append(claim.Grants, grant)
	}
	if len(claim.Grants) == 0 {
		return nil, fmt.Errorf("the claim has no device of driver %s", schema.DriverName)
	}
	return claim, claim.planSharing(inventory.Machine, l.opts.MPS)
}

func (l *Ledger) newClaim(allocated *resourceapi.ResourceClaim) *Claim {
	claim := &Claim{Ref: refOf(allocated), BootID: l.opts.BootID}
	for _, consumer := range allocated.Status.ReservedFor {
		if consumer.APIGroup == "" && consumer.Resource == "pods" {
			claim.Pods = append(claim.Pods, Ref{Namespace: allocated.Namespace, Name: consumer.Name, UID: consumer.UID})
		}
	}
	return claim
}

func (l *Ledger) find(inventory catalog.Inventory, r result) *catalog.Device {
	if r.Pool != l.opts.Pool {
		return nil
	}
	return inventory.Find(r.Device)
}

func grantOf(
	allocated *resourceapi.ResourceClaim, r result, device *catalog.Device, config *Config, mode catalog.ShareMode,
) Grant {
	grant := Grant{
		Request:     r.Request,
		Device:      r.Device,
		Kind:        device.Kind,
		GPU:         device.GPU.UUID,
		Admin:       ptr.Deref(r.AdminAccess, false),
		ShareID:     ptr.Deref(r.ShareID, ""),
		MemoryBytes: device.MemoryBytes(),
		ProfileID:   device.MIG.ProfileID,
		Start:       device.MIG.Placement.Start,
		Size:        device.MIG.Placement.Size,
		FixedUUID:   device.MIG.UUID,
		Config:      config,
	}
	if grant.ShareID != "" {
		grant.readShare(allocated, r, device.GPU, mode)
	}
	return grant
}

func sameAllocation(grant Grant, r result) bool {
	return grant.Request == r.Request && grant.Device == r.Device && grant.ShareID == ptr.Deref(r.ShareID, "")
}

// checkHealth refuses a device that became unhealthy after it was allocated, unless
// the claim tolerates its taint or has admin access.
func checkHealth(claim *Claim, allocated *resourceapi.ResourceClaim, faults health.Faults) error {
	for i, r := range ourResults(allocated) {
		grant := &claim.Grants[i]
		fault := grant.Fault(faults)
		if fault == nil || grant.Admin {
			continue
		}
		tolerates := func(t resourceapi.DeviceToleration) bool {
			return resourceclaim.ToleratesTaint(t, schema.FaultTaint(fault.Reason, fault.XID))
		}
		if !slices.ContainsFunc(r.Tolerations, tolerates) {
			return fmt.Errorf("device %s is unhealthy: %s", grant.Device, fault.Message)
		}
	}
	return nil
}

// checkUnusedLocked must pass before a prepared claim is released. An Unprepare is not
// proof enough: the kubelet unprepares the claims of force-deleted pods even while they run.
func (l *Ledger) checkUnusedLocked(ref Ref) error {
	var reservedFor []types.UID
	if claim := l.claims[ref.UID].Claim; claim != nil {
		if !l.ofThisBoot(claim) {
			return nil
		}
		for _, pod := range claim.Pods {
			reservedFor = append(reservedFor, pod.UID)
		}
	}
	name := types.NamespacedName{Namespace: ref.Namespace, Name: ref.Name}
	if l.nameIsReusedLocked(ref) {
		name = types.NamespacedName{} // Pods that use this name may mean the other claim.
	}
	if l.opts.InUse(name, reservedFor) {
		return ErrInUse
	}
	return nil
}

// nameIsReusedLocked reports whether the ledger has another claim of the same name.
func (l *Ledger) nameIsReusedLocked(ref Ref) bool {
	for _, other := range l.claims {
		if other.UID != ref.UID && other.withoutUID() == ref.withoutUID() {
			return true
		}
	}
	return false
}

// checkConflictsLocked is the last guard against a device being given out twice: after
// a forced deletion, by two schedulers, or by one that miscounts shares.
//
// The error goes to the claim's owner, so it does not name the other claim.
func (l *Ledger) checkConflictsLocked(claim *Claim, machine *gpu.Machine) error {
	var held []*Grant
	for _, other := range l.claims {
		for i := range other.Grants {
			if l.ofThisBoot(other.Claim) && !other.Grants[i].Admin {
				held = append(held, &other.Grants[i])
			}
		}
	}
	for i := range claim.Grants {
		grant := &claim.Grants[i]
		if grant.Admin {
			continue
		}
		parent, _ := machine.Find(grant.GPU)
		if err := grant.fitsBeside(held, &parent); err != nil {
			return fmt.Errorf("device %s: %w; the kubelet will try again", grant.Device, err)
		}
		held = append(held, grant)
	}
	return nil
}

func (g *Grant) fitsBeside(held []*Grant, parent *gpu.GPU) error {
	// Shares that were allocated while the reserved memory was offered too must still be prepared after a reboot.
	memory, compute := schema.InShareSteps(parent.MemoryBytes), schema.WholeCompute
	for _, other := range held {
		switch {
		case other.GPU != g.GPU:
		case g.IsShare(parent) && other.IsShare(parent):
			memory, compute = memory-other.MemoryBytes, compute-other.ComputePercent
		case g.Device == other.Device:
			return errors.New("it is in use by another claim, and one of the two is exclusive")
		case g.overlaps(other):
			return fmt.Errorf("it overlaps %s, which is in use", other.Device)
		}
	}
	switch {
	case g.ShareID == "":
	case g.MemoryBytes > memory:
		return fmt.Errorf("a share of %s is more than the %s that other claims leave",
			resource.NewQuantity(g.MemoryBytes, resource.BinarySI),
			resource.NewQuantity(max(memory, 0), resource.BinarySI))
	case g.ComputePercent > compute:
		return fmt.Errorf("its share of the compute is more than the %d%% that other claims leave", max(compute, 0))
	}
	return nil
}

// overlaps compares two devices of one GPU.
func (g *Grant) overlaps(other *Grant) bool {
	switch {
	case g.Kind == catalog.WholeGPU || other.Kind == catalog.WholeGPU:
		return true
	case g.Kind == catalog.FixedMIG && other.Kind == catalog.FixedMIG:
		// Compute instances of one GPU instance have the same placement.
		return g.FixedUUID == other.FixedUUID
	}
	return g.placement().Overlaps(other.placement())
}
