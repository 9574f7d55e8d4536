package scorer

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
)

const cycleKey fwk.StateKey = PackName

var errNoCycle = errors.New(PackName + " is not enabled at preFilter")

// cycle is one attempt to place a pod.
type cycle struct {
	question
	view *view
	// domainLabels is the profile's, with the clique's first.
	domainLabels []string
	// together is the pod's job, if it is to be kept close.
	together *cluster.Job
	// within is set if the job must stay in one domain.
	within *requirement
	// usesGPUs is set if the pod would get a GPU, or part of one, anywhere.
	usesGPUs bool
	// timedOut is set if some nodes were not planned in time.
	timedOut bool
	// steered is set once the pod's DRA devices have been chosen.
	steered bool
	// extended has the limits that DRA could serve.
	extended extendedResources
	// rejectedBy names the nodes that have lately not started a pod of the same workload.
	rejectedBy sets.Set[string]
	// follows has the pods that must reach the kubelet before this one is bound.
	follows []*corev1.Pod
	// preemption is set in the dry run of a gang's preemption. Only then are the pod's
	// request and its whole gang known.
	preemption *gangPreemption
	request    resources
	gang       *cluster.Job
}

// question is all that a plan depends on, apart from the node.
type question struct {
	demand   *cluster.Demand
	strategy cluster.Strategy
	// replicaOwner is the ReplicaSet or StatefulSet whose other pods this one keeps apart from.
	replicaOwner types.UID
}

// about returns the question as it bears on one node. Most have none of the owner's
// pods, and their plans then serve the next workload too.
func (q question) about(e *entry) question {
	if q.replicaOwner != "" && !slices.Contains(e.replicaOwners, q.replicaOwner) {
		q.replicaOwner = ""
	}
	return q
}

// Clone shares the cycle. It holds nothing that adding a pod to a node changes.
func (c *cycle) Clone() fwk.StateData { return c }

func readCycle(state fwk.CycleState) *cycle {
	data, _ := state.Read(cycleKey) // Nil when absent.
	c, _ := data.(*cycle)
	return c
}

// isLatest reports whether the view's DRA state is still the one that the cycle
// began with. A gang's cycles are taken up again after later ones have begun.
func (c *cycle) isLatest() bool { return c.view.latest == c && !c.steered }

// plan says what the pod would get on a node. The node may be a copy on which
// preemption has removed pods, or to which nominated pods were added.
func (c *cycle) plan(ctx context.Context, info fwk.NodeInfo) (*cluster.Node, cluster.Plan) {
	e := c.view.byName[info.Node().Name]
	if e == nil {
		return nil, cluster.Plan{Verdict: cluster.NoPlan}
	}
	node, q := e.host.Node, c.about(e)
	if !e.holds(info) {
		node = cluster.NewNode(info.Node(), podsOf(info), e.report, e.devices)
	} else if e.asked == q {
		return node, e.plan
	}
	return node, c.view.answer(ctx, node, q)
}
