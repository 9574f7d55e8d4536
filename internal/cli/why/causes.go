package why

import (
	"context"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/workload"
)

// findCauses narrows the nodes down step by step, and blames the step that leaves
// none. Labels come first, so that a mismatch is never taken for a shortage.
func (s *survey) findCauses(ctx context.Context) []Cause {
	selected := where(s.nodes, func(n *candidate) bool { return n.selected })
	allowed := where(s.nodes, (*candidate).isAllowed)
	switch {
	case len(s.nodes) == 0:
		return []Cause{causef(NoMatchingNode, "The cluster has no nodes.")}
	case len(selected) == 0:
		return []Cause{s.noMatchingNode("No node matches its selectors and affinity.", s.nodes)}
	case !s.devicesKnown && len(allowed) == 0:
		return []Cause{s.tainted(selected, false)}
	case !s.devicesKnown:
		return nil
	}
	if invalid := s.invalidClaim(selected); invalid != nil {
		return invalid
	}
	equipped := where(s.nodes, (*candidate).hasDevices)
	suitable, usable := where(selected, (*candidate).hasDevices), where(allowed, (*candidate).hasDevices)
	switch {
	case len(equipped) == 0:
		return []Cause{s.notOffered(selected)}
	case len(suitable) == 0:
		return []Cause{s.noMatchingNode("Its selectors and affinity rule out every node that has such GPUs.", equipped)}
	}

	causes := s.lackOfRoom(ctx, usable)
	hasRoom := func(n *candidate) bool { return n.now.fits && !n.isKeptForOthers() && s.holdersKnown }
	tainted := where(suitable, func(n *candidate) bool { return n.taint != nil })
	if withRoom := where(tainted, hasRoom); len(withRoom) > 0 {
		causes = append(causes, s.tainted(withRoom, true))
	} else if len(usable) == 0 {
		causes = append(causes, s.tainted(tainted, false))
	}
	elsewhere := where(equipped, func(n *candidate) bool { return !n.selected && n.taint == nil && hasRoom(n) })
	if len(elsewhere) > 0 {
		message := "There is room on " + namesOf(elsewhere) + ", which its selectors or affinity rule out."
		causes = append(causes, s.noMatchingNode(message, elsewhere))
	}
	return causes
}

// lackOfRoom explains nodes that the pod may use, and on none of which it can start now.
func (s *survey) lackOfRoom(ctx context.Context, nodes []*candidate) []Cause {
	kept := where(nodes, (*candidate).isKeptForOthers)
	if len(kept) == 0 {
		return s.shortages(ctx, nodes)
	}
	full := where(nodes, func(n *candidate) bool { return !n.now.fits && n.hasEnoughDevices() })
	return append(s.heldForOthers(kept), s.shortages(ctx, full)...)
}

// commonShortage returns a shortage if it is of the same limit or request on all the nodes.
func commonShortage(nodes []*candidate) *placement.Shortage {
	first := nodes[0].shortage()
	for _, n := range nodes {
		if s := n.shortage(); s == nil || s.Resource != first.Resource || s.Request != first.Request {
			return nil
		}
	}
	return first
}

// notOffered explains a limit or a request for which no node has any device.
func (s *survey) notOffered(nodes []*candidate) Cause {
	if withGPUs := where(nodes, func(n *candidate) bool { return n.Model.HasGPUs() }); len(withGPUs) > 0 {
		nodes = withGPUs
	}
	shortage := commonShortage(nodes)
	switch {
	case shortage == nil:
		c := causef(ResourceNotOffered, "No one node has all the kinds of device that it asks for.")
		c.fix("Split the pod", "")
		return c
	case shortage.Resource == "":
		return s.noMatchingDevice(shortage.Request, nodes)
	}
	if c := untranslatedHAMi(shortage.Resource); c != nil {
		return *c
	}
	c, offered := causef(ResourceNotOffered, "No node offers %s.", shortage.Resource), sets.New[string]()
	for _, n := range nodes {
		for name, amount := range n.Model.Object.Status.Allocatable {
			if workload.IsNVIDIAResource(name) && !amount.IsZero() {
				offered.Insert(string(name))
			}
		}
		if n.Problem != "" {
			c.detailf("%s: %s", n.Name, n.Problem)
		}
	}
	dra := where(nodes, func(n *candidate) bool { return n.Model.UsesPool() })
	if len(dra) > 0 {
		c.fix("Ask with a claim, as the GPUs of "+namesOf(dra)+" are served through DRA", "")
	}
	if len(offered) > 0 {
		c.fix("Ask for what is on offer: "+screen.Some(sets.List(offered), 2*mostNamed), "")
	} else if len(dra) == 0 {
		c.fix("See whether a device plugin serves any node", s.Kubectl.Command("get", "gpunodes", "-o", "wide"))
	}
	return c
}
