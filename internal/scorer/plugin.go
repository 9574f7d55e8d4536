package scorer

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	policylisters "k8s.io/client-go/listers/policy/v1"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
)

// packPlugin ranks the nodes for a pod.
//
// It has no SignPod, which turns batching off: scores that are kept from one pod
// to the next go stale with every GPU that is handed out.
type packPlugin struct {
	settings
	handle   fwk.Handle
	upstream Upstream
	view     *view
	budgets  policylisters.PodDisruptionBudgetLister
}

var (
	_ fwk.PreFilterPlugin          = (*packPlugin)(nil)
	_ fwk.FilterPlugin             = (*packPlugin)(nil)
	_ fwk.ScorePlugin              = (*packPlugin)(nil)
	_ fwk.ReservePlugin            = (*packPlugin)(nil)
	_ fwk.PreBindPlugin            = (*packPlugin)(nil)
	_ fwk.PodGroupPostFilterPlugin = (*packPlugin)(nil)
	_ fwk.EnqueueExtensions        = (*packPlugin)(nil)
)

func (*packPlugin) Name() string { return PackName }

// PreFilter plans the pod on every node.
func (p *packPlugin) PreFilter(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, nodes []fwk.NodeInfo) (*fwk.PreFilterResult, *fwk.Status) {
	policy, err := podPolicy(pod, p.policy)
	warnOfAnnotation(ctx, p.handle, pod, schema.AnnotationPolicy, err)
	_, err = cluster.NeedsNVLink(pod)
	warnOfAnnotation(ctx, p.handle, pod, schema.AnnotationLinks, err)

	c, err := p.view.startCycle(ctx, pod, policy, nodes)
	if err != nil {
		return nil, fwk.AsStatus(err)
	}
	if err := c.demand.Fault(); err != nil {
		return nil, fwk.NewStatus(fwk.UnschedulableAndUnresolvable, err.Error())
	}
	if refusal := p.joinRefusal(pod); refusal != "" {
		return nil, fwk.NewStatus(fwk.UnschedulableAndUnresolvable, refusal)
	}
	c.domainLabels = p.domainLabels
	state.Write(cycleKey, c)
	overstated := slices.ContainsFunc(p.view.entries, func(e *entry) bool { return e.host.Node.Overstated() })
	if !overstated && !c.demand.NVLink() && pod.Status.ExtendedResourceClaimStatus == nil {
		return nil, fwk.NewStatus(fwk.Skip)
	}
	return nil, nil
}

func (*packPlugin) PreFilterExtensions() fwk.PreFilterExtensions { return nil }

// Filter keeps a pod off a node that could not start it, though Kubernetes thinks
// so, or whose device plugin would give it less than the NVLink it needs.
func (p *packPlugin) Filter(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, node fwk.NodeInfo) *fwk.Status {
	c := readCycle(state)
	if c == nil {
		return fwk.AsStatus(errNoCycle)
	}
	if keepsStaleClaim(pod, node) {
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonStaleClaim)
	}
	e := p.view.byName[node.Node().Name]
	if e == nil || !c.demand.NVLink() && !e.host.Node.Overstated() {
		return nil
	}
	switch _, plan := c.plan(ctx, node); {
	case plan.Verdict == cluster.Unserved:
		p.view.reports.retryOnChange(e, pod)
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, reasonUnserved)
	case plan.Verdict == cluster.Withdrawn:
		p.view.reports.retryOnChange(e, pod)
		return fwk.NewStatus(fwk.Unschedulable, reasonWithdrawn)
	case c.demand.NVLink() && !plan.Placed() && !plan.UsesDRA:
		return fwk.NewStatus(fwk.Unschedulable, reasonUnlinked)
	}
	return nil
}

// Score leaves the work to NormalizeScore, since plans have an order but no number.
func (p *packPlugin) Score(context.Context, fwk.CycleState, *corev1.Pod, fwk.NodeInfo) (int64, *fwk.Status) {
	return 0, nil
}

func (p *packPlugin) ScoreExtensions() fwk.ScoreExtensions { return p }

// NormalizeScore scores by rank, as only the order of costs has meaning. A GPU
// pod takes the first of equal nodes by name: random ties fragment the cluster.
func (p *packPlugin) NormalizeScore(ctx context.Context, state fwk.CycleState, _ *corev1.Pod, scores fwk.NodeScoreList) *fwk.Status {
	c := readCycle(state)
	if c == nil {
		return fwk.AsStatus(errNoCycle)
	}
	type rankedNode struct {
		*fwk.NodeScore
		plan cluster.Plan
	}
	ranked := make([]*rankedNode, len(scores))
	for i := range scores {
		ranked[i] = &rankedNode{&scores[i], cluster.Plan{Verdict: cluster.NoPlan}}
		if e := c.view.byName[scores[i].Name]; e != nil {
			_, ranked[i].plan = c.plan(ctx, e.info)
		}
	}
	slices.SortFunc(ranked, func(a, b *rankedNode) int {
		return cmp.Or(a.plan.Compare(&b.plan), cmp.Compare(a.Name, b.Name))
	})
	score := fwk.MaxScore
	for i, node := range ranked {
		if i > 0 && (c.usesGPUs || node.plan.Compare(&ranked[i-1].plan) != 0) {
			score = max(score-1, fwk.MinScore)
		}
		node.Score = score
	}
	return nil
}

// Reserve notes which GPUs the kubelet is expected to give the pod.
func (p *packPlugin) Reserve(_ context.Context, state fwk.CycleState, pod *corev1.Pod, nodeName string) *fwk.Status {
	if c := readCycle(state); c == p.view.latest {
		if e := p.view.byName[nodeName]; e != nil && e.plan.GPUs != 0 && !e.plan.UsesDRA && e.host.Node.Free().Wiring != nil {
			p.view.reports.predictions.expect(pod, e.plan.GPUs)
			c.follows = mustFollow(pod, e)
		}
	}
	return nil
}

// Unreserve has nothing to undo: a later attempt replaces the prediction.
func (*packPlugin) Unreserve(context.Context, fwk.CycleState, *corev1.Pod, string) {}
