package cluster

import (
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpupack/gpupack/internal/schema"
)

// maxAttempts bounds the search for attribute values that satisfy a pod's
// constraints on one node. Kubernetes' own search has no such bound, and
// decides.
const maxAttempts = 256

// pin holds a claim's requests to the devices that have one value of an
// attribute.
type pin struct {
	claim      int
	constraint *resourceapi.DeviceConstraint
	value      attributeValue
}

// search tries each value for the pins from next on, and keeps the best plan.
func (p *planner) search(steps []step, pins []pin, next int, attempts *int) bool {
	if next == len(pins) {
		return !slices.ContainsFunc(steps, func(s step) bool { return !p.placeStep(s, pins) })
	}
	values, covered := p.valuesFor(pins[next], steps)
	if !covered {
		return p.search(steps, pins, next+1, attempts)
	}
	var best *planner
	for _, value := range values {
		if *attempts <= 0 {
			break
		}
		*attempts--
		trial := *p
		pins[next].value = value
		if trial.search(steps, pins, next+1, attempts) && (best == nil || trial.plan.Cost.Compare(best.plan.Cost) < 0) {
			best = &trial
		}
	}
	if best != nil {
		*p = *best
	}
	return best != nil
}

func (p *planner) valuesFor(pin pin, steps []step) (values []attributeValue, covered bool) {
	for _, s := range steps {
		for _, o := range s.options {
			if !pin.covers(s.claim, o) {
				continue
			}
			covered = true
			for _, index := range slices.Concat(o.gpus, o.instances) {
				if value, ok := pin.valueOf(p.devices.pool.devices[index].api); ok && !slices.Contains(values, value) {
					values = append(values, value)
				}
			}
		}
	}
	return values, covered
}

func (p pin) covers(claim int, o option) bool {
	names := p.constraint.Requests
	return claim == p.claim && (len(names) == 0 || slices.Contains(names, o.name) || slices.Contains(names, resourceclaim.BaseRequestRef(o.name)))
}

// attributeValue is a DeviceAttribute that can be compared.
type attributeValue struct {
	set    bool
	text   string
	number int64
	flag   bool
}

func (p pin) valueOf(d *resourceapi.Device) (attributeValue, bool) {
	name := string(*p.constraint.MatchAttribute)
	attribute, ok := d.Attributes[resourceapi.QualifiedName(name)]
	if !ok {
		attribute, ok = d.Attributes[resourceapi.QualifiedName(strings.TrimPrefix(name, schema.DriverName+"/"))]
	}
	value := attributeValue{set: ok}
	switch {
	case attribute.StringValue != nil:
		value.text = *attribute.StringValue
	case attribute.VersionValue != nil:
		value.text = *attribute.VersionValue
	case attribute.IntValue != nil:
		value.number = *attribute.IntValue
	case attribute.BoolValue != nil:
		value.flag = *attribute.BoolValue
	}
	return value, ok
}
