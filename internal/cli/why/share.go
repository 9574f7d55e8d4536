package why

import (
	"fmt"
	"slices"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// unservedShare explains a share that no amount of room would give the pod. It is nil for any other pod.
func (e *evidence) unservedShare() *Cause {
	if err := workload.CheckShares(e.pod); err != nil {
		c := causef(ClaimMissing, "It cannot be scheduled: %v.", err)
		c.fix("Create the pod again once the MutatingAdmissionPolicy for shares is installed, which needs Kubernetes 1.36",
			e.Kubectl.Command("get", "mutatingadmissionpolicies"))
		return &c
	}
	if !workload.HasShare(&e.pod.Spec) || e.gaps.Has(snapshot.Nodes) || e.cluster.Gaps.Has(snapshot.Slices) {
		return nil
	}
	rules := e.rules()
	var plugin, draElsewhere []*candidate
	for _, n := range e.cluster.Nodes {
		isSelected := !slices.ContainsFunc(rules, func(r rule) bool { return !r.allows(n.Model.Object) })
		switch {
		case isDRANode(n) && isSelected:
			return nil
		case isDRANode(n):
			draElsewhere = append(draElsewhere, &candidate{Node: n})
		case isSelected && n.Model.HasGPUs() && placement.UntoleratedTaint(n.Model.Object, e.pod.Spec.Tolerations) == nil:
			plugin = append(plugin, &candidate{Node: n})
		}
	}
	if len(plugin) == 0 {
		return nil
	}
	c := causef(NodeMode, "A share of a GPU needs a node whose mode is %s. It can use only %s, whose mode is %s.",
		v1alpha1.ModeDRA, namesOf(plugin), v1alpha1.ModeDevicePlugin)
	if len(draElsewhere) > 0 {
		c.fix("Change its selectors or affinity to allow "+namesOf(draElsewhere), "")
	}
	c.fix("Give a node to the DRA driver, which takes over when the node's GPU pods have ended",
		e.Kubectl.Command("label", "node", plugin[0].Name, schema.LabelMode+"="+string(v1alpha1.ModeDRA), "--overwrite"))
	return &c
}

// isDRANode also holds for a node that is being handed to the DRA driver.
func isDRANode(n *snapshot.Node) bool {
	return n.Mode == v1alpha1.ModeDRA || n.Model.UsesPool() || n.Model.Object.Labels[schema.LabelMode] == string(v1alpha1.ModeDRA)
}

func describeShare(share workload.Share) string {
	amount, gpus := screen.Bytes(share.MemoryBytes), "a GPU"
	if share.MemoryBytes == 0 {
		amount = fmt.Sprintf("%g%%", float64(share.Millionths)*100/workload.WholeGPU)
	}
	if share.Count > 1 {
		gpus = fmt.Sprintf("each of %d GPUs", share.Count)
	}
	if share.ComputePercent > 0 {
		return fmt.Sprintf("%s of the memory and %d%% of the compute of %s", amount, share.ComputePercent, gpus)
	}
	return amount + " of " + gpus
}
