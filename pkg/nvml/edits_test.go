package nvml_test

import (
	"testing"

	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/pkg/nvml"
)

func nullNodes(paths ...string) []*specs.DeviceNode {
	var nodes []*specs.DeviceNode
	for _, path := range paths {
		nodes = append(nodes, &specs.DeviceNode{Path: path, HostPath: "/dev/null"})
	}
	return nodes
}

func TestSimulatedEdits(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("minor: 5, mig: [3g.40gb]"))
	g := n.discover().GPUs[1]
	for range 2 {
		common, err := n.CommonEdits(t.Context())
		must(t, err)
		equal(t, "common edits", specs.ContainerEdits{
			Env: []string{"NVIDIA_VISIBLE_DEVICES=void"}, DeviceNodes: nullNodes("/dev/nvidiactl", "/dev/nvidia-uvm"),
		}, common)
		common.DeviceNodes[0].Path = "the caller's own copy"
	}

	slice := nvml.Device{GPU: g, MIG: &g.MIG.Instances[0]}
	edits, err := n.DeviceEdits(t.Context(), slice)
	must(t, err)
	equal(t, "nodes of a slice", nullNodes("/dev/nvidia5", "/dev/nvidia-caps/nvidia-cap687",
		"/dev/nvidia-caps/nvidia-cap688"), edits.DeviceNodes)
	must(t, n.DestroyMIG(t.Context(), g.UUID, id3g, at(0, 4)))
	if _, err := n.DeviceEdits(t.Context(), slice); err == nil {
		t.Error("got edits for an instance that is gone")
	}

	edits, err = n.FeatureEdits(t.Context(), nvml.FeatureGDRCopy)
	must(t, err)
	equal(t, "nodes of GDRCopy", nullNodes("/dev/gdrdrv"), edits.DeviceNodes)
	if _, err := n.FeatureEdits(t.Context(), "management"); err == nil {
		t.Error("got edits for an unknown feature")
	}
}
