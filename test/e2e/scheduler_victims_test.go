package e2e

import (
	"fmt"
	"slices"
	"strings"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	schedulingv1beta1 "k8s.io/api/scheduling/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"

	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// Each case has nodes of eight GPUs to itself. Packing alone would take the first by name.
func (c apiNodes) gangVictims() {
	const high, middle = "gang-high", "gang-middle"
	whole := objects.Gang("whole", 2)
	whole.Spec.DisruptionMode = &schedulingv1beta1.DisruptionMode{All: &schedulingv1beta1.AllDisruptionMode{}}
	budget := &policyv1.PodDisruptionBudget{
		ObjectMeta: metav1.ObjectMeta{Name: "guarded"},
		Spec: policyv1.PodDisruptionBudgetSpec{
			Selector: selecting("guarded"), MaxUnavailable: new(intstr.FromInt32(0)),
		},
	}
	c.Create(whole, budget,
		&schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: high}, Value: 1000},
		&schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: middle}, Value: 10})

	choosy := func(pod *corev1.Pod) {
		lab.GPUs(1)(pod)
		pod.Spec.NodeSelector[rackLabel] = pod.Spec.NodeSelector[poolLabel] + "a"
	}
	cases := []struct {
		name string
		// running has the GPUs of each node's pods. The first letter of a node's name is its rack.
		running map[string][]int
		// special goes to all pods of the nodes whose name has "special".
		special    lab.PodOption
		pods, gpus int
		// leader is the request of one more pod.
		leader lab.PodOption
		within bool
		want   []string
	}{
		{
			name: "idle", running: map[string][]int{"a": {4, 4}, "b": {4, 4}, "c": {1}, "d": nil},
			pods: 2, gpus: 8, want: []string{"c-0"},
		},
		{
			name: "apart", running: map[string][]int{"a": {8}, "b": {4}, "c": {4, 1}},
			pods: 2, gpus: 4, want: []string{"c-1"},
		},
		{
			name: "rack", running: map[string][]int{"a1": nil, "a2": {4, 4}, "b1": {1}, "b2": {1}},
			pods: 2, gpus: 8, within: true, want: []string{"b1-0", "b2-0"},
		},
		{
			name: "unlike", running: map[string][]int{"a": {7, 1}, "b": nil},
			leader: lab.GPUs(1), pods: 1, gpus: 8, want: []string{"a-1"},
		},
		{
			name: "choosy", running: map[string][]int{"a1": {1}, "a2": {8}, "b": {1}},
			leader: choosy, pods: 1, gpus: 8, want: []string{"b-0"},
		},
		{
			name: "dearer", running: map[string][]int{"a1": {1}, "a2": {8}, "b": {2}},
			leader: choosy, pods: 1, gpus: 8, want: []string{"b-0"},
		},
		{
			name:    "launcher",
			running: map[string][]int{"a1": {8}, "a2": {8}, "b1": {1}, "b2": nil, "c1": {8}, "c2": {8}},
			leader:  func(*corev1.Pod) {}, pods: 2, gpus: 8, within: true, want: []string{"b1-0"},
		},
		{
			name: "priority", running: map[string][]int{"a-special": {1}, "b": {8}},
			special: withPriority(middle), pods: 1, gpus: 8, want: []string{"b-0"},
		},
		{
			name: "budget", running: map[string][]int{"a-special": {1}, "b": {8}},
			special: labelled("guarded"), pods: 1, gpus: 8, want: []string{"b-0"},
		},
		{
			name: "group", running: map[string][]int{"a-special": {2}, "b-special": {8}, "c": {4}},
			special: inGroup("whole"), pods: 1, gpus: 8, want: []string{"c-0"},
		},
	}
	// Upstream's dry run takes a gang's pods in no fixed order, so unlike pods get several tries.
	for _, test := range cases {
		if test.leader != nil {
			for _, name := range numbered(test.name, 3) {
				test.name = name
				cases = append(cases, test)
			}
		}
	}
	running := map[string][]string{}
	for _, test := range cases {
		for name, pods := range test.running {
			node := objects.Node(test.name+"-"+name, 8)
			node.Labels[poolLabel], node.Labels[rackLabel] = test.name, test.name+name[:1]
			c.Create(node)
			for i, gpus := range pods {
				pod := lab.NewPod(fmt.Sprint(node.Name, "-", i), lab.Packed,
					lab.GPUs(gpus), objects.BoundTo(node.Name), quickToEnd)
				if strings.Contains(name, "special") {
					test.special(pod)
				}
				c.Create(pod)
				// Of equals, upstream spares the pod that started first.
				c.patchStatus(pod, fmt.Sprintf(`{"startTime": "2026-01-01T00:00:0%dZ"}`, i))
				running[test.name] = append(running[test.name], fmt.Sprint(name, "-", i))
			}
		}
	}
	c.Run(withGangs)

	for _, test := range cases {
		gang := objects.Gang("gang-"+test.name, test.pods)
		gang.Spec.PriorityClassName = high
		options := []lab.PodOption{inGroup(gang.Name), withPriority(high), inPool(test.name)}
		if test.within {
			options = append(options, withinRack)
		}
		if test.leader != nil {
			gang.Spec.SchedulingPolicy.Gang.MinCount++
			c.addMembers("leader-"+test.name, 1, append(options, test.leader)...)
		}
		c.Create(gang)
		c.addMembers(gang.Name, test.pods, append(options, lab.GPUs(test.gpus))...)
	}
	for _, test := range cases {
		c.wantMembersIn(test.name, "gang-"+test.name, test.pods)
		evicted := slices.DeleteFunc(running[test.name], func(name string) bool {
			_, err := c.Kube.CoreV1().Pods(apicluster.Namespace).Get(c.t.Context(),
				test.name+"-"+name, metav1.GetOptions{})
			return err == nil
		})
		if diff := cmp.Diff(test.want, slices.Sorted(slices.Values(evicted))); diff != "" {
			c.t.Errorf("the victims of gang %q (-want +got):\n%s", test.name, diff)
		}
	}
}
