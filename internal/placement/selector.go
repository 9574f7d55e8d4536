package placement

import (
	"context"
	"slices"
	"strconv"
	"sync/atomic"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/cel"
	"k8s.io/utils/lru"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/devicecel"
)

// maxSelectors bounds the caches, since pods bring their own selectors.
const maxSelectors = 256

// selector is the CEL expressions of a device class, or those that a request adds to them. Equal
// ones share an address, under which pools remember what they match.
type selector struct {
	// serial comes first, so that a deep comparison of two selectors ends there.
	serial      uint64
	parent      *selector
	expressions []*devicecel.Expression
}

// selectorCache has the selectors and expressions that were used last.
type selectorCache struct {
	compiled               *cel.Cache
	selectors, expressions *lru.Cache
}

// selectorKey has the sources of a selector's expressions, each after its length.
type selectorKey struct {
	parent  *selector
	sources string
}

var lastSerial atomic.Uint64

func newSelectorCache(compiled *cel.Cache) *selectorCache {
	return &selectorCache{compiled: compiled, selectors: lru.New(maxSelectors), expressions: lru.New(maxSelectors)}
}

func (rs *Resolver) selector(class *resourceapi.DeviceClass, own []resourceapi.DeviceSelector) *selector {
	ofClass := rs.selectors.get(nil, class.Spec.Selectors)
	if len(own) == 0 {
		return ofClass
	}
	return rs.selectors.get(ofClass, own)
}

func (c *selectorCache) get(parent *selector, selectors []resourceapi.DeviceSelector) *selector {
	key := selectorKey{parent: parent}
	var sources []string
	for _, s := range selectors {
		if s.CEL != nil {
			sources = append(sources, s.CEL.Expression)
			key.sources += strconv.Itoa(len(s.CEL.Expression)) + ":" + s.CEL.Expression
		}
	}
	return getOrAdd(c.selectors, key, func() *selector {
		s := &selector{serial: lastSerial.Add(1), parent: parent}
		for _, source := range sources {
			s.expressions = append(s.expressions, getOrAdd(c.expressions, source, func() *devicecel.Expression {
				return devicecel.New(c.compiled.GetOrCompile(source))
			}))
		}
		return s
	})
}

func getOrAdd[T any](cache *lru.Cache, key lru.Key, create func() *T) *T {
	cached, _ := cache.Get(key)
	value, found := cached.(*T)
	if !found {
		value = create()
		cache.Add(key, value)
	}
	return value
}

// Parent implements [clusterstate.Selector].
func (s *selector) Parent() clusterstate.Selector {
	if s.parent == nil {
		return nil
	}
	return s.parent
}

// allExpressions includes the parent's.
func (s *selector) allExpressions() []*devicecel.Expression {
	if s.parent == nil {
		return s.expressions
	}
	return slices.Concat(s.parent.allExpressions(), s.expressions)
}

// NewMatcher implements [clusterstate.Selector].
func (s *selector) NewMatcher() clusterstate.Matcher {
	matchers := make([]devicecel.Matcher, len(s.expressions))
	for i, expression := range s.expressions {
		matchers[i] = expression.NewMatcher()
	}
	return func(ctx context.Context, device *compact.Device) (bool, error) {
		for i := range matchers {
			if ok, err := matchers[i].Matches(ctx, device); !ok {
				return false, err
			}
		}
		return true, nil
	}
}
