package placement

import (
	"context"
	"slices"
	"strconv"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/cel"
)

// maxSelectors bounds the caches, since pods bring their own selectors.
const maxSelectors = 256

// selector is the CEL expressions of a device class and a request. Equal ones share an
// address, under which pools remember what they match.
type selector struct {
	// key comes first, so that a deep comparison of unequal ones ends early.
	key         string
	expressions []cel.CompilationResult
}

func (rs *Resolver) selector(class *resourceapi.DeviceClass, own []resourceapi.DeviceSelector) *selector {
	var key strings.Builder
	var sources []string
	for _, s := range slices.Concat(class.Spec.Selectors, own) {
		if s.CEL != nil {
			sources = append(sources, s.CEL.Expression)
			key.WriteString(strconv.Itoa(len(s.CEL.Expression)) + ":" + s.CEL.Expression)
		}
	}
	if s := rs.selectors[key.String()]; s != nil {
		return s
	}
	s := &selector{key: key.String()}
	for _, source := range sources {
		s.expressions = append(s.expressions, rs.celCache.GetOrCompile(source))
	}
	if len(rs.selectors) >= maxSelectors {
		clear(rs.selectors)
	}
	rs.selectors[s.key] = s
	return s
}

// Matches implements [clusterstate.Selector].
func (s *selector) Matches(ctx context.Context, driver string, d *resourceapi.Device) (bool, error) {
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
