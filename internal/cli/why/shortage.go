package why

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
)

// shortages says what the usable nodes are short of. The count of free GPUs is
// blamed only if nothing more particular is.
func (s *survey) shortages(ctx context.Context, nodes []*candidate) []Cause {
	if len(nodes) == 0 {
		return nil
	}
	causes := slices.Concat(
		s.insufficientResources(where(nodes, (*candidate).lacksOnlyResources)),
		s.notLinked(where(nodes, (*candidate).lacksOnlyLinks)),
		s.outOfService(where(nodes, (*candidate).lacksHealthyGPUs)),
		s.heldUnderOldConfig(ctx, nodes),
	)
	if len(causes) == 0 {
		// A node that allows only one replica never has room, so its free ones do not count.
		single := where(nodes, (*candidate).allowsOnlyOneReplica)
		if others := where(nodes, func(n *candidate) bool { return !n.allowsOnlyOneReplica() }); len(others) > 0 {
			causes = append(causes, s.tooFew(others))
		}
		if len(single) > 0 {
			causes = append(causes, tooManyReplicas(single))
		}
	}
	if !s.holdersKnown {
		causes[0].detailf("This counts only the pods of %s, so even less may be free.", s.pod.Namespace)
	}
	causes[0].lacksRoom = slices.ContainsFunc(nodes, (*candidate).hasEnoughDevices)
	return causes
}

func (c *candidate) allowsOnlyOneReplica() bool { return c.now.Reason == placement.TooManyReplicas }

func tooManyReplicas(nodes []*candidate) Cause {
	c := causef(NoNodeLargeEnough, "The GPUs of %s are shared, and failRequestsGreaterThanOne allows a container one replica.",
		namesOf(nodes))
	c.fix("Ask for 1, or use a node whose GPUs are not shared", "")
	return c
}

// wouldFit begins a sentence about nodes on which the pod fits under some assumption.
func (s *survey) wouldFit(nodes []*candidate) string {
	if !s.holdersKnown {
		return "It could use the GPUs of " + namesOf(nodes)
	}
	return "It would fit on " + namesOf(nodes)
}

func (s *survey) outOfService(nodes []*candidate) []Cause {
	if len(nodes) == 0 {
		return nil
	}
	var c Cause
	fitting := where(nodes, func(n *candidate) bool { return n.healthy.fits })
	switch {
	case !slices.ContainsFunc(nodes, func(n *candidate) bool { return n.Problem == "" }):
		c = causef(AgentNotServing, "The GPUs of %s, where it could go, are not being served.", namesOf(nodes))
	case len(fitting) > 0:
		c, nodes = causef(SickGPUs, "%s, but for GPUs that are unhealthy or cordoned.", s.wouldFit(fitting)), fitting
	default:
		c = causef(SickGPUs, "The GPUs that it needs on %s are unhealthy or cordoned.", namesOf(nodes))
	}
	for _, n := range nodes {
		c.Details, c.Fixes = append(c.Details, repair.Faults(n.Node)...), append(c.Fixes, s.Kubectl.Fixes(n.Node)...)
		if len(n.insufficient) > 0 {
			c.detailf("%s also has too little %s left.", n.Name, resourceNoun(n.insufficient[0]))
		}
	}
	if len(c.Fixes) == 0 {
		c.fix("See the node's Events, and its agent's pod", s.Kubectl.Command("describe", "node", nodes[0].Name))
	}
	return []Cause{c}
}

// heldUnderOldConfig finds healthy GPUs that the device plugin withholds until their pods have ended.
func (s *survey) heldUnderOldConfig(ctx context.Context, nodes []*candidate) []Cause {
	for _, n := range nodes {
		var holders []*corev1.Pod
		for _, h := range n.Holdings() {
			if h.GPU != nil && h.GPU.FirstFault() != nil &&
				h.GPU.FirstFault().Reason == v1alpha1.FaultHeldUnderOldConfig {
				holders = append(holders, where(n.Model.Pods, h.Is)...)
			}
		}
		if len(holders) == 0 || !s.fits(ctx, n.Model.Without(holders...)) {
			continue
		}
		c := causef(TooFewGPUs, "The GPUs that it needs on %s are held under an old config, by %s.",
			n.Name, screen.Some(podNames(holders), mostNamed))
		c.Details = repair.Faults(n.Node)
		return []Cause{c}
	}
	return nil
}

func (s *survey) notLinked(nodes []*candidate) []Cause {
	if len(nodes) == 0 {
		return nil
	}
	c := causef(NoLinkedSet, "Enough GPUs are free, but no NVLinked set of them.")
	for _, n := range nodes {
		switch {
		case n.now.GPUs.Len() < 2:
			c.detailf("%s: MIG devices and replicas are never NVLinked.", n.Name)
		case n.Model.Wiring() == nil:
			c.detailf("%s: its links are not known, as it has no usable GPUNode.", n.Name)
		default:
			c.detailf("%s: GPUs %s are free.",
				n.Name, screen.Ranges(slices.Collect((n.Model.FreeGPUs() | n.now.GPUs).All())))
		}
	}
	c.fix("Do without NVLink", s.command("annotate", "pod", s.pod.Name, schema.AnnotationLinks+"-"))
	return []Cause{c}
}

// insufficientResources has a cause for each resource that the nodes with the GPUs lack.
func (s *survey) insufficientResources(nodes []*candidate) []Cause {
	names := sets.New[corev1.ResourceName]()
	for _, n := range nodes {
		names.Insert(n.insufficient...)
	}
	var causes []Cause
	for _, name := range sets.List(names) {
		lacking := where(nodes, func(n *candidate) bool { return slices.Contains(n.insufficient, name) })
		best := slices.MaxFunc(lacking, func(a, b *candidate) int {
			return cmp.Compare(a.Model.Left(name), b.Model.Left(name))
		})
		reason, what, left := CPUOrMemory, "Too little "+resourceNoun(name), best.Model.Left(name)
		if name != corev1.ResourceCPU && name != corev1.ResourceMemory {
			reason = OtherResource
		}
		if name == corev1.ResourcePods {
			what = "Too few places for pods"
		}
		if best.now.UsesGPUs {
			what += " where the GPUs are free"
		}
		c := causef(reason, "%s: at most %s left, on %s, and %s needed.",
			what, amountOf(name, left), best.Name, amountOf(name, s.request.Resources().Of(name)))
		if len(best.insufficient) == 1 && left > 0 {
			c.fix("Request less "+resourceNoun(name), "")
		}
		causes = append(causes, c)
	}
	return causes
}

func amountOf(name corev1.ResourceName, value int64) string {
	switch {
	case name == corev1.ResourceCPU:
		return screen.CPU(value)
	case name == corev1.ResourceMemory, name == corev1.ResourceEphemeralStorage,
		strings.HasPrefix(string(name), corev1.ResourceHugePagesPrefix):
		return screen.Bytes(value)
	}
	return fmt.Sprint(max(value, 0))
}

func resourceNoun(name corev1.ResourceName) string {
	if name == corev1.ResourceCPU {
		return "CPU"
	}
	return string(name)
}

// shortage is what the node lacks now, or nil. Its count of matching devices
// includes those that are not published because they are unhealthy.
func (c *candidate) shortage() *placement.Shortage {
	now, healthy := c.now.Shortage, c.healthy.Shortage
	if now == nil || healthy == nil || now.Resource != healthy.Resource || now.Request != healthy.Request {
		return cmp.Or(healthy, now)
	}
	merged := *healthy
	merged.Free, merged.FreeBytes, merged.MostBytes = now.Free, now.FreeBytes, now.MostBytes
	return &merged
}

// tooFew sums up the nodes' shortages of one limit or request.
func (s *survey) tooFew(nodes []*candidate) Cause {
	common := commonShortage(nodes)
	if common == nil {
		return s.unmetConstraints(nodes)
	}
	noun, needed, share := nounOf(common), common.Needed, common.ShareBytes
	var free, mostFree, matching, mostMatching int
	var freeBytes, mostBytes int64
	for _, n := range nodes {
		short := n.shortage()
		needed = min(needed, short.Needed)
		free, mostFree = free+short.Free, max(mostFree, short.Free)
		matching, mostMatching = matching+short.Matching, max(mostMatching, short.Matching)
		freeBytes, mostBytes = freeBytes+short.FreeBytes, max(mostBytes, short.MostBytes)
	}
	var c Cause
	switch oneShare := share > 0 && needed == 1; {
	case matching < needed:
		c = causef(TooFewGPUs, "Too few %s: %d in all, %d needed.", noun, matching, needed)
		c.fix("Ask for fewer, or add a larger node", "")
	case mostMatching < needed:
		c = causef(NoNodeLargeEnough, "No node has that many %s: at most %d on one node, %d needed.",
			noun, mostMatching, needed)
		c.fix(fmt.Sprintf("A pod runs on one node, so split the job into pods of at most %d", mostMatching), "")
	case oneShare && mostBytes >= share:
		c = causef(TooFewGPUs, "The GPUs with %s to spare have too little compute, or too few equal shares, left.",
			screen.Bytes(share))
	case oneShare && freeBytes >= share:
		c = causef(Scattered, "GPU memory is scattered: %s free, at most %s on one GPU, %s needed.",
			screen.Bytes(freeBytes), screen.Bytes(mostBytes), screen.Bytes(share))
	case oneShare && freeBytes > 0:
		c = causef(TooFewGPUs, "Too little GPU memory: %s free, %s needed.",
			screen.Bytes(freeBytes), screen.Bytes(share))
	case free >= needed:
		c = causef(Scattered, "The %s are scattered: %d free, at most %d on one node, %d needed.",
			noun, free, mostFree, needed)
	default:
		c = causef(TooFewGPUs, "Too few %s: %d free, %d needed.", noun, free, needed)
	}
	var faults []string
	for _, n := range nodes {
		faults = append(faults, repair.Faults(n.Node)...)
	}
	if len(faults) > 0 {
		c.detailf("Some GPUs there are out of service, but it would not fit with them either.")
		c.Details = append(c.Details, faults...)
	}
	return c
}

func nounOf(s *placement.Shortage) string {
	switch {
	case s.Whole:
		return "GPUs"
	case s.ShareBytes > 0:
		return "GPUs with " + screen.Bytes(s.ShareBytes) + " to spare"
	case s.Resource != "":
		return string(s.Resource)
	}
	return "devices for its request " + s.Request
}
