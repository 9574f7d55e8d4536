package scorer

import (
	"context"
	"errors"
	"iter"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

const jobBuilderKey fwk.StateKey = JobsName + "/builder"

var errNoJob = errors.New("the pod belongs to no PodGroup or Job")

// jobsPlugin keeps the pods of a job together. It finds out what the job needs. The
// [Ranker] then chooses the domain, since that takes the other plugins' filters.
type jobsPlugin struct {
	handle fwk.Handle
	jobs   *jobLister
}

var (
	_ fwk.PreFilterPlugin   = (*jobsPlugin)(nil)
	_ fwk.FilterPlugin      = (*jobsPlugin)(nil)
	_ fwk.EnqueueExtensions = (*jobsPlugin)(nil)
)

func (*jobsPlugin) Name() string { return JobsName }

func (*jobsPlugin) EventsToRegister(context.Context) ([]fwk.ClusterEventWithHint, error) {
	return jobsEvents, nil
}

// PreFilter adds the pod's job to the cycle.
func (p *jobsPlugin) PreFilter(
	ctx context.Context, state fwk.CycleState, pod *corev1.Pod, _ []fwk.NodeInfo,
) (*fwk.PreFilterResult, *fwk.Status) {
	c := readCycle(state)
	if c == nil {
		return nil, fwk.AsStatus(errNoCycle)
	}
	key := workload.GroupKeyOf(pod)
	if key == (workload.GroupKey{}) {
		if metav1.HasAnnotation(pod.ObjectMeta, schema.AnnotationWithin) {
			warnOfAnnotation(ctx, p.handle, pod, schema.AnnotationWithin, errNoJob)
		}
		return nil, fwk.NewStatus(fwk.Skip)
	}
	// The lookup fails for a pod of no PodGroup, and where gangs are switched off.
	podGroup, _ := p.handle.SnapshotSharedLister().PodGroups().Get(key.PodGroup.Namespace, key.PodGroup.Name)
	group := workload.ResolveGroup(pod, p.members(c, key), podGroup, p.jobs.jobOf(ctx, pod))
	builder := jobBuilderFor(state, c.planner)

	// A profile whose own policy is spread still keeps jobs together.
	policy, _ := podPolicy(pod, allocator.BestFit)
	if c.usesGPUs && policy != allocator.Spread && !workload.SelectorFixesLabel(pod, corev1.LabelHostname) {
		if job := builder.WithDevices(ctx, group); job.Size()+len(job.Placed) > 1 {
			c.together = job
		}
	}
	if c.preemption != nil {
		c.gang = builder.Gang(ctx, group)
	}

	label, err := group.Within()
	warnOfAnnotation(ctx, p.handle, pod, schema.AnnotationWithin, err)
	if label == "" {
		return nil, fwk.NewStatus(fwk.Skip)
	}
	job := builder.Within(ctx, group)
	if len(job.Placed) == 0 && !c.inGang {
		job.Placed = c.nodesOfNominatedMembers()
	}
	c.within = newDomainRequirement(label, job)
	return nil, nil
}

func (*jobsPlugin) PreFilterExtensions() fwk.PreFilterExtensions { return nil }

// members yields the group's pods that are on nodes, assumed ones included, and then a
// PodGroup's unscheduled pods.
func (p *jobsPlugin) members(c *cycle, key workload.GroupKey) iter.Seq[*corev1.Pod] {
	return func(yield func(*corev1.Pod) bool) {
		for n := range c.planner.nodes.ofGroup[key] {
			for _, pod := range n.Pods {
				if workload.GroupKeyOf(pod) == key && !yield(pod) {
					return
				}
			}
		}
		group, err := p.handle.SnapshotSharedLister().PodGroupStates().Get(key.PodGroup.Namespace, key.PodGroup.Name)
		if err != nil {
			return
		}
		for _, pod := range group.UnscheduledPods() {
			if !yield(pod) {
				return
			}
		}
	}
}

// gangJobBuilder is shared by a gang's pods for one attempt, so that each is read only once.
type gangJobBuilder struct{ *placement.JobBuilder }

func (b gangJobBuilder) Clone() fwk.StateData { return b }

func jobBuilderFor(state fwk.CycleState, p *planner) *placement.JobBuilder {
	fresh := placement.NewJobBuilder(p.requestOf, p.nodes.nodeObject)
	if !state.IsPodGroupSchedulingCycle() {
		return fresh
	}
	gang := state.GetPodGroupSchedulingCycle()
	data, _ := gang.Read(jobBuilderKey) // Nil when absent.
	if shared, ok := data.(gangJobBuilder); ok {
		return shared.JobBuilder
	}
	gang.Write(jobBuilderKey, gangJobBuilder{fresh})
	return fresh
}

// Filter enforces gpupack.io/within.
func (*jobsPlugin) Filter(_ context.Context, state fwk.CycleState, _ *corev1.Pod, node fwk.NodeInfo) *fwk.Status {
	c := readCycle(state)
	if c == nil || c.within == nil {
		return fwk.AsStatus(errNoCycle)
	}
	return c.within.filter(node.Node())
}
