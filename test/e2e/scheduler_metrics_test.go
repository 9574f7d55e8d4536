package e2e

import (
	"context"
	"fmt"
	"regexp"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func (c apiNodes) metrics() {
	c.addPluginNodes(objects.Pairs, "busy", "idle")
	c.addDRANodes(objects.Pairs, "metrics-dra")
	waitSamples := c.runScraped()
	// The cluster is counted before any pod has come.
	waitSamples("free_gpus 12", "free_nodes 3", "stranded_gpus 0", "pending_pods 0", "longest_pending_seconds 0")

	// Each node ends with one more free GPU than its CPUs would serve.
	cpus := func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = objects.Count(20)
	}
	c.Create(objects.Claim("metrics", objects.Share("1Gi")))
	c.want("metrics-dra", "share", lab.Claim("metrics"), cpus)
	c.want("busy", "hit", lab.GPUs(1), cpus)
	c.want("busy", "missed", lab.GPUs(1), cpus)
	c.wantPending("Insufficient", "large", lab.GPUs(5))
	for gpu, name := range map[int]string{0: "hit", 3: "missed"} {
		var pod corev1.Pod
		c.Must(c.Client.Get(c.t.Context(), client.ObjectKey{Namespace: apicluster.Namespace, Name: name}, &pod))
		c.patchGPUNode("busy", fmt.Sprintf(`[{"op": "add", "path": "/status/gpus/%d/holders", `+
			`"value": [{"namespace": %q, "name": %q, "uid": %q}]}]`, gpu, pod.Namespace, name, pod.UID))
	}
	waitSamples("free_gpus 9", "free_nodes 1", "stranded_gpus 3", "pending_pods 1", "longest_pending_seconds [1-9].*",
		`predictions_total{result="hit"} 1`, `predictions_total{result="missed"} 1`,
		`call_duration_seconds_count{call="steer"} 1`, `call_errors_total{call="steer"} 0`)
}

// runScraped runs the scheduler. The result waits for lines of its metrics, which
// are named without their prefix.
func (c apiNodes) runScraped(flags ...string) func(patterns ...string) {
	scheduler := c.Monitor(apicluster.Scheduler{Flags: flags})
	return func(patterns ...string) {
		c.t.Helper()
		c.Must(lab.Poll(c.t.Context(), "the scheduler's metrics", func(ctx context.Context) error {
			text, err := scheduler.Get(ctx, "/metrics")
			if err != nil {
				return err
			}
			for _, pattern := range patterns {
				if !regexp.MustCompile("(?m)^gpupack_(scheduler_)?" + pattern + "$").Match(text) {
					return fmt.Errorf("%s is not among %q", pattern,
						regexp.MustCompile(`(?m)^gpupack_([^s]|scheduler_([^c]|call_e|.*_count)).*`).FindAll(text, -1))
				}
			}
			return nil
		}))
	}
}
