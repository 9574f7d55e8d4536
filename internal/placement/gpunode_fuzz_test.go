package placement_test

import (
	"encoding/json"
	"regexp"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// longExponent is in quantities that the CRD refuses, and that take Kubernetes'
// decoder minutes.
var longExponent = regexp.MustCompile(`[eE][-+]?[0-9]{3}`)

// Whatever a GPUNode says, a plan has the GPUs asked for and no others.
func FuzzGPUNode(f *testing.F) {
	f.Add(`{"gpus": [
		{"index": 0, "resource": "nvidia.com/gpu", "memory": "80Gi", "numaNode": 0,
			"links": [{"peer": 1, "pcie": "PIX"}, {"peer": 2, "nvlinks": 12}]},
		{"index": 1, "resource": "nvidia.com/gpu", "numaNode": 1, "holders": [{"name": "a", "uid": "a-uid"}],
			"links": [{"peer": 3, "nvlinks": 2, "nvswitch": true}]},
		{"index": 2, "resource": "nvidia.com/gpu"}, {"index": 3, "resource": "nvidia.com/gpu"},
		{"index": 4, "resource": "nvidia.com/gpu", "fault": {"reason": "XID"}}]}`)
	f.Add(`{"mode": "device-plugin", "gpus": [{"index": 0, "resource": "nvidia.com/gpu", "replicas": 2000},
		{"index": 1, "migEnabled": true,
			"migDevices": [{"profile": "9g.40gb", "start": -1, "size": 99, "resource": "nvidia.com/gpu", "replicas": -2}]}]}`)
	f.Add(`{"gpus": [{"index": 0, "numaNode": -7, "links": [{"peer": 0, "nvlinks": 2147483647}]}]}`)
	f.Fuzz(func(t *testing.T, status string) {
		var gpuNode v1alpha1.GPUNode
		if longExponent.MatchString(status) || json.Unmarshal([]byte(status), &gpuNode.Status) != nil {
			return
		}
		r, err := clusterstate.NewAgentStatus(&gpuNode)
		if err != nil {
			return
		}
		r.MayHaveNVLinked(2)
		node := newNode(objects.Node("node", 4), []*corev1.Pod{pod("a", lab.GPUs(1))}, r)
		node.Summary()
		node.SharesByNamespace()
		node.AssumeHealthy(^allocator.Set(0)).Without(node.Pods...).States()
		plan := request(t, pod("p", lab.GPUs(2), nvlink)).Plan(t.Context(), node, bestFit)
		if got := plan.GPUs.Len(); got != 0 && got != 2 {
			t.Errorf("a pod that asks for 2 GPUs is planned %d", got)
		}
	})
}
