package nvml

import (
	"cmp"
	"context"
	"errors"
	"slices"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

var errPastLastLink = errors.New("the GPU has no such link")

// A linkQuery is one reading of a GPU's NVLinks.
type linkQuery struct {
	*linkReader
	of reading
	// known is the earlier reading, which stands in for what cannot be read.
	known []LinkEnd
	// free is set for a GPU's first reading, which is not rate-limited.
	free bool

	// count is one more than the last link that the GPU answered for.
	count int
	// failed is set if a call may succeed when it is tried again.
	failed bool
}

func endAt(ends []LinkEnd, link int) LinkEnd {
	if link < len(ends) {
		return ends[link]
	}
	return linkDown
}

func countUp(ends []LinkEnd) int {
	return len(slices.DeleteFunc(slices.Clone(ends), func(end LinkEnd) bool { return end == linkDown }))
}

func (q *linkQuery) all(ctx context.Context) ([]LinkEnd, error) {
	ends := []LinkEnd{}
	for link := 0; q.has.nvlink && link < gonvml.NVLINK_MAX_LINKS; link++ {
		end, err := q.end(ctx, link)
		if errors.Is(err, errPastLastLink) {
			break
		}
		if err != nil {
			return nil, err
		}
		ends = append(ends, end)
		if end != linkDown {
			q.count = link + 1
		}
	}
	return ends[:q.count], nil
}

// end returns where a link leads now.
func (q *linkQuery) end(ctx context.Context, link int) (LinkEnd, error) {
	known := endAt(q.known, link)
	if err := q.throttle(ctx); err != nil {
		return linkDown, err
	}
	state, code := q.of.handle.GetNvLinkState(link)
	switch {
	case code == gonvml.SUCCESS:
		q.count = link + 1
	case !unavailable(code):
		q.failed = true
		return known, nil
	}
	switch up := code == gonvml.SUCCESS && state == gonvml.FEATURE_ENABLED; {
	case up && known != linkDown && known != linkToUnknown && q.verified[q.of.gpu.UUID]:
		return known, nil
	case up:
		return q.remoteEnd(ctx, link)
	case known != linkDown && q.hiddenByMIG(known):
		return known, nil
	case code == gonvml.ERROR_INVALID_ARGUMENT:
		return linkDown, errPastLastLink
	}
	return linkDown, nil
}

// remoteEnd returns where a link that is up leads.
func (q *linkQuery) remoteEnd(ctx context.Context, link int) (LinkEnd, error) {
	unanswered := cmp.Or(endAt(q.known, link), linkToUnknown)
	if q.has.nvlinkRemoteType {
		if err := q.throttle(ctx); err != nil {
			return linkDown, err
		}
		kind, code := q.of.handle.GetNvLinkRemoteDeviceType(link)
		if code == gonvml.SUCCESS && kind == gonvml.NVLINK_DEVICE_TYPE_SWITCH {
			return linkToSwitch, nil
		}
		if code != gonvml.SUCCESS && !unavailable(code) {
			q.failed = true
			return unanswered, nil
		}
	}
	if err := q.throttle(ctx); err != nil {
		return linkDown, err
	}
	info, code := q.of.handle.GetNvLinkRemotePciInfo(link)
	if code != gonvml.SUCCESS {
		q.failed = q.failed || !unavailable(code)
		return unanswered, nil
	}
	return LinkEnd(pciAddress(info)), nil
}

// throttle waits for the rate limit before a link call. It fails while any GPU is slow:
// the call would wait for that one, and on hardware hold up the others meanwhile.
func (q *linkQuery) throttle(ctx context.Context) error {
	anySlow := func() bool { return slices.ContainsFunc(q.readings(), func(g reading) bool { return g.gpu.Stale }) }
	if !q.free && !anySlow() {
		if err := q.budget.Wait(ctx); err != nil {
			return err
		}
	}
	if anySlow() {
		return errBusy
	}
	return ctx.Err()
}

// hiddenByMIG reports whether either end of a link is in MIG mode, which turns
// the link off and leaves the wiring as it is. The mode may be newer than the
// last poll.
func (q *linkQuery) hiddenByMIG(end LinkEnd) bool {
	return slices.ContainsFunc(q.readings(), func(g reading) bool {
		if g.gpu.UUID != q.of.gpu.UUID && LinkEnd(g.gpu.PCI.Address) != end {
			return false
		}
		if g.gpu.MIG.Enabled || !g.gpu.MIG.Capable || !g.responsive() {
			return g.gpu.MIG.Enabled
		}
		mode, _, code := g.handle.GetMigMode()
		return code == gonvml.SUCCESS && mode == gonvml.DEVICE_MIG_ENABLE
	})
}
