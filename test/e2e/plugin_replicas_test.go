package e2e

import (
	"slices"
	"strings"
	"testing"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// The plugin would fill one GPU's MIG devices before the next.
func TestPluginKeepsReplicasApart(t *testing.T) {
	t.Parallel()
	e := newPluginEnv(t,
		"model: H100-80GB\ncount: 2\ngpus: [{index: 0, mig: [3g.40gb, 3g.40gb]}, {index: 1, mig: [3g.40gb, 3g.40gb]}]")
	for _, name := range []string{"a", "b"} {
		e.Create(service(name, lab.Limit(schema.MIGResource("3g.40gb"), 1)))
		if places := waitReplicas(e.Env, name); places[0] == places[1] {
			t.Errorf("both replicas of %s are on %s", name, places[0])
		}
	}
}

func TestTwoReplicasOfOneGPUAreAnEvent(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 2, Machine: "model: T4\ncount: 2\n"})
	tight, roomy := pluginEnv{nodeEnv{e, e.Plugin[0]}, t}, pluginEnv{nodeEnv{e, e.Plugin[1]}, t}
	e.Must(tight.node.ReplaceMachine(t.Context(), "model: T4\ncount: 1\n"))
	tight.useConfig("time-sliced")
	roomy.useConfig("time-sliced")
	tight.waitOffers(schema.ResourceGPU, 4)
	roomy.waitOffers(schema.ResourceGPU, 8)
	e.Must(tight.node.WaitOffered(t.Context()))
	e.Must(roomy.node.WaitOffered(t.Context()))

	if c := e.Run("free", lab.Packed, lab.GPUs(2)); !slices.Equal(c.GPUs, []int{0, 1}) {
		t.Errorf("the pod that could go anywhere has GPUs %v of %s, want two", c.GPUs, c.Node)
	}
	e.Run("two-containers", lab.Packed, lab.GPUs(1), objects.Container(1), lab.OnNode(tight.node))
	e.Run("pinned", lab.Packed, lab.GPUs(2), lab.OnNode(tight.node))
	event := e.WaitEvent("pinned", "ReplicasOfOneGPU")
	if !strings.Contains(event.Message, "asked for 2 of nvidia.com/gpu and sees only 1") {
		t.Errorf("the Event says %q", event.Message)
	}
	warned, err := e.Kubectl(t.Context(), "get", "events",
		"--namespace", e.Namespace, "--field-selector=reason=ReplicasOfOneGPU",
		"--output=jsonpath={.items[*].involvedObject.name}")
	if err != nil || warned != "pinned" {
		t.Errorf("the pods with that Event are %q (%v)", warned, err)
	}
}
