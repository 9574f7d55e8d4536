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
	"github.com/gpupack/gpupack/internal/schema"
)

// plan checks a claim's allocation and config, and says what it would hold.
func (l *Ledger) plan(allocated *resourceapi.ResourceClaim) (*Claim, error) {
	claim := l.newClaim(allocated)
	inventory := l.inventory()
	for _, r := range ourResults(allocated) {
		device := l.find(inventory, r)
		if device == nil {
			return nil, fmt.Errorf("request %q: node %s does not offer device %s of pool %s", r.Request, l.opts.Pool, r.Device, r.Pool)
		}
		if err := checkConfig(allocated.Status.Allocation.Devices.Config, r.Request, device.Kind); err != nil {
			return nil, err
		}
		grant := grantOf(r, device)
		if grant.ShareID != "" && !grant.Admin && grant.MemoryBytes <= 0 {
			return nil, fmt.Errorf("request %q: capacity.requests.memory: only admin access may ask for no memory", r.Request)
		}
		claim.Grants = append(claim.Grants, grant)
	}
	if len(claim.Grants) == 0 {
		return nil, fmt.Errorf("the claim has no device of driver %s", schema.DriverName)
	}
	return claim, nil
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

func grantOf(r result, device *catalog.Device) Grant {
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
	}
	if share, ok := r.ConsumedCapacity[schema.CapacityMemory]; ok && grant.ShareID != "" {
		// The cap keeps an absurd amount too large, and sums of them exact.
		const absurd = 1 << 50
		grant.MemoryBytes = absurd
		if share.CmpInt64(absurd) < 0 {
			grant.MemoryBytes = share.Value()
		}
	}
	return grant
}

func sameAllocation(grant Grant, r result) bool {
	return grant.Request == r.Request && grant.Device == r.Device && grant.ShareID == ptr.Deref(r.ShareID, "")
}

// checkHealth refuses a device that fell sick after it was allocated, unless
// the claim would have been given it anyway.
func (l *Ledger) checkHealth(claim *Claim, allocated *resourceapi.ResourceClaim) error {
	for i, r := range ourResults(allocated) {
		grant := &claim.Grants[i]
		fault := grant.Fault(l.conditions.Faults)
		if fault == nil || grant.Admin {
			continue
		}
		tolerates := func(t resourceapi.DeviceToleration) bool {
			return resourceclaim.ToleratesTaint(t, schema.FaultTaint(fault.Reason, fault.XID))
		}
		if !slices.ContainsFunc(r.Tolerations, tolerates) {
			return fmt.Errorf("device %s is withdrawn: %s", grant.Device, fault.Message)
		}
	}
	return nil
}

// ErrInUse refuses to release a claim whose containers may still be running.
var ErrInUse = errors.New("a pod that had the claim is still running, as after a forced deletion")

// checkUnused comes before every release. The kubelet's word is not enough: once
// a minute it unprepares the claims of force-deleted pods, even while they run.
func (l *Ledger) checkUnused(ref Ref) error {
	var reservedFor []types.UID
	if claim := l.claims[ref.UID]; claim != nil {
		if !l.holds(claim) {
			return nil
		}
		for _, pod := range claim.Pods {
			reservedFor = append(reservedFor, pod.UID)
		}
	}
	name := types.NamespacedName{Namespace: ref.Namespace, Name: ref.Name}
	if l.hasNamesake(ref) {
		name = types.NamespacedName{} // The pods that name it may have the other.
	}
	if l.opts.InUse(name, reservedFor) {
		return ErrInUse
	}
	return nil
}

// checkConflicts is the last guard against a device going out twice: after a
// forced deletion, from two schedulers, or from one that miscounts shares.
//
// The error goes to the claim's owner, so it does not name the other claim.
func (l *Ledger) checkConflicts(claim *Claim) error {
	var held []*Grant
	for _, other := range l.claims {
		for i := range other.Grants {
			if l.holds(other) && !other.Grants[i].Admin {
				held = append(held, &other.Grants[i])
			}
		}
	}
	for i := range claim.Grants {
		grant := &claim.Grants[i]
		if grant.Admin {
			continue
		}
		parent, _ := l.machine.Find(grant.GPU)
		if err := grant.fitsBeside(held, parent.MemoryBytes); err != nil {
			return fmt.Errorf("device %s: %w; the kubelet will try again", grant.Device, err)
		}
		held = append(held, grant)
	}
	return nil
}

func (g *Grant) fitsBeside(held []*Grant, memoryBytes int64) error {
	free := memoryBytes / catalog.ShareStep * catalog.ShareStep
	for _, other := range held {
		switch {
		case other.GPU != g.GPU:
		case g.isShare() && other.isShare():
			free -= other.MemoryBytes
		case g.Device == other.Device:
			return errors.New("it is in use by another claim, and one of the two is exclusive")
		case g.overlaps(other):
			return fmt.Errorf("it overlaps %s, which is in use", other.Device)
		}
	}
	if g.isShare() && g.MemoryBytes > free {
		return fmt.Errorf("a share of %s is more than the %s that other claims leave",
			resource.NewQuantity(g.MemoryBytes, resource.BinarySI), resource.NewQuantity(max(free, 0), resource.BinarySI))
	}
	return nil
}

func (g *Grant) isShare() bool { return g.Kind == catalog.WholeGPU && g.ShareID != "" }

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
