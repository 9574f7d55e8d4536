package scorer

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/cluster"
)

const (
	kindsKey fwk.StateKey = JobsName + "/kinds"
	// maxKinds bounds the work on a job whose pods all differ.
	maxKinds = 8
)

// membership is a pod's job, as far as the scheduler knows it.
type membership struct {
	// size is the number of pods that must run together.
	size int
	// owners has the PodGroup and the Job, where known.
	owners []metav1.Object
	// placed has the members that are on nodes, and waiting those that are known
	// not to be, with the pod itself first.
	placed  []placedMember
	waiting []*corev1.Pod
}

type placedMember struct {
	pod  *corev1.Pod
	node *corev1.Node
}

func (p *jobsPlugin) membershipOf(ctx context.Context, pod *corev1.Pod, v *view) *membership {
	key := jobKeyOf(pod)
	m := &membership{waiting: []*corev1.Pod{pod}}
	known := sets.New(pod.UID)
	for _, e := range v.entries {
		for i := range e.jobs {
			if e.jobs[i] != key {
				continue
			}
			member := e.pods[i].GetPod()
			if known.Insert(member.UID); member.DeletionTimestamp == nil {
				m.placed = append(m.placed, placedMember{member, e.host.Object})
			}
		}
	}

	// Both fail for a pod of no group, and where gangs are switched off.
	snapshot := p.handle.SnapshotSharedLister()
	if group, err := snapshot.PodGroups().Get(key.group.Namespace, key.group.Name); err == nil {
		m.owners = append(m.owners, group)
		if gang := group.Spec.SchedulingPolicy.Gang; gang != nil {
			m.size = int(gang.MinCount)
		}
	}
	if group, err := snapshot.PodGroupStates().Get(key.group.Namespace, key.group.Name); err == nil {
		for _, member := range group.UnscheduledPods() {
			if !known.Has(member.UID) && member.DeletionTimestamp == nil {
				m.waiting = append(m.waiting, member)
			}
		}
		slices.SortFunc(m.waiting[1:], func(a, b *corev1.Pod) int { return cmp.Compare(a.Name, b.Name) })
	}
	if job := p.jobs.of(ctx, pod); job != nil {
		m.owners, m.size = append(m.owners, job), cmp.Or(m.size, job.size)
	}
	m.size = cmp.Or(m.size, len(m.placed)+len(m.waiting))
	return m
}

// missing is how many more pods must be placed, counting the pod itself.
func (m *membership) missing() int { return max(m.size-len(m.placed), 1) }

// job describes the members that keep accepts, of the placed ones and the next
// count.
func (m *membership) job(ctx context.Context, kinds *cluster.Kinds, count int, keep func(*corev1.Pod) bool) *cluster.Job {
	job := &cluster.Job{Waiting: kinds.Group(ctx, m.waiting, count, keep)}
	for _, member := range m.placed {
		if keep(member.pod) {
			job.Placed = append(job.Placed, member.node)
		}
	}
	return job
}

// gangKinds is shared by a gang's pods for one attempt.
type gangKinds struct{ *cluster.Kinds }

func (k gangKinds) Clone() fwk.StateData { return k }

func kindsFor(state fwk.CycleState, v *view) *cluster.Kinds {
	fresh := cluster.NewKinds(v.demandOf, maxKinds)
	if !state.IsPodGroupSchedulingCycle() {
		return fresh
	}
	gang := state.GetPodGroupSchedulingCycle()
	data, _ := gang.Read(kindsKey) // Nil when absent.
	if shared, ok := data.(gangKinds); ok {
		return shared.Kinds
	}
	gang.Write(kindsKey, gangKinds{fresh})
	return fresh
}
