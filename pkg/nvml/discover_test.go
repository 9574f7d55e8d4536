package nvml_test

import (
	"context"
	"errors"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

func TestDiscover(t *testing.T) {
	t.Parallel()
	n := newNode(t, `
model: V100-32GB
clique: 5d1e1c1a-0000-4000-8000-000000000001.7
driverVersion: 550.107.02
cudaVersion: 12.4
topology: |
  GPU0 GPU1 GPU2 NUMA Affinity
  GPU0 X NV2 SYS 0
  GPU1 NV2 X SYS 0
  GPU2 SYS SYS X 1
gpus:
- {index: 2, model: T4, uuid: GPU-2, minor: 7, pciAddress: "0001:AF:00.0", pcieRoot: "pci0001:ae"}
`)
	machine := n.discover()
	equal(t, "driver", gpu.Driver{Version: "550.107.02", CUDA: gpu.Version{Major: 12, Minor: 4}}, machine.Driver)
	equal(t, "GPU 2", gpu.GPU{
		Index: 2, UUID: "GPU-2", Minor: 7, Product: "Tesla T4", Brand: "Nvidia", Architecture: "Turing",
		ComputeCapability: gpu.Version{Major: 7, Minor: 5}, MemoryBytes: 15 << 30, AddressingMode: "None",
		ReservedBytes: 448 << 20,
		PCI:           gpu.PCI{Address: "0001:af:00.0", Root: "pci0001:ae", Class: gpu.PCIClassCompute},
		NUMANode:      1, Clique: "5d1e1c1a-0000-4000-8000-000000000001.7", Vitals: gpu.Vitals{Recovery: gpu.RecoveryNone},
	}, machine.GPUs[2])
	pair, far := gpu.Link{PCIe: gpu.PCIeNUMANode, NVLinks: 2}, gpu.Link{PCIe: gpu.PCIeSystem}
	equal(t, "topology", gpu.Topology{{{}, pair, far}, {pair, {}, far}, {far, far, {}}}, machine.Topology)

	equal(t, "second poll", machine, n.discover())
	must(t, n.Close(), n.Close())
	equal(t, "after closing", machine, n.discover())
}

func TestDiscoverFollowsFaults(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		file   string
		change func(*gpu.Machine)
	}{
		"lost":      {h100s("lost: true"), func(m *gpu.Machine) { m.GPUs[1].Lost = true }},
		"ECC":       {h100s("uncorrectableECC: 2"), func(m *gpu.Machine) { m.GPUs[1].Vitals.UncorrectableECC = 2 }},
		"row remap": {h100s("rowRemapFailed: true"), func(m *gpu.Machine) { m.GPUs[1].Vitals.RowRemapFailed = true }},
		"recovery": {
			h100s("recovery: drain-and-reset"), func(m *gpu.Machine) {
				m.GPUs[1].Vitals.Recovery = gpu.RecoveryDrainAndReset
			},
		},
		"no memory": {h100s("unsupported: [memory, ecc, events]"), func(m *gpu.Machine) {
			m.GPUs[1].MemoryBytes, m.GPUs[1].ReservedBytes = 0, 0
		}},
		"no MIG": {h100s("unsupported: [mig]"), func(m *gpu.Machine) { m.GPUs[1].MIG = gpu.MIG{} }},
		"no NVLink": {h100s("unsupported: [nvlink]"), func(m *gpu.Machine) {
			for _, other := range []int{0, 2, 3} {
				m.Topology.Connect(1, other, gpu.Link{PCIe: gpu.PCIeNUMANode})
			}
		}},
		"fabric pending": {h100s("") + "driver: fabric-pending", func(m *gpu.Machine) {
			for i := range m.GPUs {
				m.GPUs[i].Vitals.FabricPending = true
			}
		}},
		"removed": {h100s("removed: true"), func(m *gpu.Machine) {
			m.GPUs = append(m.GPUs[:1], m.GPUs[2:]...)
			m.GPUs[1].Index, m.GPUs[2].Index = 1, 2
			m.Topology = gpu.Topology{m.Topology[0][:3], m.Topology[1][:3], m.Topology[2][:3]}
		}},
		"old driver": {h100s("") + "driver: old", func(m *gpu.Machine) {
			m.Driver = gpu.Driver{Version: "470.256.02", CUDA: gpu.Version{Major: 11, Minor: 4}}
			for i := range m.GPUs {
				g := &m.GPUs[i]
				g.AddressingMode, g.Vitals.Recovery, g.MIG.Profiles = "", gpu.RecoveryUnknown, nil
				g.ReservedBytes = 0
			}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, h100s(""))
			healthy, want := n.discover(), n.discover()
			tc.change(want)
			n.edit(tc.file)
			equal(t, "with the fault", want, n.discover())
			n.edit(h100s(""))
			equal(t, "repaired", healthy, n.discover())
		})
	}
}

func TestDeadDirectLink(t *testing.T) {
	t.Parallel()
	machine := newNode(t, `
model: V100-32GB
topology: |
  GPU0 GPU1 GPU2
  GPU0 X NV2 NV1
  GPU1 NV2 X NV1
  GPU2 NV1 NV1 X
gpus: [{index: 0, deadLinks: [0, 2]}, {index: 1, deadLinks: [1]}]
`).discover()
	links := machine.Topology
	equal(t, "NVLinks", []int{0, 0, 1}, []int{links[0][1].NVLinks, links[0][2].NVLinks, links[1][2].NVLinks})
}

func TestLostFromTheStart(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("lost: true"))
	machine := n.discover()
	equal(t, "lost GPU", gpu.GPU{Index: 1, Lost: true, NUMANode: gpu.NoNUMANode}, machine.GPUs[1])
	equal(t, "link to it", gpu.Link{}, machine.Topology[0][1])
	equal(t, "link past it", gpu.Link{PCIe: gpu.PCIeNUMANode, NVLinks: 18, NVSwitch: true}, machine.Topology[0][2])

	n.edit(h100s("xids: [48]"))
	back := n.discover()
	equal(t, "its events", xidEvent(back.GPUs[1].UUID, 48), n.next())
	equal(t, "once it answers", n.process().discover(), back)
}

func TestDriverComesAndGoes(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("")+"driver: absent")
	for _, step := range []struct {
		driver string
		want   error
	}{
		{"absent", nvml.ErrNoDriver}, {"mismatch", nvml.ErrDriverMismatch}, {"loaded", nil},
		{"absent", nvml.ErrNoDriver}, {"loaded", nil}, {"mismatch", nvml.ErrDriverMismatch},
	} {
		n.edit(h100s("") + "driver: " + step.driver)
		if _, err := n.Discover(t.Context()); !errors.Is(err, step.want) {
			t.Errorf("driver %s: %v, want %v", step.driver, err, step.want)
		}
		if id, err := n.BootID(); err != nil || id == "" || n.MachineType() == "" {
			t.Errorf("driver %s: boot ID %q (%v), machine type %q", step.driver, id, err, n.MachineType())
		}
	}
}

// goroutines counts those that a client has started.
func goroutines() int {
	stacks := make([]byte, 1<<20)
	count := 0
	for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
		if strings.Contains(stack, "pkg/nvml.") && !strings.Contains(stack, "testing.tRunner") {
			count++
		}
	}
	return count
}

// Not parallel, because it counts goroutines.
func TestHungGPU(t *testing.T) {
	n := newNode(t, h100s(""))
	want := n.discover()
	must(t, n.Close())
	n.SetPollWait(300 * time.Millisecond)
	n.SetSilenceLimit(300 * time.Millisecond)
	lost := func(gpu1 bool) func() bool {
		return func() bool {
			machine, err := n.Discover(t.Context())
			return err == nil && machine.GPUs[1].Lost == gpu1 &&
				!machine.GPUs[0].Lost && !machine.GPUs[2].Lost && !machine.GPUs[3].Lost
		}
	}

	n.edit(h100s("hung: true"))
	for range 50 {
		eventually(t, "only the hung GPU is lost", lost(true))
	}
	equal(t, "what is kept of it", want.GPUs[1].UUID, n.discover().GPUs[1].UUID)
	eventually(t, "only the hung call and the readers of events and links run", func() bool {
		return goroutines() == 3
	})
	if err := n.SetMIGMode(t.Context(), want.GPUs[1].UUID, true); err == nil {
		t.Error("SetMIGMode succeeded on the hung GPU")
	}
	eventually(t, "another GPU takes a change", func() bool {
		return n.SetMIGMode(t.Context(), want.GPUs[0].UUID, true) == nil
	})

	n.edit(h100s(""))
	eventually(t, "the GPU is back", lost(false))

	n.edit(h100s("hung: true"))
	eventually(t, "it is lost again", lost(true))
	must(t, n.Close())
	eventually(t, "no goroutine is left", func() bool { return goroutines() == 0 })
}

func TestDiscoverStopsWithItsContext(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("hung: true"))
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := n.Discover(ctx); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Discover: %v", err)
	}
	n.edit(h100s(""))
	if n.discover().GPUs[1].Lost {
		t.Error("the abandoned call left the GPU lost")
	}
}

// failing makes some calls of a backend's GPUs answer with a code.
type failing struct {
	nvml.Backend
	code *atomic.Int32
}

type failingLibrary struct {
	gonvml.Interface
	code *atomic.Int32
}

type failingDevice struct {
	gonvml.Device
	code gonvml.Return
}

func (f failing) Open() (gonvml.Interface, error) {
	lib, err := f.Backend.Open()
	return failingLibrary{lib, f.code}, err
}

func (f failingLibrary) DeviceGetHandleByIndex(index int) (gonvml.Device, gonvml.Return) {
	handle, code := f.Interface.DeviceGetHandleByIndex(index)
	if failure := gonvml.Return(f.code.Load()); failure != gonvml.SUCCESS {
		handle = failingDevice{handle, failure}
	}
	return handle, code
}

func (f failingDevice) GetTotalEccErrors(gonvml.MemoryErrorType, gonvml.EccCounterType) (uint64, gonvml.Return) {
	return 0, f.code
}
func (f failingDevice) GetTotalEnergyConsumption() (uint64, gonvml.Return)     { return 0, f.code }
func (f failingDevice) GetFieldValues([]gonvml.FieldValue) gonvml.Return       { return f.code }
func (f failingDevice) GetNvLinkState(int) (gonvml.EnableState, gonvml.Return) { return 0, f.code }

func (f failingDevice) GetGpuInstanceById(int) (gonvml.GpuInstance, gonvml.Return) { //nolint:revive // go-nvml's name.
	return nil, f.code
}

func TestFailedCallsChangeNothing(t *testing.T) {
	t.Parallel()
	const faults = "uncorrectableECC: 3, recovery: reset, mig: [1g.10gb+me, 1c.3g.40gb]"
	var code atomic.Int32
	n := newNode(t, h100s(faults))
	n = n.processOn(failing{n.backend(), &code})
	want := n.discover()

	code.Store(int32(gonvml.ERROR_UNKNOWN))
	equal(t, "while calls fail", want, n.discover())
	fresh := n.processOn(failing{n.backend(), &code}).discover()
	equal(t, "a new process: readings unread", true, fresh.GPUs[0].Vitals.ECCUnread)
	equal(t, "a new process: recovery action unread", true, fresh.GPUs[0].Vitals.RecoveryUnread)
	equal(t, "a new process: a GPU whose instances cannot be read is lost", true, fresh.GPUs[1].Lost)
	code.Store(int32(gonvml.ERROR_RESET_REQUIRED))
	equal(t, "recovery of a GPU that asks for a reset", gpu.RecoveryReset, n.discover().GPUs[0].Vitals.Recovery)
	code.Store(int32(gonvml.ERROR_NO_PERMISSION))
	equal(t, "instances without privilege", []string{"1g.10gb+me@0", "1c.3g.40gb@0"}, layout(n.discover().GPUs[1]))
	code.Store(int32(gonvml.SUCCESS))
	equal(t, "afterwards", want, n.discover())

	n.edit(h100s(faults + ", xids: [48]"))
	equal(t, "first event, with no reset before it", xidEvent(want.GPUs[1].UUID, 48), n.next())
}

func BenchmarkDiscover(b *testing.B) {
	n := newNode(b, "{model: H100-80GB, count: 8}")
	for b.Loop() {
		n.discover()
	}
}
