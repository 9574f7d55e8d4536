package e2e

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourceapi "k8s.io/api/resource/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// arena is the nodes of one case of preemption. Neither kubelets nor controllers run, so a victim stays
// terminating, and its claims allocated, until the case ends them. It puts its name before all names.
type arena struct {
	apiNodes
	name string
	// running has the claims of each pod that was there first, and claims all by their names.
	running map[string][]string
	claims  map[string]*resourceapi.ResourceClaim
}

type arenaCase struct {
	name string
	run  func(*arena)
}

// inArenas runs cases one after the other.
func (c apiNodes) inArenas(cases ...arenaCase) {
	for _, test := range cases {
		c.t.Run(test.name, func(t *testing.T) {
			test.run(&arena{
				apiNodes: apiNodes{c.For(t), t}, name: strings.ToLower(strings.ReplaceAll(test.name, " ", "-")),
				running: map[string][]string{}, claims: map[string]*resourceapi.ResourceClaim{},
			})
		})
	}
}

// addPriorities may be called by several subtests, as Fresh leaves these objects.
func (c apiNodes) addPriorities() {
	for _, object := range []client.Object{
		&schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: "preempting-urgent"}, Value: 1000},
		&schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: "preempting-middling"}, Value: 10},
		&policyv1.PodDisruptionBudget{
			ObjectMeta: metav1.ObjectMeta{Namespace: apicluster.Namespace, Name: "preempting-guarded"},
			Spec: policyv1.PodDisruptionBudgetSpec{
				Selector: selecting("preempting-guarded"), MaxUnavailable: new(intstr.FromInt32(0)),
			},
		},
	} {
		c.Must(client.IgnoreAlreadyExists(c.Client.Create(c.t.Context(), object)))
	}
	c.Must(lab.Poll(c.t.Context(), "admission to know the priorities", func(ctx context.Context) error {
		_, err := c.Kube.CoreV1().Pods(apicluster.Namespace).Create(ctx, lab.NewPod("p", middling),
			metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return err
	}))
}

func (a *arena) named(name string) string { return a.name + "-" + name }

// addNodes adds DRA nodes that slice their GPUs on demand. The first letter of a name is its rack.
func (a *arena) addNodes(machineFile string, names ...string) {
	machine := objects.Machine(a.t, machineFile)
	for _, name := range names {
		node := objects.Node(a.named(name), 0)
		node.Labels[poolLabel], node.Labels[rackLabel] = a.name, a.named(name[:1])
		a.Create(append(apicluster.AsObjects(objects.Slices(node.Name, machine, true)),
			node, objects.GPUNode(node.Name, machine, v1alpha1.ModeDRA))...)
	}
}

// holding is what a claim has been allocated: devices of the GPU driver, or that much of each one's memory.
type holding struct {
	devices []string
	memory  string
}

func whole(gpus ...int) holding {
	var h holding
	for _, gpu := range gpus {
		h.devices = append(h.devices, fmt.Sprint("gpu-", gpu))
	}
	return h
}

func shareOf(gpu int, memory string) holding { return holding{whole(gpu).devices, memory} }

// run binds a pod that has a claim of its own name, unless it holds nothing.
func (a *arena) run(pod, node string, h holding, options ...lab.PodOption) {
	if len(h.devices) == 0 {
		a.bind(pod, node, options...)
		return
	}
	claim := objects.Claim(a.named(pod), objects.GPUs(len(h.devices)))
	if h.memory != "" {
		claim = objects.Claim(claim.Name, objects.Share(h.memory))
	}
	claim.Finalizers = []string{resourceapi.Finalizer}
	a.Create(claim)
	objects.AllocateEach(claim, a.bind(pod, node, append(options, lab.Claim(claim.Name))...), h.devices, h.memory)
	a.store(claim, node)
}

func (a *arena) store(claim *resourceapi.ResourceClaim, node string) {
	claim.Status.Allocation.NodeSelector = &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
		MatchFields: []corev1.NodeSelectorRequirement{
			{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{a.named(node)}},
		},
	}}}
	a.UpdateStatus(claim)
	a.claims[claim.Name] = claim
}

// join binds a pod that shares the claim of another.
func (a *arena) join(pod, node, other string, options ...lab.PodOption) {
	claim := a.claims[a.named(other)]
	bound := a.bind(pod, node, append(options, lab.Claim(claim.Name))...)
	claim.Status.ReservedFor = append(claim.Status.ReservedFor,
		resourceapi.ResourceClaimConsumerReference{Resource: "pods", Name: bound.Name, UID: bound.UID})
	a.UpdateStatus(claim)
}

// runWithNIC binds a pod that has one device of another driver on node a.
func (a *arena) runWithNIC(pod, nic string, options ...lab.PodOption) {
	const node = "a"
	claim := objects.Claim(a.named(pod), objects.Devices(objects.NICDriver, 1))
	claim.Finalizers = []string{resourceapi.Finalizer}
	a.Create(claim)
	objects.Allocate(claim, a.bind(pod, node, append(options, lab.Claim(claim.Name))...), nic, "")
	claim.Status.Allocation.Devices.Results[0].Driver = objects.NICDriver
	a.store(claim, node)
}

func (a *arena) bind(name, node string, options ...lab.PodOption) *corev1.Pod {
	pod := lab.NewPod(a.named(name), append(options, lab.Packed, objects.BoundTo(a.named(node)), slowToStop)...)
	a.Create(pod)
	a.running[name] = schema.ClaimNames(pod)
	return pod
}

func slowToStop(pod *corev1.Pod) { pod.Spec.TerminationGracePeriodSeconds = new(int64(600)) }

// claiming creates a claim, and returns the option of a pod that has it.
func (a *arena) claiming(name string, requests ...objects.Request) lab.PodOption {
	a.Create(objects.Claim(a.named(name), requests...))
	return lab.Claim(a.named(name))
}

// submit creates a pod with a claim of its own name.
func (a *arena) submit(name string, request objects.Request, options ...lab.PodOption) {
	a.Create(a.newPod(name, append(options, a.claiming(name, request))...))
}

// submitFromTemplate is submit with a claim such as kube-controller-manager makes for each pod of a Job.
func (a *arena) submitFromTemplate(name string, request objects.Request, options ...lab.PodOption) {
	pod, claim := a.newPod(name, append(options, lab.ClaimTemplate("template"))...), objects.Claim(a.named(name), request)
	a.Create(pod)
	claim.OwnerReferences = []metav1.OwnerReference{
		*metav1.NewControllerRef(pod, corev1.SchemeGroupVersion.WithKind("Pod")),
	}
	a.Create(claim)
	a.patchStatus(
		pod,
		fmt.Sprintf(`{"resourceClaimStatuses": [{"name": "template", "resourceClaimName": %q}]}`, claim.Name),
	)
}

func (a *arena) newPod(name string, options ...lab.PodOption) *corev1.Pod {
	return lab.NewPod(a.named(name), append(options, lab.Packed, inPool(a.name))...)
}

// addGang creates an urgent gang. It returns the option of its pods, and their names.
func (a *arena) addGang(size int) (lab.PodOption, []string) {
	gang := objects.Gang(a.named("gang"), size)
	gang.Spec.PriorityClassName = "preempting-urgent"
	a.Create(gang)
	return func(pod *corev1.Pod) {
		urgent(pod)
		inGroup(gang.Name)(pod)
	}, numbered("gang", size)
}

// submitGang creates one whose pods each have a claim.
func (a *arena) submitGang(size int, request objects.Request, options ...lab.PodOption) []string {
	gang, pods := a.addGang(size)
	for _, name := range pods {
		a.submit(name, request, append(options, gang)...)
	}
	return pods
}

// submitGangWithNICs creates one of two pods, each with a GPU and a claim for another driver's device.
func (a *arena) submitGangWithNICs() []string {
	gang, pods := a.addGang(2)
	for _, name := range pods {
		a.submit(name, objects.GPUs(1), gang, a.claiming(name+"-nic", objects.Devices(objects.NICDriver, 1)))
	}
	return pods
}

func (a *arena) waitPod(name, what string, condition func(*corev1.Pod) bool) {
	a.t.Helper()
	a.Must(lab.Poll(a.t.Context(), "pod "+name+" to be "+what, func(context.Context) error {
		if pod := a.pod(a.named(name)); !condition(pod) {
			return fmt.Errorf(
				"it is on %q, nominated to %q: %s",
				pod.Spec.NodeName,
				pod.Status.NominatedNodeName,
				refusalOf(pod),
			)
		}
		return nil
	}))
}

func refusalOf(pod *corev1.Pod) string {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled {
			return condition.Message
		}
	}
	return ""
}

func (a *arena) waitNominated(pods ...string) {
	a.t.Helper()
	for _, name := range pods {
		a.waitPod(name, "nominated", func(pod *corev1.Pod) bool { return pod.Status.NominatedNodeName != "" })
	}
}

func (a *arena) waitRefused(name, reason string) {
	a.t.Helper()
	a.waitPod(name, "refused: "+reason, func(pod *corev1.Pod) bool { return strings.Contains(refusalOf(pod), reason) })
}

func (a *arena) wantOn(node string, pods ...string) {
	a.t.Helper()
	for _, pod := range pods {
		if got := a.WaitBound(a.named(pod)); !strings.HasPrefix(got, a.named(node)) {
			a.t.Fatalf("pod %s went to %s, want %s", pod, got, node)
		}
	}
}

// wantTerminating waits until as many of the running pods are terminating as are named, and compares them.
func (a *arena) wantTerminating(want ...string) {
	a.t.Helper()
	var got []string
	a.Must(lab.Poll(a.t.Context(), fmt.Sprint("the eviction of ", want), func(context.Context) error {
		got = slices.DeleteFunc(slices.Sorted(maps.Keys(a.running)), func(name string) bool {
			return a.pod(a.named(name)).DeletionTimestamp == nil
		})
		if len(got) < len(want) {
			return fmt.Errorf("only %v are terminating", got)
		}
		return nil
	}))
	if !slices.Equal(got, want) {
		a.t.Fatalf("the victims (-want +got):\n%s", cmp.Diff(want, got))
	}
}

// end removes pods, and returns what deallocates their claims.
func (a *arena) end(pods ...string) (deallocate func()) {
	var claims []string
	for _, pod := range pods {
		a.remove(a.named(pod))
		claims = append(claims, a.running[pod]...)
		delete(a.running, pod)
	}
	return func() {
		for _, name := range claims {
			a.patchStatus(a.claims[name], `{"allocation": null, "reservedFor": null}`)
		}
	}
}

// wantPreempts follows the pod "urgent" from the eviction of its victims to its node. It must wait while
// their claims outlast them.
func (a *arena) wantPreempts(node string, victims ...string) {
	a.t.Helper()
	a.wantTerminating(victims...)
	a.waitNominated("urgent")
	deallocate := a.end(victims...)
	a.waitRefused("urgent", awaitsClaims)
	deallocate()
	a.wantOn(node, "urgent")
	a.wantTerminating()
}

// wantGangPreempts is wantPreempts for the pods of addGang.
func (a *arena) wantGangPreempts(pods []string, nodes string, victims ...string) {
	a.t.Helper()
	a.wantTerminating(victims...)
	a.waitNominated(pods...)
	deallocate := a.end(victims...)
	a.Must(lab.Poll(a.t.Context(), "the gang to wait for the claims", func(ctx context.Context) error {
		gang, err := a.Kube.SchedulingV1beta1().
			PodGroups(apicluster.Namespace).
			Get(ctx, a.named("gang"), metav1.GetOptions{})
		waits := func(c metav1.Condition) bool { return strings.Contains(c.Message, awaitsClaims) }
		if err == nil && !slices.ContainsFunc(gang.Status.Conditions, waits) {
			return fmt.Errorf("its conditions are %v", gang.Status.Conditions)
		}
		return err
	}))
	a.waitNominated(pods...)
	deallocate()
	a.wantOn(nodes, pods...)
	a.wantTerminating()
}

// sync waits until the scheduler has seen the arena's nodes, slices and claims, which have watches of their own.
// It places a pod that needs one more of each.
func (a *arena) sync() {
	probe := &arena{a.apiNodes, a.named("sync"), map[string][]string{}, map[string]*resourceapi.ResourceClaim{}}
	probe.addNodes(objects.Pairs, "node")
	probe.submit("probe", objects.GPUs(2), needsNVLink)
	probe.wantOn("node", "probe")
}
