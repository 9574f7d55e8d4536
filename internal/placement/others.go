package placement

import (
	"context"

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
