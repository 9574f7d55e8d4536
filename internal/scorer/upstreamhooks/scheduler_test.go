package upstreamhooks

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	configv1 "k8s.io/kube-scheduler/config/v1"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/features"
	"k8s.io/kubernetes/pkg/scheduler/apis/config/latest"
	upstreamv1 "k8s.io/kubernetes/pkg/scheduler/apis/config/v1"
	"k8s.io/kubernetes/pkg/scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler/framework/plugins/names"

	"github.com/gpupack/gpupack/internal/scorer"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func startsWith(prefixes ...string) func(string) bool {
	return func(call string) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(call, prefix) })
	}
}

// wantFirstCalls compares the first of the calls that have one of the prefixes.
func (h *harness) wantFirstCalls(prefixes []string, want ...string) {
	h.t.Helper()
	h.waitFor(want[len(want)-1], func() bool { return len(h.logged(startsWith(prefixes...))) >= len(want) })
	if diff := cmp.Diff(want, h.logged(startsWith(prefixes...))[:len(want)]); diff != "" {
		h.t.Errorf("calls (-want +got):\n%s", diff)
	}
}

func TestDefaulterRunsBeforeUpstreams(t *testing.T) {
	RegisterDefaults(scorer.SetDefaults)
	config, err := latest.Default()
	if err != nil {
		t.Fatal(err)
	}
	name, lease := config.Profiles[0].SchedulerName, config.LeaderElection.ResourceName
	if name != "gpupack" || lease != "gpupack" {
		t.Errorf("scheduler %q has lease %q, want gpupack for both", name, lease)
	}

	// The profile is upstream's, with the DRA plugin replaced at the same weight.
	var upstream configv1.KubeSchedulerConfiguration
	upstreamv1.SetObjectDefaults_KubeSchedulerConfiguration(&upstream)
	want := map[string]int32{scorer.PackName: 0, scorer.JobsName: 0}
	for _, plugin := range upstream.Profiles[0].Plugins.MultiPoint.Enabled {
		name := strings.Replace(plugin.Name, names.DynamicResources, scorer.DynamicResourcesName, 1)
		want[name] = 0
		if plugin.Weight != nil {
			want[name] = *plugin.Weight
		}
	}
	got := map[string]int32{}
	for _, plugin := range config.Profiles[0].Plugins.MultiPoint.Enabled {
		got[plugin.Name] = plugin.Weight
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("plugins and weights (-want +got):\n%s", diff)
	}
}

func TestNextEntityIsCalledOnlyByTheLeaderAndBetweenPods(t *testing.T) {
	h := newHarness(t)
	h.create(objects.Node("a", 0), newPod("first"))
	h.sync()
	if calls := h.logged(startsWith("next")); len(calls) > 0 {
		t.Errorf("a standby got the calls %q", calls)
	}
	h.run()
	h.waitBound("first")
	h.create(newPod("second"))
	h.wantFirstCalls([]string{"next", "attempt"},
		"next", "attempt first beside 0 pods", "next", "attempt second beside 1 pods")
}

func TestSchedulePodFiltersOnlyTheNarrowedNodes(t *testing.T) {
	for name, gang := range map[string]bool{"a pod": false, "a gang's pod": true} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t, features.GenericWorkload)
			h.ranking, h.narrows = []string{"full", "b", "a"}, true
			h.create(objects.Node("a", 1), objects.Node("b", 1), objects.Node("full", 0))
			if gang {
				h.createGang(0, newPod("pod", lab.GPUs(1)))
			} else {
				h.create(newPod("pod", lab.GPUs(1)))
			}
			h.start()
			// NodeResourcesFit rejects the full node before the probe sees it.
			node, calls := h.waitBound("pod"), h.logged(startsWith("filter"))
			if node != "b" || !slices.Equal(calls, []string{"filter b"}) {
				t.Errorf("the pod went to %s after %q, want b after one call for b", node, calls)
			}
		})
	}
}

func TestSchedulePodCanBeRunAgainOnAllNodes(t *testing.T) {
	h := newHarness(t)
	h.ranking, h.narrows, h.tiedWith = []string{"a"}, true, []string{"full"}
	h.create(objects.Node("a", 1), objects.Node("full", 0), newPod("pod", lab.GPUs(1)))
	h.start()
	h.waitBound("pod")
	h.wantFirstCalls([]string{"next", "attempt"}, "next", "attempt pod beside 0 pods", "attempt pod beside 0 pods", "next")
}

func TestFrameworkDecidesThePercentageOfNodes(t *testing.T) {
	const nodes = 150 // Upstream samples at least 100.
	h := newHarness(t)
	h.config.PercentageOfNodesToScore = new(int32(1))
	for i := range nodes {
		h.create(objects.Node(fmt.Sprint("node-", i), 0))
	}
	h.create(newPod("pod"))
	h.start()
	h.waitBound("pod")
	if filtered := len(h.logged(startsWith("filter"))); filtered != nodes {
		t.Errorf("%d nodes were filtered, want %d", filtered, nodes)
	}
}

// A new scorer must be judged: if it scores what a pod asks for, RunScorePlugins must
// count it as a preference, and hasPreferences must notice when it applies.
func TestEveryUpstreamScorerHasItsRound(t *testing.T) {
	h := newHarness(t)
	h.sync()
	got := sets.New[string]()
	for _, plugin := range h.sched.Profiles["gpupack"].ListPlugins().Score.Enabled {
		got.Insert(plugin.Name)
	}
	want := sets.New(
		names.NodeAffinity, names.InterPodAffinity, names.TaintToleration, names.PodTopologySpread,
		scorer.DynamicResourcesName,
		scorer.PackName,
		names.NodeResourcesFit, names.NodeResourcesBalancedAllocation, names.ImageLocality, names.VolumeBinding,
	)
	if diff := cmp.Diff(sets.List(want), sets.List(got)); diff != "" {
		t.Errorf("score plugins (-want +got):\n%s", diff)
	}
}

func TestPreferencesOutrankPackingAndOtherScorersDoNot(t *testing.T) {
	app := map[string]string{"app": "web"}
	nearApp := []corev1.WeightedPodAffinityTerm{{Weight: 1, PodAffinityTerm: corev1.PodAffinityTerm{
		TopologyKey: corev1.LabelHostname, LabelSelector: &metav1.LabelSelector{MatchLabels: app},
	}}}
	likesApp := &corev1.Affinity{PodAffinity: &corev1.PodAffinity{PreferredDuringSchedulingIgnoredDuringExecution: nearApp}}
	running := func(node string) *corev1.Pod {
		pod := newPod("running", objects.BoundTo(node))
		pod.Labels = app
		return pod
	}
	// Packing favors the node "packed", and each case gives a reason for "other".
	for name, test := range map[string]struct {
		prepare func(h *harness, pod *corev1.Pod, packed *corev1.Node)
		// scoresAll is set where the Ranker offers no nodes ahead of scoring.
		scoresAll bool
		want      string
	}{
		"free CPU": {scoresAll: true, want: "packed", prepare: func(h *harness, _ *corev1.Pod, _ *corev1.Node) {
			busy := running("packed")
			busy.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = resource.MustParse("60")
			h.create(busy)
		}},
		"node affinity": {want: "other", prepare: func(_ *harness, pod *corev1.Pod, _ *corev1.Node) {
			isOther := corev1.NodeSelectorRequirement{
				Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{"other"},
			}
			term := corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{isOther}}
			pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
				PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{
					{Weight: 1, Preference: term},
				},
			}}
		}},
		"pod affinity": {want: "other", prepare: func(h *harness, pod *corev1.Pod, _ *corev1.Node) {
			pod.Spec.Affinity = likesApp
			h.create(running("other"))
		}},
		"a running pod's affinity": {want: "other", prepare: func(h *harness, pod *corev1.Pod, _ *corev1.Node) {
			other := running("other")
			pod.Labels, other.Spec.Affinity = app, likesApp
			h.create(other)
		}},
		"a soft taint": {want: "other", prepare: func(_ *harness, _ *corev1.Pod, packed *corev1.Node) {
			packed.Spec.Taints = []corev1.Taint{{Key: "old", Effect: corev1.TaintEffectPreferNoSchedule}}
		}},
		"topology spread": {want: "other", prepare: func(h *harness, pod *corev1.Pod, _ *corev1.Node) {
			pod.Spec.TopologySpreadConstraints = []corev1.TopologySpreadConstraint{{
				MaxSkew: 1, TopologyKey: corev1.LabelHostname, WhenUnsatisfiable: corev1.ScheduleAnyway,
				LabelSelector: &metav1.LabelSelector{MatchLabels: app},
			}}
			h.create(running("packed"))
		}},
		"firstAvailable": {scoresAll: true, want: "other", prepare: func(h *harness, pod *corev1.Pod, _ *corev1.Node) {
			nics := func(name string, count int64) resourceapi.DeviceSubRequest {
				return resourceapi.DeviceSubRequest{
					Name: name, DeviceClassName: objects.NICDriver,
					AllocationMode: resourceapi.DeviceAllocationModeExactCount, Count: count,
				}
			}
			claim, oneNIC := nicClaim("nics"), objects.NICSlice("packed")
			claim.Spec.Devices.Requests[0] = resourceapi.DeviceRequest{
				Name: "nics", FirstAvailable: []resourceapi.DeviceSubRequest{nics("two", 2), nics("one", 1)},
			}
			oneNIC.Spec.Devices = oneNIC.Spec.Devices[:1]
			lab.Claim("nics")(pod)
			h.create(claim, oneNIC, objects.NICSlice("other"))
		}},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.ranking, h.narrows = []string{"packed", "other"}, !test.scoresAll
			pod, packed := newPod("pod"), objects.Node("packed", 0)
			test.prepare(h, pod, packed)
			h.create(pod, packed, objects.Node("other", 0))
			h.start()
			if node := h.waitBound("pod"); node != test.want {
				t.Errorf("the pod went to %s, want %s", node, test.want)
			}
			if calls := h.logged(startsWith("filter")); !test.scoresAll && name != "a soft taint" && len(calls) != 1 {
				t.Errorf("the filters got the calls %q, want one for the preferred node", calls)
			}
		})
	}
}

// The node cache looks only at the nodes with a new generation.
func TestSnapshotGivesAChangedNodeANewGeneration(t *testing.T) {
	seen := make(chan int64, 2)
	h := newHarness(t)
	h.onPreFilter = func(nodes []fwk.NodeInfo) { seen <- nodes[0].GetGeneration() }
	h.create(objects.Node("a", 0), newPod("first"), newPod("second"))
	h.start()
	if first, second := <-seen, <-seen; first == second {
		t.Errorf("the node kept generation %d when it got a pod", first)
	}
}

// The node cache compares these pointers to find the nodes that have changed.
func TestSnapshotKeepsThePointersOfAnUnchangedNode(t *testing.T) {
	type pointers struct {
		info fwk.NodeInfo
		node *corev1.Node
		pod  fwk.PodInfo
	}
	seen := make(chan pointers, 2)
	h := newHarness(t)
	h.ranking = []string{"changing"}
	h.onPreFilter = func(nodes []fwk.NodeInfo) {
		info := nodes[slices.IndexFunc(nodes, func(node fwk.NodeInfo) bool { return node.Node().Name == "unchanged" })]
		seen <- pointers{info, info.Node(), info.GetPods()[0]}
	}
	h.create(objects.Node("changing", 0), objects.Node("unchanged", 0), newPod("running", objects.BoundTo("unchanged")))
	h.create(newPod("first"), newPod("second"))
	h.start()
	if first, second := <-seen, <-seen; first != second {
		t.Errorf("the node was %+v and then %+v", first, second)
	}
}

// GPUPack notes the nodes' pods in PodGroupPostFilter, and takes those that are missing
// from the next attempts for the potential victims, until NextEntity is called.
func TestGangPreemptionPlacesTheGangOnceWithoutAnyVictim(t *testing.T) {
	h := newHarness(t, features.GenericWorkload)
	h.create(objects.Node("a", 1), objects.Node("b", 1))
	h.create(newPod("low-a", lab.GPUs(1), objects.BoundTo("a")), newPod("low-b", lab.GPUs(1), objects.BoundTo("b")))
	h.createGang(10, newPod("high", lab.GPUs(1)))
	h.ranking = []string{"b"}
	h.start()
	h.wantFirstCalls([]string{"next", "attempt", "postfilter"},
		"next", "attempt high beside 2 pods", "postfilter beside 2 pods", "attempt high beside 0 pods", "next")
	if node := h.waitBound("high"); node != "b" {
		t.Errorf("the pod went to %s, want b, which the dry run scored highest", node)
	}
	if _, err := h.client.CoreV1().Pods(namespace).Get(h.ctx, "low-a", metav1.GetOptions{}); err != nil {
		t.Errorf("the pod of the other node was not reprieved: %v", err)
	}
}

// GPUPack takes from this order which victims break a budget.
func TestGangPreemptionReprievesInReprieveOrder(t *testing.T) {
	h := newHarness(t, features.GenericWorkload)
	var infos []fwk.PodInfo
	for i, name := range []string{"protected", "low", "high"} {
		pod := newPod(name, lab.GPUs(1), objects.BoundTo("a"))
		pod.Spec.Priority, pod.Labels = new(int32(i)), map[string]string{"app": name}
		infos = append(infos, &framework.PodInfo{Pod: pod})
		h.create(pod)
	}
	budget := &policyv1.PodDisruptionBudget{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "budget"}}
	budget.Spec.Selector = &metav1.LabelSelector{MatchLabels: map[string]string{"app": "protected"}}
	h.create(budget, objects.Node("a", 3))
	h.createGang(10, newPod("preemptor", lab.GPUs(1)))
	h.sync()

	var order []string
	groups := h.handle.SnapshotSharedLister().PodGroups()
	for _, v := range h.hooks.ReprieveOrder(infos, groups, []*policyv1.PodDisruptionBudget{budget}) {
		order = append(order, fmt.Sprint(v.GetPod().Name, " ", v.Priority, " ", v.ViolatesBudget))
	}
	if want := []string{"protected 0 true", "high 2 false", "low 1 false"}; !slices.Equal(order, want) {
		t.Errorf("the order is %q, want %q", order, want)
	}

	h.run()
	h.waitBound("preemptor")
	for name, wantEvicted := range map[string]bool{"protected": false, "high": false, "low": true} {
		_, err := h.client.CoreV1().Pods(namespace).Get(h.ctx, name, metav1.GetOptions{})
		if evicted := err != nil; evicted != wantEvicted {
			t.Errorf("upstream evicted pod %s: %t, want %t", name, evicted, wantEvicted)
		}
	}
}
