package gpu_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

func TestGPUsMatchNvidiaSMI(t *testing.T) {
	client, machine := hardware(t)
	t.Logf("%d × %s, driver %s, machine %q",
		len(machine.GPUs), machine.GPUs[0].Product, machine.Driver.Version, client.MachineType())

	var got strings.Builder
	for _, g := range machine.GPUs {
		memory := "[N/A]"
		if g.MemoryBytes > 0 {
			memory = strconv.FormatInt(g.MemoryBytes>>20, 10)
		}
		address := strings.Repeat("0", len("00000000:00:00.0")-len(g.PCI.Address)) + strings.ToUpper(g.PCI.Address)
		fmt.Fprintf(&got, "%d, %s, %s, %s, %s, %s\n",
			g.Index, g.UUID, g.Product, address, memory, machine.Driver.Version)
	}
	want := nvidiaSMI(t, "--query-gpu=index,uuid,name,pci.bus_id,memory.total,driver_version",
		"--format=csv,noheader,nounits")
	want = strings.NewReplacer("[Insufficient Permissions]", "[N/A]", "[Not Supported]", "[N/A]").Replace(want)
	if diff := cmp.Diff(want, got.String()); diff != "" {
		t.Errorf("(-nvidia-smi +gpupack):\n%s", diff)
	}
}

func TestMIGMatchesNvidiaSMI(t *testing.T) {
	_, machine := hardware(t)
	var want, got []string
	migLine := regexp.MustCompile(`MIG (\S+)\s+Device\s+(\d+): \(UUID: (\S+)\)`)
	for _, match := range migLine.FindAllStringSubmatch(nvidiaSMI(t, "-L"), -1) {
		want = append(want, strings.Join(match[1:], " "))
	}
	for _, g := range machine.GPUs {
		for _, instance := range g.MIG.Instances {
			got = append(got, fmt.Sprintf("%s %d %s", instance.Profile, instance.Index, instance.UUID))
		}
	}
	t.Logf("%d MIG instances", len(got))
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-nvidia-smi +gpupack):\n%s", diff)
	}
}

func simulate(t *testing.T, content []byte) *gpu.Machine {
	t.Helper()
	file := filepath.Join(t.TempDir(), "machine.yaml")
	must(t, os.WriteFile(file, content, 0o600))
	backend, err := sim.New(sim.Options{File: file})
	if err != nil {
		t.Fatalf("%v\n%s", err, content)
	}
	return discoverAll(t, newClient(t, backend))
}

func TestTopologyMatchesNvidiaSMI(t *testing.T) {
	_, machine := hardware(t)
	matrix := nvidiaSMI(t, "topo", "-m")
	want := simulate(t, []byte("model: T4\ntopology: |\n  "+strings.ReplaceAll(matrix, "\n", "\n  ")))
	if diff := cmp.Diff(fmt.Sprint(want.Topology), fmt.Sprint(machine.Topology)); diff != "" {
		t.Errorf("(-nvidia-smi +gpupack):\n%s\n%s", diff, matrix)
	}
}

func TestPollsAgree(t *testing.T) {
	client, first := hardware(t)
	for range 5 {
		if diff := cmp.Diff(first, discoverAll(t, client)); diff != "" {
			t.Fatalf("(-first +later):\n%s", diff)
		}
	}
	for len(client.Events()) > 0 {
		if event := <-client.Events(); event.Kind == gpu.EventReset {
			t.Errorf("%s is taken to have been reset", event.UUID)
		}
	}
}

func TestInspectReadsBack(t *testing.T) {
	_, machine := hardware(t)
	description, err := sim.Describe(machine)
	must(t, err)
	t.Logf("machine file:\n%s", description)
	// The simulator makes up its own identities for MIG instances.
	sameShape := cmp.Comparer(func(a, b gpu.MIGInstance) bool {
		return a.Profile == b.Profile && (a.Placement == b.Placement || a.Placement.Size == 0 || b.Placement.Size == 0)
	})
	if diff := cmp.Diff(machine, simulate(t, description), sameShape); diff != "" {
		t.Errorf("(-hardware +simulated):\n%s", diff)
	}
}
