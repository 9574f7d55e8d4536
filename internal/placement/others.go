package placement

import (
	"context"
	"slices"

	"github.com/gpupack/gpupack/internal/clusterstate"
)

// SelectsOtherDevices reports whether a claim that is yet to be allocated could get devices of the
// node that no plan covers, such as its network cards.
func (r *Request) SelectsOtherDevices(ctx context.Context, n *clusterstate.Node) bool {
	for _, claim := range r.claims {
		for _, alternatives := range claim.requests {
			for i := range alternatives {
				if !claim.allocated && n.Pool.Select(ctx, alternatives[i].selector).MatchesOther {
					return true
				}
			}
		}
	}
	return false
}

// SelectsNonLocalDevices reports whether a request could get devices that belong to no single node.
func (r *Request) SelectsNonLocalDevices() bool {
	isNonLocal := func(request deviceRequest) bool { return request.nonLocal }
	for _, claim := range r.claims {
		for _, alternatives := range claim.requests {
			if slices.ContainsFunc(alternatives, isNonLocal) {
				return true
			}
		}
	}
	return slices.ContainsFunc(r.limits, func(l limitRequest) bool { return l.viaDRA != nil && l.viaDRA.nonLocal })
}
