// Package placement decides what a pod would get on a node of the cluster's model, or why
// it would get nothing.
//
// A [Resolver] turns a pod into a [Request]. [Request.Plan] chooses its devices on one node
// and gives their cost, or a [Reason]. A [Job] finds the nodes that keep several pods together.
//
// Kubernetes' DRA allocator has the last word. The scheduler shows it the plan's devices first
// ([Request.OrderedSlices]), and all others can ask it through [Resolver.Feasible].
//
// Requests and plans never change once made, so callers can cache by their addresses.
package placement
