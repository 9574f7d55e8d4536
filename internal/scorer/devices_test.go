package scorer

import (
	"errors"
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestUpstreamsFilterIsSkippedWhereDevicesAreLacking(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("free", objects.Pairs)
	h.addDRANode("busy", objects.Pairs)
	h.bindWithClaim("holder", "busy", "gpu-0", "")
	h.addClaim("four", objects.GPUs(4))
	h.wantReasons(newPod("pod", lab.Claim("four")), map[string]string{"busy": reasonNoDevices})
	if !slices.Equal(h.dra.allocated, []string{"free"}) {
		t.Errorf("upstream allocated on %v, want only the free node, once", h.dra.allocated)
	}
}

func TestReserveShowsUpstreamThePlansDevicesFirst(t *testing.T) {
	for name, test := range map[string]struct {
		option lab.PodOption
		shown  int
	}{
		"the others follow":         {func(*corev1.Pod) {}, 4},
		"NVLink leaves no fallback": {needsNVLink, 2},
	} {
		t.Run(name, func(t *testing.T) {
			h := newHarness(t)
			h.addDRANode("a", objects.OneBridge)
			h.addClaim("pair", objects.GPUs(2))
			h.wantPlaced(newPod("pod", lab.Claim("pair"), test.option), "a")
			if got := h.dra.used.devices(); len(got) != test.shown || !slices.Equal(got[:2], []string{"gpu-1", "gpu-3"}) {
				t.Errorf("upstream is shown %v, want %d devices, with the linked pair first", got, test.shown)
			}
		})
	}
}

func TestPlansFollowPendingAllocationsAndDeletedSlices(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("a", objects.OneBridge)
	h.addClaim("pair", objects.GPUs(2))
	pod, observer := newPod("pod", lab.Claim("pair"), needsNVLink), h.plugins.DRAObserver()

	pending := h.addClaim("other", objects.GPUs(1)).DeepCopy()
	objects.Allocate(pending, newPod("other", objects.BoundTo("a")), "gpu-1", "")
	observer.AllocationPending(pending)
	h.wantReasons(pod, map[string]string{"a": reasonUnlinked})
	observer.AllocationSettled(pending.UID)
	h.wantWinners(pod, "a")

	for _, slice := range objects.Slices("a", objects.Machine(t, objects.OneBridge), false) {
		observer.SliceChanged(slice, nil)
	}
	c := readCycle(h.try(pod).state)
	if n := c.node("a"); len(c.devicesOn(c.cachedView(n)).Slices) > 0 || c.planOf(n).HasGPUs() {
		t.Errorf("after the slices were deleted, %d are left and the plan is %v",
			len(c.devicesOn(c.cachedView(n)).Slices), c.planOf(n).Reason)
	}
}

func TestUpstreamIsShownOneNodesDevicesUnlessAPoolSpansNodes(t *testing.T) {
	for pool, want := range map[string]int{"b": 1, "a": 2} {
		h := newHarness(t)
		h.setNode(objects.Node("a", 0))
		other := objects.NICSlice("b")
		other.Spec.Pool.Name = pool
		h.plugins.DRAObserver().SliceChanged(nil, objects.NICSlice("a"))
		h.plugins.DRAObserver().SliceChanged(nil, other)
		h.addClaim("nic", objects.Devices(objects.NICDriver, 1))
		h.wantPlaced(newPod("pod", lab.Claim("nic")), "a")
		if got := len(h.dra.used.source.Slices); got != want {
			t.Errorf("with another node's slice in pool %s, upstream is shown %d slices, want %d", pool, got, want)
		}
	}
}

func TestLimitsThroughDRANeedANewKubelet(t *testing.T) {
	h := newHarness(t)
	h.handle.dra.classes.resource = schema.ResourceGPU
	for name, version := range map[string]string{"old": "v1.35.2", "old-with-gate": "v1.35.2", "new": "v1.36.0"} {
		h.addDRANode(name, objects.Pairs)
		h.info(name).node.Status.NodeInfo.KubeletVersion = version
	}
	h.info("old-with-gate").node.Status.DeclaredFeatures = []string{extendedResourcesGate}
	h.wantReasons(newPod("pod", lab.GPUs(1)), map[string]string{"old": reasonOldKubelet})
	h.devices.features.ExtendedResourcesForced = true
	h.wantReasons(newPod("pod", lab.GPUs(1)), nil)
}

func TestLimitsOfADevicePluginAreHiddenBesideAClaim(t *testing.T) {
	h := newHarness(t)
	h.handle.dra.classes.resource = schema.ResourceGPU
	h.addPluginNode("a", objects.Pairs)
	h.plugins.DRAObserver().SliceChanged(nil, objects.NICSlice("a"))
	h.addClaim("nic", objects.Devices(objects.NICDriver, 1))
	h.wantPlaced(newPod("pod", lab.GPUs(1), lab.Claim("nic")), "a")
	if shown := h.dra.used.pod; shown == nil || len(extendedResourcesOf(shown, h.handle.dra.classes)) > 0 {
		t.Errorf("upstream allocated for the pod %v, want one without the GPU limit", shown)
	}
}

func TestAdminAccessIsAllocatedWithAnOverride(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("a", objects.Pairs)
	request := objects.GPUs(1)
	request.AdminAccess = new(true)
	claim := h.addClaim("monitor", request)
	h.wantPlaced(newPod("pod", lab.Claim("monitor")), "a")
	if overrides := h.dra.used.source.Overrides; len(overrides) != 1 || overrides[0].Claim != claim {
		t.Errorf("the overrides are %v, want one of the claim", overrides)
	}
}

func TestUnreserveWakesPodsOnlyIfDevicesWereGivenUp(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("a", objects.Pairs)
	h.addClaim("gpu", objects.GPUs(1))
	for want, pod := range []*corev1.Pod{newPod("plain"), newPod("claiming", lab.Claim("gpu"))} {
		h.devices.Unreserve(t.Context(), h.wantPlaced(pod, "a").state, pod, "a")
		if h.dra.woken != want {
			t.Errorf("after pod %s, waiting pods were woken %d times, want %d", pod.Name, h.dra.woken, want)
		}
	}
}

func TestAllocationIsGivenUpIfAClassChangedMeanwhile(t *testing.T) {
	h := newHarness(t)
	h.addDRANode("a", objects.Pairs)
	h.addClaim("gpu", objects.GPUs(1))
	pod := newPod("pod", lab.Claim("gpu"))
	state := h.wantWinners(pod, "a").state
	h.handle.dra.classes.version = "2"
	if err := h.devices.Reserve(t.Context(), state, pod, "a").AsError(); !errors.Is(err, errClassChanged) {
		t.Errorf("Reserve returned %v, want %v", err, errClassChanged)
	}
	h.wantPlaced(pod, "a")
}
