package placement

import (
	"context"
	"strconv"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/cel"

	"github.com/gpupack/gpupack/internal/clusterstate"
)

// maxSelectors bounds the caches, since pods bring their own selectors.
const maxSelectors = 256

// selector is the CEL expressions of a device class, or those that a request adds to them. Equal
// ones share an address, under which pools remember what they match.
type selector struct {
	// key comes first, so that a deep comparison of unequal ones ends early.
	key         string
	parent      clusterstate.Selector
	expressions []cel.CompilationResult
}

func (rs *Resolver) selector(class *resourceapi.DeviceClass, own []resourceapi.DeviceSelector) *selector {
	ofClass := rs.compile("", nil, class.Spec.Selectors)
	if len(own) == 0 {
		return ofClass
	}
	return rs.compile(ofClass.key+"/", ofClass, own)
}

func (rs *Resolver) compile(key string, parent clusterstate.Selector, selectors []resourceapi.DeviceSelector) *selector {
	var sources []string
	for _, s := range selectors {
		if s.CEL != nil {
			sources = append(sources, s.CEL.Expression)
			key += strconv.Itoa(len(s.CEL.Expression)) + ":" + s.CEL.Expression
		}
	}
	if s := rs.selectors[key]; s != nil {
		return s
	}
	s := &selector{key: key, parent: parent}
	for _, source := range sources {
		s.expressions = append(s.expressions, rs.celCache.GetOrCompile(source))
	}
	if len(rs.selectors) >= maxSelectors {
		clear(rs.selectors)
	}
	rs.selectors[key] = s
	return s
}

// Parent implements [clusterstate.Selector].
func (s *selector) Parent() clusterstate.Selector { return s.parent }

// Keeps implements [clusterstate.Selector].
func (s *selector) Keeps(ctx context.Context, driver string, d *resourceapi.Device) (bool, error) {
	if err := ctx.Err(); err != nil {
		return false, err
	}
	input := cel.Device{
		Driver: driver, AllowMultipleAllocations: d.AllowMultipleAllocations,
		Attributes: d.Attributes, Capacity: d.Capacity,
	}
	for _, expression := range s.expressions {
		if expression.Error != nil {
			return false, expression.Error
		}
		if ok, _, err := expression.DeviceMatches(ctx, input); !ok || err != nil {
			return false, err
		}
	}
	return true, nil
}
