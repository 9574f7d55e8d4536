package why

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	schedulingv1beta1 "k8s.io/api/scheduling/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	schedulinghelpers "k8s.io/component-helpers/scheduling/corev1"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
)

// minCount is 0 unless there is a group, and it is a gang.
func minCount(group *schedulingv1beta1.PodGroup) int {
	if group == nil || group.Spec.SchedulingPolicy.Gang == nil {
		return 0
	}
	return int(group.Spec.SchedulingPolicy.Gang.MinCount)
}

// groupKey is equal for the pods of one PodGroup, or else of one Job.
func (e *evidence) groupKey() string {
	if e.job != nil && cluster.GroupName(e.pod) == "" {
		return string(e.job.UID)
	}
	return e.pod.Namespace + "/" + cluster.GroupName(e.pod)
}

// members returns the pods of the pod's group, or else of its Job, itself first.
func (e *evidence) members() []*corev1.Pod {
	members, group := []*corev1.Pod{e.pod}, cluster.GroupName(e.pod)
	for _, pod := range e.cluster.Pods {
		if pod.Namespace != e.pod.Namespace || pod.UID == e.pod.UID || pod.DeletionTimestamp != nil {
			continue
		}
		if group != "" && cluster.GroupName(pod) == group || group == "" && e.job != nil && metav1.IsControlledBy(pod, e.job) {
			members = append(members, pod)
		}
	}
	return members
}

// memberCauses finds what keeps the scheduler from trying the pod's group at all.
func (e *evidence) memberCauses() []Cause {
	if e.overview == nil || cluster.GroupName(e.pod) == "" {
		return e.checkMembers()
	}
	return cached(e.overview.memberCauses, fmt.Sprint(e.groupKey(), e.pod.Spec.SchedulingGates), e.checkMembers)
}

func (e *evidence) checkMembers() []Cause {
	name := cluster.GroupName(e.pod)
	if name == "" || e.gaps.Has(podGroups) {
		return nil
	}
	if e.group == nil {
		c := causef(GangShortOfMembers, "Its PodGroup %s does not exist.", name)
		c.fix("Create the PodGroup", "")
		return []Cause{c}
	}
	if e.cluster.Gaps.Has(snapshot.Pods) {
		return nil
	}
	var gated []string
	members := e.members()
	for _, pod := range members {
		if schedulinghelpers.PodPriority(pod) != ptr.Deref(e.group.Spec.Priority, 0) {
			return []Cause{priorityMismatch(e.group, pod)}
		}
		if len(pod.Spec.SchedulingGates) > 0 {
			gated = append(gated, pod.Name)
		}
	}
	switch size := minCount(e.group); {
	case len(members) < size:
		c := causef(GangShortOfMembers, "Its gang %s is short of members: %d of %d exist.", name, len(members), size)
		c.fix("Create the other pods, or lower the PodGroup's minCount", "")
		if e.job != nil {
			c.fix("See why its Job has not made them", e.command("gpu", "why", "job/"+e.job.Name))
		}
		return []Cause{c}
	case len(members)-len(gated) < size && len(e.pod.Spec.SchedulingGates) == 0:
		c := causef(GangShortOfMembers, "Its gang %s is short of members: %d of %d are free of scheduling gates.", name, len(members)-len(gated), size)
		c.detailf("Gated: %s.", screen.Some(gated, mostNamed))
		return []Cause{c}
	}
	return nil
}

func priorityMismatch(group *schedulingv1beta1.PodGroup, pod *corev1.Pod) Cause {
	c := causef(GangMismatch, "The priority of its gang's pods, %d, differs from that of their PodGroup %s, %d.",
		schedulinghelpers.PodPriority(pod), group.Name, ptr.Deref(group.Spec.Priority, 0))
	c.detailf("The scheduler refuses such a gang, and preempts nothing for it.")
	c.detailf("Pod %s has the priorityClassName %q, and the PodGroup has %q.",
		pod.Name, pod.Spec.PriorityClassName, group.Spec.PriorityClassName)
	c.fix("Create the PodGroup or the pods again, with the same priorityClassName; it cannot be changed", "")
	return c
}

// within returns the node label that gpupack.io/within names, if that applies.
func (e *evidence) within() string {
	owners := []metav1.Object{e.pod}
	if e.group != nil {
		owners = append(owners, e.group)
	}
	if e.job != nil {
		owners = append(owners, e.job)
	}
	key, _ := cluster.Within(owners...) // A bad value asks for nothing.
	if !e.schedulerReadsAnnotations() || cluster.GroupName(e.pod) == "" && cluster.OwningJob(e.pod) == nil || cluster.Pinned(e.pod, key) {
		return ""
	}
	return key
}

// jobCauses explains a pod that would fit alone, but not with the rest of its job.
func (s *survey) jobCauses(ctx context.Context) []Cause {
	key := s.within()
	if minCount(s.group) == 0 && key == "" {
		return nil
	}
	if s.overview == nil {
		return s.checkJobRoom(ctx, key)
	}
	return cached(s.overview.jobCauses, s.groupKey()+s.shape(), func() []Cause { return s.checkJobRoom(ctx, key) })
}

func (s *survey) checkJobRoom(ctx context.Context, key string) []Cause {
	job := s.describeJob(ctx, func(*corev1.Pod) bool { return true })
	var hosts []*cluster.Host
	for _, n := range s.nodes {
		hosts = append(hosts, &cluster.Host{Object: n.Object, Node: n.View})
	}
	if room := job.Room(ctx, hosts); minCount(s.group) > 0 && room < job.Size() {
		c := causef(GangShortOfRoom, "Its gang %s is short of room: %d of the %d pods that must start together would fit.", s.group.Name, room, job.Size())
		c.detailf("This pod alone would fit. The gang holds no GPU until all can start.")
		c.fix("Free room for "+screen.Count(job.Size()-room, "more pod")+", or make the gang smaller", "")
		return []Cause{c}
	}
	if key == "" {
		return nil
	}
	// A launcher without the annotation need not be beside its workers.
	return noDomain(ctx, s.describeJob(ctx, func(member *corev1.Pod) bool { return cluster.SameWithin(member, s.pod) }), hosts, key)
}

// describeJob has the members that keep accepts.
func (s *survey) describeJob(ctx context.Context, keep func(*corev1.Pod) bool) *cluster.Job {
	job, members := &cluster.Job{}, s.members()
	size := minCount(s.group)
	if size == 0 && s.job != nil {
		size = cluster.JobSize(s.job)
	}
	var waiting []*corev1.Pod
	for _, pod := range members {
		if n := s.cluster.Node(pod.Spec.NodeName); n == nil {
			waiting = append(waiting, pod)
		} else if keep(pod) {
			job.Placed = append(job.Placed, n.Object)
		}
	}
	missing := max(cmp.Or(size, len(members))-(len(members)-len(waiting)), 1)
	job.Waiting = cluster.NewKinds(s.cluster.Demand, math.MaxInt).Group(ctx, waiting, missing, keep)
	return job
}

func noDomain(ctx context.Context, job *cluster.Job, hosts []*cluster.Host, key string) []Cause {
	begun, byValue := job.Begun(key), map[string][]*cluster.Host{}
	for _, host := range hosts {
		if value, set := host.Object.Labels[key]; set && (len(begun) == 0 || begun.Has(value)) {
			byValue[value] = append(byValue[value], host)
		}
	}
	best, most := "", 0
	for _, value := range slices.Sorted(maps.Keys(byValue)) {
		if room := job.Room(ctx, byValue[value]); room > most {
			best, most = value, room
		}
	}
	// Once a job has begun, its other pods follow one by one.
	if most == job.Size() || len(begun) > 0 && most > 0 {
		return nil
	}
	c := causef(NoDomainWithRoom, "No one %s has room for its job: %s needed, and at most %d would fit.", key, screen.Count(job.Size(), "pod"), most)
	if len(begun) > 0 {
		c.detailf("The job has begun in %s, and must stay there.", screen.Some(sets.List(begun), mostNamed))
	} else if best != "" {
		c.detailf("That is in %s=%s.", key, best)
	}
	c.fix("Free room there, or remove "+schema.AnnotationWithin+" so that the job can spread", "")
	return []Cause{c}
}
