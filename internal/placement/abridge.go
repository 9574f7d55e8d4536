package placement

import (
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/devicecel"
	"github.com/gpupack/gpupack/internal/schema"
)

// Expander returns what makes slices for an allocator that is given no claims but the pod's. It leaves
// out the attributes that those do not read.
func (r *Request) Expander() compact.Expander {
	derives := func(c claimRequest) bool { return c.derivesAttributes }
	if r.invalid != nil || len(r.admin) > 0 || slices.ContainsFunc(r.claims, derives) {
		return (*compact.Slice).Expand
	}
	var expressions []*devicecel.Expression
	add := func(request *deviceRequest) { expressions = append(expressions, request.selector.allExpressions()...) }
	constrained := sets.New[string]()
	for _, claim := range r.claims {
		for i := range claim.constraints {
			constrained.Insert(devicecel.ID(resourceapi.QualifiedName(attributeOf(&claim.constraints[i]))))
		}
		for _, option := range slices.Concat(claim.requests...) {
			add(&option)
		}
	}
	for _, l := range r.limits {
		if l.viaDRA != nil {
			add(l.viaDRA)
		}
	}
	return compact.Abridging(func(attribute *compact.Property) bool {
		reads := func(e *devicecel.Expression) bool { return e.Reads(attribute) }
		// PinnedSpecs adds selectors on the index.
		return attribute.Name == schema.AttributeIndex || constrained.Has(devicecel.ID(attribute.Name)) ||
			slices.ContainsFunc(expressions, reads)
	})
}
