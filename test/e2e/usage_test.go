package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/usage"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestUsageOnThePlugin(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 1, Machine: "model: H100-80GB\ncount: 3\n"})
	e.Create(lab.NewPod("working", lab.GPUs(1)), lab.NewPod("resting", lab.GPUs(1)))
	usageEnv{nodeEnv{e, e.Plugin[0]}, lab.DevicePlugin}.exercise(1)
}

func TestUsageOfShares(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{DRA: 1, Machine: "model: A100-80GB\ncount: 3\n"})
	for _, name := range []string{"working", "resting"} {
		e.Create(objects.Claim(name, objects.Share("20Gi", objects.Index(0))), lab.NewPod(name, lab.Claim(name)))
	}
	usageEnv{nodeEnv{e, e.DRA[0]}, lab.DRADriver}.exercise(0.25)
}

type usageEnv struct {
	nodeEnv
	program string
}

// exercise follows the pods "working" and "resting", which hold that part of a GPU each, and a process of the host.
func (e usageEnv) exercise(part float64) {
	working, resting := e.WaitRunning("working"), e.WaitRunning("resting")
	host, hostGPU := e.StartHostProcess(e.node), 0
	for hostGPU == working.GPUs[0] || hostGPU == resting.GPUs[0] {
		hostGPU++
	}
	run := func(workingPercent, restingPercent, hostMiB int) {
		byGPU := map[int][]lab.GPUProcess{hostGPU: {{PID: host, MemoryMiB: hostMiB}}}
		for c, percent := range map[*lab.Container]int{&working: workingPercent, &resting: restingPercent} {
			byGPU[c.GPUs[0]] = append(byGPU[c.GPUs[0]], lab.GPUProcess{PID: c.PID(), MemoryMiB: 2048, Utilization: percent})
		}
		for index, processes := range byGPU {
			e.Must(e.node.SetGPUProcesses(index, processes...))
		}
	}
	idleSince := func(n *v1alpha1.GPUNode, c lab.Container) string {
		for _, h := range n.Status.GPUs[c.GPUs[0]].Holders {
			if h.UID == c.PodUID && !h.IdleSince.IsZero() {
				return h.IdleSince.String()
			}
		}
		return ""
	}

	run(70, 0, 1024)
	before := e.WaitGPUNode(e.node, "an idle holder and a GPU used outside", func(n *v1alpha1.GPUNode) bool {
		return idleSince(n, resting) != "" && idleSince(n, working) == "" && n.Status.GPUs[hostGPU].UsedOutsideKubernetes
	})
	e.waitMetric("gpupack_pod_allocated_gpus", `tenant_pod="resting"`, part)
	e.waitMetric("gpupack_pod_gpu_memory_used_bytes", `tenant_pod="resting"`, 2048<<20)
	e.waitMetric("gpupack_pod_gpu_idle_seconds", `tenant_pod="working"`, 0)
	e.waitMetric("gpupack_gpu_outside_memory_bytes", fmt.Sprintf(`gpu="%d"`, hostGPU), 1024<<20)

	for _, percent := range []int{20, 90} {
		run(percent, 0, 1024)
		e.waitReported(working, float64(percent)/100)
		e.waitMetric("gpupack_pod_gpu_utilization_ratio", `tenant_pod="working"`, float64(percent)/100)
		e.waitMetric("DCGM_FI_DEV_GPU_UTIL", fmt.Sprintf(`gpu="%d"`, working.GPUs[0]), float64(percent))
	}
	after, err := e.node.GPUNode(e.T.Context())
	e.Must(err)
	if after.ResourceVersion != before.ResourceVersion {
		e.T.Errorf("samples have changed the GPUNode from %+v to %+v", before.Status, after.Status)
	}

	e.Must(e.node.RestartAgent(e.T.Context(), e.program))
	e.waitReported(working, 0.9)
	after = e.WaitGPUNode(e.node, "the new agent", func(n *v1alpha1.GPUNode) bool {
		id := n.Status.Agent.ContainerID
		return id != "" && id != before.Status.Agent.ContainerID
	})
	if idleSince(after, resting) != idleSince(before, resting) || !after.Status.GPUs[hostGPU].UsedOutsideKubernetes {
		e.T.Errorf("a restart has changed the GPUs from %+v to %+v", before.Status.GPUs, after.Status.GPUs)
	}

	run(90, 5, 4) // All that is left outside is as small as a display server.
	e.WaitGPUNode(e.node, "no idle holder and no use outside", func(n *v1alpha1.GPUNode) bool {
		return idleSince(n, resting) == "" && !n.Status.GPUs[hostGPU].UsedOutsideKubernetes
	})
}

// agentPath returns the API server's path to one of the owning agent's.
func (e usageEnv) agentPath(path string) string {
	agent, err := e.node.Agent(e.T.Context(), e.program)
	e.Must(err)
	return fmt.Sprintf("/api/v1/namespaces/%s/pods/%s:9400/proxy%s", agent.Namespace, agent.Pod, path)
}

// waitMetric waits until the one series with a label has a value.
func (e usageEnv) waitMetric(name, label string, want float64) {
	e.T.Helper()
	path := e.agentPath("/metrics")
	e.Eventually(fmt.Sprintf("%s{%s} == %v", name, label, want), func(ctx context.Context) error {
		series, err := pluginEnv{nodeEnv: e.nodeEnv}.samples(ctx, path, name)
		for labels, value := range series {
			if strings.Contains(labels, label) && value == want {
				return err
			}
		}
		return fmt.Errorf("there are %v (%w)", series, err)
	})
}

// waitReported waits until the agent's report has a pod's utilization.
func (e usageEnv) waitReported(c lab.Container, want float64) {
	e.T.Helper()
	path := e.agentPath(usage.Path)
	e.Eventually(fmt.Sprintf("a report that %s uses %v", c.Pod, want), func(ctx context.Context) error {
		text, err := e.Kube.CoreV1().RESTClient().Get().AbsPath(path).DoRaw(ctx)
		if err != nil {
			return err
		}
		var report usage.Report
		if err := json.Unmarshal(text, &report); err != nil {
			return err
		}
		for _, pod := range report.GPUs[c.GPUs[0]].Pods {
			if pod.UID == c.PodUID && pod.Utilization != nil && *pod.Utilization == want {
				return nil
			}
		}
		return fmt.Errorf("it is %s", text)
	})
}
