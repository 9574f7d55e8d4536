package nvml_test

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// bridgedH100s has direct links, where h100s has a switch.
const bridgedH100s = `model: H100-80GB
topology: |
  GPU0 GPU1 GPU2 GPU3
  GPU0 X NV12 SYS SYS
  GPU1 NV12 X SYS SYS
  GPU2 SYS SYS X NV12
  GPU3 SYS SYS NV12 X
`

// interceptor counts the calls for a link's state, and can make two other calls fail.
type interceptor struct {
	nvml.Backend
	linkCalls, uuidCode, remoteTypeCode atomic.Int32
}

type interceptedLibrary struct {
	gonvml.Interface
	by *interceptor
}

type interceptedDevice struct {
	gonvml.Device
	by *interceptor
}

type interceptedEvents struct {
	gonvml.EventSet
	by *interceptor
}

func (i *interceptor) Open() (gonvml.Interface, error) {
	lib, err := i.Backend.Open()
	return interceptedLibrary{lib, i}, err
}

func (l interceptedLibrary) DeviceGetHandleByIndex(index int) (gonvml.Device, gonvml.Return) {
	handle, code := l.Interface.DeviceGetHandleByIndex(index)
	return interceptedDevice{handle, l.by}, code
}

func (l interceptedLibrary) EventSetCreate() (gonvml.EventSet, gonvml.Return) {
	set, code := l.Interface.EventSetCreate()
	return interceptedEvents{set, l.by}, code
}

func (e interceptedEvents) Wait(millis uint32) (gonvml.EventData, gonvml.Return) {
	event, code := e.EventSet.Wait(millis)
	event.Device = interceptedDevice{event.Device, e.by}
	return event, code
}

func (d interceptedDevice) RegisterEvents(types uint64, set gonvml.EventSet) gonvml.Return {
	return d.Device.RegisterEvents(types, set.(interceptedEvents).EventSet)
}

func (d interceptedDevice) GetNvLinkState(link int) (gonvml.EnableState, gonvml.Return) {
	d.by.linkCalls.Add(1)
	return d.Device.GetNvLinkState(link)
}

func (d interceptedDevice) GetNvLinkRemoteDeviceType(link int) (gonvml.IntNvLinkDeviceType, gonvml.Return) {
	if code := gonvml.Return(d.by.remoteTypeCode.Load()); code != gonvml.SUCCESS {
		return gonvml.NVLINK_DEVICE_TYPE_UNKNOWN, code
	}
	return d.Device.GetNvLinkRemoteDeviceType(link)
}

func (d interceptedDevice) GetUUID() (string, gonvml.Return) {
	if code := gonvml.Return(d.by.uuidCode.Load()); code != gonvml.SUCCESS {
		return "", code
	}
	return d.Device.GetUUID()
}

func (d interceptedDevice) GetTopologyCommonAncestor(other gonvml.Device) (gonvml.GpuTopologyLevel, gonvml.Return) {
	return d.Device.GetTopologyCommonAncestor(other.(interceptedDevice).Device)
}

// neverSampling returns a client that reads links only when it has a reason to.
func neverSampling(t *testing.T, machine string) *node {
	t.Helper()
	n := newNode(t, machine)
	n.SetSampleInterval(time.Hour)
	return n
}

// awaitNVLinks waits for the number of NVLinks between GPUs 0 and 1.
func (n *node) awaitNVLinks(want int) {
	n.t.Helper()
	n.await(fmt.Sprintf("there are %d NVLinks", want), func(m *gpu.Machine) bool {
		return m.Topology[0][1].NVLinks == want
	})
}

func TestPollsMakeNoLinkCalls(t *testing.T) {
	t.Parallel()
	// Each GPU is asked for its 18 links and one more. One GPU has no topology.
	for count, want := range map[int]int32{1: 0, 4: 4 * 19} {
		n := newNode(t, fmt.Sprintf("{model: H100-80GB, count: %d}", count))
		backend := &interceptor{Backend: n.backend()}
		n = n.processOn(backend)
		n.SetSampleInterval(time.Hour)
		for range 10 {
			n.discover()
		}
		equal(t, fmt.Sprintf("link calls on %d GPUs", count), want, backend.linkCalls.Load())
	}
}

func TestLinkXIDHasLinksReadAgain(t *testing.T) {
	t.Parallel()
	n := neverSampling(t, h100s(""))
	n.awaitNVLinks(18)
	n.edit(h100s("deadLinks: [7, 9], xids: [145]"))
	n.awaitNVLinks(16)
}

func TestStormOfLinkXIDsIsHeldToTheBudget(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s(""))
	backend := &interceptor{Backend: n.backend()}
	n = n.processOn(backend)
	n.discover()
	first, start := backend.linkCalls.Load(), time.Now()
	for count := 1; count <= 20; count++ {
		n.edit(h100s("xids: [" + strings.Join(slices.Repeat([]string{"145"}, count), ", ") + "]"))
		n.next()
	}
	calls := int(backend.linkCalls.Load() - first)
	if budget := 4*gonvml.NVLINK_MAX_LINKS + int(time.Since(start)/(4*time.Second)); calls == 0 || calls > budget {
		t.Errorf("20 XIDs led to %d link calls, want from 1 to %d", calls, budget)
	}
}

func TestSamplingFindsLinksThatChangeSilently(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		before, after string
		from, to      int
	}{
		"links die":               {h100s(""), h100s("deadLinks: [2, 17]"), 18, 16},
		"a direct link returns":   {bridgedH100s + "gpus: [{index: 1, deadLinks: [1]}]", bridgedH100s, 11, 12},
		"a fabric manager starts": {switchedA100s + "driver: fabric-pending", switchedA100s, 0, 12},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, tc.before)
			n.SetSampleInterval(20 * time.Millisecond)
			equal(t, "at first", tc.from, n.discover().Topology[0][1].NVLinks)
			n.edit(tc.after)
			n.awaitNVLinks(tc.to)
		})
	}
}

func TestSlicingKeepsTheTopology(t *testing.T) {
	t.Parallel()
	for name, machine := range map[string]string{"switch": "model: H100-80GB\ncount: 4\n", "bridges": bridgedH100s} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, machine)
			whole := n.discover()
			must(t, n.SetMIGMode(t.Context(), whole.GPUs[1].UUID, true))
			equal(t, "sliced", whole.Topology, n.discover().Topology)
			must(t, n.Close())
			equal(t, "with all links read again", whole.Topology, n.discover().Topology)

			heir := n.process()
			heir.RestoreLinks(n.Links())
			equal(t, "in the next process", whole.Topology, heir.discover().Topology)

			stranger := n.process()
			stranger.SetSampleInterval(time.Hour)
			equal(t, "links never read", 0, stranger.discover().Topology[0][1].NVLinks)
			must(t, stranger.SetMIGMode(t.Context(), whole.GPUs[1].UUID, false))
			stranger.awaitNVLinks(whole.Topology[0][1].NVLinks)
		})
	}
}

func TestBlockedLinkCallCostsNothing(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s(""))
	backend := &interceptor{Backend: n.backend()}
	n = n.processOn(backend)
	n.SetSampleInterval(time.Hour)
	healthy := n.discover()
	calls := backend.linkCalls.Load()

	// The XID's link call begins before any poll knows of the hung GPU.
	n.edit("model: H100-80GB\ncount: 4\ngpus: [{index: 0, xids: [145]}, {index: 1, hung: true}]\n")
	eventually(t, "a link call waits", func() bool { return backend.linkCalls.Load() > calls })
	n.SetPollWait(shortWait)
	n.SetSilenceLimit(shortWait)
	machine := n.await("only the hung GPU is lost", func(m *gpu.Machine) bool {
		return m.GPUs[1].Lost && fresh(m, 0, 2, 3)
	})
	equal(t, "topology", healthy.Topology, machine.Topology)
	equal(t, "link calls since", 1, backend.linkCalls.Load()-calls)
}

func TestLinksAreReadOnceAHungGPUAnswers(t *testing.T) {
	t.Parallel()
	n := neverSampling(t, h100s("hung: true"))
	n.SetPollWait(shortWait)
	n.await("the others are served", func(m *gpu.Machine) bool { return fresh(m, 0, 2, 3) })
	n.edit(h100s(""))
	n.awaitNVLinks(18)
}
