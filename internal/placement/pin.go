package placement

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// pin holds Kubernetes' allocator to a choice that the order of the devices cannot convey. It puts
// a share on the first GPU with room, and takes the first alternative that fits so far. If later
// requests then do not fit, it may search for hours.
type pin struct {
	// claim is the position of the request's claim.
	claim   int
	request string
	// gpus, unless it is empty, has GPUs of which the request gets a share.
	gpus allocator.Set
	// isFirstPossible is set for an alternative if those before it would leave the pod no allocation.
	isFirstPossible bool
}

// addPin leaves a pod that needs NVLink every choice among its GPUs, as it gets no second try without the plan.
func (p *planner) addPin(pin pin) {
	if !p.request.nvlink {
		p.plan.pins = append(slices.Clip(p.plan.pins), pin)
	}
}

// PinnedSpecs returns, by name, narrower specs for those of a pod's claims that would not follow a
// plan by [Request.OrderedSlices] alone. It may be called concurrently.
func (rs *Resolver) PinnedSpecs(pod *corev1.Pod, plan *Plan) map[string]resourceapi.ResourceClaimSpec {
	if len(plan.pins) == 0 {
		return nil
	}
	specs := map[string]resourceapi.ResourceClaimSpec{}
	for position, claim := range slices.Collect(ClaimsOf(pod, rs.objects)) {
		byRequest := map[string]pin{}
		for _, p := range plan.pins {
			if known := byRequest[p.request]; p.claim == position {
				p.gpus, p.isFirstPossible = p.gpus|known.gpus, p.isFirstPossible || known.isFirstPossible
				byRequest[p.request] = p
			}
		}
		if len(byRequest) > 0 {
			specs[claim.Name] = withPins(&claim.Spec, byRequest)
		}
	}
	return specs
}

func withPins(original *resourceapi.ResourceClaimSpec, pins map[string]pin) resourceapi.ResourceClaimSpec {
	spec := *original.DeepCopy()
	for i := range spec.Devices.Requests {
		request := &spec.Devices.Requests[i]
		if request.Exactly != nil {
			request.Exactly.Selectors = pins[request.Name].narrow(request.Exactly.Selectors)
		}
		first := 0
		for j := range request.FirstAvailable {
			alternative := &request.FirstAvailable[j]
			pin := pins[resourceclaim.CreateSubRequestRef(request.Name, alternative.Name)]
			alternative.Selectors = pin.narrow(alternative.Selectors)
			if pin.isFirstPossible {
				first = j
			}
		}
		request.FirstAvailable = request.FirstAvailable[first:]
	}
	return spec
}

// narrow adds a selector for the pin's GPUs. It names them by index, so that all nodes share a few
// compiled expressions.
func (p pin) narrow(selectors []resourceapi.DeviceSelector) []resourceapi.DeviceSelector {
	if p.gpus == 0 {
		return selectors
	}
	var indexes []string
	for index := range p.gpus.All() {
		indexes = append(indexes, strconv.Itoa(index))
	}
	domain, name, _ := strings.Cut(string(schema.AttributeIndex), "/")
	return append(selectors, celSelector(fmt.Sprintf("device.driver == '%s' && device.attributes['%s'].%s in [%s]",
		schema.DriverName, domain, name, strings.Join(indexes, ", "))))
}
