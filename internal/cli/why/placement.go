package why

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/schema"
)

// findCauses narrows the nodes down step by step, and blames the step that leaves
// none. Labels come first, so that a mismatch is never taken for a shortage. It
// returns nothing if some node has room.
func (s *survey) findCauses(ctx context.Context) []Cause {
	if len(s.nodes) == 0 {
		return []Cause{causef(NoMatchingNode, "The cluster has no nodes.")}
	}
	selected, offering := where(s.nodes, func(n *candidate) bool { return n.selected }), where(s.nodes, (*candidate).offers)
	if len(selected) == 0 {
		return []Cause{s.noMatchingNode("No node matches its selectors and affinity.", s.nodes)}
	}
	if !s.devicesKnown {
		if !slices.ContainsFunc(selected, func(n *candidate) bool { return n.barrier == nil }) {
			return []Cause{s.tainted(selected, false)}
		}
		return nil
	}
	if broken := s.brokenClaim(selected); broken != nil {
		return broken
	}
	sick := where(selected, func(n *candidate) bool { return n.barrier == nil && n.isTooSick() })
	suitable, open := where(selected, (*candidate).offers), where(selected, (*candidate).isOpen)
	switch {
	case slices.ContainsFunc(open, (*candidate).hasRoom):
		return nil
	case len(suitable) > 0:
	case len(offering) > 0 && len(sick) == 0:
		return []Cause{s.noMatchingNode("Its selectors and affinity rule out every node that has such GPUs.", offering)}
	case len(sick) == 0 || slices.ContainsFunc(selected, func(n *candidate) bool { return len(n.Published()) > 0 }):
		return append([]Cause{s.notOffered(selected)}, s.outOfService(sick)...)
	}

	if !s.counted {
		return s.shortagesOfIdleNodes(open, sick, suitable)
	}
	causes := s.shortages(ctx, open, sick)
	barred := where(suitable, func(n *candidate) bool { return n.barrier != nil })
	if roomy := where(barred, (*candidate).hasRoom); len(roomy) > 0 {
		causes = append(causes, s.tainted(roomy, true))
	} else if len(open) == 0 && len(barred) > 0 {
		causes = append(causes, s.tainted(barred, false))
	}
	if elsewhere := where(offering, func(n *candidate) bool { return !n.selected && n.barrier == nil && n.hasRoom() }); len(elsewhere) > 0 {
		causes = append(causes, s.noMatchingNode(fmt.Sprintf("There is room on %s, which its selectors or affinity rule out.", namesOf(elsewhere)), elsewhere))
	}
	return causes
}

// notOffered explains a limit or a request for which no node has any device.
func (s *survey) notOffered(nodes []*candidate) Cause {
	for i := range nodes[0].mendedSupplies {
		if slices.ContainsFunc(nodes, func(n *candidate) bool { return n.mendedSupplies[i].Matching > 0 }) {
			continue
		}
		supply := &nodes[0].mendedSupplies[i]
		if supply.Resource == "" {
			return s.noMatchingDevice(supply, nodes)
		}
		c := causef(ResourceNotOffered, "No node offers %s.", supply.Resource)
		offered := sets.New[string]()
		for _, n := range nodes {
			for name, amount := range n.Object.Status.Allocatable {
				if strings.HasPrefix(string(name), schema.ResourcePrefix) && !amount.IsZero() {
					offered.Insert(string(name))
				}
			}
			if n.Problem != "" {
				c.detailf("%s: %s", n.Name, n.Problem)
			}
		}
		dra := where(nodes, func(n *candidate) bool { return len(n.Published()) > 0 })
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
	c := causef(ResourceNotOffered, "No one node has all the kinds of device that it asks for.")
	c.fix("Split the pod", "")
	return c
}
