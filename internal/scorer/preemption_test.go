package scorer

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func (h *harness) startCycle(pod *corev1.Pod) *cycle {
	return h.plugins.planner.startCycle(h.t.Context(), pod, allocator.BestFit, h.handle.snapshot.nodes, false)
}

func (h *harness) startPreemption(pod *corev1.Pod) Preemptor {
	h.plugins.planner.preemptor = &podPreemption{cycle: h.startCycle(pod)}
	return h.plugins.Preemptor()
}

// bindAsPlanned runs a pod on the devices that a request would get on the first node, unless it does not fit.
func (h *harness) bindAsPlanned(name string, request objects.Request, policy allocator.Policy, options ...lab.PodOption) {
	claim, pod := h.addClaim(name, request), newPod(name, append(options, lab.Claim(name))...)
	c := h.startCycle(pod)
	n := c.nodes()[0]
	plan := c.request.Plan(h.t.Context(), n.Node, placement.Strategy{Policy: policy})
	if plan.Reason != placement.Fits {
		return
	}
	claim.Status = n.ClaimToKeep(c.request.Assume(n.Node, pod, &plan).Allocations[len(n.Allocations):]).Status
	for result := range clusterstate.GPUResults(claim) {
		if result.ShareID != nil {
			result.ShareID = &claim.UID
		}
	}
	claim.Finalizers = []string{resourceapi.Finalizer}
	claim.Status.ReservedFor = []resourceapi.ResourceClaimConsumerReference{{Resource: "pods", Name: name, UID: pod.UID}}
	h.bind(pod, n.name)
	h.plugins.DRAObserver().ClaimChanged(nil, claim)
}

func randomRequest(random *rand.Rand) objects.Request {
	switch random.IntN(3) {
	case 0:
		return objects.GPUs(1 + random.IntN(2))
	case 1:
		return objects.Share(fmt.Sprint(10+random.IntN(50), "Gi"))
	}
	return objects.MIG([]string{"1g.10gb", "2g.20gb", "3g.40gb", "4g.40gb"}[random.IntN(4)])
}

func TestVictimSearchIsAsCheapAsTryingEverySet(t *testing.T) {
	const machine, pods = "model: H100-80GB\ncount: 4\n", 9
	var evicting int
	for seed := range uint64(60) {
		random, h := rand.New(rand.NewPCG(seed, 0)), newHarness(t)
		h.setNode(objects.Node("a", 0))
		for _, slice := range objects.Slices("a", objects.Machine(t, machine), true) {
			h.plugins.DRAObserver().SliceChanged(nil, slice)
		}
		for i := 0; i < 3*pods && len(h.info("a").pods) < pods; i++ {
			options := []lab.PodOption{priority([]int32{0, 0, 0, 1, 9}[random.IntN(5)]), cpus(random.IntN(12))}
			if random.IntN(8) == 0 {
				options = append(options, protected)
			}
			policy := []allocator.Policy{allocator.BestFit, allocator.Spread}[random.IntN(2)]
			h.bindAsPlanned(fmt.Sprint("pod-", i), randomRequest(random), policy, options...)
		}
		h.addClaim("urgent", randomRequest(random))
		c := h.startCycle(newPod("urgent", lab.Claim("urgent"), priority(5), cpus(random.IntN(30))))
		n, arrivals := c.nodes()[0], []arrival{{c.pod, c.request}}
		candidates := c.newVictimFinder(nil).on(t.Context(), n.Node, n.podInfos, n.inventory)

		var want victimChoice
		for mask := range 1 << len(candidates.potential) {
			var evicted []*potentialVictim
			for i := range allocator.Set(mask).All() {
				evicted = append(evicted, candidates.potential[i])
			}
			if price := priceOfAll(evicted); !want.found || price.compare(want.price) < 0 {
				node := candidates.with(except(candidates.potential, evicted))
				if _, reason := admit(t.Context(), node, arrivals); reason == placement.Fits {
					want = victimChoice{evicted: evicted, price: price, found: true}
				}
			}
		}
		for _, toBeat := range []*price{nil, new(want.price.add(price{runTime: 1}))} {
			got := candidates.cheapest(t.Context(), victimQuery{pods: arrivals, toBeat: toBeat})
			if got.found != want.found || got.found && got.price != want.price {
				t.Errorf("seed %d: the victims are %v, want %v", seed, uidsOf(got.evicted), uidsOf(want.evicted))
			}
		}
		evicting += min(len(want.evicted), 1)
	}
	if evicting < 20 {
		t.Errorf("only %d cases needed a victim", evicting)
	}
}

// nominate makes the pods the only nominees of node a.
func (h *harness) nominate(pods ...*corev1.Pod) {
	const node = "a"
	h.handle.nominated = map[string][]fwk.PodInfo{}
	for _, pod := range pods {
		pod.Status.NominatedNodeName = node
		h.handle.nominated[node] = append(h.handle.nominated[node], fakePodInfo{pod: pod})
	}
}

// filterBesideNominees returns what gpupack's filters say of node a, once the framework has added its nominees.
func (h *harness) filterBesideNominees(pod *corev1.Pod) *fwk.Status {
	const node = "a"
	state := h.try(pod).state
	info := &fakeNodeInfo{node: h.info(node).node, pods: slices.Concat(h.info(node).pods, h.handle.nominated[node])}
	if status := h.pack.Filter(h.t.Context(), state, pod, info); status != nil {
		return status
	}
	return h.devices.Filter(h.t.Context(), state, pod, info)
}

// GPUs 1 and 3 are linked. Upstream would keep any two for the nominee.
func TestLinkedSetIsKeptOnADevicePluginsNode(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.OneBridge)
	h.bind(newPod("victim", lab.GPUs(1), terminating, preempted, priority(-1)), "a")
	h.setGPUNode("a", objects.OneBridge, v1alpha1.ModeDevicePlugin, heldBy("victim", 1))
	h.nominate(newPod("urgent", lab.GPUs(2), needsNVLink))
	pod := newPod("pod", lab.GPUs(1))
	plan := h.startCycle(pod).planOn(t.Context(), h.info("a"))
	if got := h.filterBesideNominees(pod); (got.Message() == reasonNominated) != plan.GPUs.Has(3) {
		t.Errorf("the pod would get the GPUs %v, and the node's status is %v", slices.Collect(plan.GPUs.All()), got)
	}
	if got := h.filterBesideNominees(newPod("three", lab.GPUs(3))); got.Message() != reasonNominated {
		t.Errorf("a pod that would take GPU 3 gets the status %v", got)
	}
}

// Evictions are asynchronous, so the next pod can be tried before the victim is seen to terminate.
func TestVictimCountsAsLeavingOnceItIsChosen(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("a", objects.Pairs)
	h.bindAsPlanned("victim", objects.GPUs(2), allocator.BestFit)
	h.addClaim("urgent", objects.GPUs(3))
	h.addClaim("one", objects.GPUs(1))
	h.addClaim("two", objects.GPUs(2))
	urgent := newPod("urgent", lab.Claim("urgent"), priority(1))
	h.nominate(urgent)
	one, two := newPod("one", lab.Claim("one")), newPod("two", lab.Claim("two"))
	if got := h.filterBesideNominees(one); got.Message() != reasonNominated {
		t.Errorf("while it is not known what the nominee will get, the status is %v", got)
	}

	victims := podsOf(h.info("a"))
	preemption := h.startPreemption(urgent)
	_, status := preemption.ChooseVictims(t.Context(), h.info("a"), nil,
		func(func(*corev1.Pod) bool) ([]*corev1.Pod, *fwk.Status) { return victims, nil })
	h.must(status.AsError())
	h.plugins.BeforeNextPod(t.Context())
	if got := h.filterBesideNominees(one); got != nil {
		t.Errorf("the GPU that the nominee does not need is refused: %v", got)
	}
	if got := h.filterBesideNominees(two); got.Message() != reasonNominated {
		t.Errorf("a pod that would leave the nominee too few gets the status %v", got)
	}
}

// The queue may retry the pod as soon as the eviction has been sent. The other node's victim is as cheap.
func TestPreemptorKeepsItsVictimUntilThatIsSeenToTerminate(t *testing.T) {
	h := newHarness(t)
	for _, node := range []string{"a", "b"} {
		h.addPluginNode(node, objects.Pairs)
		h.bind(newPod("on-"+node, lab.GPUs(4)), node)
	}
	urgent := newPod("urgent", lab.GPUs(4), priority(1))
	for _, order := range [][]string{{"a", "b"}, {"b", "a"}} {
		preemption := h.startPreemption(urgent)
		for _, node := range order {
			dryRun := func(func(*corev1.Pod) bool) ([]*corev1.Pod, *fwk.Status) { return podsOf(h.info(node)), nil }
			preemption.ChooseVictims(t.Context(), h.info(node), nil, dryRun)
		}
		if got := preemption.CheapestNode(); got != "a" {
			t.Fatalf("with the nodes in the order %v, the pod preempts on %s, want a", order, got)
		}
		h.nominate(urgent)
		h.plugins.BeforeNextPod(t.Context())
	}
}

func TestPreemptorStopsWaitingForAStuckPod(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("a", objects.Pairs)
	h.bindAsPlanned("stuck", objects.GPUs(2), allocator.BestFit, terminating)
	h.bindAsPlanned("running", objects.GPUs(2), allocator.BestFit, priority(1))
	h.addClaim("urgent", objects.GPUs(2))
	urgent := newPod("urgent", lab.Claim("urgent"), priority(5))
	for _, want := range []string{"stuck", "running"} {
		var got []*corev1.Pod
		dryRun := func(mayEvict func(*corev1.Pod) bool) ([]*corev1.Pod, *fwk.Status) {
			got = slices.DeleteFunc(podsOf(h.info("a")), func(pod *corev1.Pod) bool { return !mayEvict(pod) })
			return got, nil
		}
		h.startPreemption(urgent).ChooseVictims(t.Context(), h.info("a"), nil, dryRun)
		if len(got) != 1 || got[0].Name != want {
			t.Fatalf("the victims are %v, want %s", klog.KObjSlice(got), want)
		}
		h.nominate(urgent)
		h.plugins.BeforeNextPod(t.Context())
		h.clock.Step(workload.StuckAfter + time.Second)
	}
}

// The nominee has preempted for something else, and needs two GPUs.
func TestNomineeKeepsFreeGPUsWhileAnotherPodTerminates(t *testing.T) {
	for name, test := range map[string]struct {
		ending  []lab.PodOption
		gpus    int
		refused bool
	}{
		"of lower priority": {nil, 2, true},
		"of equal priority": {[]lab.PodOption{priority(1)}, 2, true},
		"that is a victim":  {[]lab.PodOption{preempted}, 2, false},
		"that it needs":     {nil, 3, false},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.addDRANode("a", objects.Pairs)
			h.bindAsPlanned("ending", objects.GPUs(test.gpus), allocator.BestFit, append(test.ending, terminating)...)
			h.addClaim("urgent", objects.GPUs(2))
			h.addClaim("one", objects.GPUs(1))
			h.nominate(newPod("urgent", lab.Claim("urgent"), priority(1)))
			if got := h.filterBesideNominees(newPod("one", lab.Claim("one"))); (got != nil) != test.refused {
				t.Errorf("a pod that would take a free GPU gets the status %v", got)
			}
		})
	}
}

func TestClaimThatNomineesShareIsKeptOnce(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("a", objects.Pairs)
	h.addClaim("common", objects.GPUs(3))
	h.addClaim("one", objects.GPUs(1))
	first, second := newPod("first", lab.Claim("common")), newPod("second", lab.Claim("common"))
	h.nominate(first, second)
	if got := h.filterBesideNominees(newPod("one", lab.Claim("one"))); got != nil {
		t.Errorf("the GPU that the nominees do not need is refused: %v", got)
	}
	h.nominate(second)
	if got := h.filterBesideNominees(first); got != nil {
		t.Errorf("a nominee is kept from its own claim: %v", got)
	}
}

func preempted(pod *corev1.Pod) {
	pod.Status.Conditions = []corev1.PodCondition{
		{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: corev1.PodReasonPreemptionByScheduler},
	}
}

// Each nominee that is bound would otherwise have the pod tried once more.
func TestRejectedPodIsRetriedOnceForAllOfItsNodes(t *testing.T) {
	h, pod := newHarness(t), newPod("pod")
	w := h.plugins.watcher
	w.rejectedPods.add("a", pod)
	w.rejectedPods.add("b", pod)
	w.retryRejectedPods("c")
	h.wantActivated()
	w.retryRejectedPods("a")
	w.retryRejectedPods("b")
	h.wantActivated("pod")
}

func TestBacklogTriesOnePodWhileTheRoomIsKeptForANominee(t *testing.T) {
	for name, end := range map[string]func(*harness, *corev1.Pod){
		"it is deleted": func(h *harness, nominee *corev1.Pod) { h.observe(fwk.AssignedPod, fwk.Delete, nominee, nil) },
		"it is bound elsewhere": func(h *harness, nominee *corev1.Pod) {
			h.plugins.watcher.podChanged(nominee, newPod(nominee.Name, objects.BoundTo("b")))
		},
		"more room is freed": func(h *harness, _ *corev1.Pod) { h.remove("second-victim", "a") },
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.addPluginNode("a", objects.Pairs)
			h.bind(newPod("first-victim", lab.GPUs(2)), "a")
			h.bind(newPod("second-victim", lab.GPUs(2)), "a")
			first, nominee := newPod("first", lab.GPUs(1)), newPod("urgent", lab.GPUs(4), priority(1))
			h.wantBacklogged(first, newPod("second", lab.GPUs(1)))
			h.nominate(nominee)
			h.remove("first-victim", "a")
			h.wantActivated("first")

			readCycle(h.try(first).state).postponeShapeIfRoomIsKept(t.Context())
			h.plugins.BeforeNextPod(t.Context())
			h.wantActivated()
			end(h, nominee)
			h.wantActivated("second")
		})
	}
}

func TestClaimPodStaysInTheBacklogUnlessItsVictimsWouldDo(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("a", objects.Pairs)
	h.bindAsPlanned("low", objects.GPUs(2), allocator.BestFit)
	h.bindAsPlanned("high", objects.GPUs(2), allocator.BestFit, priority(9))
	h.addClaim("pair", objects.GPUs(2))
	h.addClaim("three", objects.GPUs(3))
	if got := h.try(newPod("pair", lab.Claim("pair"), priority(5))).screening.Preemptible; got["a"] == nil {
		t.Errorf("the preemptible nodes are %v, want node a", got)
	}
	h.wantBacklogged(newPod("equal", lab.Claim("pair")), newPod("three", lab.Claim("three"), priority(5)))
	h.remove("high", "a")
	h.wantActivated("three")
}
