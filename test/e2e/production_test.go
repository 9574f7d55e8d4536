package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/scenario"
	"github.com/gpupack/gpupack/test/standin"
)

const oneGPUTemplate = `
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
`

// productionEnv is a node that the production pod spec serves, on the stand-in driver.
type productionEnv struct {
	*lab.Env
	node   *lab.Node
	driver standin.Root
	// oneGPU asks for a GPU in the way of the node's agent.
	oneGPU lab.PodOption
}

func TestProductionPlugin(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 1, Restart: true})
	p := productionEnv{Env: e, node: e.Plugin[0], oneGPU: lab.GPUs(1)}
	p.driver = scenario.InstallOnStandIn(e, p.node,
		"--set-literal=config.map.default=imex: {channelIDs: [0]}",
		"--set-literal=config.map.envvar={imex: {channelIDs: [0]}, flags: {plugin: {deviceListStrategy: envvar}}}")
	p.runSteps(t,
		productionStep{"an IMEX channel, by CDI and by variable", productionEnv.testChannelAndVariable},
		productionStep{"an upgrade brings a bad hook", productionEnv.testBadHookOnTrial})
}

func TestProductionDRA(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{DRA: 1, Restart: true})
	e.Create(e.Decode(oneGPUTemplate)...)
	p := productionEnv{Env: e, node: e.DRA[0], oneGPU: lab.ClaimTemplate("one-gpu")}
	p.driver = scenario.InstallOnStandIn(e, p.node,
		"--set=kubeletPlugin.containers.gpus.env[0].name=CGROUP_ROOT,kubeletPlugin.containers.gpus.env[0].value="+cgroupV2Root())
	p.runSteps(t,
		productionStep{"a share under a driver without caps", productionEnv.testShareWithoutCaps},
		productionStep{"shares under a driver with caps", productionEnv.testCappedShares},
		productionStep{"NVIDIA's share modes", productionEnv.testShareModes})
}

type productionStep struct {
	name string
	run  func(productionEnv)
}

// runSteps runs an agent's own steps and then those of both. They share one
// installation, which is the slow part.
func (e productionEnv) runSteps(t *testing.T, own ...productionStep) {
	t.Helper()
	for _, step := range slices.Concat(own, []productionStep{
		{"both runtimes", func(e productionEnv) { scenario.WantExactGPUUnderBothRuntimes(e.Env, e.node, e.oneGPU) }},
		{"NVIDIA's runtime as the default", productionEnv.testNVIDIARuntime},
		{"a daemon stops", productionEnv.testSocketGoes},
		{"one device node goes", productionEnv.testDeviceNodeGoes},
		{"the hook cannot run", productionEnv.testHookFolderIsNoexec},
		{"the packages are upgraded", productionEnv.testUpgrade},
	}) {
		if !t.Run(step.name, func(t *testing.T) {
			e := e
			e.Env = e.With(t)
			e.waitCondition(v1alpha1.ConditionReady, "Serving", "serving 2 of")
			e.Must(e.node.WaitOffered(t.Context()))
			step.run(e)
		}) {
			return
		}
	}
}

func (e productionEnv) testChannelAndVariable() {
	const channel = "nvidia-caps-imex-channels/channel0"
	run := func(pod string, options ...lab.PodOption) {
		c := e.Run(pod, append(options, e.oneGPU)...)
		scenario.WantExactGPU(e.Env, c)
		if !slices.Contains(c.Devices, "/dev/"+channel) {
			e.T.Errorf("%s has %v, and no IMEX channel", pod, c.Devices)
		}
	}
	e.Must(e.driver.MakeNodes(channel))
	e.waitSpecsName(channel, true)
	run("by-cdi")

	e.Must(e.node.SetLabel(e.T.Context(), schema.LabelConfig, "envvar"))
	e.waitCondition(v1alpha1.ConditionReady, "DeviceListIgnored", "no handler")
	// This node works without CDI, and must not be taken out.
	scenario.InstallNVIDIARuntime(e.Env, e.node).Enable(lab.Runtime{Default: true, CDIOff: true})
	e.waitCondition(v1alpha1.ConditionReady, "Serving", "serving 2 of")
	e.Must(e.node.WaitOffered(e.T.Context()))
	run("by-variable", scenario.CUDAImage)
	e.Must(e.node.SetLabel(e.T.Context(), schema.LabelConfig, ""))
	e.waitCondition(v1alpha1.ConditionReady, "CDIDisabled", "")
}

func (e productionEnv) testNVIDIARuntime() {
	e.waitCondition(v1alpha1.ConditionIsolated, "NoNVIDIARuntime", "")
	runtime := scenario.InstallNVIDIARuntime(e.Env, e.node)
	runtime.Enable(lab.Runtime{Default: true})
	e.waitCondition(v1alpha1.ConditionIsolated, "VariableAccepted", scenario.NVIDIARuntimeConfig)
	e.WaitEvent(e.node.Name, "GPUsNotIsolated")
	e.Create(lab.NewPod("asks-for-none", scenario.CUDAImage), lab.NewPod("first", e.oneGPU, scenario.CUDAImage))
	if c := e.WaitRunning("asks-for-none"); len(c.GPUs) != 2 {
		e.T.Errorf("the condition warns that %s gets every GPU, but it has %v", c.Pod, c.Devices)
	}
	first := e.WaitRunning("first")
	scenario.WantExactGPU(e.Env, first)

	runtime.Enable(lab.Runtime{Default: true, CDIOff: true})
	e.waitCondition(v1alpha1.ConditionReady, "CDIDisabled", "enable_cdi = true")
	e.waitNothingOffered()
	e.Create(lab.NewPod("second", e.oneGPU, scenario.CUDAImage))
	e.WaitUnschedulable("second")
	if e.node.Mode == v1alpha1.ModeDevicePlugin {
		// A restart would find no GPU. The kubelet does not tell a DRA driver of one.
		e.Must(e.node.Signal(e.T.Context(), first, "KILL"))
		e.WaitPod(first.Pod, "a refused restart", func(pod *corev1.Pod) bool {
			waiting := pod.Status.ContainerStatuses[0].State.Waiting
			return waiting != nil && strings.Contains(waiting.Message, "CDIDisabled")
		})
	}

	runtime.Configure("accept-nvidia-visible-devices-envvar-when-unprivileged = false")
	runtime.Enable(lab.Runtime{Default: true})
	e.waitCondition(v1alpha1.ConditionIsolated, "VariableRefused", "")
	e.waitCondition(v1alpha1.ConditionReady, "Serving", "serving 2 of")
	e.Must(e.node.WaitOffered(e.T.Context()))
	// A new pod does not wait for the scheduler to try again.
	e.DeletePods("second")
	e.Create(lab.NewPod("third", e.oneGPU, scenario.CUDAImage), lab.NewPod("asks-again", scenario.CUDAImage))
	scenario.WantExactGPU(e.Env, e.WaitRunning("third"))
	if c := e.WaitRunning("asks-again"); len(c.Devices) > 0 {
		e.T.Errorf("after the fix, %s has %v", c.Pod, c.Devices)
	}
}

func (e productionEnv) testSocketGoes() {
	hasSocket := func(c lab.Container) bool {
		_, err := os.Stat(filepath.Join(c.Proc, "root", standin.PersistencedSocket))
		return err == nil
	}
	// restart relies on a spec that was written before the change.
	restart := func(old lab.Container, wantSocket bool) lab.Container {
		e.waitSpecsName(standin.PersistencedSocket, wantSocket)
		e.Must(e.node.Signal(e.T.Context(), old, "KILL"))
		e.WaitPod(old.Pod, "another container", func(pod *corev1.Pod) bool {
			status := pod.Status.ContainerStatuses[0]
			return status.State.Running != nil && !strings.HasSuffix(status.ContainerID, old.ID)
		})
		c := e.WaitRunning(old.Pod)
		if hasSocket(c) != wantSocket {
			e.T.Errorf("the restarted container has the socket: %t, want %t", !wantSocket, wantSocket)
		}
		return c
	}
	c := e.Run("restarts", e.oneGPU)
	e.Must(e.driver.StartPersistenced())
	c = restart(c, true)
	e.Must(e.driver.StopPersistenced())
	scenario.WantExactGPU(e.Env, restart(c, false))
	e.DeletePods(c.Pod)
}

// The lab's kernel has no NVIDIA module, so the agent cannot make the node again.
func (e productionEnv) testDeviceNodeGoes() {
	e.Must(os.Remove(e.driver.Path("dev/nvidia1")))
	gpuNode := e.waitCondition(v1alpha1.ConditionReady, "Serving", "serving 1 of")
	if g := gpuNode.Status.GPUs[0]; g.Fault == nil || g.Fault.Reason != "DeviceFilesMissing" || len(g.Links) == 0 {
		e.T.Errorf("GPU 0 has the fault %+v and the links %v, want it withdrawn with its links still known",
			g.Fault, g.Links)
	}
	e.Must(e.driver.MakeNodes("nvidia1"))
}

func (e productionEnv) testHookFolderIsNoexec() {
	const dir = "/var/lib/kubelet/gpupack/bin"
	ctx := context.WithoutCancel(e.T.Context())
	_, err := e.node.Exec(ctx, "mount", "--bind", "--options=noexec", dir, dir)
	e.Must(err)
	defer func() {
		_, err := e.node.Exec(ctx, "umount", "--lazy", dir)
		e.Must(err)
	}()
	e.waitCondition(v1alpha1.ConditionReady, "CDIHookFailed", "noexec")
	e.waitNothingOffered()
}

func (e productionEnv) testBadHookOnTrial() {
	const notAProgram = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"
	ctx, hook := e.T.Context(), e.node.DiskPath("/var/lib/kubelet/gpupack/bin/nvidia-cdi-hook")
	before, err := os.Stat(hook)
	e.Must(err)
	set, err := e.Kubectl(ctx, "get", "daemonsets", "--namespace", e.Namespace,
		"--selector=app.kubernetes.io/component=device-plugin", "--output=name")
	e.Must(err)
	set = strings.TrimSpace(set)
	_, err = e.Kubectl(ctx, "patch", set, "--namespace", e.Namespace, "--type=json", "--patch",
		`[{"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": "--install-cdi-hook=`+notAProgram+`"}]`)
	e.Must(err)
	pluginEnv{nodeEnv: nodeEnv{e.Env, e.node}}.waitEvent(e.node.Name,
		"RolloutBlocked", "CDIHookFailed", "nvidia-cdi-hook.new")
	if after, err := os.Stat(hook); err != nil || after.Size() != before.Size() {
		e.T.Errorf("the hook that containers run was replaced (%v)", err)
	}
	_, err = e.Kubectl(ctx, "rollout", "undo", set, "--namespace", e.Namespace)
	e.Must(err)
	e.Eventually("the new pod to go", func(ctx context.Context) error {
		containers, err := e.node.Containers(ctx)
		plugins := slices.DeleteFunc(containers, func(c lab.Container) bool { return c.Program != lab.DevicePlugin })
		if len(plugins) != 1 {
			return errors.Join(err, fmt.Errorf("%d plugins run", len(plugins)))
		}
		return err
	})
}

func (e productionEnv) testUpgrade() {
	e.Must(e.driver.Upgrade(e.T.Context(), "535.1.2"))
	e.waitCondition(v1alpha1.ConditionReady, "DriverMismatch", "libnvidia-ml.so.535.1.2")
	e.waitNothingOffered()
}

func (e productionEnv) waitCondition(kind, reason, text string) *v1alpha1.GPUNode {
	e.T.Helper()
	return e.WaitGPUNode(e.node, fmt.Sprintf("%s: %s: %s", kind, reason, text), func(n *v1alpha1.GPUNode) bool {
		c := meta.FindStatusCondition(n.Status.Conditions, kind)
		return c != nil && c.Reason == reason && strings.Contains(c.Message, text)
	})
}

// waitNothingOffered looks at what schedulers see.
func (e productionEnv) waitNothingOffered() {
	e.T.Helper()
	e.WaitAllocatable(e.node, schema.ResourceGPU, 0)
	e.Eventually("a taint on every device", func(ctx context.Context) error {
		published, err := e.node.Slices(ctx)
		for _, slice := range published {
			for _, device := range slice.Spec.Devices {
				if len(device.Taints) == 0 {
					return errors.New(device.Name + " has none")
				}
			}
		}
		return err
	})
}

// waitSpecsName waits until a CDI spec names a file, or until none does.
func (e productionEnv) waitSpecsName(file string, want bool) {
	e.T.Helper()
	e.Eventually("the CDI specs to follow "+file, func(ctx context.Context) error {
		dir, err := e.node.Path(ctx, "/var/run/cdi")
		specs, _ := filepath.Glob(filepath.Join(dir, "*.json"))
		named := slices.ContainsFunc(specs, func(spec string) bool {
			content, _ := os.ReadFile(spec) // One that has gone names nothing.
			return strings.Contains(string(content), file)
		})
		if err == nil && named != want {
			err = errors.New("they have not")
		}
		return err
	})
}
