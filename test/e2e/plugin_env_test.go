package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/manual"
)

// pluginEnv is a test's share of the lab, with one device-plugin node in view.
type pluginEnv struct {
	nodeEnv
	t *testing.T
}

func newPluginEnv(t *testing.T, machine string) pluginEnv {
	t.Helper()
	e := newEnv(t, lab.Need{Plugin: 1, Machine: machine})
	return pluginEnv{nodeEnv{e, e.Plugin[0]}, t}
}

// newRestartablePluginEnv is for a test that stops the node or its kubelet.
func newRestartablePluginEnv(t *testing.T, machine string) pluginEnv {
	t.Helper()
	e := newEnv(t, lab.Need{Plugin: 1, Restart: true, Machine: machine})
	return pluginEnv{nodeEnv{e, e.Plugin[0]}, t}
}

// useConfig names one of the config files in test/lab/values.yaml.
func (e pluginEnv) useConfig(name string) {
	e.T.Helper()
	e.Must(e.node.SetLabel(e.T.Context(), schema.LabelConfig, name))
}

func (e pluginEnv) setMachine(text string) {
	e.T.Helper()
	e.Must(e.node.SetMachine(text))
}

func (e pluginEnv) setSpec(spec string) {
	e.T.Helper()
	gpuNode := &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: e.node.Name}}
	e.Must(e.Client.Patch(e.T.Context(), gpuNode, client.RawPatch(types.MergePatchType, []byte(`{"spec":`+spec+`}`))))
}

func (e pluginEnv) waitOffers(name corev1.ResourceName, want int) {
	e.T.Helper()
	e.WaitAllocatable(e.node, name, want)
}

func (e pluginEnv) gpus() []v1alpha1.GPUStatus {
	e.T.Helper()
	gpuNode, err := e.node.GPUNode(e.T.Context())
	e.Must(err)
	return gpuNode.Status.GPUs
}

// waitFaults waits until the GPUs have these reasons, "" being none.
func (e pluginEnv) waitFaults(want ...string) *v1alpha1.GPUNode {
	e.T.Helper()
	return e.WaitGPUNode(e.node, fmt.Sprintf("faults %q", want), func(n *v1alpha1.GPUNode) bool {
		return slices.EqualFunc(n.Status.GPUs, want, func(g v1alpha1.GPUStatus, reason string) bool {
			return g.Fault == nil && reason == "" || g.Fault != nil && g.Fault.Reason == reason
		})
	})
}

func (e pluginEnv) waitHolder(gpu int, pod string) {
	e.T.Helper()
	uid := e.Pod(pod).UID
	e.WaitGPUNode(e.node, fmt.Sprintf("%s on GPU %d", pod, gpu), func(n *v1alpha1.GPUNode) bool {
		return gpu < len(n.Status.GPUs) &&
			slices.ContainsFunc(n.Status.GPUs[gpu].Holders, func(h v1alpha1.Holder) bool { return h.UID == uid })
	})
}

// waitState waits until GPUNode gives the reason, and the pod's readiness agrees.
func (e pluginEnv) waitState(reason, text string) {
	e.T.Helper()
	e.WaitGPUNode(e.node, reason+": "+text, func(n *v1alpha1.GPUNode) bool {
		ready := meta.FindStatusCondition(n.Status.Conditions, v1alpha1.ConditionReady)
		return ready != nil && ready.Reason == reason && strings.Contains(ready.Message, text)
	})
	agent := e.agent()
	e.Eventually("the readiness of "+agent.Pod, func(ctx context.Context) error {
		var pod corev1.Pod
		if err := e.Client.Get(ctx, client.ObjectKey{Namespace: agent.Namespace, Name: agent.Pod}, &pod); err != nil {
			return err
		}
		ready := len(pod.Status.ContainerStatuses) > 0 && pod.Status.ContainerStatuses[0].Ready
		if ready != (reason == "Serving") {
			return fmt.Errorf("ready is %t", ready)
		}
		return nil
	})
}

// waitLabels waits for node labels below nvidia.com/. An empty value is no label.
func (e pluginEnv) waitLabels(want map[string]string) {
	e.T.Helper()
	e.Eventually("the labels of "+e.node.Name, func(ctx context.Context) error {
		var node corev1.Node
		if err := e.Client.Get(ctx, client.ObjectKey{Name: e.node.Name}, &node); err != nil {
			return err
		}
		for key, value := range want {
			if got := node.Labels[schema.ResourcePrefix+key]; got != value {
				return fmt.Errorf("%s is %q, not %q", key, got, value)
			}
		}
		return nil
	})
}

// waitEvent waits for an Event about the object that has all the texts.
func (e pluginEnv) waitEvent(object, reason string, texts ...string) {
	e.T.Helper()
	e.Eventually(fmt.Sprintf("Event %s about %s with %q", reason, object, texts), func(ctx context.Context) error {
		var events corev1.EventList
		err := e.Client.List(ctx, &events, client.MatchingFields{"involvedObject.name": object, "reason": reason})
		if err != nil {
			return err
		}
		var messages []string
		for _, event := range events.Items {
			if !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(event.Message, text) }) {
				return nil
			}
			messages = append(messages, event.Message)
		}
		return fmt.Errorf("there are only %q", messages)
	})
}

func (e pluginEnv) agent() lab.Container {
	e.T.Helper()
	agent, err := e.node.Agent(e.T.Context(), lab.DevicePlugin)
	e.Must(err)
	return agent
}

// runDocumented runs the shell block of a page in docs that starts with the
// given comment.
func (e pluginEnv) runDocumented(page, comment string, variables ...string) string {
	e.T.Helper()
	blocks := manual.Read(e.t, e.Repo("docs", page)).Blocks
	i := slices.IndexFunc(blocks, func(b manual.Block) bool { return strings.HasPrefix(b.Text, comment) })
	if i < 0 {
		e.T.Fatalf("%s has no block that starts with %q", page, comment)
	}
	cmd := e.Command(e.T.Context(), "sh", "-euc", blocks[i].Text)
	cmd.Env = append(cmd.Env, variables...)
	output, err := cmd.CombinedOutput()
	if err != nil {
		e.T.Fatalf("%s: %v\n%s", blocks[i].Text, err, output)
	}
	return string(output)
}
