package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"testing"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/schema"
)

func TestDRASlowGPUDelaysOnlyItsOwnClaims(t *testing.T) {
	t.Parallel()
	const machine = "model: H100-80GB\ncount: 3\n"
	e := newDRAEnv(t, machine)
	sliceOf := func(index int) string {
		selector := draSelect(fmt.Sprint("gpu.profile == '1g.10gb' && gpu.index == ", index))
		return "requests: [" + draRequest("gpu", schema.ClassMIG, selector) + "]"
	}

	e.Must(e.node.SetMachine(machine + "gpus: [{index: 0, latency: 200ms}]\n"))
	e.submit("slow", sliceOf(0))
	uid := string(e.claim("slow").UID)
	checkpoint := e.node.DiskPath(draStateDir + "/claims/" + uid + ".json")
	spec, err := e.node.Path(t.Context(), "/run/cdi")
	e.Must(err)
	spec += "/gpupack.io-claim_" + uid + ".json"
	e.Eventually("the Prepare on GPU 0 to begin", func(context.Context) error {
		_, err := os.Stat(checkpoint)
		return err
	})

	// The MIG change takes dozens of calls, so it cannot finish at this pace.
	e.Must(e.node.SetMachine(machine + "gpus: [{index: 0, latency: 3s}, {index: 2, xids: [79]}]\n"))
	e.wantGPUs(e.run("quick", sliceOf(1)), 1)
	e.waitDevices("GPU 2 to be tainted", func(devices map[string]resourceapi.Device) bool {
		return len(devices["gpu-2"].Taints) > 0
	})
	_, checkpointErr := os.Stat(checkpoint)
	if _, specErr := os.Stat(spec); checkpointErr != nil || !errors.Is(specErr, fs.ErrNotExist) {
		t.Errorf("the other GPUs waited for the Prepare on GPU 0 to end: checkpoint %v, spec %v",
			checkpointErr, specErr)
	}

	e.Must(e.node.SetMachine(machine))
	e.wantGPUs(e.waitRetried("slow"), 0)
	e.remove("slow", "quick")
	e.waitNothingLeft()
}
