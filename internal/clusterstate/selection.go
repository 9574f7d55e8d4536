package clusterstate

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/gpupack/gpupack/internal/compact"
)

// Selector chooses among published devices. Pools cache their selections by its identity.
type Selector interface {
	// Parent returns the selector that this one narrows, or nil. Many requests narrow the
	// selector of one DeviceClass, which is then evaluated only once.
	Parent() Selector
	// NewMatcher returns a matcher that is asked only about the devices that the parent matches.
	NewMatcher() Matcher
}

// Matcher evaluates a selector on one device after another, and is fastest on those of one slice
// in their order. It is not safe for concurrent use.
type Matcher func(ctx context.Context, device *compact.Device) (bool, error)

// Matches evaluates a selector and its parents on one device.
func Matches(ctx context.Context, selector Selector, device *compact.Device) (bool, error) {
	return matcherWithParents(selector)(ctx, device)
}

func matcherWithParents(selector Selector) Matcher {
	own := selector.NewMatcher()
	if selector.Parent() == nil {
		return own
	}
	ofParents := matcherWithParents(selector.Parent())
	return func(ctx context.Context, device *compact.Device) (bool, error) {
		if ok, err := ofParents(ctx, device); !ok {
			return false, err
		}
		return own(ctx, device)
	}
}

// Selection is what a selector matches in a pool.
type Selection struct {
	WholeGPUs, MIGDevices []*Device
	// MatchesOther is set if it matches one of the pool's Others.
	MatchesOther bool
	// Err is set if the selector cannot be evaluated on some device.
	Err error
}

// maxSelections bounds each pool's cache, since pods bring their own selectors. To make a
// selection again costs less than to plan with it.
const maxSelections = 16

// selectionCache has a pool's selections, the latest used first.
type selectionCache struct {
	mutex   sync.Mutex
	entries []cachedSelection
}

type cachedSelection struct {
	selector  Selector
	selection *Selection
}

// get returns nil for a selector that is not cached. The caller holds the mutex, as for add.
func (c *selectionCache) get(selector Selector) *Selection {
	for i, entry := range c.entries {
		if entry.selector == selector {
			copy(c.entries[1:], c.entries[:i])
			c.entries[0] = entry
			return entry.selection
		}
	}
	return nil
}

func (c *selectionCache) add(selector Selector, selection *Selection) {
	kept := c.entries[:min(len(c.entries), maxSelections-1)]
	c.entries = slices.Insert(kept, 0, cachedSelection{selector, selection})
}

var emptySelection = &Selection{}

// Select evaluates a selector on the pool's devices, or recalls the result.
func (p *Pool) Select(ctx context.Context, selector Selector) *Selection {
	if p == nil {
		return emptySelection
	}
	p.selections.mutex.Lock()
	defer p.selections.mutex.Unlock()
	return p.selectLocked(ctx, selector)
}

func (p *Pool) selectLocked(ctx context.Context, selector Selector) *Selection {
	if s := p.selections.get(selector); s != nil {
		return s
	}
	s := p.evaluate(ctx, selector)
	if ctx.Err() == nil {
		p.selections.add(selector, s)
	}
	return s
}

func (p *Pool) evaluate(ctx context.Context, selector Selector) *Selection {
	s, candidates := &Selection{}, [2][]*Device{p.set.devices}
	if parent := selector.Parent(); parent != nil {
		wider := p.selectLocked(ctx, parent)
		s.Err, candidates = wider.Err, [2][]*Device{wider.WholeGPUs, wider.MIGDevices}
	}
	matches := selector.NewMatcher()
	for _, devices := range candidates {
		for _, d := range devices {
			switch ok, err := matches(ctx, d.API); {
			case err != nil:
				s.Err = cmp.Or(s.Err, err)
			case ok && d.IsMIG():
				s.MIGDevices = append(s.MIGDevices, d)
			case ok:
				s.WholeGPUs = append(s.WholeGPUs, d)
			}
		}
	}
	if len(p.Others) > 0 {
		matches = matcherWithParents(selector)
	}
	for _, d := range p.Others {
		ok, err := matches(ctx, d.API)
		s.MatchesOther, s.Err = ok, cmp.Or(s.Err, err)
		if ok {
			break
		}
	}
	return s
}
