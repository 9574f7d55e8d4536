package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"strings"
	"testing"

	"github.com/gpupack/gpupack/internal/cli/top"
	"github.com/gpupack/gpupack/test/lab"
)

// TestTopAndMetricsChargeMIGAlike fills a GPU by its compute slices, and then by its memory.
func TestTopAndMetricsChargeMIGAlike(t *testing.T) {
	t.Parallel()
	dra := newDRAEnv(t, "model: H100-80GB\ncount: 1\n")
	e := cliEnv{dra.Env}
	for profile, count := range map[string]int{"1g.10gb": 7, "1g.20gb": 4} {
		var pods []string
		for i := range count {
			pods = append(pods, fmt.Sprintf("slice-%d-of-%d", i, count))
			dra.submit(pods[i], draSlice(profile), lab.Packed)
		}
		for _, pod := range pods {
			e.WaitRunning(pod)
		}
		e.Eventually("a full GPU of "+profile+" to count as 1", func(ctx context.Context) error {
			output, err := e.gpu(ctx, "top -o json")
			if err != nil {
				return err
			}
			var report top.Report
			if err := json.Unmarshal([]byte(output), &report); err != nil {
				return lab.Abort(err)
			}
			metric, err := allocatedGPUs(ctx, dra)
			if err != nil || math.Abs(metric-1) > 0.001 ||
				len(report.Namespaces) != 1 || report.Namespaces[0].GPUs != 1 {
				return fmt.Errorf("the metric is %v (error: %w), and top has %+v", metric, err, report.Namespaces)
			}
			return nil
		})
		dra.remove(pods...)
		dra.waitNothingLeft()
	}
}

// allocatedGPUs sums what the node's agent charges to the test's namespace.
func allocatedGPUs(ctx context.Context, e draEnv) (float64, error) {
	gpuNode, err := e.node.GPUNode(ctx)
	if err != nil {
		return 0, err
	}
	agent := gpuNode.Status.Agent
	path := fmt.Sprintf("/api/v1/namespaces/%s/pods/%s:9400/proxy/metrics", agent.Namespace, agent.Pod)
	samples, err := pluginEnv{nodeEnv: e.nodeEnv}.samples(ctx, path, "gpupack_allocated_gpus")
	sum := 0.0
	for labels, value := range samples {
		if strings.Contains(labels, e.Namespace) {
			sum += value
		}
	}
	return sum, err
}
