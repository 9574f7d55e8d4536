// Package check judges a soak run by what its containers really have, and by what the soak
// knows of its own jobs. It trusts no record of who holds a GPU, and does no I/O.
package check

import (
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/test/lab"
)

// Invariant names something that must hold whatever the faults.
type Invariant string

// The invariants. docs/soak.md defines them.
const (
	Exclusive      Invariant = "exclusive"
	WithinCapacity Invariant = "within capacity"
	AsAsked        Invariant = "as asked"
	NotSick        Invariant = "not sick"
	Undisturbed    Invariant = "undisturbed"
	NoPodLost      Invariant = "no pod lost"
	FitsRuns       Invariant = "what fits runs"
	NothingLeft    Invariant = "nothing left"
	Flat           Invariant = "flat"
	NoCrash        Invariant = "no crash"
	BudgetsKept    Invariant = "budgets kept"
	ProtectedStay  Invariant = "protected pods stay"
	CoolDownKept   Invariant = "cool-down kept"
	HoldsEnd       Invariant = "holds end"
)

// Violation is the error for a broken invariant.
type Violation struct {
	Invariant Invariant
	Detail    string
}

func (v Violation) Error() string { return fmt.Sprintf("invariant %q: %s", v.Invariant, v.Detail) }

// Violated returns a Violation.
func (i Invariant) Violated(format string, args ...any) error {
	return Violation{i, fmt.Sprintf(format, args...)}
}

// Counts tallies pods.
type Counts struct {
	// Ran counts the pods whose main container was seen.
	Ran int
	// UnderMPS counts those of them that had an MPS daemon.
	UnderMPS int
	// Failed counts those that a kubelet did not admit, by the fault that explains it.
	Failed map[Fault]int
	// EvictedForDeadGPU and EvictedUnstarted count those that gpupack replaced.
	EvictedForDeadGPU, EvictedUnstarted int
	// Preempted counts the victims of preemption, and PreemptedFromDRA those of them that ran on a DRA device.
	Preempted, PreemptedFromDRA int
	Moved                       int
	// Holds counts plans and reservations, by their reason.
	Holds map[string]int
}

// Checker is told what the soak does, and checks the invariants against snapshots of the nodes. It is
// safe for concurrent use.
type Checker struct {
	report func(error)
	clock  clock.PassiveClock

	mu   sync.Mutex
	pods map[string]*pod
	// running holds each node's containers by ID, as they were first seen.
	running map[string]map[string]holder
	// unhealthy records when each unhealthy GPU's fault was published.
	unhealthy map[nodeGPU]moment
	// dead has the GPUs that are broken so that their pods should be evicted.
	dead       map[nodeGPU]bool
	injections []*injection
	// unreplaced has, for each job, the losses that no new pod has followed yet.
	unreplaced map[string][]loss
	// heldSince has when each hold was first seen, by ID.
	heldSince map[string]time.Time
	reported  map[error]bool
	counts    Counts
}

type nodeGPU struct {
	node string
	gpu  int
}

// moment is a time, and how many pods the checker had been told of by then.
type moment struct {
	time time.Time
	pods int
}

type pod struct {
	Ask
	Terms

	number int
	// created is set for a pod that a controller made, of which the checker is told late.
	created            time.Time
	ran, ending, moved bool
	// ranAt is when it was first seen to run, and endedAt when it began to end.
	ranAt, endedAt time.Time
	// replacesMoveAt is when the pod that it replaces was moved, if that was.
	replacesMoveAt time.Time
	// byDRA is set once the pod has been seen with a GPU from the DRA driver.
	byDRA         bool
	lastOnDeadGPU time.Time
	// unexplained describes a container that has ended, until a fault explains that.
	unexplained string
}

// New returns a checker that reports each violation once.
func New(report func(error), clock clock.PassiveClock) *Checker {
	return &Checker{
		report: report, clock: clock, counts: Counts{Failed: map[Fault]int{}, Holds: map[string]int{}},
		pods: map[string]*pod{}, running: map[string]map[string]holder{},
		unhealthy: map[nodeGPU]moment{}, dead: map[nodeGPU]bool{}, reported: map[error]bool{},
		unreplaced: map[string][]loss{}, heldSince: map[string]time.Time{},
	}
}

// Creating is called before a pod is created.
func (c *Checker) Creating(name string, ask Ask, terms Terms) {
	c.Created(name, ask, terms, time.Time{})
}

// Created is called for a pod that a controller has created, after the call for any that it replaces.
func (c *Checker) Created(name string, ask Ask, terms Terms, at time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pods[name] = &pod{Ask: ask, Terms: terms, number: len(c.pods), created: at}
	c.takePlace(c.pods[name])
}

func (p *pod) isNewerThan(m moment) bool {
	return p.number >= m.pods && (p.created.IsZero() || p.created.After(m.time))
}

// Deleting is called before a pod is deleted.
func (c *Checker) Deleting(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.pods[name]
	p.ending, p.endedAt = true, c.clock.Now()
	if p.unexplained != "" {
		c.violated(Undisturbed, "the container of %s ended, and its kubelet did not say why", p.unexplained)
	}
}

// PoweredOff excuses the end of a node's containers.
func (c *Checker) PoweredOff(node string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.running, node)
}

// Dying is called before a GPU is broken so that it is certainly dead.
func (c *Checker) Dying(node string, gpu int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dead[nodeGPU{node, gpu}] = true
}

// KnownUnhealthy is called once a GPU's fault is published. No pod created from now on may get that GPU.
func (c *Checker) KnownUnhealthy(node string, gpu int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unhealthy[nodeGPU{node, gpu}] = moment{c.clock.Now(), len(c.pods)}
}

// Repairing is called before a GPU is repaired.
func (c *Checker) Repairing(node string, gpu int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.unhealthy, nodeGPU{node, gpu})
	delete(c.dead, nodeGPU{node, gpu})
}

// Running reports whether a pod's main container was running in the last snapshot.
func (c *Checker) Running(name string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.isRunning(name)
}

func (c *Checker) isRunning(name string) bool {
	for _, holders := range c.running {
		for _, h := range holders {
			if h.Pod == name {
				return true
			}
		}
	}
	return false
}

// Counts returns the tally so far.
func (c *Checker) Counts() Counts {
	c.mu.Lock()
	defer c.mu.Unlock()
	counts := c.counts
	counts.Failed, counts.Holds = maps.Clone(counts.Failed), maps.Clone(counts.Holds)
	return counts
}

// Misses reports whether a snapshot lacks a container whose pod is not known to be ending.
// The caller should then tell of the latest evictions before it calls [Checker.Observe].
func (c *Checker) Misses(snapshot *Snapshot) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, h := range c.running[snapshot.Node] {
		if !h.pod.ending && !slices.ContainsFunc(snapshot.Containers, func(c lab.Container) bool { return c.ID == id }) {
			return true
		}
	}
	return false
}

// Observe checks one snapshot of a node. A node's snapshots must come in order.
func (c *Checker) Observe(snapshot *Snapshot) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var holders []holder
	before, now := c.running[snapshot.Node], map[string]holder{}
	for _, h := range snapshot.holders() {
		h.pod = c.pods[h.Pod]
		if h.pod == nil {
			continue
		}
		holders = append(holders, h)
		c.checkHealth(h)
		if h.Name != lab.MainContainer {
			continue
		}
		if !h.pod.ran {
			h.pod.ran, h.pod.ranAt = true, c.clock.Now()
			c.counts.Ran++
			if h.daemon != "" {
				c.counts.UnderMPS++
			}
		}
		h.pod.byDRA = !h.fromPlugin()
		first, seen := before[h.ID]
		if !seen {
			first = h
			c.checkDelivery(h)
		}
		now[h.ID] = first
		if h.instance != first.instance || h.inMIGMode != first.inMIGMode {
			c.violated(Undisturbed, "the MIG state changed under %s: it had %+v and has %+v",
				h, first.instance, h.instance)
		}
		if h.daemon != first.daemon {
			c.violated(Undisturbed, "the MPS daemon of %s has ended", h)
		}
	}
	for id, h := range before {
		if _, still := now[id]; !still {
			c.judgeEnd(h)
		}
	}
	c.running[snapshot.Node] = now
	c.checkSharing(snapshot, holders)
}

func (c *Checker) checkHealth(h holder) {
	for _, gpu := range h.GPUs {
		if c.dead[nodeGPU{h.Node, gpu}] {
			h.pod.lastOnDeadGPU = c.clock.Now()
		}
		if since, unhealthy := c.unhealthy[nodeGPU{h.Node, gpu}]; unhealthy && h.pod.isNewerThan(since) {
			c.violated(NotSick, "%s was created after GPU %d was known to be unhealthy", h, gpu)
		}
	}
}

func (c *Checker) checkDelivery(h holder) {
	ask := h.pod.Ask
	asked := len(h.GPUs) == max(ask.GPUs, 1) && h.instance.Profile == ask.Profile && h.inMIGMode == (ask.Profile != "")
	asked = asked && h.computePercent == ask.ComputePercent && (h.daemon != "") == (ask.ComputePercent > 0)
	if !asked || ask.ShareBytes != 0 && h.shareBytes != ask.ShareBytes {
		c.violated(AsAsked, "%s asked for %+v, and has %v with %v and MIG instance %+v and MPS daemon %q",
			h, ask, h.Devices, h.Env, h.instance, h.daemon)
	}
}

func (c *Checker) checkSharing(snapshot *Snapshot, holders []holder) {
	for index, gpu := range snapshot.GPUs {
		users := slices.DeleteFunc(slices.Clone(holders), func(h holder) bool {
			return !slices.Contains(h.GPUs, index)
		})
		shares, total, compute := map[string]bool{}, int64(0), 0
		for i, h := range users {
			if h.pod.ShareBytes != 0 && !shares[h.tenant()] {
				shares[h.tenant()] = true
				total, compute = total+h.pod.ShareBytes, compute+h.pod.ComputePercent
			}
			for _, other := range users[:i] {
				c.checkPair(index, other, h)
			}
		}
		if total > gpu.MemoryBytes || compute > 100 {
			c.violated(WithinCapacity, "the shares of %v come to %d MiB and %d%% of compute on GPU %d of %s",
				slices.Sorted(maps.Keys(shares)), total>>20, compute, index, snapshot.Node)
		}
	}
}

func (c *Checker) checkPair(gpu int, a, b holder) {
	switch {
	case a.tenant() == b.tenant():
	case a.pod.ShareBytes != 0 && b.pod.ShareBytes != 0:
	case a.isSlice() && b.isSlice() && a.instanceID != b.instanceID:
	default:
		c.violated(Exclusive, "%s and %s both have GPU %d", a, b, gpu)
	}
}

func (c *Checker) violated(invariant Invariant, format string, args ...any) {
	if err := invariant.Violated(format, args...); !c.reported[err] {
		c.reported[err] = true
		c.report(err)
	}
}
