package placement

import (
	"iter"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// boundValue is the value that a chosen device has of a constraint's attribute. Under
// matchAttribute all further devices must have it, and under distinctAttribute none may.
type boundValue struct {
	constraint *resourceapi.DeviceConstraint
	value      attributeValue
}

// attributeValue is a DeviceAttribute that can be compared.
type attributeValue struct {
	text   string
	number int64
	flag   bool
	// isList is set for a list of any type, whose items are left out.
	isList bool
}

// constraintsOn yields the constraints of an option's claim that apply to it.
func (p *planner) constraintsOn(o *option) iter.Seq[*resourceapi.DeviceConstraint] {
	return func(yield func(*resourceapi.DeviceConstraint) bool) {
		if o.claim == len(p.request.claims) {
			return
		}
		constraints := p.request.claims[o.claim].constraints
		for i := range constraints {
			names := constraints[i].Requests
			applies := len(names) == 0 || slices.Contains(names, o.name) ||
				slices.Contains(names, resourceclaim.BaseRequestRef(o.name))
			if applies && !yield(&constraints[i]) {
				return
			}
		}
	}
}

func (p *planner) sameConstraints(a, b *option) bool {
	return slices.Equal(slices.Collect(p.constraintsOn(a)), slices.Collect(p.constraintsOn(b)))
}

// canUse reports whether an option can take a device beside those chosen so far.
func (p *planner) canUse(o *option, d *clusterstate.Device) bool {
	if p.avoid.Has(d.GPU) || !p.usage.HasRoom(d, o.capacities) ||
		!d.IsLargeEnough(o.capacities) || !d.Tolerated(o.tolerations) {
		return false
	}
	for constraint := range p.constraintsOn(o) {
		value, has := valueOf(constraint, d)
		violates := func(b boundValue) bool {
			return b.constraint == constraint && (b.value == value) != (constraint.MatchAttribute != nil)
		}
		if !has || slices.ContainsFunc(p.values, violates) {
			return false
		}
	}
	return true
}

// usable returns those of some devices that an option can use.
func (p *planner) usable(o *option, devices []*clusterstate.Device) []*clusterstate.Device {
	return slices.DeleteFunc(slices.Clone(devices), func(d *clusterstate.Device) bool { return !p.canUse(o, d) })
}

// allocate adds DRA devices to the plan. It reports false if they exclude each other.
func (p *planner) allocate(o *option, devices ...*clusterstate.Device) bool {
	// Copies of the planner share the usage and the arrays.
	p.usage, p.values, p.plan.claimed = p.usage.Clone(), slices.Clip(p.values), slices.Clip(p.plan.claimed)
	for _, d := range devices {
		if !p.canUse(o, d) {
			return false
		}
		amount := d.AmountFor(o.capacities)
		p.usage.Allocate(d, amount)
		p.plan.claimed = append(p.plan.claimed, clusterstate.ClaimedDevice{Device: d, Amount: amount})
		// A request for all devices has no choice, and a pin would keep those of other drivers from it.
		if p.pinsShares && d.Shareable && len(o.capacities) > 0 && len(o.counts) > 0 {
			p.addPin(pin{claim: o.claim, request: o.name, gpus: allocator.SetOf(d.GPU)})
		}
		for constraint := range p.constraintsOn(o) {
			value, _ := valueOf(constraint, d) // canUse has found it.
			p.values = append(p.values, boundValue{constraint, value})
		}
	}
	return true
}

func attributeOf(constraint *resourceapi.DeviceConstraint) resourceapi.FullyQualifiedName {
	return ptr.Deref(constraint.MatchAttribute, ptr.Deref(constraint.DistinctAttribute, ""))
}

// withoutConstraintsOn leaves the constraints on a derived attribute to Kubernetes' allocator,
// since only that computes its values.
func withoutConstraintsOn(
	derived resourceapi.FullyQualifiedName, constraints []resourceapi.DeviceConstraint,
) []resourceapi.DeviceConstraint {
	return slices.DeleteFunc(slices.Clone(constraints), func(c resourceapi.DeviceConstraint) bool {
		return attributeOf(&c) == derived
	})
}

func valueOf(constraint *resourceapi.DeviceConstraint, d *clusterstate.Device) (attributeValue, bool) {
	name := string(attributeOf(constraint))
	attribute, has := d.API.Attribute(resourceapi.QualifiedName(name))
	if !has {
		// A driver may leave its own domain out.
		attribute, has = d.API.Attribute(resourceapi.QualifiedName(strings.TrimPrefix(name, schema.DriverName+"/")))
	}
	return attributeValue{
		text:   ptr.Deref(attribute.StringValue, ptr.Deref(attribute.VersionValue, "")),
		number: ptr.Deref(attribute.IntValue, 0),
		flag:   ptr.Deref(attribute.BoolValue, false),
		isList: len(attribute.IntValues)+len(attribute.BoolValues)+len(attribute.StringValues)+len(attribute.VersionValues) > 0,
	}, has
}
