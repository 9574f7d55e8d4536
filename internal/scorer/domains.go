package scorer

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	schedulingv1beta1 "k8s.io/api/scheduling/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// The reasons follow a count in the pod's FailedScheduling Event.
const (
	withinRequires = ", which " + schema.AnnotationWithin + " requires"
	reasonNoLabel  = "node(s) had no %s label" + withinRequires
	reasonNoRoom   = "node(s) were in a %s domain with no room for the job's %d pods" + withinRequires
	reasonOutside  = "node(s) were outside the job's %s domain" + withinRequires
)

var errNoJob = errors.New("the pod belongs to no PodGroup or Job")

// jobsPlugin keeps the pods of a job together. It finds out what the job needs,
// and a packingProfile then chooses the domain, as that takes the other filters.
type jobsPlugin struct {
	handle fwk.Handle
	jobs   *jobs
}

var (
	_ fwk.PreFilterPlugin   = (*jobsPlugin)(nil)
	_ fwk.FilterPlugin      = (*jobsPlugin)(nil)
	_ fwk.EnqueueExtensions = (*jobsPlugin)(nil)
)

// requirement holds a pod to the domains that gpupack.io/within allows.
type requirement struct {
	key string
	// values is nil while any will do, and refusal is for the others.
	values  sets.Set[string]
	refusal string
	// unsettled is the job, while it has yet to find a domain with room.
	unsettled *cluster.Job
}

// domainOf returns a node's domain, and whether the pod may go there. A nil requirement allows any node.
func (r *requirement) domainOf(node *corev1.Node) (value string, allowed bool) {
	if r == nil {
		return "", true
	}
	value, set := node.Labels[r.key]
	return value, set && (r.values == nil || r.values.Has(value))
}

func (*jobsPlugin) Name() string { return JobsName }

// PreFilter adds the pod's job to the cycle.
func (p *jobsPlugin) PreFilter(ctx context.Context, state fwk.CycleState, pod *corev1.Pod, _ []fwk.NodeInfo) (*fwk.PreFilterResult, *fwk.Status) {
	c := readCycle(state)
	if c == nil {
		return nil, fwk.AsStatus(errNoCycle)
	}
	if jobKeyOf(pod) == (jobKey{}) {
		if metav1.HasAnnotation(pod.ObjectMeta, schema.AnnotationWithin) {
			warnOfAnnotation(ctx, p.handle, pod, schema.AnnotationWithin, errNoJob)
		}
		return nil, fwk.NewStatus(fwk.Skip)
	}
	m, kinds := p.membershipOf(ctx, pod, c.view), kindsFor(state, c.view)
	if policy, _ := podPolicy(pod, allocator.BestFit); c.usesGPUs && policy != allocator.Spread && !cluster.Pinned(pod, corev1.LabelHostname) {
		if job := m.job(ctx, kinds, max(m.missing(), len(m.waiting)), func(member *corev1.Pod) bool {
			return member == pod || cluster.AsksForDevices(member)
		}); job.Size()+len(job.Placed) > 1 {
			c.together = job
		}
	}
	if c.preemption != nil {
		c.gang = m.job(ctx, kinds, m.missing(), func(*corev1.Pod) bool { return true })
	}

	key, err := cluster.Within(append([]metav1.Object{pod}, m.owners...)...)
	warnOfAnnotation(ctx, p.handle, pod, schema.AnnotationWithin, err)
	if key == "" || cluster.Pinned(pod, key) {
		return nil, fwk.NewStatus(fwk.Skip)
	}
	c.within = newRequirement(key, m.job(ctx, kinds, m.missing(), func(member *corev1.Pod) bool { return cluster.SameWithin(pod, member) }))
	return nil, nil
}

func (*jobsPlugin) PreFilterExtensions() fwk.PreFilterExtensions { return nil }

func newRequirement(key string, job *cluster.Job) *requirement {
	switch begun := job.Begun(key); {
	case len(begun) > 0:
		return &requirement{key: key, values: begun, refusal: fmt.Sprintf(reasonOutside, key)}
	case job.Size() > 1:
		return &requirement{key: key, unsettled: job, refusal: fmt.Sprintf(reasonNoRoom, key, job.Size())}
	}
	return &requirement{key: key}
}

// Filter enforces gpupack.io/within.
func (*jobsPlugin) Filter(_ context.Context, state fwk.CycleState, _ *corev1.Pod, node fwk.NodeInfo) *fwk.Status {
	c := readCycle(state)
	if c == nil || c.within == nil {
		return fwk.AsStatus(errNoCycle)
	}
	switch _, allowed := c.within.domainOf(node.Node()); {
	case !metav1.HasLabel(node.Node().ObjectMeta, c.within.key):
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, fmt.Sprintf(reasonNoLabel, c.within.key))
	case !allowed:
		return fwk.NewStatus(fwk.UnschedulableAndUnresolvable, c.within.refusal)
	}
	return nil
}

// EventsToRegister lists what can make room in a domain, or lift the need.
func (*jobsPlugin) EventsToRegister(context.Context) ([]fwk.ClusterEventWithHint, error) {
	return []fwk.ClusterEventWithHint{
		{Event: fwk.ClusterEvent{Resource: fwk.AssignedPod, ActionType: fwk.Delete | fwk.UpdatePodScaleDown}},
		{Event: fwk.ClusterEvent{Resource: fwk.Node, ActionType: fwk.Add | fwk.UpdateNodeAllocatable | fwk.UpdateNodeLabel | fwk.UpdateNodeTaint}},
		{Event: fwk.ClusterEvent{Resource: fwk.ResourceSlice, ActionType: fwk.Add | fwk.Update}},
		{Event: fwk.ClusterEvent{Resource: fwk.ResourceClaim, ActionType: fwk.Update | fwk.Delete}, QueueingHintFn: queueIf(freedDevices)},
		{Event: fwk.ClusterEvent{Resource: fwk.PodGroup, ActionType: fwk.Update}, QueueingHintFn: annotationChanged[schedulingv1beta1.PodGroup](schema.AnnotationWithin)},
		{Event: fwk.ClusterEvent{Resource: fwk.TargetPod, ActionType: fwk.Update}, QueueingHintFn: annotationChanged[corev1.Pod](schema.AnnotationWithin)},
	}, nil
}

func freedDevices(_ *corev1.Pod, old, claim *resourceapi.ResourceClaim) bool {
	return old != nil && old.Status.Allocation != nil && (claim == nil || claim.Status.Allocation == nil)
}

// ChooseDomains leaves a job's first pod the domains that have room for all.
func (c *cycle) ChooseDomains(ctx context.Context, admits FeasibleFunc) {
	if c.within != nil && c.within.unsettled != nil {
		c.tryJob(ctx, *c.within.unsettled, admits, func(ctx context.Context, job *cluster.Job, hosts []*cluster.Host) {
			c.within.values = job.DomainsWithRoom(ctx, hosts, c.within.key)
		})
		if c.preemption != nil {
			c.keepLeastHarmfulDomains(ctx, admits)
		}
	}
}

// nearJob returns the nodes on which the pod keeps its job closest together, or
// all if it has no job.
func (c *cycle) nearJob(ctx context.Context, admits FeasibleFunc) []*entry {
	if c.together == nil {
		return c.view.entries
	}
	var near []*entry
	starts := func(node fwk.NodeInfo) bool { return !c.rejectedBy.Has(node.Node().Name) && admits(node) }
	c.tryJob(ctx, *c.together, starts, func(ctx context.Context, job *cluster.Job, hosts []*cluster.Host) {
		for _, host := range job.Together(ctx, hosts, c.domainLabels) {
			near = append(near, c.view.byName[host.Object.Name])
		}
	})
	return near
}

func (c *cycle) tryJob(ctx context.Context, job cluster.Job, admits FeasibleFunc, try func(context.Context, *cluster.Job, []*cluster.Host)) {
	start := time.Now()
	ctx, cancel := context.WithTimeout(ctx, planTimeout)
	defer cancel()
	hosts := make([]*cluster.Host, len(c.view.entries))
	for i, e := range c.view.entries {
		e.host.Plan, hosts[i] = e.plan, &e.host
	}
	admitted := map[*cluster.Host]bool{}
	job.Admits = func(host *cluster.Host) bool {
		if _, asked := admitted[host]; !asked {
			admitted[host] = admits(c.view.byName[host.Object.Name].info)
		}
		return admitted[host]
	}
	try(ctx, &job, hosts)
	observeCall(callJob, start, ctx.Err())
}
