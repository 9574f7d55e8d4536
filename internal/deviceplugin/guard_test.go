package deviceplugin

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/test/fakenode"
)

var podA, podB = fakenode.UID(1), fakenode.UID(2)

// guardedNode is a guard that has been up for long, on a node where podB has a sandbox.
type guardedNode struct {
	*fakenode.Node

	t     *testing.T
	guard *guard
	clock *clocktesting.FakePassiveClock
}

func newGuardedNode(t *testing.T) *guardedNode {
	t.Helper()
	n := &guardedNode{Node: fakenode.New(t, t.TempDir()), t: t, clock: clocktesting.NewFakePassiveClock(time.Now())}
	n.restart()
	n.passStartLimit()
	n.Run(podB, "")
	return n
}

func (n *guardedNode) restart() {
	n.guard = newGuard(holders.NewTracker(holders.Options{
		Mode: v1alpha1.ModeDevicePlugin, StateDir: n.KubeletRoot, KubeletRoot: n.KubeletRoot, ProcRoot: n.ProcRoot,
		APIPods: func(context.Context) ([]corev1.Pod, bool) { return nil, false },
	}), n.clock)
}

func (n *guardedNode) passStartLimit() { n.clock.SetTime(n.clock.Now().Add(startLimit)) }

func (n *guardedNode) want(want error, when string, ids ...string) {
	n.t.Helper()
	machine := &gpu.Machine{
		GPUs: []gpu.GPU{{UUID: "GPU-0", MIG: gpu.MIG{Instances: []gpu.MIGInstance{{UUID: "MIG-a"}, {UUID: "MIG-b"}}}}},
	}
	if _, err := n.guard.admit(n.t.Context(), machine, gpuResource, ids); !errors.Is(err, want) {
		n.t.Errorf("%s: got %v, want %v", when, err, want)
	}
}

func TestGuardWaitsForAForgottenPod(t *testing.T) {
	for name, tc := range map[string]struct {
		held, requested string
		want            error
	}{
		"the same GPU":             {"GPU-0", "GPU-0", errHeldByDeletedPod},
		"another GPU":              {"GPU-0", "GPU-1", nil},
		"the same MIG device":      {"MIG-a", "MIG-a", errHeldByDeletedPod},
		"another MIG device":       {"MIG-a", "MIG-b", nil},
		"a part of its GPU":        {"GPU-0", "MIG-a", errHeldByDeletedPod},
		"the whole of its GPU":     {"MIG-a::1", "GPU-0", errHeldByDeletedPod},
		"a replica of its own GPU": {"GPU-0", "GPU-0::1", errHeldByDeletedPod},
		"the same replica":         {"GPU-0::1", "GPU-0::1", nil},
	} {
		t.Run(name, func(t *testing.T) {
			n := newGuardedNode(t)
			end := n.Run(podA, "")
			n.Allocate(fakenode.Entry(podA, "main", gpuResource, tc.held))
			n.want(nil, "the first pod", tc.held)

			// The first may still be creating its container.
			n.Allocate(fakenode.Entry(podB, "main", gpuResource, tc.requested))
			n.want(tc.want, "the second pod", tc.requested)
			n.restart()
			n.want(tc.want, "after a restart of the plugin", tc.requested)
			end()
			n.want(nil, "after the first has ended", tc.requested)
		})
	}
}

func TestGuardLetsAPodPassItsGPUsOn(t *testing.T) {
	n := newGuardedNode(t)
	n.Allocate(fakenode.Entry(podB, "init", gpuResource, "GPU-0", "GPU-1"),
		fakenode.Entry(podB, "main", gpuResource, "GPU-0"))
	n.want(nil, "the init container", "GPU-0", "GPU-1")
	n.want(nil, "the main container", "GPU-0")
	n.want(nil, "its restart", "GPU-0")
}

func TestGuardLetsOneOfTwoPodsHaveAGPU(t *testing.T) {
	n := newGuardedNode(t)
	endPod := n.Run(podA, "")
	n.Run(podB, "sidecar")
	n.Allocate(fakenode.Entry(podA, "main", gpuResource, "GPU-0", "GPU-1"),
		fakenode.Entry(podB, "main", gpuResource, "GPU-1"))
	n.want(nil, "the first to ask", "GPU-0", "GPU-1")
	n.want(errGivenTwice, "while that container is being created", "GPU-1")
	n.restart()
	n.want(errGivenTwice, "after a restart of the plugin", "GPU-1")

	endContainer := n.Run(podA, "main")
	n.passStartLimit()
	n.want(errGivenTwice, "while it runs", "GPU-1")
	endContainer()
	n.want(nil, "its restart", "GPU-0", "GPU-1")
	n.want(errGivenTwice, "during the restart", "GPU-1")
	n.passStartLimit()
	n.want(nil, "when that has come to nothing", "GPU-1")
	n.want(errGivenTwice, "the first again", "GPU-0", "GPU-1")
	endPod()
	n.passStartLimit()
	n.want(nil, "after the first has ended", "GPU-1")
}

// CRI-O keeps no process for a sandbox, so nothing shows a pod that is yet to start.
func TestGuardCountsAPodWithNoProcess(t *testing.T) {
	n := newGuardedNode(t)
	n.Run(podB, "main")
	n.Allocate(fakenode.Entry(podB, "main", gpuResource, "GPU-0"), fakenode.Entry(podA, "main", gpuResource, "GPU-0"))
	n.want(errGivenTwice, "beside a running container", "GPU-0")
}

func TestPrefersGPUsThatAreReallyFree(t *testing.T) {
	t.Parallel()
	b := newBench(t, interleavedPairs)
	node := fakenode.New(t, b.root)
	b.start("--proc-root", node.ProcRoot)
	p := b.await(gpuResource, 4, 0)
	id := p.IDs(pluginapi.Healthy)
	node.Run(podA, "main")
	node.Allocate(fakenode.Entry(podA, "main", gpuResource, id[0]))

	// GPUs 0 and 2 are linked, as are 1 and 3.
	for name, tc := range map[string]struct {
		size            int32
		available, want []string
	}{
		"one of two":                 {1, id[:2], id[1:2]},
		"the other pair":             {2, id, []string{id[1], id[3]}},
		"a wait for the only pair":   {2, id[:3], []string{id[0], id[2]}},
		"a wait for the only device": {1, id[:1], id[:1]},
	} {
		if got := b.prefer(p, tc.size, tc.available); !slices.Equal(got, tc.want) {
			t.Errorf("%s: got %v, want %v", name, got, tc.want)
		}
	}
}

func TestNeverPrefersAnActivePodsGPU(t *testing.T) {
	c := &catalog{}
	offerOf := func(uuid string) *config.Offer { return &config.Offer{GPU: gpu.GPU{UUID: uuid}} }
	r := &resource{
		byID: map[string]device{
			"GPU-0": {offer: offerOf("GPU-0")}, "GPU-1": {offer: offerOf("GPU-1"), at: allocator.Device{GPU: 1}},
		},
	}
	pods := []holders.Pod{
		{Active: true, Devices: []holders.Device{{ID: "GPU-0"}}}, {Devices: []holders.Device{{ID: "GPU-0"}}},
	}
	free, terminating := c.available(r, []string{"GPU-0", "GPU-1"}, pods)
	if !slices.Equal(free, []allocator.Device{{GPU: 1}}) || len(terminating) > 0 {
		t.Errorf("free are %v and vacating %v, want only GPU 1", free, terminating)
	}
}
