// Package compact stores the devices of ResourceSlices in a fraction of the memory.
//
// A decoded device takes about 7 KiB, nearly all of it in the maps of its attributes, capacities
// and counters, and a node with dynamic MIG has 208 devices. But few of those entries differ. So
// each distinct one is kept once, as a [Property], and a device is a list of them.
//
// There are two forms. [Pack] and [Decode] give a ResourceSlice that an informer can store. Its
// devices keep their names and taints, which is all that Kubernetes' tracker of DeviceTaintRules
// needs, and the rest moves to an annotation. [Read] turns such a slice, or an ordinary one, into
// a [Slice] that can be queried, and expanded again for Kubernetes' allocator, in full or [Abridging].
package compact
