package recovery

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/objects"
)

func TestUnstartableClaims(t *testing.T) {
	withdrawn := func(change func(*world, *corev1.Pod, *resourceapi.DeviceRequestAllocationResult)) func(*world) {
		return func(w *world) {
			pod, result := w.addClaimPod("pod", "gpu-0", "")
			w.taint("gpu-0")
			change(w, pod, result)
		}
	}
	beside := func(winner, winnerMemory, device, memory string) func(*world) {
		return func(w *world) {
			w.addRunningClaimPod("winner", winner, winnerMemory)
			w.addClaimPod("pod", device, memory)
		}
	}
	type result = resourceapi.DeviceRequestAllocationResult
	overbooked := evicts("pod Overbooked 30s")
	runScenarios(t, v1alpha1.ModeDRA, map[string]scenario{
		"merely slow":  {setup: func(w *world) { w.addClaimPod("pod", "gpu-0", "") }},
		"withdrawn":    {withdrawn(func(*world, *corev1.Pod, *result) {}), evicts("pod Withdrawn 30s")},
		"running":      {setup: withdrawn(func(_ *world, pod *corev1.Pod, _ *result) { running(pod) })},
		"prepared":     {setup: withdrawn(func(w *world, pod *corev1.Pod, _ *result) { w.hold(pod, 0, "pod") })},
		"admin access": {setup: withdrawn(func(_ *world, _ *corev1.Pod, r *result) { r.AdminAccess = new(true) })},
		"switched off": {
			setup: withdrawn(func(w *world, _ *corev1.Pod, _ *result) { w.controller.opts.UnstartablePods = false }),
		},
		"with a sandbox": {setup: withdrawn(func(_ *world, pod *corev1.Pod, _ *result) {
			pod.Status.Conditions = []corev1.PodCondition{
				{Type: corev1.PodReadyToStartContainers, Status: corev1.ConditionTrue},
			}
		})},
		"tolerated": {setup: withdrawn(func(_ *world, _ *corev1.Pod, r *result) {
			r.Tolerations = []resourceapi.DeviceToleration{{Operator: resourceapi.DeviceTolerationOpExists}}
		})},
		"joining a running pod's claim": {setup: withdrawn(func(w *world, pod *corev1.Pod, _ *result) {
			running(w.addPod("first")).Spec.ResourceClaims = pod.Spec.ResourceClaims
		})},
		"on a node that is down": {setup: withdrawn(func(w *world, _ *corev1.Pod, _ *result) {
			w.node.Status.Conditions[0].Status = corev1.ConditionFalse
		})},

		"exclusive twice":          {beside("gpu-0", "", "gpu-0", ""), overbooked},
		"exclusive beside a share": {beside("gpu-0", "1Gi", "gpu-0", ""), overbooked},
		"shares past capacity":     {beside("gpu-0", "60Gi", "gpu-0", "30Gi"), overbooked},
		"overlapping MIG":          {beside("gpu-0-mig-3g40gb-9-0", "", "gpu-0-mig-1g10gb-19-1", ""), overbooked},
		"a slice of a shared GPU":  {beside("gpu-0", "1Gi", "gpu-0-mig-1g10gb-19-1", ""), overbooked},
		"a share of a sliced GPU":  {beside("gpu-0-mig-1g10gb-19-1", "", "gpu-0", "1Gi"), overbooked},
		"shares that fit":          {setup: beside("gpu-0", "30Gi", "gpu-0", "30Gi")},
		"slices that fit":          {setup: beside("gpu-0-mig-3g40gb-9-0", "", "gpu-0-mig-3g40gb-9-4", "")},
		"a share of nothing":       {setup: beside("gpu-0", "30Gi", "gpu-0", "0")},
		"behind a terminating pod": {
			setup: func(w *world) { beside("gpu-0", "", "gpu-0", "")(w); terminating(w.pods[0]) },
		},
		"of two that are not started": {
			setup: func(w *world) { w.addClaimPod("a", "gpu-0", ""); w.addClaimPod("b", "gpu-0", "") },
		},
		"a shared claim counts once": {setup: func(w *world) {
			beside("gpu-0", "30Gi", "gpu-0", "30Gi")(w)
			running(w.addPod("joiner")).Spec.ResourceClaims = w.pods[0].Spec.ResourceClaims
		}},
	})
}

func TestAnAbsentDriver(t *testing.T) {
	pending := func(change func(*world)) func(*world) {
		return func(w *world) {
			w.addClaimPod("pod", "gpu-0", "")
			change(w)
		}
	}
	runScenarios(t, v1alpha1.ModeDRA, map[string]scenario{
		"unpublished": {pending(func(w *world) { w.slices = nil }), evicts("pod NotServed 1m30s")},
		"gone":        {pending(func(w *world) { w.agent = nil }), evicts("pod NotServed 1m30s")},
		"crashing": {pending(func(w *world) { waiting(w.agent, "CrashLoopBackOff", "") }),
			evicts("pod NotServed 1m30s")},
		"never starts": {pending(func(w *world) { waiting(w.agent, "ImagePullBackOff", "") }),
			evicts("pod NotServed 10m0s")},
		"a slow upgrade": {setup: pending(func(w *world) {
			successor, published := w.agent.DeepCopy(), w.slices
			terminating(w.agent)
			w.run(30 * time.Second)
			w.agent, w.slices = nil, nil
			w.run(10 * time.Second)
			w.agent = waiting(successor, "ContainerCreating", "")
			w.run(8 * time.Minute)
			running(w.agent).Status.ContainerStatuses[0].ContainerID = "second"
			w.gpuNode.Status.Agent.ContainerID = "second"
			w.run(10 * time.Second)
			w.slices = published
		})},
		"replaced by NVIDIA's": {setup: pending(func(w *world) {
			w.agent = nil
			for _, slice := range w.slices {
				for _, device := range slice.Spec.Devices {
					delete(device.Attributes, schema.AttributeIndex)
				}
			}
		})},
	})
}

// addLimitPod adds a pod whose limit a scheduler has turned into a claim.
func (w *world) addLimitPod(resource string) {
	pod, _ := w.addClaimPod("pod", "gpu-0", "")
	pod.Spec.ResourceClaims = nil
	pod.Status.ExtendedResourceClaimStatus = &corev1.PodExtendedResourceClaimStatus{
		ResourceClaimName: "pod", RequestMappings: []corev1.ContainerExtendedResourceRequest{{ResourceName: resource}},
	}
}

func TestLimitsThatDRAServes(t *testing.T) {
	const gpus = string(schema.ResourceGPU)
	stale := evicts("pod StaleClaim 30s")
	runScenarios(t, v1alpha1.ModeDRA, map[string]scenario{
		"allocated":   {setup: func(w *world) { w.addLimitPod(gpus) }},
		"gone":        {func(w *world) { w.addLimitPod(gpus); w.claims = nil }, stale},
		"unallocated": {func(w *world) { w.addLimitPod(gpus); w.claims[0].Status.Allocation = nil }, stale},
		"by its class": {
			func(w *world) { w.addLimitPod(resourceapi.ResourceDeviceClassPrefix + schema.ClassGPU); w.claims = nil },
			stale,
		},
		"of another class": {setup: func(w *world) { w.addLimitPod("example.com/card"); w.claims = nil }},
		"not watched":      {setup: func(w *world) { w.addLimitPod(gpus); w.controller.listers.claims = nil }},
	})

	// Only a limit whose claim is allocated is stranded, and endangers other pods.
	for _, stranded := range []bool{true, false} {
		w := newWorld(t, v1alpha1.ModeDevicePlugin)
		w.addLimitPod(gpus)
		if !stranded {
			w.claims = nil
		}
		w.run(time.Minute)
		if len(w.requests) != 1 || w.requests[0].EvenIfBare != stranded || !w.requests[0].MayRecur {
			t.Errorf("stranded is %t, and the evictor got %+v", stranded, w.requests)
		}
	}
}

func TestUnstartablePluginPods(t *testing.T) {
	const (
		reason     = "CreateContainerConfigError"
		preStart   = "device plugin PreStartContainer rpc failed with err: "
		givenTwice = preStart + schema.MessageGivenTwice
		noDevices  = "no devices found allocated in local cache for pod 1, container main, resource "
		noEndpoint = "endpoint not found in cache for a registered resource: "
	)
	waits := func(message string, agentGone bool) func(*world) {
		return func(w *world) {
			waiting(w.addPluginPod("pod", 0), reason, message)
			if agentGone {
				w.agent = nil
			}
		}
	}
	bothWait := func(w *world) {
		waiting(w.addPluginPod("older", 0), reason, givenTwice).CreationTimestamp.Time = start.Add(-time.Second)
		waiting(w.addPluginPod("newer", 0), reason, givenTwice)
	}
	runScenarios(t, v1alpha1.ModeDevicePlugin, map[string]scenario{
		"given twice": {
			func(w *world) { waits(givenTwice, false)(w); running(w.addPluginPod("rival", 0)) },
			evicts("pod GivenTwice 30s"),
		},
		"the rival is ending": {
			setup: func(w *world) { waits(givenTwice, false)(w); terminating(running(w.addPluginPod("rival", 0))) },
		},
		"both wait": {bothWait, evicts("newer GivenTwice 30s")},
		"both wait, one must stay": {func(w *world) { bothWait(w); w.refused = []string{"newer"} },
			evicts("older GivenTwice 30s")},
		"behind a forced deletion": {
			setup: waits(preStart+"a GPU is still in use by a pod that the kubelet has forgotten", false),
		},
		"no devices":                {waits(noDevices+"nvidia.com/gpu", false), evicts("pod NoDevices 30s")},
		"no devices of another":     {setup: waits(noDevices+"example.com/card", false)},
		"the plugin has stopped":    {waits(preStart+"endpoint has been stopped", true), evicts("pod NotServed 1m30s")},
		"the plugin is forgotten":   {waits(noEndpoint+"nvidia.com/gpu", true), evicts("pod NotServed 1m30s")},
		"another plugin is missing": {setup: waits(noEndpoint+"example.com/card", true)},
		"a missing secret":          {setup: waits(`secret "token" not found`, true)},
	})
}

func TestUnlinkedGPUs(t *testing.T) {
	linkedPod := func(w *world, gpus ...int) *corev1.Pod {
		pod := running(w.addPluginPod("pod", gpus...))
		pod.Annotations = map[string]string{schema.AnnotationLinks: schema.LinksNVLink}
		pod.Spec.SchedulerName = schema.SchedulerName
		return pod
	}
	for name, test := range map[string]struct {
		setup func(*world)
		want  []string
		event bool
	}{
		"unlinked":          {func(w *world) { linkedPod(w, 0, 1) }, evicts("pod NotNVLinked 30s"), true},
		"linked":            {setup: func(w *world) { linkedPod(w, 0, 2) }},
		"not asked for":     {setup: func(w *world) { linkedPod(w, 0, 1).Annotations = nil }},
		"another scheduler": {setup: func(w *world) { linkedPod(w, 0, 1).Spec.SchedulerName = "other" }, event: true},
		"before this leader": {
			setup: func(w *world) { linkedPod(w, 0, 1).CreationTimestamp.Time = start.Add(-time.Minute) },
		},
		"a GPU yet to come": {setup: func(w *world) { objects.Container(2)(linkedPod(w, 0, 1)) }},
		"a link dies later": {setup: func(w *world) {
			linkedPod(w, 0, 2)
			w.run(time.Second)
			w.gpuNode.Status.GPUs[0].Links[1].NVLinks = 0
		}},
		"kept past its first minutes": {event: true, setup: func(w *world) {
			linkedPod(w, 0, 1)
			w.refused = []string{"pod"}
			w.run(linkWindow + time.Second)
			w.refused = nil
		}},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, v1alpha1.ModeDevicePlugin)
			test.setup(w)
			w.run(time.Hour)
			w.wantEvicted(test.want...)
			events := len(w.events.Events)
			if test.event != (events == 1) || test.event && !strings.Contains(<-w.events.Events, "GPUs [0 1]") {
				t.Errorf("there are %d Events; one about GPUs 0 and 1 is wanted: %t", events, test.event)
			}
		})
	}
}
