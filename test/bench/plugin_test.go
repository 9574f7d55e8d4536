package bench

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/renameio/v2"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/registrar"
)

// pluginProgram is built by `make lab-build`.
const pluginProgram = "../../.lab/build/bin/device-plugin"

// BenchmarkPluginPreference calls GetPreferredAllocation on the plugin's socket.
// Each call has a random size, and leaves out a random part of the devices.
func BenchmarkPluginPreference(b *testing.B) {
	var sevenEach []string
	for i := range 8 {
		sevenEach = append(sevenEach, fmt.Sprintf("{index: %d, mig: [%s]}", i, strings.Repeat("1g.10gb, ", 7)))
	}
	for _, tc := range []struct {
		name, machine, config string
		devices, largest      int
	}{
		{"8-gpus-nvswitch", lab.DefaultMachine, "", 8, 8},
		{"8-gpus-uneven", unevenMachine(8), "", 8, 8},
		{"16-gpus-nvswitch", "model: V100-32GB\ncount: 16\n", "", 16, 16},
		{"16-gpus-uneven", unevenMachine(16), "", 16, 16},
		{"56-slices", lab.DefaultMachine + "gpus: [" + strings.Join(sevenEach, ", ") + "]\n",
			"flags: {migStrategy: single}", 56, 56},
		{"800-replicas", unevenMachine(8),
			"sharing: {timeSlicing: {resources: [{name: gpu, replicas: 100}]}}", 800, 64},
	} {
		b.Run(tc.name, func(b *testing.B) {
			plugin, _ := startPlugin(b, tc.machine, tc.config, tc.devices)
			ids, random := plugin.IDs(pluginapi.Healthy), rand.New(rand.NewPCG(1, 1))
			var times []time.Duration
			for b.Loop() {
				random.Shuffle(len(ids), func(i, j int) { ids[i], ids[j] = ids[j], ids[i] })
				size := 1 + random.IntN(tc.largest)
				// Every other call has all devices free, which is the most work.
				available := ids[:min(len(ids), size+random.IntN(2*(len(ids)-size)+1))]
				start := time.Now()
				response, err := plugin.GetPreferredAllocation(b.Context(), &pluginapi.PreferredAllocationRequest{
					ContainerRequests: []*pluginapi.ContainerPreferredAllocationRequest{
						{AvailableDeviceIDs: available, AllocationSize: int32(size)},
					},
				})
				times = append(times, time.Since(start))
				if err != nil || len(response.GetContainerResponses()[0].GetDeviceIDs()) != size {
					b.Fatalf("%d of %d devices: got %v, %v", size, len(available), response, err)
				}
			}
			slices.Sort(times)
			b.ReportMetric(times[len(times)/2].Seconds()*1000, "median-ms")
			b.ReportMetric(times[len(times)-1].Seconds()*1000, "worst-ms")
		})
	}
}

// unevenMachine has random NVLinks, so that few GPUs are alike and the search
// has little to skip.
func unevenMachine(gpus int) string {
	random := rand.New(rand.NewPCG(2, 2))
	cells := make([][]string, gpus)
	text := "model: V100-32GB\nnvswitch: false\ntopology: |\n "
	for i := range cells {
		text += fmt.Sprint(" GPU", i)
		for j := range i {
			cell := []string{"NV1", "NV2", "NODE", "SYS"}[random.IntN(4)]
			cells[i], cells[j] = append(cells[i], cell), append(cells[j], cell)
		}
		cells[i] = append(cells[i], "X")
	}
	for i, row := range cells {
		text += fmt.Sprintf("\n  GPU%d %s", i, strings.Join(row, " "))
	}
	return text + "\n"
}

// BenchmarkPluginHealth times the way from a change of the hardware to the
// kubelet's list of devices, at worst.
func BenchmarkPluginHealth(b *testing.B) {
	for _, fault := range []string{"xids: [79]", "uncorrectableECC: 1", "hung: true"} {
		name, _, _ := strings.Cut(fault, ":")
		b.Run(name, func(b *testing.B) {
			plugin, file := startPlugin(b, lab.DefaultMachine, "health: {recurrenceLimit: 0}", 8)
			change := func(machine string, healthy int) time.Duration {
				start := time.Now()
				writeFile(b, file, machine)
				awaitDevices(b, func() *registrar.Plugin { return plugin }, healthy)
				return time.Since(start)
			}
			var out, back time.Duration
			for b.Loop() {
				out = max(out, change(lab.DefaultMachine+"gpus: [{index: 3, "+fault+"}]\n", 7))
				back = max(back, change(lab.DefaultMachine, 8))
			}
			b.ReportMetric(out.Seconds(), "withdrawn-s")
			b.ReportMetric(back.Seconds(), "returned-s")
		})
	}
}

// startPlugin also returns the path of the machine file.
func startPlugin(b *testing.B, machine, config string, devices int) (*registrar.Plugin, string) {
	b.Helper()
	root := registrar.Root(b)
	kubelet := registrar.Start(b, root)
	machineFile, configFile := filepath.Join(root, "machine.yaml"), filepath.Join(root, "config.yaml")
	writeFile(b, machineFile, machine)
	writeFile(b, configFile, config)
	process := exec.CommandContext(b.Context(), pluginProgram,
		"--kubelet-root", root, "--simulate", machineFile, "--config-file", configFile)
	if err := process.Start(); err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { _ = process.Wait() })
	return awaitDevices(b, func() *registrar.Plugin { return kubelet.Plugin("nvidia.com/gpu") }, devices), machineFile
}

func writeFile(b *testing.B, path, content string) {
	b.Helper()
	if err := renameio.WriteFile(path, []byte(content), 0o600); err != nil {
		b.Fatal(err)
	}
}

func awaitDevices(b *testing.B, plugin func() *registrar.Plugin, healthy int) *registrar.Plugin {
	b.Helper()
	lab.Require(b, lab.Poll(b.Context(), fmt.Sprint(healthy, " healthy devices"), func(context.Context) error {
		if got := len(plugin().IDs(pluginapi.Healthy)); got != healthy {
			return fmt.Errorf("there are %d", got)
		}
		return nil
	}))
	return plugin()
}

// BenchmarkPluginMemory reads the most that the plugin's pod was ever resident,
// program text included, while rounds of eight pods come and go on its node.
func BenchmarkPluginMemory(b *testing.B) {
	cluster, err := lab.Start(b.Context(), lab.Options{})
	lab.Require(b, err)
	b.Cleanup(func() {
		if err := cluster.Stop(context.Background()); err != nil {
			b.Error(err)
		}
	})
	e := cluster.Env(b, lab.Need{Plugin: 1})
	pods := strings.Fields("a b c d e f g h")
	for b.Loop() {
		for range 5 {
			for _, name := range pods {
				e.Create(lab.NewPod(name, lab.GPUs(1)))
			}
			for _, name := range pods {
				e.WaitRunning(name)
			}
			e.DeletePods(pods...)
		}
	}
	agent, err := e.Plugin[0].Agent(b.Context(), lab.DevicePlugin)
	e.Must(err)
	for field, unit := range map[string]string{"VmHWM": "peak-MiB", "RssAnon": "heap-MiB"} {
		b.ReportMetric(memoryMiB(e, agent, field), unit)
	}
}
