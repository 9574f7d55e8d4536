package scorer

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func (h *harness) observe(resource fwk.EventResource, action fwk.ActionType, old, current any) func(*corev1.Pod) bool {
	return h.plugins.Backlog().Observe(h.t.Context(), fwk.ClusterEvent{Resource: resource, ActionType: action}, old, current)
}

// remove deletes a bound pod, and then the claim of its name if there is one.
func (h *harness) remove(name, node string) {
	h.t.Helper()
	info := h.info(node)
	pod := info.pods[slices.IndexFunc(info.pods, func(p fwk.PodInfo) bool { return p.GetPod().Name == name })].GetPod()
	h.must(info.RemovePod(klog.Logger{}, pod))
	h.plugins.watcher.podChanged(pod, nil)
	h.observe(fwk.AssignedPod, fwk.Delete, pod, nil)
	if claim := h.handle.dra.claims.byName[name]; claim != nil {
		h.plugins.DRAObserver().ClaimChanged(claim, nil)
		h.observe(fwk.ResourceClaim, fwk.Delete, claim, nil)
	}
}

func (h *harness) wantBacklogged(pods ...*corev1.Pod) {
	h.t.Helper()
	for _, pod := range pods {
		if h.try(h.addPod(pod)); !h.plugins.Backlog().Has(pod) {
			h.t.Fatalf("pod %s is not in the backlog", pod.Name)
		}
	}
}

// preFilter begins the attempt of a pod that is held to a domain.
func (h *harness) preFilter(state fwk.CycleState, pod *corev1.Pod) {
	h.t.Helper()
	for _, plugin := range []fwk.PreFilterPlugin{h.pack, h.jobs} {
		_, status := plugin.PreFilter(h.t.Context(), state, pod, h.handle.snapshot.nodes)
		h.must(status.AsError())
	}
}

func (h *harness) startGangCycle(pod *corev1.Pod) *cycle {
	return h.plugins.planner.startCycle(h.t.Context(), pod, allocator.BestFit, h.handle.snapshot.nodes, true)
}

func atPriority(priority int32) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.Priority = &priority }
}

func selecting(key, value string) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.NodeSelector = map[string]string{key: value} }
}

func TestScreenJudgesOnlyTheNodesThatChanged(t *testing.T) {
	h := newHarness(t)
	h.addRacks()
	for i, want := range []int{3, 0, 1} {
		if i == 2 {
			h.bind(newPod("small", lab.GPUs(1)), "b")
		}
		if h.try(newPod(fmt.Sprint("pod-", i), lab.GPUs(9))); h.filtered != want {
			t.Errorf("for pod %d, %d nodes were judged, want %d", i, h.filtered, want)
		}
	}
}

func TestPodsThatFiltersTellApartShareNoVerdicts(t *testing.T) {
	for name, differ := range map[string]lab.PodOption{
		"requests":      cpus(3),
		"node selector": selecting(labelRack, "small"),
		"priority":      atPriority(1),
		"profile":       func(pod *corev1.Pod) { pod.Spec.SchedulerName = "other" },
		"preemption":    func(pod *corev1.Pod) { pod.Spec.PreemptionPolicy = new(corev1.PreemptNever) },
		"tolerations":   func(pod *corev1.Pod) { pod.Spec.Tolerations = []corev1.Toleration{{Key: "repair"}} },
		"node affinity": func(pod *corev1.Pod) {
			required := &corev1.NodeAffinity{RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{}}
			pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: required}
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.addPluginNode("a", objects.Pairs)
			h.try(newPod("first", lab.GPUs(9)))
			if h.try(newPod("second", lab.GPUs(9), differ)); h.filtered == 0 {
				t.Error("the second pod got the first one's verdict")
			}
		})
	}
}

func TestUpstreamKeepsThePodsThatItMustSeeFail(t *testing.T) {
	job := newJob(2)
	h := newHarness(t, job)
	h.addDRANode("a", objects.Pairs)
	h.addPluginNode("b", objects.Pairs, labelRack, "small")
	h.bindWithClaim("holder", "a", "gpu-0", "")
	if h.try(newPod("sharer", lab.Claim("holder"), cpus(999))).screening != nil {
		t.Error("a pod with an allocated claim was screened")
	}
	member := h.startGangCycle(newPod("member", lab.GPUs(9)))
	if member.Screen(t.Context(), func(fwk.NodeInfo) *fwk.Status { return nil }) != nil {
		t.Error("a gang's pod was screened")
	}

	// The rack has room for the Job, but some filter rejects its node.
	ctx, state, worker := t.Context(), &fakeState{}, h.addPod(newPod("worker", lab.GPUs(1), objects.OwnedBy(job)))
	h.preFilter(state, worker)
	RankerOf(state).ChooseDomains(ctx, func(fwk.NodeInfo) bool { return false })
	screening := RankerOf(state).Screen(t.Context(), func(fwk.NodeInfo) *fwk.Status { return nil })
	if screening.Open.Len() > 0 || h.plugins.Backlog().Has(worker) {
		t.Errorf("the open nodes are %v, want none, and the pod left to upstream", screening.Open)
	}
}

// A gang's cycle adds and removes pods without giving the node a new generation.
func TestPodAfterAGangDoesNotSeeItsTrial(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Pairs)
	info := h.info("a")
	info.pods = []fwk.PodInfo{fakePodInfo{pod: newPod("first", lab.GPUs(4), objects.BoundTo("a"))}}
	h.startGangCycle(newPod("second", lab.GPUs(4)))
	info.pods = nil
	c := readCycle(h.try(newPod("pod", lab.GPUs(4))).state)
	if reason := c.planOf(c.node("a")).Reason; reason != placement.Fits {
		t.Errorf("the plan on the empty node is %v", reason)
	}
}

func TestBacklogWakesAPodWhenAnotherShrinks(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Pairs)
	large := h.bind(newPod("large", cpus(60)), "a")
	h.wantBacklogged(newPod("pod", cpus(10)))
	h.must(h.info("a").RemovePod(klog.Logger{}, large))
	h.observe(fwk.AssignedPod, fwk.UpdatePodScaleDown, large, h.bind(newPod("large", cpus(1)), "a"))
	h.wantActivated("pod")
}

func TestBacklogWakesOnlyTheShapesThatFit(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Pairs)
	h.addDRANode("b", objects.Pairs)
	for i := range 4 {
		h.bind(newPod(fmt.Sprint("a", i), lab.GPUs(1)), "a")
		h.bindWithClaim(fmt.Sprint("b", i), "b", fmt.Sprint("gpu-", i), "")
	}
	h.addClaim("two", objects.GPUs(2))
	onPlugin := selecting(corev1.LabelHostname, "a")
	two, three := newPod("two", lab.GPUs(2), onPlugin), newPod("three", lab.GPUs(3), onPlugin)
	claim := newPod("claim", lab.Claim("two"))
	h.wantBacklogged(newPod("elsewhere", lab.GPUs(1), selecting(labelRack, "none")), three, two, claim)
	for _, step := range []struct {
		pod, node string
		want      *corev1.Pod
	}{{"a0", "a", nil}, {"b0", "b", nil}, {"a1", "a", two}, {"b1", "b", claim}, {"a2", "a", three}} {
		h.remove(step.pod, step.node)
		if step.want != nil {
			h.wantNext(step.want)
		}
		h.wantActivated()
	}
}

// wantNext checks that only this pod was activated. It takes the pod from the queue and goes on to the next.
func (h *harness) wantNext(pod *corev1.Pod, node ...string) {
	h.t.Helper()
	h.wantActivated(pod.Name)
	h.plugins.Backlog().Popped(pod)
	for _, name := range node {
		h.wantPlaced(pod, name)
	}
	h.plugins.BeforeNextPod(h.t.Context())
}

func TestBacklogWakesByPriorityAndAgeWhileThereIsRoom(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Switched)
	h.bind(newPod("holder", lab.GPUs(8), atPriority(9)), "a")
	old, tooLarge, young := newPod("old", lab.GPUs(2)), newPod("too-large", lab.GPUs(4)), newPod("young", lab.GPUs(2))
	high := newPod("high", lab.GPUs(4), atPriority(1))
	h.wantBacklogged(old, tooLarge, young, newPod("youngest", lab.GPUs(2)), high)
	h.wantBacklogged(old) // Another attempt does not cost a pod its turn.
	h.remove("holder", "a")
	for _, pod := range []*corev1.Pod{high, old, young} {
		h.wantNext(pod, "a")
	}
	h.wantActivated()
}

func TestBacklogPausesOnlyAfterManyOtherPodsWereRetriedFirst(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Switched)
	for i := range 8 {
		h.bind(newPod(fmt.Sprint("holder-", i), lab.GPUs(1), atPriority(9)), "a")
	}
	low, high := workers(4, lab.GPUs(1)), newPod("high", lab.GPUs(1), atPriority(5))
	high.Spec.PreemptionPolicy = new(corev1.PreemptNever)
	h.wantBacklogged(low...)
	for i, others := range []int{1, 1, 500} {
		h.waitingOutside = slices.Repeat([]int32{5}, others)
		h.remove(fmt.Sprint("holder-", i), "a")
		h.wantNext(low[i], "a")
	}
	h.waitingOutside = nil
	h.wantBacklogged(high)
	h.remove("holder-3", "a")
	h.remove("holder-4", "a")
	h.wantNext(high, "a")
	h.wantActivated()
	for !h.handle.hasActivated() {
		h.clock.Step(stallPeriod)
		runtime.Gosched()
	}
	h.wantActivated("worker-3")
}

func TestBacklogGoesOnIfAWokenPodDoesNotTakeTheRoom(t *testing.T) {
	for name, fail := range map[string]func(*harness, *corev1.Pod){
		"another filter rejects it": func(h *harness, pod *corev1.Pod) {
			h.plugins.Backlog().Popped(pod)
			h.plugins.BeforeNextPod(h.t.Context())
		},
		"it is deleted": func(h *harness, pod *corev1.Pod) { h.plugins.watcher.podChanged(pod, nil) },
		"the queue never gives it out": func(h *harness, _ *corev1.Pod) {
			for !h.handle.hasActivated() {
				h.clock.Step(stallPeriod)
				runtime.Gosched()
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.addPluginNode("a", objects.Pairs)
			h.bind(newPod("holder", lab.GPUs(4)), "a")
			pods := workers(2, lab.GPUs(4))
			h.wantBacklogged(pods...)
			h.remove("holder", "a")
			h.wantActivated("worker-0")
			fail(h, pods[0])
			h.wantActivated("worker-1")
		})
	}
}

func TestBacklogLeavesOutPodsThatCouldPreempt(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Pairs)
	h.bind(newPod("low", lab.GPUs(2)), "a")
	h.bind(newPod("high", lab.GPUs(2), atPriority(9)), "a")

	pair := h.addPod(newPod("pair", lab.GPUs(2), atPriority(5)))
	if got := h.try(pair).screening.Preemptible; got["a"] == nil || h.plugins.Backlog().Has(pair) {
		t.Errorf("the preemptible nodes are %v, want node a, and the pod left to upstream", got)
	}
	polite := newPod("polite", lab.GPUs(3), atPriority(5))
	polite.Spec.PreemptionPolicy = new(corev1.PreemptNever)
	h.wantBacklogged(polite, newPod("three", lab.GPUs(3), atPriority(5)))
	h.remove("high", "a")
	h.wantActivated("three")
}

func TestBacklogWakesAPodThatMayNeedLessNow(t *testing.T) {
	for name, change := range map[string]func(*harness, *corev1.Pod){
		"its spec": func(h *harness, pod *corev1.Pod) {
			changed := pod.DeepCopy()
			changed.Generation++
			h.plugins.watcher.podChanged(pod, changed)
		},
		"its annotations": func(h *harness, pod *corev1.Pod) {
			changed := pod.DeepCopy()
			needsNVLink(changed)
			h.plugins.watcher.podChanged(pod, changed)
		},
		"the last GPU slices": func(h *harness, _ *corev1.Pod) {
			for _, slice := range objects.Slices("a", objects.Machine(h.t, objects.Pairs), false) {
				h.plugins.DRAObserver().SliceChanged(slice, nil)
				h.observe(fwk.ResourceSlice, fwk.Delete, slice, nil)
			}
		},
		"its claim": func(h *harness, _ *corev1.Pod) {
			h.observe(fwk.ResourceClaim, fwk.Delete, h.handle.dra.claims.byName["nine"], nil)
		},
		"a class": func(h *harness, _ *corev1.Pod) { h.observe(fwk.DeviceClass, fwk.Update, nil, nil) },
		"devices of no one node": func(h *harness, _ *corev1.Pod) {
			slice := objects.NICSlice("fabric")
			slice.Spec.NodeName, slice.Spec.AllNodes = nil, new(true)
			h.plugins.DRAObserver().SliceChanged(nil, slice)
			h.observe(fwk.ResourceSlice, fwk.Add, nil, slice)
		},
		"another reason for its message": func(h *harness, _ *corev1.Pod) {
			node := h.info("a").node.DeepCopy()
			node.Status.Allocatable[corev1.ResourcePods] = objects.Count(1)
			h.bind(newPod("other"), "a")
			h.setNode(node)
			h.observe(fwk.Node, fwk.UpdateNodeAllocatable, nil, node)
		},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.addDRANode("a", objects.Pairs)
			h.addClaim("nine", objects.GPUs(9))
			pod := newPod("pod", lab.Claim("nine"))
			h.wantBacklogged(pod)
			h.observe(fwk.Node, fwk.UpdateNodeCondition, nil, h.info("a").node)
			h.wantActivated()
			change(h, pod)
			h.wantActivated("pod")
		})
	}
}

func TestEventLeavesWaitingOnlyThePodsThatItHasJudged(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Pairs)
	early, late := newPod("early", lab.GPUs(9)), newPod("late", lab.GPUs(9))
	h.wantBacklogged(early)
	waits := h.observe(fwk.Node, fwk.UpdateNodeCondition, nil, h.info("a").node)
	h.wantBacklogged(late)
	if !waits(early) || waits(late) {
		t.Errorf("the pod from before the event waits: %t, and the one from after it: %t", waits(early), waits(late))
	}
}

func TestBacklogForgetsADeletedPod(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Pairs)
	pod := newPod("pod", lab.GPUs(9))
	h.wantBacklogged(pod)
	h.must(h.handle.factory.Core().V1().Pods().Informer().GetStore().Delete(pod))
	h.plugins.watcher.podChanged(pod, nil)
	h.try(pod) // An attempt that was under way.
	if b := h.plugins.watcher.backlog; len(b.byPod)+len(b.shapes)+len(b.turns) > 0 {
		t.Errorf("the backlog still has %d pods in %d shapes", len(b.byPod), len(b.shapes))
	}
}

// A gang's trial takes devices and gives them back, and the queue gets no event for either.
func TestBacklogWakesPodsForRoomThatAReservationHid(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("a", objects.Pairs)
	h.bindWithClaim("holder", "a", "gpu-0", "")
	h.addClaim("four", objects.GPUs(4))
	h.wantBacklogged(newPod("pod", lab.Claim("four")))

	member, pending := newPod("member", objects.BoundTo("a")), h.addClaim("member", objects.GPUs(1))
	objects.Allocate(pending, member, "gpu-1", "")
	h.plugins.DRAObserver().AllocationPending(pending)
	h.remove("holder", "a")
	h.wantActivated()

	h.pack.Unreserve(t.Context(), &fakeState{}, member, "a")
	h.plugins.DRAObserver().AllocationSettled(pending.UID)
	h.plugins.BeforeNextPod(t.Context())
	h.wantActivated("pod")
}

func TestJobWaitsUntilADomainMayHaveRoom(t *testing.T) {
	job := newJob(3)
	h := newHarness(t, job)
	h.addRacks()
	for _, node := range []string{"a", "b", "c"} {
		h.bind(newPod(node+"0", lab.GPUs(4)), node)
		h.bind(newPod(node+"1", lab.GPUs(3)), node)
		h.bind(newPod(node+"2", lab.GPUs(1)), node)
	}
	pods := workers(2, lab.GPUs(4), objects.OwnedBy(job))
	h.wantBacklogged(pods...)
	for _, pod := range []string{"b0", "b1", "b2"} {
		h.remove(pod, "b")
		h.wantActivated()
	}
	h.remove("c0", "c")
	h.wantNext(pods[0], "c")
	h.wantNext(pods[1], "b")
}

func TestOnlyOnePodIsTriedForRoomInSeveralDomains(t *testing.T) {
	job := newJob(3)
	h := newHarness(t, job)
	h.addRacks()
	for _, node := range []string{"a", "b", "c"} {
		h.bind(newPod(node, lab.GPUs(8)), node)
	}
	pods := workers(3, lab.GPUs(4), objects.OwnedBy(job))
	h.wantBacklogged(pods...)
	h.remove("a", "a")
	h.remove("b", "b")
	h.wantActivated("worker-0")
	h.wantBacklogged(pods[0])
	h.plugins.BeforeNextPod(t.Context())
	h.wantActivated()
	h.remove("c", "c")
	h.wantActivated("worker-0")
}

func TestJobWaitsInItsDomainUntilItsLastPodHasLeft(t *testing.T) {
	job := newJob(2)
	h := newHarness(t, job)
	h.addRacks()
	h.bind(newPod("first", lab.GPUs(1), objects.OwnedBy(job)), "a")
	h.bind(newPod("other", lab.GPUs(5)), "a")
	h.bind(newPod("outside", lab.GPUs(4)), "b")
	h.wantBacklogged(newPod("second", lab.GPUs(4), objects.OwnedBy(job)))
	h.remove("outside", "b")
	h.wantActivated()
	h.remove("first", "a")
	h.wantActivated("second")
}

func TestJobFollowsItsNodeIntoAnotherDomain(t *testing.T) {
	job := newJob(2)
	h := newHarness(t, job)
	h.addRacks()
	h.bind(newPod("first", lab.GPUs(8), objects.OwnedBy(job)), "a")
	second := newPod("second", lab.GPUs(8), objects.OwnedBy(job))
	h.wantBacklogged(second)
	relabel := func(key, value string) {
		old := h.info("a").node
		node := old.DeepCopy()
		node.Labels[key] = value
		h.setNode(node)
		h.observe(fwk.Node, fwk.UpdateNodeLabel, old, node)
	}
	relabel("other", "large")
	h.wantActivated()
	relabel(labelRack, "large")
	h.wantActivated("second")
	h.wantWinners(second, "b")
}

// A webhook can make a Job's pods differ, so that only some find a domain for all.
func TestJobWaitsForNoDomainOnceOnePodHasANode(t *testing.T) {
	job := newJob(3)
	h := newHarness(t, job)
	h.addRacks()
	large := newPod("large", lab.GPUs(8), objects.OwnedBy(job))
	h.wantBacklogged(large)
	h.observe(fwk.AssignedPod, fwk.Add, nil, h.bind(newPod("other", lab.GPUs(1)), "a"))
	h.wantActivated()
	h.observe(fwk.AssignedPod, fwk.Add, nil, h.bind(newPod("small", lab.GPUs(1), objects.OwnedBy(job)), "b"))
	h.wantActivated("large")
	h.wantWinners(large, "c")
}

// The queue gets no event for a GPUNode.
func TestJobWakesWhenAFaultIsCleared(t *testing.T) {
	for name, duringAttempt := range map[string]bool{"while it waits": false, "while it is tried": true} {
		t.Run(name, func(t *testing.T) {
			job := newJob(2)
			h := newHarness(t, job)
			h.addRacks()
			h.setGPUNode("b", objects.Switched, v1alpha1.ModeDevicePlugin, faulty(0))
			clearFault := func() { h.setGPUNode("b", objects.Switched, v1alpha1.ModeDevicePlugin) }

			// The harness's own attempt would run the filters, which the screening spares the pod.
			ctx, state, pod := t.Context(), &fakeState{}, h.addPod(newPod("pod", lab.GPUs(8), objects.OwnedBy(job)))
			h.plugins.BeforeNextPod(ctx)
			h.preFilter(state, pod)
			if duringAttempt {
				clearFault()
			}
			RankerOf(state).ChooseDomains(ctx, func(fwk.NodeInfo) bool { return true })
			RankerOf(state).Screen(t.Context(), func(fwk.NodeInfo) *fwk.Status { return nil })
			h.plugins.BeforeNextPod(ctx)
			if !duringAttempt {
				h.wantActivated()
				clearFault()
			}
			h.wantActivated("pod")
		})
	}
}

func TestBacklogTakesAPodBesideAGangOfItsPriority(t *testing.T) {
	h := newHarness(t)
	h.addPluginNode("a", objects.Pairs)
	h.handle.snapshot.groups["gang"] = objects.Gang("gang", 1)
	h.handle.snapshot.groups["gang"].Spec.Priority = new(int32(5))
	member := newPod("member", lab.GPUs(4), atPriority(9))
	member.Spec.SchedulingGroup = &corev1.PodSchedulingGroup{PodGroupName: new("gang")}
	h.bind(member, "a")

	if got := h.try(newPod("higher", lab.GPUs(4), atPriority(6))).screening.Preemptible; got["a"] == nil {
		t.Errorf("the preemptible nodes are %v, want node a, since the group's priority counts", got)
	}
	h.wantBacklogged(newPod("equal", lab.GPUs(4), atPriority(5)))
}

func TestJobCountsRoomAfreshFromItsLatestAttempt(t *testing.T) {
	job := newJob(4)
	h := newHarness(t, job)
	h.addRacks()
	for _, node := range []string{"a", "b", "c"} {
		h.bind(newPod(node+"0", lab.GPUs(4)), node)
		h.bind(newPod(node+"1", lab.GPUs(4)), node)
	}
	pod := newPod("pod", lab.GPUs(4), objects.OwnedBy(job))
	other := newPod("other", lab.GPUs(4), objects.OwnedBy(job))
	h.wantBacklogged(pod)
	// The backlog hears nothing of room that came free during the attempt.
	h.info("b").pods = nil
	h.info("b").generation++
	h.remove("c0", "c")
	h.bind(newPod("c0", lab.GPUs(4)), "c")
	h.wantBacklogged(other)
	h.remove("c0", "c")
	h.remove("c1", "c")
	h.wantActivated("pod")
}

// Each attempt also compares the shortcuts with a pass over all nodes: see [harness.try].
func TestCachesAndBacklogFollowRandomChanges(t *testing.T) {
	for seed := range uint64(8) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			c := &randomCluster{harness: newHarness(t), random: rand.New(rand.NewPCG(seed, 0))}
			c.addNode()
			for range 150 {
				c.step()
				c.checkBacklog()
			}
		})
	}
}

type randomCluster struct {
	*harness
	random  *rand.Rand
	names   int
	bound   []*corev1.Pod
	pending []*corev1.Pod
}

func (c *randomCluster) name() string {
	c.names++
	return fmt.Sprint(c.random.IntN(10), "-", c.names)
}

func (c *randomCluster) addNode() {
	name := c.name()
	if c.random.IntN(2) == 0 {
		c.addPluginNode(name, objects.Pairs, labelRack, fmt.Sprint(c.random.IntN(2)))
	} else {
		c.addDRANode(name, objects.Pairs)
	}
	c.observe(fwk.Node, fwk.Add, nil, c.info(name).node)
}

func (c *randomCluster) step() {
	switch draw := c.random.IntN(40); {
	case draw == 0:
		c.addNode()
	case draw == 1:
		node := c.handle.snapshot.nodes[c.random.IntN(len(c.handle.snapshot.nodes))].Node().DeepCopy()
		node.Labels[labelRack] = fmt.Sprint(c.random.IntN(2))
		c.setNode(node)
		c.observe(fwk.Node, fwk.UpdateNodeLabel, nil, node)
	case draw < 16 && len(c.bound) > 0:
		i := c.random.IntN(len(c.bound))
		c.remove(c.bound[i].Name, c.bound[i].Spec.NodeName)
		c.bound = slices.Delete(c.bound, i, i+1)
	default:
		c.pending = append(c.pending, c.addPod(c.randomPod()))
	}
}

func (c *randomCluster) randomPod() *corev1.Pod {
	name, gpus := c.name(), 1+c.random.IntN(4)
	options := []lab.PodOption{cpus(1 + 30*c.random.IntN(2))}
	if c.random.IntN(2) == 0 {
		options = append(options, lab.GPUs(gpus))
	} else {
		c.addClaim(name, objects.GPUs(gpus))
		options = append(options, lab.Claim(name))
	}
	extras := []lab.PodOption{
		selecting(labelRack, "0"), replicaOf("web"), lab.Annotated(schema.AnnotationPolicy, "spread"), func(*corev1.Pod) {},
	}
	return newPod(name, append(options, extras[c.random.IntN(len(extras))])...)
}

// checkBacklog tries the pods that the backlog has let go, and then checks that none of the others fits.
func (c *randomCluster) checkBacklog() {
	c.t.Helper()
	for again := true; again; again = c.handle.hasActivated() {
		c.handle.activated = nil
		c.pending = slices.DeleteFunc(c.pending, func(pod *corev1.Pod) bool {
			return !c.plugins.Backlog().Has(pod) && c.place(pod)
		})
		c.plugins.BeforeNextPod(c.t.Context())
	}
	if len(c.pending) == 0 {
		return
	}
	// A copy leaves the pod's own entry as it is.
	twin := c.pending[c.random.IntN(len(c.pending))].DeepCopy()
	twin.Name, twin.UID = "twin", "twin"
	if winners := c.try(twin).winners; len(winners) > 0 {
		c.t.Fatalf("a pod waits although it fits %v", winners)
	}
}

func (c *randomCluster) place(pod *corev1.Pod) bool {
	c.t.Helper()
	a := c.try(pod)
	cycle := readCycle(a.state)
	for _, n := range cycle.nodes() {
		fresh := cycle.plan(c.t.Context(), n, newNode(n.info, cycle.snapshot.Inventory(n.name)))
		if cached := cycle.planOf(n); cached.Reason != fresh.Reason || cached.Cost != fresh.Cost || cached.GPUs != fresh.GPUs {
			c.t.Fatalf("on node %s the cached plan is %+v, want %+v", n.name, cached, fresh)
		}
	}
	if len(a.winners) == 0 {
		return false
	}
	plan := *cycle.planOf(cycle.node(a.winners[0]))
	bound := c.bind(pod, a.winners[0])
	c.bound = append(c.bound, bound)
	c.allocate(bound, &plan)
	return true
}

func (c *randomCluster) allocate(pod *corev1.Pod, plan *placement.Plan) {
	claim := c.handle.dra.claims.byName[pod.Name]
	if claim == nil {
		return
	}
	var devices []string
	for gpu := range plan.GPUs.All() {
		devices = append(devices, fmt.Sprint("gpu-", gpu))
	}
	objects.AllocateEach(claim, pod, devices, "")
	c.plugins.DRAObserver().ClaimChanged(nil, claim)
}
