// Package allocator makes every placement decision of gpupack.
//
// Its functions are pure and deterministic, so the scheduler can predict what a
// node will choose, and a replayed trace behaves as a cluster would.
//
// Within a node, a [Wiring] picks the best-linked GPUs ([Wiring.Best]) or
// devices ([Wiring.Prefer]), and [MIGCost] ranks the places for a MIG instance.
// A [LastResort] comes after all other GPUs, on its own node and across nodes.
//
// Across nodes, [Policy.Place] says which GPUs of a [Node] a [Request] would
// get, and at what [Cost]. The cheapest node wins:
//
//	placement, fits := allocator.BestFit.Place(node, request, nil)
//	if fits && placement.Cost.Compare(best.Cost) < 0 {
//		best = placement
//	}
//
// The [Lookahead] policy also needs a [Forecast], which comes from a [Mix] of
// the requests seen so far. Where pods name GPU models, a [Scarcity] adds to the
// costs of [BestFit].
package allocator
