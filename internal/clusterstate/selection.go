package clusterstate

import (
	"cmp"
	"context"
	"slices"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/schema"
)

// Selector chooses among published devices. Pools cache their selections by its identity.
type Selector interface {
	// Parent returns the selector that this one narrows, or nil. Many requests narrow the
	// selector of one DeviceClass, which is then evaluated only once.
	Parent() Selector
	// Keeps is asked only about the devices that the parent matches.
	Keeps(ctx context.Context, driver string, device *resourceapi.Device) (bool, error)
}

// Matches evaluates a selector and its parents on one device.
func Matches(ctx context.Context, selector Selector, driver string, device *resourceapi.Device) (bool, error) {
	if parent := selector.Parent(); parent != nil {
		if ok, err := Matches(ctx, parent, driver, device); !ok {
			return false, err
		}
	}
	return selector.Keeps(ctx, driver, device)
}

// Selection is what a selector matches in a pool.
type Selection struct {
	WholeGPUs, MIGDevices []*Device
	// MatchesOther is set if it matches one of the pool's Others.
	MatchesOther bool
	// Err is set if the selector cannot be evaluated on some device.
	Err error
}

// maxSelections bounds each pool's cache, since pods bring their own selectors.
const maxSelections = 32

var emptySelection = &Selection{}

// Select evaluates a selector on the pool's devices, or recalls the result.
func (p *Pool) Select(ctx context.Context, selector Selector) *Selection {
	if p == nil {
		return emptySelection
	}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	return p.selectLocked(ctx, selector)
}

func (p *Pool) selectLocked(ctx context.Context, selector Selector) *Selection {
	if s := p.selections[selector]; s != nil {
		return s
	}
	s := p.evaluate(ctx, selector)
	if ctx.Err() != nil {
		return s
	}
	if p.selections == nil || len(p.selections) >= maxSelections {
		p.selections = map[Selector]*Selection{}
	}
	p.selections[selector] = s
	return s
}

func (p *Pool) evaluate(ctx context.Context, selector Selector) *Selection {
	s, candidates := &Selection{}, p.set.devices
	if parent := selector.Parent(); parent != nil {
		wider := p.selectLocked(ctx, parent)
		s.Err, candidates = wider.Err, slices.Concat(wider.WholeGPUs, wider.MIGDevices)
	}
	for _, d := range candidates {
		switch ok, err := selector.Keeps(ctx, schema.DriverName, d.API); {
		case err != nil:
			s.Err = cmp.Or(s.Err, err)
		case ok && d.IsMIG():
			s.MIGDevices = append(s.MIGDevices, d)
		case ok:
			s.WholeGPUs = append(s.WholeGPUs, d)
		}
	}
	for _, d := range p.Others {
		ok, err := Matches(ctx, selector, d.Driver, d.API)
		s.MatchesOther, s.Err = ok, cmp.Or(s.Err, err)
		if ok {
			break
		}
	}
	return s
}
