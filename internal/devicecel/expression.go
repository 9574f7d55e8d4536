// Package devicecel evaluates the CEL selectors of claims and classes on many devices at once.
//
// Kubernetes' own code decides every result. But a selector reads little of a device, so it is
// run once for all the devices that it cannot tell apart, and is shown only what it reads.
package devicecel

import (
	"bytes"
	"context"
	"slices"
	"strconv"
	"sync"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/cel"

	"github.com/gpupack/gpupack/internal/compact"
)

// maxKeyBytes bounds the results that an expression remembers. Only one that tells most GPUs of
// a cluster apart comes to that, and it gains little from the results on other nodes.
const maxKeyBytes = 64 << 10

// Expression is one CEL selector. It is safe for concurrent use.
type Expression struct {
	compiled cel.CompilationResult
	reads    *reads

	mutex sync.Mutex
	// results is indexed by a key that has all that the expression can learn of a device.
	results  map[string]result
	keyBytes int
}

type result struct {
	matches bool
	err     error
}

// New takes what Kubernetes has compiled. An error of that is returned for every device.
func New(compiled cel.CompilationResult) *Expression {
	return &Expression{compiled: compiled, reads: readsOf(&compiled), results: map[string]result{}}
}

// Reads reports whether the result may depend on a property.
func (e *Expression) Reads(property *compact.Property) bool { return e.reads.view(property) != "" }

// Matcher evaluates an expression on one device after another. It is not safe for concurrent use.
type Matcher struct {
	expression *Expression
	// seen has what the expression sees of each of the slice's properties, or "".
	slice *compact.Slice
	seen  []string
	// Neighbours are often alike, so the last device's result is tried first.
	key, lastKey []byte
	last         result
}

// NewMatcher returns a matcher that is fastest on the devices of one slice in their order.
func (e *Expression) NewMatcher() Matcher { return Matcher{expression: e} }

// Matches returns what Kubernetes' DeviceMatches would.
func (m *Matcher) Matches(ctx context.Context, device *compact.Device) (bool, error) {
	e := m.expression
	if e.compiled.Error != nil {
		return false, e.compiled.Error
	}
	m.setKey(device)
	if bytes.Equal(m.key, m.lastKey) {
		return m.last.matches, m.last.err
	}
	r, known := e.recall(m.key)
	if !known {
		r = m.evaluate(ctx, device)
		// An interrupted evaluation says nothing about the device.
		if err := ctx.Err(); err != nil {
			return false, err
		}
		e.remember(m.key, r)
	}
	m.key, m.lastKey, m.last = m.lastKey, m.key, r
	return r.matches, r.err
}

func (m *Matcher) setKey(device *compact.Device) {
	if device.Slice != m.slice {
		m.slice, m.seen = device.Slice, slices.Grow(m.seen[:0], len(device.Slice.Properties))
		for _, property := range m.slice.Properties {
			m.seen = append(m.seen, m.expression.reads.view(property))
		}
	}
	// No driver's name has a slash.
	m.key = append(append(m.key[:0], device.Driver()...), '/')
	m.key = strconv.AppendBool(m.key, device.AllowsMultipleAllocations)
	for _, position := range device.Positions {
		if seen := m.seen[position]; seen != "" {
			m.key = append(m.key, seen...)
		}
	}
}

func (m *Matcher) evaluate(ctx context.Context, device *compact.Device) result {
	if err := ctx.Err(); err != nil {
		return result{err: err}
	}
	var shown resourceapi.Device
	for _, position := range device.Positions {
		if m.seen[position] != "" {
			m.slice.Properties[position].AddTo(&shown)
		}
	}
	matches, _, err := m.expression.compiled.DeviceMatches(ctx, cel.Device{
		Driver: device.Driver(), AllowMultipleAllocations: new(device.AllowsMultipleAllocations),
		Attributes: shown.Attributes, Capacity: shown.Capacity,
	})
	return result{matches, err}
}

func (e *Expression) recall(key []byte) (result, bool) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	r, known := e.results[string(key)]
	return r, known
}

func (e *Expression) remember(key []byte, r result) {
	e.mutex.Lock()
	defer e.mutex.Unlock()
	if e.keyBytes > maxKeyBytes {
		clear(e.results)
		e.keyBytes = 0
	}
	e.results[string(key)] = r
	e.keyBytes += len(key)
}
