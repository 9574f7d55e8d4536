package deviceplugin

import (
	"errors"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/test/registrar"
)

const fourT4s = "model: T4\ncount: 4\n"

func TestRegistersAgain(t *testing.T) {
	t.Parallel()
	for name, lose := range map[string]func(*bench, *registrar.Plugin){
		"a dropped stream": func(_ *bench, p *registrar.Plugin) { p.HangUp() },
		"a deleted socket": func(b *bench, p *registrar.Plugin) { b.must(os.Remove(p.Socket)) },
		"a new kubelet": func(b *bench, _ *registrar.Plugin) {
			b.kubelet.Stop()
			b.awaitHTTP("/readyz", http.StatusServiceUnavailable,
				"NotRegistered: nvidia.com/gpu: the kubelet is not listening")
			b.awaitHTTP("/healthz", http.StatusOK, "")
			b.kubelet = registrar.Start(b.t, b.root)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBench(t, fourT4s)
			b.start()
			first := b.await(gpuResource, 4, 0)
			lose(b, first)
			b.eventually(func() error {
				if p := b.kubelet.Plugin(gpuResource); p == first || len(p.Devices()) != 4 {
					return errors.New("there is no new registration")
				}
				return nil
			})
			b.awaitHTTP("/readyz", http.StatusOK, "serving 4 of 4 GPUs")
		})
	}
}

func TestExitsCleanlyOnSIGTERM(t *testing.T) {
	t.Parallel()
	b := newBench(t, fourT4s)
	b.start()
	p := b.await(gpuResource, 4, 0)
	b.must(b.process.Process.Signal(syscall.SIGHUP))
	b.must(b.stop(syscall.SIGTERM))
	if _, err := os.Stat(p.Socket); !errors.Is(err, os.ErrNotExist) {
		t.Errorf("the socket after the exit: %v, want none", err)
	}
}

func TestRefusesToStart(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		machine, config string
		env             []string
		want            string
	}{
		"no driver":          {machine: fourT4s + "driver: absent\n", want: "--fail-on-init-error=false"},
		"a bad machine file": {machine: "model: T5\ncount: 1\n", want: "machine.yaml"},
		"a misplaced key":    {machine: fourT4s, config: "migStrategy: mixed", want: "did you mean flags.migStrategy"},
		"too many MPS replicas": {
			machine: fourT4s, config: "sharing: {mps: {resources: [{name: gpu, replicas: 49}]}}",
			want: "sharing.mps.resources[0].replicas: Invalid value: 49",
		},
		"IMEX":           {machine: fourT4s, env: []string{"IMEX_CHANNEL_IDS=1"}, want: "must be [] or [0]"},
		"a bad variable": {machine: fourT4s, env: []string{"GDS_ENABLED=maybe"}, want: "$GDS_ENABLED"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBench(t, tc.machine)
			b.env = tc.env
			b.write("config.yaml", tc.config)
			output, err := b.command("--config-file", b.path("config.yaml")).CombinedOutput()
			if err == nil || !strings.Contains(string(output), tc.want) {
				t.Errorf("got %v and:\n%s\nwant a failure with %q", err, output, tc.want)
			}
		})
	}
}

func TestANodeWithoutGPUsHasNoDriverToFail(t *testing.T) {
	t.Parallel()
	b := newBench(t, "model: T4\ncount: 0\ndriver: absent\n")
	b.start("--fail-on-init-error", "--node-name=cpu-1")
	b.awaitHTTP("/readyz", http.StatusOK, "the node has no NVIDIA GPU")
}

func TestWaitsForTheDriver(t *testing.T) {
	t.Parallel()
	b := newBench(t, fourT4s+"driver: absent\n")
	b.start("--fail-on-init-error=false")
	b.awaitHTTP("/readyz", http.StatusServiceUnavailable, "NoDriver")
	b.write("machine.yaml", fourT4s)
	b.await(gpuResource, 4, 0)

	b.write("machine.yaml", fourT4s+"driver: mismatch\n")
	b.await(gpuResource, 0, 4)
	b.awaitHTTP("/readyz", http.StatusServiceUnavailable, "DriverMismatch")
	b.awaitHTTP("/metrics", http.StatusOK, `gpupack_agent_ready{reason="DriverMismatch"} 0`)
	b.write("machine.yaml", fourT4s)
	b.await(gpuResource, 4, 0)
}

func TestEachFaultCostsOneGPUUntilItIsOver(t *testing.T) {
	t.Parallel()
	for setting, reason := range map[string]string{
		"xids: [79]":           "XID",
		"lost: true":           "Lost",
		"hung: true":           "Lost",
		"uncorrectableECC: 1":  "UncorrectableECC",
		"rowRemapFailed: true": "RowRemapFailed",
		"recovery: reset":      "RecoveryAction",
	} {
		t.Run(setting, func(t *testing.T) {
			t.Parallel()
			b := newBench(t, fourT4s)
			b.start("--device-list-strategy=cdi-cri")
			id := b.await(gpuResource, 4, 0).IDs(pluginapi.Healthy)
			b.write("machine.yaml", fourT4s+"gpus: [{index: 1, "+setting+"}, {index: 2, xids: [13, 31, 43]}]\n")
			p := b.await(gpuResource, 3, 1)
			if unhealthy := p.IDs(pluginapi.Unhealthy); unhealthy[0] != id[1] {
				t.Errorf("%s is unhealthy, want %s", unhealthy[0], id[1])
			}
			b.awaitHTTP("/metrics", http.StatusOK, `gpupack_gpu_faults{reason="`+reason+`"} 1`)
			b.awaitHTTP("/readyz", http.StatusOK, "serving 3 of 4")
			if _, err := b.allocate(p, id[0], id[2], id[3]); err != nil {
				t.Errorf("the other GPUs: %v", err)
			}
			if _, err := b.allocate(p, id[1]); err == nil {
				t.Error("the unhealthy GPU was handed out")
			}
			b.write("machine.yaml", fourT4s)
			b.await(gpuResource, 4, 0)
		})
	}
}

func TestFaultOutlivesARestartUntilAReset(t *testing.T) {
	t.Parallel()
	b := newBench(t, fourT4s+"gpus: [{index: 1, xids: [79]}]\n")
	b.start()
	b.await(gpuResource, 3, 1)
	restart := func(machine string) {
		_ = b.stop(syscall.SIGKILL)
		b.await(gpuResource, 0, 0)
		b.write("machine.yaml", machine)
		b.start()
	}
	restart(fourT4s + "gpus: [{index: 1, xids: [79], lost: true}]\n")
	b.await(gpuResource, 3, 1)
	restart(fourT4s + "gpus: [{index: 1, xids: [79]}]\n")
	b.await(gpuResource, 3, 1)
	restart(fourT4s)
	b.await(gpuResource, 4, 0)
}

func TestServesWhatItCanOfAnOddMachine(t *testing.T) {
	t.Parallel()
	b := newBench(t, `model: H100-80GB
count: 4
gpus:
- {index: 0, lost: true}
- {index: 1, model: GB10, unsupported: [memory, nvlink, events, ecc, mig]}
- {index: 2, mig: [3g.40gb, 1g.10gb+me]}
- {index: 3, mig: []}
`)
	b.start("--mig-strategy=mixed", "--device-list-strategy=cdi-cri")
	for _, resource := range []string{gpuResource, "nvidia.com/mig-3g.40gb", "nvidia.com/mig-1g.10gb.me"} {
		p := b.await(resource, 1, 0)
		if _, err := b.allocate(p, p.IDs(pluginapi.Healthy)...); err != nil {
			t.Errorf("%s: %v", resource, err)
		}
	}
}

func TestRewritesARemovedSpec(t *testing.T) {
	t.Parallel()
	b := newBench(t, fourT4s)
	b.start("--device-list-strategy=cdi-cri")
	b.await(gpuResource, 4, 0)
	b.must(os.RemoveAll(b.path("cdi")))
	b.eventually(func() error {
		_, err := os.Stat(b.path("cdi/k8s.device-plugin.nvidia.com-gpu.json"))
		return err
	})
}

func TestNoSpecNoDevices(t *testing.T) {
	t.Parallel()
	b := newBench(t, fourT4s)
	b.write("cdi", "a file where the folder should be")
	b.start("--device-list-strategy=cdi-cri")
	b.await(gpuResource, 0, 4)
	b.awaitHTTP("/readyz", http.StatusServiceUnavailable, "write CDI spec")
	b.must(os.Remove(b.path("cdi")))
	b.await(gpuResource, 4, 0)
}

func TestStandsBackForNVIDIAsPlugin(t *testing.T) {
	t.Parallel()
	b := newBench(t, fourT4s)
	nvidia, err := net.ListenUnix("unix", &net.UnixAddr{Name: b.path("device-plugins/nvidia-gpu.sock")})
	b.must(err)
	b.start("--device-list-strategy=cdi-cri")
	b.awaitHTTP("/readyz", http.StatusServiceUnavailable, "NVIDIA's device plugin serves this node")
	if _, err := os.Stat(b.path("cdi")); b.kubelet.Plugin(gpuResource) != nil || err == nil {
		t.Error("it registered, or wrote CDI specs, beside NVIDIA's plugin")
	}

	// A killed plugin leaves its socket behind.
	nvidia.SetUnlinkOnClose(false)
	b.must(nvidia.Close())
	b.await(gpuResource, 4, 0)
}

func TestInspectPrintsAMachineFile(t *testing.T) {
	t.Parallel()
	b := newBench(t, interleavedPairs+"gpus: [{index: 1, mig: [3g.40gb]}]\n")
	first, err := b.command("inspect").Output()
	b.must(err)
	b.write("machine.yaml", string(first))
	second, err := b.command("inspect").Output()
	b.must(err)
	if !strings.Contains(string(first), "3g.40gb") ||
		!strings.Contains(string(first), "NV12") || string(first) != string(second) {
		t.Errorf("inspect printed:\n%s\nand, simulating that:\n%s", first, second)
	}
}
