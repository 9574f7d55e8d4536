// Package clusterstate is the one model of a cluster's GPUs: which devices exist, who
// holds how much of each, and what is free. The scheduler, the node agents' summary and
// metrics, and kubectl gpu all read it, so their answers agree.
//
// A [Cache] takes informer events and gives out a [Snapshot] at little cost. A snapshot
// has a [Node] for each node, which lists its GPUs, their devices and an [Allocation]
// for each thing that is held, with its pods, claim and amount. [Node.Without],
// [Node.With] and [Node.AssumeHealthy] answer what-if questions with another Node.
//
// A node's devices come from its ResourceSlices (a [Pool]), from its GPUNode (an
// [AgentStatus]), or else from its allocatable resources. Whatever the source, capacity
// is a vector of counters, which [Usage] checks.
//
// Only a Cache and a Usage ever change. All else is immutable, and so may be shared
// between goroutines and compared by address. Exported fields are read-only.
package clusterstate
