package release

import (
	"context"
	"errors"
	"regexp"
	"strings"
	"testing"

	nodev1 "k8s.io/api/node/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/manual"
	"github.com/gpupack/gpupack/test/scenario"
)

// shellCommand is what the lab's workload image has no shell for.
var shellCommand = regexp.MustCompile(`(?m)^ *command: .*\n`)

// notesCommand is a command in the release's notes, with its continued lines.
var notesCommand = regexp.MustCompile(`(?m)^  kubectl (.*\\\n)*.*\n`)

func (o *operator) forLab(text string) string {
	return shellCommand.ReplaceAllString(replace(o.t, text, "ubuntu:24.04", lab.WorkloadImage), "")
}

func TestTryWithoutGPUsOnLab(t *testing.T) {
	o := newOperator(t)
	const section, example = "Try it without GPUs", "/deployments/examples/two-gpus.yaml"
	o.setValues(manual.Read(t, checkout+"/docs/install.md").Under(t, section, "yaml")[0] + "priorityClassQuota: true\n")
	installed := o.follow("Install the chart")
	for _, node := range o.Nodes() {
		wantIn(t, installed, node.Name)
	}
	wantIn(t, o.run("kubectl logs --namespace gpupack-system daemonset/gpupack-device-plugin"), version)

	write(t, o.dir+example, o.forLab(read(t, checkout+example)))
	if out := o.follow(section); len(regexp.MustCompile(`/dev/nvidia\d`).FindAllString(out, -1)) != 2 {
		t.Errorf("want a pod that shows two GPUs:\n%s", out)
	}
}

func TestReadmeAndNotesOnLab(t *testing.T) {
	o := newOperator(t)
	// The nodes hold the image already. TestPush has the line that would push it.
	_, commands, _ := strings.Cut(manual.Read(t, checkout+"/README.md").Under(t, "On your own cluster", "sh")[0], "\n")
	o.run("kubectl delete namespace " + lab.SystemNamespace)
	// The next test needs the nodes as the lab's machine files describe them.
	for _, node := range o.Nodes() {
		o.Must(node.SetMachine(lab.DefaultMachine))
	}
	notes := o.run(commands)
	o.WaitAllocatable(o.Plugin[0], schema.ResourceGPU, 8)

	advice := strings.Join(notesCommand.FindAllString(notes, -1), "")
	advice = replace(t, replace(t, advice, "sh -c 'ls /dev/nvidia*'", "exit"), "ubuntu:24.04", lab.WorkloadImage)
	inNamespace := `kubectl() { command kubectl --namespace ` + o.Namespace + ` "$@"; }` + "\n"
	out := o.run(inNamespace + replace(t, advice, "NODE", o.Plugin[0].Name))
	if gpus := regexp.MustCompile(`/dev/nvidia\d`).FindAllString(out, -1); len(gpus) != 1 {
		t.Errorf("want a pod that shows one GPU:\n%s", out)
	}
	o.WaitGPUNode(o.Plugin[0], "the DRA driver", func(n *v1alpha1.GPUNode) bool {
		return n.Status.Mode == v1alpha1.ModeDRA
	})

	// Once the DRA driver has gone, the next test's plugin would wait minutes for the node.
	o.Must(o.Plugin[0].SetLabel(t.Context(), schema.LabelMode, ""))
	o.WaitGPUNode(o.Plugin[0], "the device plugin", func(n *v1alpha1.GPUNode) bool {
		return n.Status.Mode == v1alpha1.ModeDevicePlugin
	})
}

// TestWithoutReleaseOnLab runs the production pod spec from the plain manifest,
// and then moves on to one that is rendered.
func TestWithoutReleaseOnLab(t *testing.T) {
	o := newOperator(t)
	node := o.Plugin[0]
	scenario.InstallDriver(o.Env, node)
	blocks := documented(t, "Without a Helm release")

	// A lab node's own /usr is read-only, so its driver cannot be there.
	plain := o.dir + "/dist/gpupack.yaml"
	const hostRoot = `- "--host-root=/driver-root"`
	write(t, plain, replace(t, read(t, plain), hostRoot, hostRoot+"\n        - --driver-root="+scenario.DriverRoot))
	o.run(blocks[1])
	o.WaitAllocatable(node, schema.ResourceGPU, 2)
	first := o.Run("plain", lab.GPUs(1), lab.Packed, lab.OnNode(node))
	scenario.WantDriver(o.Env, first)

	o.run(blocks[2])
	o.Eventually("GPU pods to be routed", func(ctx context.Context) error {
		dryRun := metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
		pod, err := o.Kube.CoreV1().Pods(o.Namespace).Create(ctx, lab.NewPod("routed", lab.GPUs(1)), dryRun)
		if err == nil && pod.Spec.SchedulerName != schema.SchedulerName {
			return errors.New("a pod goes to " + pod.Spec.SchedulerName)
		}
		return err
	})

	o.setValues("{nvidiaDriverRoot: " + scenario.DriverRoot +
		", nodeSelector: {kubernetes.io/hostname: " + node.Name + "}}")
	o.run(blocks[0] + "kubectl rollout status daemonset --namespace gpupack-system --timeout 2m")
	o.wantUndisturbed([]lab.Container{first})
}

// TestUnusualNodesOnLab has a moved kubelet root, a driver container and a runtime
// class at once, on the stand-in driver.
func TestUnusualNodesOnLab(t *testing.T) {
	const kubeletRoot = "/var/snap/microk8s/common/var/lib/kubelet"
	var moved []*lab.Node
	// This comes first, so that it runs when the test's pods have gone.
	t.Cleanup(func() {
		for _, node := range moved {
			must(t, node.MoveKubeletRoot(context.WithoutCancel(t.Context()), ""))
		}
	})
	o := newOperator(t)
	plugin, dra := o.Plugin[1], o.DRA[1]
	moved = []*lab.Node{plugin, dra}
	for _, node := range moved {
		o.Must(node.MoveKubeletRoot(t.Context(), kubeletRoot))
		o.Must(node.SetLabel(t.Context(), "unusual", "yes"))
		scenario.InstallDriver(o.Env, node)
	}
	o.Create(&nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: "nvidia"}, Handler: "runc"})
	o.setValues(`
nodeSelector: {unusual: "yes"}
kubeletRoot: ` + kubeletRoot + `
nvidiaDriverRoot: ` + scenario.DriverRoot + `
runtimeClassName: nvidia
scheduler: {enabled: false}
`)
	o.follow("Install the chart")

	o.Apply("dra-gpu.yaml")
	limit, claim := o.Run("limit", lab.GPUs(1), lab.OnNode(plugin)), o.WaitRunning("whole-gpu")
	for _, c := range []lab.Container{limit, claim} {
		if len(c.GPUs) != 1 {
			t.Errorf("%s has %v, want one GPU", c.Pod, c.Devices)
		}
		scenario.WantDriver(o.Env, c)
	}
	// It knows the holder only from the kubelet's socket under the moved root.
	o.run(`kubectl wait gpunode/` + plugin.Name + ` --for 'jsonpath={.status.gpus[*].holders[0].name}=limit' --timeout 90s`)
	o.DeletePods("whole-gpu")

	o.run("helm uninstall gpupack --namespace gpupack-system")
	o.waitAgentsGone()
	o.wantUndisturbed([]lab.Container{limit})
	o.kill(limit)
	o.waitRestartHeldUp(limit)
	o.follow("Install the chart")
	// The hook makes the files that this looks for.
	scenario.WantDriver(o.Env, o.waitRestarted(limit))
}
