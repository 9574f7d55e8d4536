package why

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
)

// shortages says what the nodes that the pod may use are short of. The count of
// free GPUs is to blame only if nothing more particular is.
func (s *survey) shortages(ctx context.Context, open, sick []*candidate) []Cause {
	causes := slices.Concat(s.crowded(where(open, (*candidate).isCrowded)), s.unlinked(where(open, (*candidate).isUnlinked)), s.outOfService(sick))
	if len(open) == 0 {
		return causes
	}
	if len(causes) == 0 {
		causes = []Cause{s.tooFew(open)}
	}
	s.offerRoom(ctx, &causes[0], open)
	return causes
}

// shortagesOfIdleNodes is for a user who cannot see what other teams hold. It
// names only what holds however many of their pods there are.
func (s *survey) shortagesOfIdleNodes(open, sick, suitable []*candidate) []Cause {
	switch {
	case len(sick) > 0:
		return s.outOfService(sick)
	case len(open) == 0:
		return []Cause{s.tainted(suitable, false)}
	}
	causes := s.crowded(where(open, (*candidate).isCrowded))
	if len(causes) == 0 {
		causes = []Cause{s.tooFew(open)}
	}
	causes[0].detailf("This counts only the pods of %s, so even less may be free.", s.pod.Namespace)
	return causes
}

func (s *survey) outOfService(nodes []*candidate) []Cause {
	if len(nodes) == 0 {
		return nil
	}
	c := causef(SickGPUs, "It would fit on %s, but for GPUs that are sick or cordoned.", namesOf(nodes))
	if !s.counted {
		c.Message = fmt.Sprintf("It could use %s, but for GPUs that are sick or cordoned.", namesOf(nodes))
	}
	if !slices.ContainsFunc(nodes, func(n *candidate) bool { return n.Problem == "" }) {
		c = causef(AgentNotServing, "The GPUs of %s, where it could go, are not being served.", namesOf(nodes))
	}
	for _, n := range nodes {
		c.Details, c.Fixes = append(c.Details, repair.Faults(n.Node)...), append(c.Fixes, s.Kubectl.Fixes(n.Node)...)
	}
	if len(c.Fixes) == 0 {
		c.fix("See the node's Events, and its agent's pod", s.Kubectl.Command("describe", "node", nodes[0].Name))
	}
	return []Cause{c}
}

func (s *survey) unlinked(nodes []*candidate) []Cause {
	if len(nodes) == 0 {
		return nil
	}
	c := causef(NoLinkedSet, "Enough GPUs are free, but no NVLinked set of them.")
	for _, n := range nodes {
		switch {
		case !slices.ContainsFunc(n.supplies, func(s cluster.Supply) bool { return s.Whole || s.ShareBytes > 0 }):
			c.detailf("%s: MIG devices and replicas are never NVLinked.", n.Name)
		case n.View.Free().Wiring == nil:
			c.detailf("%s: its links are not known, as it has no usable GPUNode.", n.Name)
		default:
			c.detailf("%s: GPUs %s are free.", n.Name, screen.Ranges(slices.Collect(n.Idle().All())))
		}
	}
	c.fix("Do without NVLink", s.command("annotate", "pod", s.pod.Name, schema.AnnotationLinks+"-"))
	return []Cause{c}
}

// crowded has a cause for each thing that the nodes with the GPUs lack.
func (s *survey) crowded(nodes []*candidate) []Cause {
	var causes []Cause
	for _, name := range slices.Sorted(maps.Keys(s.requests)) {
		lacking := where(nodes, func(n *candidate) bool { return slices.Contains(n.lacks, name) })
		if len(lacking) == 0 {
			continue
		}
		best := slices.MaxFunc(lacking, func(a, b *candidate) int { return cmp.Compare(a.left[name], b.left[name]) })
		reason, what := CPUOrMemory, "Too little "+resourceNoun(name)
		if name != corev1.ResourceCPU && name != corev1.ResourceMemory {
			reason = OtherResource
		}
		if name == corev1.ResourcePods {
			what = "Too few places for pods"
		}
		if len(best.supplies) > 0 {
			what += " where the GPUs are free"
		}
		c := causef(reason, "%s: at most %s left, on %s, and %s needed.", what, amountOf(name, best.left[name]), best.Name, amountOf(name, s.requests[name]))
		if len(best.lacks) == 1 && best.left[name] > 0 {
			c.fix("Request less "+resourceNoun(name), "")
		}
		causes = append(causes, c)
	}
	return causes
}

// tally sums one of the pod's limits or requests over some nodes.
type tally struct {
	cluster.Supply
	// mostFree and mostMatching are the most on one node.
	mostFree, mostMatching int
	// serving counts the nodes with enough free.
	serving int
}

func tallyOf(nodes []*candidate, index int) tally {
	t := tally{Supply: nodes[0].mendedSupplies[index]}
	t.Free, t.Matching, t.FreeBytes, t.MostBytes = 0, 0, 0, 0
	for _, n := range nodes {
		now, mended := &n.supplies[index], &n.mendedSupplies[index]
		t.Needed, t.Free, t.Matching, t.FreeBytes = min(t.Needed, mended.Needed), t.Free+now.Free, t.Matching+mended.Matching, t.FreeBytes+now.FreeBytes
		t.mostFree, t.mostMatching, t.MostBytes = max(t.mostFree, now.Free), max(t.mostMatching, mended.Matching), max(t.MostBytes, now.MostBytes)
		if now.Free >= now.Needed {
			t.serving++
		}
	}
	return t
}

func (t *tally) noun() string {
	switch {
	case t.Whole:
		return "GPUs"
	case t.ShareBytes > 0:
		return "GPUs with " + screen.Bytes(t.ShareBytes) + " to spare"
	case t.Resource != "":
		return string(t.Resource)
	}
	return "devices for its request " + t.Request
}

// tooFew goes by the limit or request that the fewest nodes could serve.
func (s *survey) tooFew(nodes []*candidate) Cause {
	t := tally{serving: len(nodes)}
	for i := range nodes[0].supplies {
		if next := tallyOf(nodes, i); next.serving < t.serving {
			t = next
		}
	}
	var c Cause
	switch oneShare := t.ShareBytes > 0 && t.Needed == 1; {
	case t.serving > 0:
		return s.unmetConstraints()
	case t.Matching < t.Needed:
		c = causef(TooFewGPUs, "Too few %s: %d in all, %d needed.", t.noun(), t.Matching, t.Needed)
		c.fix("Ask for fewer, or add a larger node", "")
	case t.mostMatching < t.Needed:
		c = causef(NoNodeLargeEnough, "No node has that many %s: at most %d on one node, %d needed.", t.noun(), t.mostMatching, t.Needed)
		c.fix(fmt.Sprintf("A pod runs on one node, so split the job into pods of at most %d", t.mostMatching), "")
	case oneShare && t.FreeBytes >= t.ShareBytes:
		c = causef(Scattered, "GPU memory is scattered: %s free, at most %s on one GPU, %s needed.", screen.Bytes(t.FreeBytes), screen.Bytes(t.MostBytes), screen.Bytes(t.ShareBytes))
	case oneShare && t.FreeBytes > 0:
		c = causef(TooFewGPUs, "Too little GPU memory: %s free, %s needed.", screen.Bytes(t.FreeBytes), screen.Bytes(t.ShareBytes))
	case t.Free >= t.Needed:
		c = causef(Scattered, "The %s are scattered: %d free, at most %d on one node, %d needed.", t.noun(), t.Free, t.mostFree, t.Needed)
	default:
		c = causef(TooFewGPUs, "Too few %s: %d free, %d needed.", t.noun(), t.Free, t.Needed)
	}
	sick := 0
	for _, n := range nodes {
		for i := range n.GPUs {
			if n.GPUs[i].State == snapshot.Sick {
				sick++
			}
		}
	}
	if sick > 0 {
		c.detailf("Those nodes also have %s, but mending them would not be enough.", screen.Count(sick, "sick GPU"))
	}
	return c
}
