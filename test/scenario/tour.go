package scenario

import (
	"context"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const tourMachine = `model: H100-80GB
topology: |2
        GPU0  GPU1  GPU2  GPU3  NUMA Affinity
  GPU0  X     NV12  SYS   SYS   0
  GPU1  NV12  X     SYS   SYS   0
  GPU2  SYS   SYS   X     NV12  1
  GPU3  SYS   SYS   NV12  X     1
`

func tour() Case {
	return Case{
		Name:  "Tour",
		Title: "kubectl gpu shows what each GPU is doing, and why a pod waits",
		Need:  lab.Need{Plugin: 2, DRA: 2, Machine: tourMachine},
		Run: func(e *lab.Env) {
			fillForTour(e)
			e.Create(lab.NewPod("finetune", lab.Packed, lab.GPUs(3)))
			e.WaitEvent("finetune", "FailedScheduling")
			showCommand(e, "top", "16 GPUs on 4 nodes: 5 free, 7 in use, 1 shared, 1 sliced, 1 stranded, 1 sick")
			showCommand(e, "why finetune -n "+e.Namespace, "scattered: 6 free, at most 2 on one node, 3 needed")
			showCommand(e, "why train-a -n "+e.Namespace, "GPUs 0-1 are linked by NV12")
			showCommand(e, "topo "+e.Plugin[0].Name, "Free and NVLinked: {2-3}")
		},
	}
}

// fillForTour puts a GPU in each state, and leaves no node with three free.
func fillForTour(e *lab.Env) {
	e.T.Helper()
	faulty := e.DRA[1]
	e.Must(faulty.SetMachine(tourMachine + "gpus: [{index: 3, xids: [79]}]\n"))
	e.Create(
		objects.Claim("chat", objects.Share("30Gi", objects.Index(0))),
		objects.Claim("embed", objects.Share("20Gi", objects.Index(0))),
		objects.Claim("notebook", objects.Devices("mig.nvidia.com", 1,
			"device.attributes['gpu.nvidia.com'].profile == '3g.40gb'", objects.Index(1))),
		objects.Claim("eval", objects.GPUs(2, "device.attributes['gpupack.io'].index < 2")),
	)
	pods := []*corev1.Pod{
		tourPod("train-a", e.Plugin[0], "400m", lab.GPUs(2)),
		// This pod leaves too little CPU for a pod on the node's last GPU, whether or not the scheduler runs there.
		tourPod("train-b", e.Plugin[1], "1800m", lab.GPUs(3)),
		tourPod("chat", e.DRA[0], "200m", lab.Claim("chat")),
		tourPod("embed", e.DRA[0], "200m", lab.Claim("embed")),
		tourPod("notebook", e.DRA[0], "200m", lab.Claim("notebook")),
		tourPod("eval", faulty, "400m", lab.Claim("eval")),
	}
	for _, pod := range pods {
		e.Create(pod)
	}
	for _, pod := range pods {
		e.WaitRunning(pod.Name)
	}
	e.WaitGPUNode(faulty, "the fault", func(n *v1alpha1.GPUNode) bool { return n.Status.Summary.Healthy == 3 })
	for _, node := range e.Plugin {
		e.WaitGPUNode(node, "its holders", func(n *v1alpha1.GPUNode) bool { return n.Status.Summary.Free < 4 })
	}
}

func tourPod(name string, node *lab.Node, cpu string, gpus lab.PodOption) *corev1.Pod {
	pod := lab.NewPod(name, lab.Packed, lab.OnNode(node), gpus)
	pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = resource.MustParse(cpu)
	return pod
}

// showCommand runs `kubectl gpu` until its output has a text, and shows that.
func showCommand(e *lab.Env, command, want string) (output string) {
	e.T.Helper()
	e.Eventually("kubectl gpu "+command, func(ctx context.Context) (err error) {
		output, err = e.Kubectl(ctx, strings.Fields("gpu "+command)...)
		if err == nil && !strings.Contains(strings.Join(strings.Fields(output), " "), want) {
			return fmt.Errorf("want %q in:\n%s", want, output)
		}
		return err
	})
	e.T.Logf("\n$ kubectl gpu %s\n%s", command, strings.TrimSpace(output))
	return output
}
