// Package scorer turns kube-scheduler into topo-scorer. It adds four things.
//
// The GPUPack plugin ranks the nodes for a pod by what the allocator would give
// it on each, with a service's replicas apart. It keeps a pod off nodes that would
// fail it, and one that needs NVLink off those that have no linked set for it.
//
// The GPUPackJobs plugin keeps the pods of a PodGroup or Job in one domain.
//
// The GPUPackDynamicResources plugin is the stock DynamicResources plugin,
// shown the winning node's devices best first. Upstream still checks every
// selector, constraint and counter.
//
// A wrapper around each profile puts the scorers in order of precedence, and
// spares most pods a pass over all nodes by trying the best ones first.
//
// Nothing here is stored. The index of allocations and each node's state are derived
// from API objects and the scheduler's own caches, and a restart rebuilds them.
package scorer
