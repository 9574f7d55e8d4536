package placement

import (
	"context"
	"slices"

	"github.com/gpupack/gpupack/internal/clusterstate"
)

// Want is what one of a pod's requests or limits could take of a node, were it empty.
type Want struct {
	// Count is how many of the Devices it takes.
	Count   int
	Devices []*clusterstate.Device
	// Capacities is what it asks of each.
	Capacities []clusterstate.Capacity
	// Resource is set for a device plugin's limit. Only whole GPUs are then listed in Devices.
	Resource *clusterstate.Resource
	// Whole is set if it gets only undivided GPUs.
	Whole bool
}

// Wants lists the alternatives for each request and limit that only the node's GPUs can serve.
// One with no alternative cannot be served there. A pod may not fit even where each has room,
// since they can compete for devices, and constraints and links are left out.
func (r *Request) Wants(ctx context.Context, n *clusterstate.Node) [][]Want {
	var wants [][]Want
	var merged []*selector
	add := func(alternatives []deviceRequest, isClaim bool) {
		options, known := wantsOf(ctx, n, alternatives)
		if !known {
			return
		}
		if first := &alternatives[0]; isClaim && len(alternatives) == 1 && len(options) == 1 &&
			options[0].Whole && first.isPlain() {
			if slices.Contains(merged, first.selector) {
				return
			}
			merged, options[0].Count = append(merged, first.selector), r.claimedWith(first.selector)
		}
		wants = append(wants, options)
	}
	for _, claim := range r.claims {
		for _, alternatives := range claim.requests {
			if !claim.allocated {
				add(alternatives, true)
			}
		}
	}
	for i := range r.limits {
		switch l := &r.limits[i]; {
		case l.isServedByDRA(n):
			add([]deviceRequest{*l.viaDRA}, false)
		case n.Resource(l.Name) != nil:
			wants = append(wants, []Want{wantOfLimit(n, l)})
		case l.viaDRA == nil:
			wants = append(wants, nil)
		}
	}
	return wants
}

func wantOfLimit(n *clusterstate.Node, l *limitRequest) Want {
	resource := n.Resource(l.Name)
	want := Want{Count: l.Total, Resource: resource, Whole: resource.GPUs != 0}
	for i := range resource.GPUs.All() {
		if g := &n.GPUs[i]; g.Fault == nil {
			want.Devices = append(want.Devices, g.Devices[0])
		}
	}
	return want
}

// wantsOf reports false if other devices than the node's GPUs could serve the request.
func wantsOf(ctx context.Context, n *clusterstate.Node, alternatives []deviceRequest) ([]Want, bool) {
	var wants []Want
	for i := range alternatives {
		o := option{deviceRequest: &alternatives[i], Selection: n.Pool.Select(ctx, alternatives[i].selector)}
		if o.mayUseOtherDevices() {
			return nil, false
		}
		want := Want{Count: o.needed(), Capacities: o.capacities}
		want.Whole = len(o.MIGDevices) == 0 && len(o.capacities) == 0 && !isSharedByDefault(o.Selection)
		for _, d := range slices.Concat(o.WholeGPUs, o.MIGDevices) {
			if d.IsLargeEnough(o.capacities) && d.Tolerated(o.tolerations) {
				want.Devices = append(want.Devices, d)
			}
		}
		if len(want.Devices) > 0 {
			wants = append(wants, want)
		}
	}
	return wants, true
}

// IsConstrained reports whether the pod takes only some sets of the devices that it selects.
func (r *Request) IsConstrained() bool {
	return r.nvlink || slices.ContainsFunc(r.claims, func(c claimRequest) bool {
		return len(c.constraints) > 0 || c.derivesAttributes
	})
}
