package recovery

import (
	"fmt"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
)

// addMIGPods cuts GPU 0 in two, with a plugin pod on each half.
func (w *world) addMIGPods() []v1alpha1.MIGDeviceStatus {
	g := &w.gpuNode.Status.GPUs[0]
	for i, name := range []string{"left", "right"} {
		holders := []v1alpha1.Holder{{UID: w.addPluginPod(name).UID}}
		g.MIGDevices = append(g.MIGDevices, v1alpha1.MIGDeviceStatus{
			Start: int32(4 * i), Size: 4, DeviceStatus: v1alpha1.DeviceStatus{Holders: holders},
		})
	}
	return g.MIGDevices
}

func TestDeadGPUOnAPluginNode(t *testing.T) {
	withVictim := func(change func(*world)) func(*world) {
		return func(w *world) {
			running(w.addPluginPod("victim", 0))
			running(w.addPluginPod("neighbour", 1))
			w.kill(0)
			change(w)
		}
	}
	runScenarios(t, v1alpha1.ModeDevicePlugin, map[string]scenario{
		"its holder": {withVictim(func(*world) {}), evicts("victim FailedGPU 20s")},
		"every replica": {withVictim(func(w *world) { w.addPluginPod("other", 0) }),
			evicts("victim FailedGPU 20s", "other FailedGPU 20s")},
		"a pod on two, once": {func(w *world) { w.addPluginPod("pair", 0, 2); w.kill(0, 2) },
			evicts("pair FailedGPU 20s")},
		"a fault, not fatal": {setup: withVictim(func(w *world) { w.gpuNode.Status.GPUs[0].Fault.Fatal = false })},
		"a fault that passes": {
			setup: withVictim(func(w *world) { w.run(19 * time.Second); w.gpuNode.Status.GPUs[0].Fault = nil }),
		},
		"a new pod of that name": {setup: withVictim(func(w *world) { w.pods[0].UID = "new" })},
		"a pod of another node":  {setup: withVictim(func(w *world) { w.pods[0].Spec.NodeName = "other" })},
		"a terminating pod":      {setup: withVictim(func(w *world) { terminating(w.pods[0]) })},
		"switched off":           {setup: withVictim(func(w *world) { w.controller.opts.FailedGPUs = false })},
		"under NVIDIA's agent": {
			setup: withVictim(func(w *world) { w.setReady(metav1.ConditionFalse, v1alpha1.ReasonNVIDIAAgentServing) }),
		},
		"without DRA": {
			withVictim(func(w *world) { w.controller.listers.claims, w.controller.listers.slices = nil, nil }),
			evicts("victim FailedGPU 20s"),
		},
		"the GPU's MIG devices": {func(w *world) { w.addMIGPods(); w.kill(0) },
			evicts("left FailedGPU 20s", "right FailedGPU 20s")},
		"one MIG device": {func(w *world) { w.addMIGPods()[1].Fault = w.fatalFault() },
			evicts("right FailedGPU 20s")},
	})
}

func TestDeadGPUOnADRANode(t *testing.T) {
	tolerating := func(key string, published bool) func(*world) {
		return func(w *world) {
			pod, result := w.addClaimPod("pod", "gpu-0", "")
			result.Tolerations = []resourceapi.DeviceToleration{
				{Key: key, Operator: resourceapi.DeviceTolerationOpExists},
			}
			w.hold(running(pod), 0, "pod")
			w.kill(0)
			if !published {
				w.slices = nil
			}
		}
	}
	runScenarios(t, v1alpha1.ModeDRA, map[string]scenario{
		"shares, started or not": {func(w *world) {
			w.addRunningClaimPod("started", "gpu-0", "10Gi")
			w.addClaimPod("pending", "gpu-0", "10Gi")
			w.addRunningClaimPod("neighbour", "gpu-1", "")
			w.kill(0)
		}, evicts("started FailedGPU 20s", "pending FailedGPU 20s")},
		"one MIG device": {func(w *world) {
			w.addRunningClaimPod("left", "gpu-0-mig-3g40gb-9-0", "")
			w.addRunningClaimPod("right", "gpu-0-mig-3g40gb-9-4", "")
			w.gpuNode.Status.GPUs[0].MIGDevices = []v1alpha1.MIGDeviceStatus{
				{Start: 4, Size: 4, DeviceStatus: v1alpha1.DeviceStatus{Fault: w.fatalFault()}},
			}
		}, evicts("right FailedGPU 20s")},
		"a holder whose claim is gone": {func(w *world) {
			w.hold(w.addRunningClaimPod("pod", "gpu-0", ""), 0, "pod")
			w.claims = nil
			w.kill(0)
		}, evicts("pod FailedGPU 20s")},
		"admin access": {setup: func(w *world) {
			_, result := w.addClaimPod("pod", "gpu-0", "")
			result.AdminAccess = new(true)
			w.kill(0)
		}},
		"tolerated":                  {setup: tolerating(schema.TaintXID, true)},
		"tolerated and unpublished":  {setup: tolerating(schema.TaintXID, false)},
		"another taint is tolerated": {tolerating(schema.TaintFault, true), evicts("pod FailedGPU 20s")},
		"unpublished":                {tolerating(schema.TaintFault, false), evicts("pod FailedGPU 20s")},
	})
}

func TestAGracePeriodDoesNotHoldUpTheReplacement(t *testing.T) {
	for kind, want := range map[string]int64{"ReplicaSet": 0, "StatefulSet": 60, "Job": 60} {
		w := newWorld(t, v1alpha1.ModeDevicePlugin)
		w.addPluginPod("pod", 0).OwnerReferences = []metav1.OwnerReference{{Kind: kind, Controller: new(true)}}
		w.kill(0)
		w.run(time.Minute)
		if len(w.requests) != 1 || w.requests[0].MaxGraceSeconds != want {
			t.Errorf("a pod of a %s: got %+v, want one eviction with a limit of %d seconds", kind, w.requests, want)
		}
	}
}

func TestARefusedEvictionIsTriedAgain(t *testing.T) {
	w := newWorld(t, v1alpha1.ModeDevicePlugin)
	w.addPluginPod("pod", 0)
	w.kill(0)
	w.refused = []string{"pod"}
	w.run(time.Hour)
	// A pod's events cause more syncs, but no more eviction attempts.
	for range 100 {
		w.run(0)
	}
	if w.tries < 60 || w.tries > 80 {
		t.Errorf("there were %d tries in an hour, want about one a minute", w.tries)
	}
	if got := testutil.ToFloat64(w.controller.podsOnFailedGPUs); got != 1 {
		t.Errorf("%v pods are counted on dead GPUs", got)
	}
	w.refused = nil
	w.run(maxEvictionBackoff)
	if len(w.requests) != 1 || w.requests[0].MayRecur {
		t.Errorf("the evictor got %+v", w.requests)
	}

	w.pods = nil
	w.node.Status.Conditions[1] = desiredCondition(w.controller.listers.status(nodeName).dead)
	w.run(0)
	if got := testutil.ToFloat64(w.controller.podsOnFailedGPUs); got != 0 || len(w.controller.states) > 0 {
		t.Errorf("%v pods are still counted, and %v is remembered", got, w.controller.states)
	}
}

func TestAPodSentToADeadGPUMayRecur(t *testing.T) {
	w := newWorld(t, v1alpha1.ModeDRA)
	w.kill(0)
	w.run(time.Minute)
	w.addClaimPod("late", "gpu-0", "")
	w.run(time.Minute)
	if len(w.requests) != 1 || !w.requests[0].MayRecur {
		t.Errorf("the evictor got %+v", w.requests)
	}
}

// failed returns a status of so many GPUs, of which one failed at each time.
func failed(gpus int, times ...time.Time) *gpuNodeStatus {
	r := &gpuNodeStatus{gpus: gpus}
	for i, since := range times {
		r.dead = append(r.dead, deadDevice{index: i, since: since})
	}
	return r
}

func TestAMassFailurePausesEvictions(t *testing.T) {
	w := newWorld(t, v1alpha1.ModeDevicePlugin)
	w.addPluginPod("early", 0)
	w.addPluginPod("later", 1)
	w.kill(0)
	w.run(10 * time.Second)
	w.controller.massFailures.set("other", failed(8, start, start, w.clock.Now()))
	w.run(time.Hour - 10*time.Second)
	w.wantEvicted()
	if got := len(w.events.Events); got != 2 {
		t.Errorf("there are %d Events, want one on the pod and one on the node", got)
	}

	w.kill(1)
	w.run(time.Minute)
	w.wantEvicted("later FailedGPU 1h0m20s")
	if got := testutil.ToFloat64(w.controller.massFailures.metric()); got != 4 {
		t.Errorf("%v GPUs are counted as paused, want 4", got)
	}

	w.controller.massFailures.set("other", nil)
	w.run(time.Minute)
	if len(w.evicted) != 2 {
		t.Errorf("after the others' repair, the evictions are %v", w.evicted)
	}
}

func TestMassFailureThresholds(t *testing.T) {
	for _, test := range []struct {
		dead, total, percent int
		apart                time.Duration
		want                 bool
	}{
		{dead: 3, total: 3, percent: 20},
		{dead: 4, total: 19, percent: 20, want: true},
		{dead: 4, total: 20, percent: 20},
		{dead: 4, total: 8, percent: 20, apart: 100 * time.Second, want: true},
		{dead: 4, total: 8, percent: 20, apart: 101 * time.Second},
		{dead: 4, total: 8, percent: 20, apart: -101 * time.Second},
		{dead: 64, total: 40000, percent: 20},
		{dead: 65, total: 40000, percent: 20, want: true},
		{dead: 65, total: 65, percent: 100},
		{dead: 3, total: 40000, percent: 0},
		{dead: 4, total: 40000, percent: 0, want: true},
	} {
		b := newMassFailureDetector(test.percent)
		b.set("well", failed(test.total-test.dead))
		for i := range test.dead {
			// Two MIG devices of one GPU count once.
			r := failed(1, start.Add(time.Duration(i)*test.apart))
			r.dead = append(r.dead, r.dead[0])
			b.set(fmt.Sprint("node-", i), r)
		}
		if _, got := b.check(start); got != test.want {
			t.Errorf("%+v: got %t", test, got)
		}
	}
}
