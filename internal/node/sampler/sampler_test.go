package sampler

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/spf13/pflag"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/usage"
	"github.com/gpupack/gpupack/test/fakenode"
)

const sensors = "powerWatts: 650, temperatureCelsius: 85, throttledBy: [power, heat], "

func TestReportAndMetrics(t *testing.T) {
	t.Parallel()
	const gib = int64(1 << 30)
	n := newTestNode(t, sensors+running(pidA, 30, pidA2, 20, pidB, 0, pidHost, 10), "a", "b")
	n.sampleFor(3 * interval)
	equal(t, "report", usage.Report{Time: metav1.NewTime(n.clock.Now().Truncate(time.Second)), GPUs: []usage.GPU{{
		UUID: gpuUUID, Utilization: new(0.6), MemoryUsedBytes: new(4 * gib), PowerWatts: new(650.0),
		TemperatureCelsius: new(85.0), ThrottledBy: []string{"heat", "power"}, OutsideMemoryBytes: new(gib),
		Pods: []usage.Pod{
			{Namespace: "team", Name: "a", UID: fakenode.UID(1), Utilization: new(0.5), MemoryUsedBytes: new(2 * gib)},
			{Namespace: "team", Name: "b", UID: fakenode.UID(2), Utilization: new(0.0), MemoryUsedBytes: new(gib)},
		},
	}}}, n.report())

	want := strings.NewReplacer("{", `{gpu="0",model="NVIDIA-H100-80GB-HBM3",`, "}", `uuid="GPU-0"}`,
		"<a>", `tenant_namespace="team",tenant_pod="a",`, "<b>", `tenant_namespace="team",tenant_pod="b",`).Replace(
		`gpupack_gpu_memory_total_bytes{} 8.5520809984e+10
gpupack_gpu_memory_used_bytes{} 4.294967296e+09
gpupack_gpu_outside_memory_bytes{} 1.073741824e+09
gpupack_gpu_power_watts{} 650
gpupack_gpu_temperature_celsius{} 85
gpupack_gpu_throttled{reason="hardware",} 0
gpupack_gpu_throttled{reason="heat",} 1
gpupack_gpu_throttled{reason="power",} 1
gpupack_gpu_throttled{reason="power-brake",} 0
gpupack_gpu_utilization_ratio{} 0.6
gpupack_pod_gpu_idle_seconds{<a>} 0
gpupack_pod_gpu_idle_seconds{<b>} 30
gpupack_pod_gpu_memory_used_bytes{<a>} 2.147483648e+09
gpupack_pod_gpu_memory_used_bytes{<b>} 1.073741824e+09
gpupack_pod_gpu_utilization_ratio{<a>} 0.5
gpupack_pod_gpu_utilization_ratio{<b>} 0`)
	equal(t, "metrics", strings.Split(want, "\n"), n.metrics("gpupack_"))
	if series := n.metrics("DCGM_FI_DEV_GPU_UTIL"); len(series) != 1 || !strings.Contains(series[0], `,pod=""}`) {
		t.Errorf("a shared GPU has the series %q, want one that names no pod", series)
	}
}

func TestDCGMNames(t *testing.T) {
	t.Parallel()
	n := newTestNode(t, sensors+"pciAddress: '0000:5e:00.0', "+running(pidA, 30), "a")
	uid := n.holders[0].UID
	n.pods = []holders.Pod{{UID: uid, ObjectUID: uid, Devices: []holders.Device{{Container: "main", ID: gpuUUID}}}}
	n.sampleFor(interval)
	want := strings.ReplaceAll(`DCGM_FI_DEV_FB_FREE{} 80055
DCGM_FI_DEV_FB_RESERVED{} 480
DCGM_FI_DEV_FB_USED{} 1024
DCGM_FI_DEV_GPU_TEMP{} 85
DCGM_FI_DEV_GPU_UTIL{} 30
DCGM_FI_DEV_MEM_CLOCK{} 2619
DCGM_FI_DEV_MEM_COPY_UTIL{} 15
DCGM_FI_DEV_POWER_USAGE{} 650
DCGM_FI_DEV_SM_CLOCK{} 990
DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{} 1.099511627776e+12`, "{}",
		`{DCGM_FI_DRIVER_VERSION="580.126.20",Hostname="node",UUID="GPU-0",container="main",device="nvidia3",gpu="0",`+
			`hostname="node",modelName="NVIDIA H100 80GB HBM3",namespace="team",pci_bus_id="00000000:5E:00.0",pod="a"}`)
	equal(t, "metrics", strings.Split(want, "\n"), n.metrics("DCGM_"))
	n.opts.DCGMNames = false
	equal(t, "without the option", nil, n.metrics("DCGM_"))
}

func TestWhatIsUnknownIsLeftOut(t *testing.T) {
	t.Parallel()
	n := newTestNode(t, "unsupported: [power, memory, utilization], processes: [{pid: 11, sizeWithheld: true}]", "a")
	n.sampleFor(interval)
	want := usage.GPU{UUID: gpuUUID, TemperatureCelsius: new(30.0)}
	seen := want
	seen.OutsideMemoryBytes, seen.Pods = new(int64), []usage.Pod{{Namespace: "team", Name: "a", UID: fakenode.UID(1)}}
	equal(t, "report", []usage.GPU{seen}, n.report().GPUs)
	equal(t, "metrics of pods", nil, n.metrics("gpupack_pod_"))

	n.hideProcesses()
	n.sampleFor(interval)
	equal(t, "report without hostPID", []usage.GPU{want}, n.report().GPUs)
	if why := n.report().ProcessesHidden; !strings.Contains(why, "hostPID") {
		t.Errorf("processes are hidden because %q, want hostPID named", why)
	}
}

func TestOldSamplesAreNotServed(t *testing.T) {
	t.Parallel()
	n := newTestNode(t, running())
	wantNothing := func(when string) {
		t.Helper()
		equal(t, "status "+when, http.StatusServiceUnavailable, get(t, n).Code)
		equal(t, "metrics "+when, nil, n.metrics("gpupack_"))
	}
	wantNothing("before the first sample")
	n.sampleFor(interval)
	n.clock.Step(interval)
	equal(t, "status when the next sample is due", http.StatusOK, get(t, n).Code)
	n.clock.Step(time.Minute)
	wantNothing("when it is overdue")
	n.sampleFor(interval)
	n.Stop()
	wantNothing("on standby")
}

func TestSamplingOff(t *testing.T) {
	t.Parallel()
	n := newTestNode(t, running(pidHost, 0), "a")
	published := n.sampleFor(2 * idleAfter)
	n.Sampler = New(Options{IdleAfter: idleAfter}, "node", "", n.clock)
	n.Start([]v1alpha1.GPUStatus{published})
	n.Run(t.Context())
	g := n.reconcile()
	equal(t, "idle", "", idleHolders(g))
	equal(t, "used outside", false, g.UsedOutsideKubernetes)
	equal(t, "status", http.StatusNotFound, get(t, n).Code)
}

func TestNamesakesDoNotFailTheScrape(t *testing.T) {
	t.Parallel()
	n := newTestNode(t, running(pidA, 10), "a", "b")
	n.holders[1].Name = "a"
	n.sampleFor(interval)
	equal(t, "series of the GPU", 1, len(n.metrics("gpupack_gpu_utilization_ratio")))
}

func TestFlags(t *testing.T) {
	t.Parallel()
	for flag, valid := range map[string]bool{
		"--usage-interval=0": true, "--usage-interval=1s": true, "--idle-after=1s": true,
		"--usage-interval=-1s": false, "--usage-interval=10ms": false, "--usage-interval=1h": false, "--idle-after=0": false,
	} {
		var opts Options
		flags := pflag.NewFlagSet("", pflag.ContinueOnError)
		opts.AddFlags(flags)
		must(t, flags.Parse([]string{flag}))
		name, _, _ := strings.Cut(flag, "=")
		if err := opts.Validate(); valid != (err == nil) || err != nil && !strings.Contains(err.Error(), name) {
			t.Errorf("%s: got %v", flag, err)
		}
	}
}
