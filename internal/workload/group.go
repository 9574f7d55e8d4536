package workload

import (
	"cmp"
	"iter"
	"slices"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	schedulingv1beta1 "k8s.io/api/scheduling/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/schema"
)

// GroupKey is equal for the pods of one PodGroup, or else of one Job. It is zero for
// a pod of neither.
type GroupKey struct {
	PodGroup types.NamespacedName
	Job      types.UID
}

// GroupKeyOf returns the key of a pod's group.
func GroupKeyOf(pod *corev1.Pod) GroupKey {
	if name := PodGroupName(pod); name != "" {
		return GroupKey{PodGroup: types.NamespacedName{Namespace: pod.Namespace, Name: name}}
	}
	if owner := OwningJob(pod); owner != nil {
		return GroupKey{Job: owner.UID}
	}
	return GroupKey{}
}

// PodGroupName returns the name of a pod's PodGroup, or "".
func PodGroupName(pod *corev1.Pod) string {
	if pod.Spec.SchedulingGroup == nil {
		return ""
	}
	return ptr.Deref(pod.Spec.SchedulingGroup.PodGroupName, "")
}

// Job is the part of a batch Job that bears on placement, small enough to cache for all Jobs.
type Job struct {
	metav1.ObjectMeta
	// Size is the number of pods that the Job now runs at one time.
	Size int
}

// NewJob reads a batch Job.
func NewJob(job *batchv1.Job) *Job {
	size := ptr.Deref(job.Spec.Parallelism, 1)
	if job.Spec.Completions != nil {
		size = min(size, *job.Spec.Completions-job.Status.Succeeded)
	}
	j := &Job{Size: int(max(size, 1))}
	j.Namespace, j.Name, j.UID, j.ResourceVersion = job.Namespace, job.Name, job.UID, job.ResourceVersion
	if within, set := job.Annotations[schema.AnnotationWithin]; set {
		j.Annotations = map[string]string{schema.AnnotationWithin: within}
	}
	return j
}

// Group is the pods that are placed together with one pod, as seen from that pod.
type Group struct {
	// Size is the number of pods that must run together.
	Size int
	// IsGang is set if none of them may start unless all can.
	IsGang bool
	// Placed has the members that have a node.
	Placed []*corev1.Pod
	// Waiting has the pod itself, and then the other members without a node, by name.
	Waiting []*corev1.Pod

	// annotated has the pod, its PodGroup and its Job, in the order in which their annotations count.
	annotated []metav1.Object
}

// ResolveGroup finds a pod's fellow members among some pods. If a pod is listed twice,
// its first version counts. The PodGroup and the Job are nil unless the pod has them.
func ResolveGroup(pod *corev1.Pod, pods iter.Seq[*corev1.Pod], podGroup *schedulingv1beta1.PodGroup, job *Job) *Group {
	g := &Group{Waiting: []*corev1.Pod{pod}, annotated: []metav1.Object{pod}}
	if key := GroupKeyOf(pod); key != (GroupKey{}) {
		g.addMembers(key, pods)
	}
	if podGroup != nil {
		g.annotated = append(g.annotated, podGroup)
		if gang := podGroup.Spec.SchedulingPolicy.Gang; gang != nil {
			g.Size, g.IsGang = int(gang.MinCount), true
		}
	}
	if job != nil {
		g.annotated, g.Size = append(g.annotated, job), cmp.Or(g.Size, job.Size)
	}
	g.Size = cmp.Or(g.Size, len(g.Placed)+len(g.Waiting))
	return g
}

func (g *Group) addMembers(key GroupKey, pods iter.Seq[*corev1.Pod]) {
	seen := sets.New(g.Waiting[0].UID)
	for member := range pods {
		if seen.Has(member.UID) || GroupKeyOf(member) != key {
			continue
		}
		seen.Insert(member.UID)
		switch {
		case member.DeletionTimestamp != nil || HasEnded(member):
		case member.Spec.NodeName != "":
			g.Placed = append(g.Placed, member)
		default:
			g.Waiting = append(g.Waiting, member)
		}
	}
	slices.SortFunc(g.Waiting[1:], func(a, b *corev1.Pod) int { return cmp.Compare(a.Name, b.Name) })
}

// Missing is how many more pods must be placed, counting the pod itself.
func (g *Group) Missing() int { return max(g.Size-len(g.Placed), 1) }

// Within returns the node label of which all of the group's nodes must have one value. It
// is "" if gpupack.io/within names none, or if the pod's node selector has settled the value.
func (g *Group) Within() (string, error) {
	pod := g.Waiting[0]
	key, err := ParseWithin(g.annotated...)
	if err != nil || GroupKeyOf(pod) == (GroupKey{}) || SelectorFixesLabel(pod, key) {
		return "", err
	}
	return key, nil
}

// SelectorFixesLabel reports whether a pod's node selector settles its value of a node
// label, as it does once Kueue has placed the pod.
func SelectorFixesLabel(pod *corev1.Pod, key string) bool {
	selector := labels.Set(pod.Spec.NodeSelector)
	return selector.Has(key) || selector.Has(corev1.LabelHostname)
}
