package deviceplugin

import (
	"net/http"
	"syscall"
	"testing"
	"time"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

func TestStallCostsNothing(t *testing.T) {
	t.Parallel()
	const machine, stall = "model: H100-80GB\ncount: 4\n", 8 * time.Second
	b := newBench(t, machine)
	b.start("--device-list-strategy=cdi-cri")
	id := b.await(gpuResource, 4, 0).IDs(pluginapi.Healthy)

	// Only a poll finds GPU 2's error, so polling goes on.
	b.write("machine.yaml", machine+"gpus: [{index: 1, hung: true}, {index: 2, uncorrectableECC: 1}]\n")
	end := time.Now().Add(stall)
	p := b.await(gpuResource, 3, 1)
	for ; time.Now().Before(end); time.Sleep(100 * time.Millisecond) {
		if _, err := b.allocate(p, id[0], id[1], id[3]); err != nil {
			t.Fatalf("during the stall: %v", err)
		}
	}
	b.write("machine.yaml", machine)
	b.await(gpuResource, 4, 0)
}

func TestRestartIsNoReset(t *testing.T) {
	t.Parallel()
	const unhealthy = "gpus: [{index: 0, xids: [119]}, {index: 1, uncorrectableECC: 1}, {index: 2, xids: " +
		"[95], recovery: reset}]\n"
	for mode, provenByReset := range map[string]int{"true": 3, "false": 1} {
		t.Run("persistenceMode "+mode, func(t *testing.T) {
			t.Parallel()
			machine := "model: T4\ncount: 5\npersistenceMode: " + mode + "\n"
			b := newBench(t, machine)
			restart := func(machine string, healthy int) {
				b.must(b.stop(syscall.SIGTERM))
				// The fabric holds all GPUs back until the new process has had its
				// evidence, so that the count cannot be from before that.
				b.write("machine.yaml", machine+"driver: fabric-pending")
				b.start()
				b.awaitHTTP("/readyz", http.StatusOK, "serving 0 of 5")
				b.await(gpuResource, 0, 5)
				b.write("machine.yaml", machine)
				b.await(gpuResource, healthy, 5-healthy)
			}
			b.start()
			b.await(gpuResource, 5, 0)
			b.write("machine.yaml", machine+unhealthy)
			b.await(gpuResource, 2, 3)
			restart(machine+unhealthy, 2)
			// All three are reset while no agent runs. Without persistence mode, only
			// the driver's recovery action shows that.
			restart(machine, 2+provenByReset)
			restart(machine+"bootID: next\n", 5)
		})
	}
}

func TestGPUInMIGModeIsNotOfferedWhole(t *testing.T) {
	t.Parallel()
	const machine = "model: H100-80GB\ncount: 2\n"
	b := newBench(t, machine+"gpus: [{index: 1, mig: [7g.80gb]}]\n")
	b.start()
	p := b.await(gpuResource, 1, 1)
	if _, err := b.allocate(p, p.IDs(pluginapi.Unhealthy)...); err == nil {
		t.Error("the GPU in MIG mode was handed out")
	}
	b.write("machine.yaml", machine)
	b.await(gpuResource, 2, 0)
}
