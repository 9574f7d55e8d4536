package victims_test

import (
	"fmt"
	"math/bits"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/victims"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// noObjects serves pods that have no claims.
type noObjects struct{}

func (noObjects) Claim(_, _ string) *resourceapi.ResourceClaim                 { return nil }
func (noObjects) Class(string) *resourceapi.DeviceClass                        { return nil }
func (noObjects) ClassOfResource(corev1.ResourceName) *resourceapi.DeviceClass { return nil }

func pod(name string, gpus int, options ...lab.PodOption) *corev1.Pod {
	p := lab.NewPod(name, append(options, lab.GPUs(gpus))...)
	p.UID, p.Status.Phase = types.UID(name), corev1.PodRunning
	return p
}

func priority(value int32) lab.PodOption { return func(p *corev1.Pod) { p.Spec.Priority = &value } }

func ownedBy(kind string) lab.PodOption {
	return func(p *corev1.Pod) {
		p.OwnerReferences = []metav1.OwnerReference{{Kind: kind, UID: types.UID(kind), Controller: new(true)}}
	}
}

func guarded(p *corev1.Pod) { p.Labels = map[string]string{"guarded": "true"} }

func terminating(p *corev1.Pod) { p.DeletionTimestamp = new(metav1.Now()) }

func budgetOf(allowed int32) *policyv1.PodDisruptionBudget {
	return &policyv1.PodDisruptionBudget{
		Spec: policyv1.PodDisruptionBudgetSpec{Selector: &metav1.LabelSelector{
			MatchLabels: map[string]string{"guarded": "true"}},
		},
		Status: policyv1.PodDisruptionBudgetStatus{DisruptionsAllowed: allowed},
	}
}

// search runs on nodes of eight GPUs that have the given pods.
func search(
	t *testing.T, waiting *corev1.Pod, budgets []*policyv1.PodDisruptionBudget, byNode ...[]*corev1.Pod,
) *victims.Candidate {
	t.Helper()
	var nodes []*clusterstate.Node
	for i, pods := range byNode {
		nodes = append(nodes, clusterstate.NewNode(objects.Node(fmt.Sprint("node-", i), 8), pods, nil))
	}
	resolver := placement.NewResolver(clusterstate.NewCache(clusterstate.Options{}).Snapshot(), noObjects{},
		placement.AllFeatures)
	s := victims.Search{
		Resolver: resolver, Pod: waiting, Request: resolver.Request(t.Context(), waiting), Budgets: budgets,
		Now: time.Now(),
	}
	return s.Run(t.Context(), nodes)
}

func TestWhoMayBeAVictim(t *testing.T) {
	type (
		pods    = []*corev1.Pod
		budgets = []*policyv1.PodDisruptionBudget
	)
	// Beside these, the one large pod is the fewest victims if it may go.
	small := pods{pod("a", 2), pod("b", 2)}
	withLarge := func(options ...lab.PodOption) pods { return append(pods{pod("large", 4, options...)}, small...) }
	for name, test := range map[string]struct {
		pods    pods
		budgets budgets
		want    string
	}{
		"the fewest":                 {pods: withLarge(), want: "large"},
		"not of higher priority":     {pods: withLarge(priority(11)), want: "a b"},
		"the lower of two":           {pods: pods{pod("high", 4, priority(5)), pod("low", 4, priority(-5))}, want: "low"},
		"not the workload's own":     {pods: withLarge(ownedBy("Job")), want: "a b"},
		"not a DaemonSet's":          {pods: withLarge(ownedBy("DaemonSet")), want: "a b"},
		"not one that has opted out": {pods: withLarge(lab.Annotated(schema.AnnotationDoNotEvict, "true")), want: "a b"},
		"not against a budget":       {pods: withLarge(guarded), budgets: budgets{budgetOf(0)}, want: "a b"},
		"within a budget":            {pods: withLarge(guarded), budgets: budgets{budgetOf(1)}, want: "large"},
		"not under two budgets":      {pods: withLarge(guarded), budgets: budgets{budgetOf(1), budgetOf(1)}, want: "a b"},
		"no budget guards one that is terminating": {
			pods: withLarge(guarded, terminating), budgets: budgets{budgetOf(0)}, want: "large",
		},
		"not more than a budget allows": {
			pods:    pods{pod("a", 2, guarded), pod("b", 2, guarded), pod("c", 1), pod("d", 1), pod("e", 2, priority(11))},
			budgets: budgets{budgetOf(1)}, want: "a c d",
		},
		"nobody": {pods: pods{pod("a", 8, priority(11))}},
	} {
		t.Run(name, func(t *testing.T) {
			var names []string
			if found := search(t, pod("waiting", 4, priority(10), ownedBy("Job")), test.budgets, test.pods); found != nil {
				for _, victim := range found.Victims {
					names = append(names, victim.Name)
				}
			}
			if got := strings.Join(slices.Sorted(slices.Values(names)), " "); got != test.want {
				t.Errorf("the victims are %q, want %q", got, test.want)
			}
		})
	}
}

// fewestByBruteForce tries every subset of a full node's pods. It returns 0 if none will do.
func fewestByBruteForce(pods []*corev1.Pod, needed, allowed int) int {
	fewest := 0
	for subset := range uint(1) << len(pods) {
		freed, drawn, protected := 0, 0, false
		for i, p := range pods {
			if subset&(1<<i) != 0 {
				freed, drawn = freed+workload.LongRunningGPUCount(p), drawn+len(p.Labels)
				protected = protected || ptr.Deref(p.Spec.Priority, 0) > 0
			}
		}
		count := bits.OnesCount(subset)
		if freed >= needed && drawn <= allowed && !protected && (fewest == 0 || count < fewest) {
			fewest = count
		}
	}
	return fewest
}

func TestFewestVictims(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		needed, allowed, want := 1+random.IntN(8), random.IntN(3), 0
		byNode := make([][]*corev1.Pod, 3)
		for i := range byNode {
			for left := 8; left > 0; {
				gpus := 1 + random.IntN(min(left, 3))
				option := []lab.PodOption{priority(0), priority(0), priority(1), guarded}[random.IntN(4)]
				byNode[i], left = append(byNode[i], pod(fmt.Sprint(i, "-", left), gpus, option)), left-gpus
			}
			if fewest := fewestByBruteForce(byNode[i], needed, allowed); fewest > 0 && (want == 0 || fewest < want) {
				want = fewest
			}
		}
		found := search(t, pod("waiting", needed), []*policyv1.PodDisruptionBudget{budgetOf(int32(allowed))}, byNode...)
		if (found == nil) != (want == 0) || found != nil && (len(found.Victims) != want || !found.Fewest) {
			t.Errorf("seed %d: found %+v, want %d victims", seed, found, want)
		}
	}
}

// oneClaim serves a pod that has one claim.
type oneClaim struct {
	noObjects
	claim *resourceapi.ResourceClaim
}

func (o oneClaim) Claim(_, _ string) *resourceapi.ResourceClaim { return o.claim }

func (oneClaim) Class(name string) *resourceapi.DeviceClass {
	classes := objects.Classes()
	return classes[slices.IndexFunc(classes, func(class *resourceapi.DeviceClass) bool { return class.Name == name })]
}

// The pod lacks fewer whole GPUs than MIG devices, yet one GPU has room for all of those.
func TestAnAlternativeMayNeedFewerVictims(t *testing.T) {
	cache := clusterstate.NewCache(clusterstate.Options{})
	cache.UpdateNode(nil, objects.Node("node", 0))
	for _, slice := range objects.Slices("node", objects.Machine(t, "model: H100-80GB\ncount: 2\n"), true) {
		cache.UpdateSlice(nil, compact.Pack(slice))
	}
	for _, name := range []string{"gpu-0", "gpu-1"} {
		holder, claim := pod(name, 0, lab.Claim(name), objects.BoundTo("node")), objects.Claim(name, objects.GPUs(1))
		objects.Allocate(claim, holder, name, "")
		cache.UpdatePod(nil, holder)
		cache.UpdateClaim(nil, claim)
	}
	const exactly = resourceapi.DeviceAllocationModeExactCount
	claim := objects.Claim("c")
	claim.Spec.Devices.Requests = []resourceapi.DeviceRequest{{Name: "r", FirstAvailable: []resourceapi.DeviceSubRequest{
		{Name: "whole", DeviceClassName: schema.ClassGPU, AllocationMode: exactly, Count: 2},
		{Name: "mig", DeviceClassName: schema.ClassMIG, AllocationMode: exactly, Count: 3},
	}}}
	waiting := pod("waiting", 0, lab.Claim("c"))
	resolver := placement.NewResolver(cache.Snapshot(), oneClaim{claim: claim}, placement.AllFeatures)
	s := victims.Search{Resolver: resolver, Pod: waiting, Request: resolver.Request(t.Context(), waiting)}
	found := s.Run(t.Context(), cache.Snapshot().Nodes())
	if found == nil {
		t.Fatal("found no victims")
	}
	if len(found.Victims) != 1 {
		t.Errorf("found %d victims, want 1", len(found.Victims))
	}
}
