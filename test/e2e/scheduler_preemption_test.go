package e2e

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourceapi "k8s.io/api/resource/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	schedulingv1beta1 "k8s.io/api/scheduling/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	oneGPU  = "model: H100-80GB\ncount: 1\n"
	twoGPUs = "model: H100-80GB\ncount: 2\n"

	keptForNominee = "kept their free devices for a pod that is nominated there"
	awaitsClaims   = "waiting for the claims of pods that have ended to be deallocated"
)

var (
	urgent   = withPriority("preempting-urgent")
	middling = withPriority("preempting-middling")
	guarded  = labelled("preempting-guarded")
)

// withImpatientGangs shortens the back-off with which each wait of a gang ends.
var withImpatientGangs = apicluster.Scheduler{Flags: withGangs.Flags, Config: `apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: false}
podMaxBackoffSeconds: 1
`}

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

func (c apiNodes) preemptingForClaims() {
	c.addPriorities()
	c.Run(withImpatientGangs)
	c.inArenas(
		arenaCase{"lowest", (*arena).lowestVictim},
		arenaCase{"fewest", (*arena).fewestVictims},
		arenaCase{"budget", (*arena).budgetComesFirst},
		arenaCase{"one large share", (*arena).oneLargeShare},
		arenaCase{"MIG", (*arena).migPlacement},
		arenaCase{"links", (*arena).linkedPair},
		arenaCase{"shared claim", (*arena).sharedClaim},
		arenaCase{"preemptors share a claim", (*arena).preemptorsShareAClaim},
		arenaCase{"no use", (*arena).evictionIsOfNoUse},
		arenaCase{"terminating", (*arena).terminatingVictim},
		arenaCase{"CPU", (*arena).preemptingForCPU},
		arenaCase{"MIG is kept", (*arena).migPlacementIsKept},
		arenaCase{"two at once", (*arena).twoPreemptors},
		arenaCase{"other driver", (*arena).otherDriversDevice},
		arenaCase{"job in a rack", (*arena).jobInRack},
		arenaCase{"gang of small pods", (*arena).gangOfSmallPods},
		arenaCase{"gang of shares", (*arena).gangOfShares},
		arenaCase{"gang in a rack", (*arena).linkedGangInRack},
		arenaCase{"gang with network cards", (*arena).gangWithNICs},
		arenaCase{"gang too large", (*arena).gangTooLarge},
		arenaCase{"gang as victim", (*arena).gangAsVictim},
	)
}

func (a *arena) lowestVictim() {
	a.addNodes(twoGPUs, "a", "b")
	a.run("a0", "a", whole(0), middling)
	a.run("a1", "a", whole(1), urgent)
	a.run("b0", "b", whole(0), middling)
	a.run("b1", "b", whole(1))
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent)
	a.wantPreempts("b", "b1")
}

func (a *arena) fewestVictims() {
	a.addNodes(objects.Pairs, "a", "b")
	for gpu := range 4 {
		a.run(fmt.Sprint("a", gpu), "a", whole(gpu))
	}
	a.run("pair", "b", whole(0, 1))
	a.run("b2", "b", whole(2))
	a.run("b3", "b", whole(3))
	a.sync()
	a.submit("urgent", objects.GPUs(2), urgent)
	a.wantPreempts("b", "pair")
}

func (a *arena) budgetComesFirst() {
	a.addNodes(twoGPUs, "a")
	a.run("guarded", "a", whole(0), guarded)
	a.run("middling-1", "a", shareOf(1, "40Gi"), middling)
	a.run("middling-2", "a", shareOf(1, "40Gi"), middling)
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent)
	a.wantPreempts("a", "middling-1", "middling-2")
}

// Upstream would spare the large share, which has run longest, and evict the four small ones.
func (a *arena) oneLargeShare() {
	a.addNodes(twoGPUs, "a")
	a.run("large", "a", shareOf(0, "60Gi"))
	a.patchStatus(a.pod(a.named("large")), `{"startTime": "2020-01-01T00:00:00Z"}`)
	a.run("beside", "a", shareOf(0, "20Gi"))
	for _, name := range numbered("small", 5) {
		a.run(name, "a", shareOf(1, "15Gi"))
	}
	a.sync()
	a.submit("urgent", objects.Share("55Gi"), urgent)
	a.wantPreempts("a", "large")
}

// migAt is the device of a profile that starts at a slice of GPU 0.
func (a *arena) migAt(profile string, start int) holding {
	prefix, suffix := "gpu-0-mig-"+strings.ReplaceAll(profile, ".", "")+"-", fmt.Sprint("-", start)
	for _, slice := range objects.Slices("any", objects.Machine(a.t, oneGPU), true) {
		for _, device := range slice.Spec.Devices {
			if strings.HasPrefix(device.Name, prefix) && strings.HasSuffix(device.Name, suffix) {
				return holding{devices: []string{device.Name}}
			}
		}
	}
	a.t.Fatalf("no device is named %s*%s", prefix, suffix)
	return holding{}
}

// Sparing the smallest pod first would cost the two on the GPU's other half.
func (a *arena) migPlacement() {
	a.addNodes(oneGPU, "a")
	a.run("left-1", "a", a.migAt("2g.20gb", 0))
	a.run("left-2", "a", a.migAt("2g.20gb", 2))
	a.run("right", "a", a.migAt("1g.10gb", 5))
	a.sync()
	a.submit("urgent", objects.MIG("3g.40gb"), urgent)
	a.wantPreempts("a", "right")
}

// GPUs 0 and 1 are free, but each is linked to one that is taken.
func (a *arena) linkedPair() {
	a.addNodes(objects.Pairs, "a")
	a.run("on-2", "a", whole(2), middling)
	a.run("on-3", "a", whole(3))
	a.sync()
	a.submit("urgent", objects.GPUs(2), urgent, needsNVLink)
	a.waitNominated("urgent")
	a.submit("first", objects.GPUs(1))
	a.wantOn("a", "first")
	a.wantDevices(a.named("first"), a.named("a/gpu-0"))
	a.submit("second", objects.GPUs(1))
	a.waitRefused("second", keptForNominee)
	a.wantPreempts("a", "on-3")
}

// A victim's replacement names the same claim, and would keep it allocated.
func (a *arena) sharedClaim() {
	a.addNodes(twoGPUs, "a")
	a.run("with-urgent", "a", whole(0))
	a.join("its-partner", "a", "with-urgent", urgent)
	a.run("shared-1", "a", whole(1), middling)
	a.join("shared-2", "a", "shared-1")
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent)
	a.waitNominated("urgent")
	a.Create(a.newPod("replacement", lab.Claim(a.named("shared-1"))))
	a.waitRefused("replacement", keptForNominee)
	a.wantPreempts("a", "shared-1", "shared-2")
}

// The claim needs one GPU, however many nominees name it.
func (a *arena) preemptorsShareAClaim() {
	a.addNodes(twoGPUs, "a")
	a.run("on-0", "a", whole(0))
	a.run("on-1", "a", whole(1), middling)
	a.sync()
	common := a.claiming("common", objects.GPUs(1))
	a.Create(a.newPod("first", urgent, common), a.newPod("second", urgent, common))
	a.waitNominated("first", "second")
	a.wantTerminating("on-0")
	a.end("on-0")()
	a.wantOn("a", "first", "second")
	a.wantTerminating()
}

// On each node something outlasts the pods of lower priority.
func (a *arena) evictionIsOfNoUse() {
	a.addNodes(twoGPUs, "equal", "reserved", "own")
	a.run("equal-0", "equal", whole(0))
	a.run("equal-1", "equal", shareOf(1, "1Gi"), urgent)
	a.run("reserved", "reserved", whole(0, 1))
	claim := a.claims[a.named("reserved")]
	claim.Status.ReservedFor = append(claim.Status.ReservedFor, resourceapi.ResourceClaimConsumerReference{
		APIGroup: schedulingv1.GroupName, Resource: "podgroups", Name: "group", UID: "group",
	})
	a.UpdateStatus(claim)
	a.run("own", "own", whole(0))
	a.run("beside-own", "own", whole(1), urgent)
	a.sync()
	a.submit("urgent", objects.GPUs(2), urgent)
	a.submit("joining", objects.GPUs(1), urgent, lab.Claim(a.named("own")))
	a.waitRefused("urgent", "cannot allocate all claims")
	a.waitRefused("joining", "cannot allocate all claims")
	for _, name := range []string{"urgent", "joining"} {
		if node := a.pod(a.named(name)).Status.NominatedNodeName; node != "" {
			a.t.Errorf("pod %s is nominated to %s", name, node)
		}
	}
	a.wantTerminating()
}

// Upstream would evict the running pod, whose priority is lower.
func (a *arena) terminatingVictim() {
	a.addNodes(twoGPUs, "a", "b")
	a.run("a", "a", whole(0, 1))
	a.run("leaving", "b", whole(0), middling)
	a.run("running", "b", whole(1))
	a.Must(a.Client.Delete(a.t.Context(), a.pod(a.named("leaving"))))
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent)
	a.wantPreempts("b", "leaving")
}

// The urgent pod needs one of the two free GPUs, so others may have one.
func (a *arena) preemptingForCPU() {
	a.addNodes(twoGPUs, "a")
	a.run("hog", "a", holding{}, withCPUs(40))
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent, withCPUs(30))
	a.waitNominated("urgent")
	a.wantTerminating("hog")
	noCPU := withCPUs(0)
	a.submit("first", objects.GPUs(1), noCPU)
	a.wantOn("a", "first")
	a.submit("second", objects.Share("1Gi"), noCPU)
	a.waitRefused("second", keptForNominee)

	// Its room is free again when it goes.
	a.remove(a.named("urgent"))
	a.wantOn("a", "second")
}

// What is kept overlaps the victim's device, which must not stop claims on the other GPU.
func (a *arena) migPlacementIsKept() {
	a.addNodes(twoGPUs, "a")
	a.run("victim", "a", a.migAt("1g.10gb", 0))
	a.sync()
	a.submit("urgent", objects.GPUs(1, objects.Index(0)), urgent)
	a.waitNominated("urgent")
	a.submit("other", objects.MIG("7g.80gb"))
	a.wantOn("a", "other")
	a.submit("small", objects.MIG("1g.10gb"))
	a.waitRefused("small", keptForNominee)
	a.wantPreempts("a", "victim")
}

func (a *arena) twoPreemptors() {
	a.addNodes(objects.Pairs, "a")
	for gpu, priority := range []lab.PodOption{withPriority(""), middling, withPriority(""), middling} {
		a.run(fmt.Sprint("on-", gpu), "a", whole(gpu), priority)
	}
	a.sync()
	a.Create(a.newPod("first", urgent, a.claiming("first", objects.GPUs(1))),
		a.newPod("second", urgent, a.claiming("second", objects.GPUs(1))))
	a.waitNominated("first", "second")
	a.wantTerminating("on-0", "on-2")
	a.end("on-0", "on-2")()
	a.wantOn("a", "first", "second")
	a.wantTerminating()
}

// The GPUs are free, and the network cards are not.
func (a *arena) otherDriversDevice() {
	a.addNodes(twoGPUs, "a")
	a.Create(objects.NICSlice(a.named("a")))
	a.runWithNIC("victim", "nic-0")
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent, a.claiming("nics", objects.Devices(objects.NICDriver, 2)))
	a.waitNominated("urgent")
	a.submit("other", objects.Devices(objects.NICDriver, 1))
	a.waitRefused("other", keptForNominee)
	a.wantPreempts("a", "victim")
}

// Rack x has the cheapest victim, but no room for both pods. Rack z has one node free, and a dear victim.
func (a *arena) jobInRack() {
	a.addNodes(oneGPU, "x1", "x2", "y1", "y2", "z1", "z2")
	a.run("x1", "x1", whole(0))
	a.run("x2", "x2", whole(0), urgent)
	a.run("y1", "y1", whole(0), middling)
	a.run("y2", "y2", whole(0))
	a.run("z2", "z2", whole(0), guarded)
	a.sync()
	job := objects.Job(lab.NewPod(a.named("job"), withinRack), 2)
	a.Create(job)
	for _, name := range []string{"first", "second"} {
		a.submitFromTemplate(name, objects.GPUs(1), urgent, withinRack, objects.OwnedBy(job))
	}
	a.waitNominated("first", "second")
	a.wantTerminating("y1", "y2")
	deallocate := a.end("y1", "y2")
	a.waitRefused("first", awaitsClaims)
	a.waitRefused("second", awaitsClaims)
	deallocate()
	a.wantOn("y", "first", "second")
	a.wantTerminating()
}

// For each pod alone, a victim of one GPU would be cheapest.
func (a *arena) gangOfSmallPods() {
	a.addNodes(objects.Pairs, "a", "b")
	for gpu := range 4 {
		a.run(fmt.Sprint("a", gpu), "a", whole(gpu))
	}
	a.run("b0", "b", whole(0))
	a.run("large", "b", whole(1, 2, 3))
	a.sync()
	a.wantGangPreempts(a.submitGang(3, objects.GPUs(1)), "b", "large")
}

func (a *arena) gangOfShares() {
	a.addNodes(twoGPUs, "a")
	for _, name := range numbered("small", 4) {
		a.run(name, "a", shareOf(0, "18Gi"))
	}
	a.run("large", "a", shareOf(1, "50Gi"))
	a.patchStatus(a.pod(a.named("large")), `{"startTime": "2020-01-01T00:00:00Z"}`)
	a.run("beside", "a", shareOf(1, "10Gi"))
	a.sync()
	pods := a.submitGang(2, objects.Share("30Gi"))
	a.waitNominated(pods...)
	a.submit("other", objects.Share("15Gi"))
	a.waitRefused("other", keptForNominee)
	a.wantGangPreempts(pods, "a", "large")
}

// Only GPUs 1 and 3 of a node are linked.
func (a *arena) linkedGangInRack() {
	a.addNodes(objects.OneBridge, "x1", "x2", "y1", "y2")
	a.run("x2", "x2", whole(3), middling)
	a.run("y1-0", "y1", whole(0))
	a.run("y1-1", "y1", whole(1))
	a.run("y2-2", "y2", whole(2))
	a.run("y2-3", "y2", whole(3))
	a.sync()
	a.wantGangPreempts(a.submitGang(2, objects.GPUs(2), needsNVLink, withinRack), "y", "y1-1", "y2-3")
}

// The model knows only GPUs, so the allocator must tell that the second pod needs the card's holder to go.
func (a *arena) gangWithNICs() {
	a.addNodes(objects.Pairs, "a")
	a.Create(objects.NICSlice(a.named("a")))
	a.run("on-0", "a", whole(0), middling)
	a.run("on-1", "a", whole(1), middling)
	a.run("on-2", "a", whole(2))
	a.runWithNIC("with-nic", "nic-0")
	a.run("bystander", "a", holding{})
	a.sync()
	a.wantGangPreempts(a.submitGangWithNICs(), "a", "on-2", "with-nic")
}

// Each of its pods alone would fit in the place of a victim.
func (a *arena) gangTooLarge() {
	a.addNodes(twoGPUs, "a")
	a.Create(objects.NICSlice(a.named("a")))
	a.run("on-0", "a", whole(0))
	a.run("on-1", "a", whole(1))
	a.runWithNIC("with-nic", "nic-0")
	a.runWithNIC("stays", "nic-1", urgent)
	a.sync()
	for _, pod := range a.submitGangWithNICs() {
		a.waitPod(pod, "refused", func(pod *corev1.Pod) bool { return refusalOf(pod) != "" })
		if node := a.pod(a.named(pod)).Status.NominatedNodeName; node != "" {
			a.t.Errorf("pod %s is nominated to %s", pod, node)
		}
	}
	a.wantTerminating()
}

// One pod of the gang would do, but takes the others along.
func (a *arena) gangAsVictim() {
	a.addNodes(oneGPU, "a", "b", "c", "d")
	gang := objects.Gang(a.named("gang"), 3)
	gang.Spec.DisruptionMode = &schedulingv1beta1.DisruptionMode{All: &schedulingv1beta1.AllDisruptionMode{}}
	a.Create(gang)
	for _, node := range []string{"a", "b", "c"} {
		a.run(node, node, whole(0), inGroup(gang.Name))
	}
	a.run("d1", "d", shareOf(0, "1Gi"))
	a.run("d2", "d", shareOf(0, "1Gi"))
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent)
	a.wantPreempts("d", "d1", "d2")
}

// These preemptors have limits that DRA serves.
func (c apiNodes) preemptingAcrossRestarts() {
	c.addPriorities()
	class := objects.Classes()[0]
	class.Name, class.Spec.ExtendedResourceName = "preempting", new(string(schema.ResourceGPU))
	c.Create(class)
	defer c.Delete(class)
	c.inArenas(arenaCase{"restart", (*arena).restart}, arenaCase{"gang restart", (*arena).gangRestart})
}

// The scheduler restarts while the victim terminates, and again while its claim outlasts it.
func (a *arena) restart() {
	a.addNodes(twoGPUs, "a", "b")
	a.run("victim", "a", whole(0))
	a.run("next-best", "b", whole(0, 1), middling)
	stop := a.Run(apicluster.Scheduler{})
	a.Create(a.newPod("urgent", urgent, lab.GPUs(2)))
	a.waitNominated("urgent")
	a.wantTerminating("victim")
	stop()

	a.submit("during-grace", objects.GPUs(1))
	stop = a.Run(apicluster.Scheduler{})
	a.waitRefused("during-grace", keptForNominee)
	stop()

	deallocate := a.end("victim")
	a.Create(a.newPod("after-grace", lab.GPUs(1)))
	a.Run(apicluster.Scheduler{})
	a.waitRefused("urgent", awaitsClaims)
	a.waitRefused("after-grace", keptForNominee)
	deallocate()
	a.wantOn("a", "urgent")
	a.wantTerminating()
}

// The gang's two pods have one GPU each, and share a claim for a third.
func (a *arena) gangRestart() {
	a.addNodes(objects.Pairs, "a")
	a.run("on-0", "a", whole(0))
	a.run("on-1", "a", whole(1), middling)
	a.run("on-2", "a", whole(2))
	stop := a.Run(withImpatientGangs)
	gang, pods := a.addGang(2)
	common := a.claiming("common", objects.GPUs(1))
	for _, name := range pods {
		a.Create(a.newPod(name, gang, common, lab.GPUs(1)))
	}
	a.waitNominated(pods...)
	a.wantTerminating("on-0", "on-2")
	stop()

	a.submit("other", objects.GPUs(1))
	a.Run(withImpatientGangs)
	a.waitRefused("other", keptForNominee)
	a.wantGangPreempts(pods, "a", "on-0", "on-2")
}

func urgentOn(e draEnv) lab.PodOption {
	name := e.Namespace + "-urgent"
	e.Create(&schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: name}, Value: 1000})
	e.Eventually("admission to know "+name, func(ctx context.Context) error {
		_, err := e.Kube.CoreV1().Pods(e.Namespace).Create(ctx, lab.NewPod("p", withPriority(name)),
			metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return err
	})
	return withPriority(name)
}

// A Deployment has all GPUs through limits, and replaces each victim at once. Four urgent pods of four
// kinds need the GPUs of two of its pods.
func TestSchedulerPreemptsOnADRANode(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, objects.Switched)
	filler := lab.NewPod("filler", lab.Packed, lab.OnNode(e.DRA[0]), lab.GPUs(2), labelled("filler"))
	e.Create(&appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: filler.Name},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(4)), Selector: selecting("filler"),
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: filler.Labels}, Spec: filler.Spec},
		},
	})
	waitFillers := func(count int) (running []string) {
		e.Eventually(fmt.Sprint(count, " fillers to run"), func(ctx context.Context) error {
			pods, err := e.Kube.CoreV1().Pods(e.Namespace).List(ctx,
				metav1.ListOptions{LabelSelector: "app=filler", FieldSelector: "status.phase=Running"})
			if err != nil || len(pods.Items) != count {
				return errors.Join(err, errors.New("another number does"))
			}
			for i := range pods.Items {
				running = append(running, pods.Items[i].Name)
			}
			return nil
		})
		return running
	}
	before, isUrgent := waitFillers(4), urgentOn(e)

	e.submit("whole", draGPU(), lab.Packed, isUrgent)
	e.submit("share", draShare("10Gi"), lab.Packed, isUrgent)
	e.submit("slice", draSlice("1g.10gb"), lab.Packed, isUrgent)
	e.Create(lab.NewPod("limit", lab.Packed, lab.OnNode(e.DRA[0]), lab.GPUs(1), isUrgent))
	for _, name := range []string{"whole", "share", "slice", "limit"} {
		e.WaitRunning(name)
	}
	for _, name := range waitFillers(2) {
		if !slices.Contains(before, name) {
			t.Errorf("pod %s has taken the place of a victim that was not needed", name)
		}
	}
}

// `make test-skew` runs this on the oldest supported Kubernetes, which has neither shares nor gangs.
func TestSchedulerSkewPreemptsForAClaim(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, twoGPUs)
	e.run("victim", draGPU("count: 2"), lab.Packed)
	e.submit("waiting", draGPU(), lab.Packed)
	e.WaitUnschedulable("waiting")
	e.run("urgent", draGPU("count: 2"), lab.Packed, urgentOn(e))
	if node := e.Pod("waiting").Spec.NodeName; node != "" {
		t.Errorf("the pod that waited first was given node %s", node)
	}
}
