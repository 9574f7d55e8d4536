package e2e

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"strconv"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
)

func TestPluginNeedsNoRestart(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	const fourT4s = "model: T4\ncount: 4\n"
	e := newRestartablePluginEnv(t, fourT4s)

	e.setMachine(fourT4s + "driver: absent\n")
	e.Must(e.node.RestartAgent(ctx, lab.DevicePlugin))
	agent := e.agent()
	e.waitState("NoDriver", "")
	e.setMachine(fourT4s + "driver: fabric-pending\n")
	e.waitState("Serving", "")
	e.setMachine(fourT4s)
	e.waitOffers(schema.ResourceGPU, 4)
	before := e.Run("late-driver", lab.GPUs(1))

	// A GPU changes state after each mishap, so a stale count cannot pass.
	e.Must(e.node.RestartKubelet(ctx))
	e.setMachine(fourT4s + "gpus: [{index: 3, lost: true}]\n")
	e.waitOffers(schema.ResourceGPU, 3)
	e.Run("new-kubelet", lab.GPUs(1))

	const socket = "/var/lib/kubelet/device-plugins/gpupack-gpu-*.sock"
	_, err := e.node.Exec(ctx, "sh", "-c", "rm "+socket)
	e.Must(err)
	e.Eventually("a new socket", func(ctx context.Context) error {
		_, err := e.node.Exec(ctx, "sh", "-c", "ls "+socket)
		return err
	})
	e.setMachine(fourT4s)
	e.waitOffers(schema.ResourceGPU, 4)
	e.Run("new-socket", lab.GPUs(2))
	e.wantUndisturbed(agent, before)
}

// The kubelet's checkpoint still has the ended pod's GPUs when it starts.
func TestPodWaitsOutAKubeletRestartSkew(t *testing.T) {
	t.Parallel()
	e, ctx := newRestartablePluginEnv(t, lab.DefaultMachine), t.Context()
	e.Run("ended", lab.GPUs(8))
	e.Must(e.node.StopKubelet(ctx))
	e.WaitGPUNode(e.node, "the kubelet's absence", func(n *v1alpha1.GPUNode) bool {
		return meta.IsStatusConditionFalse(n.Status.Conditions, v1alpha1.ConditionReady)
	})
	e.Must(e.Client.Delete(ctx, e.Pod("ended"), client.GracePeriodSeconds(0)))
	e.Create(lab.NewPod("next", lab.Packed, lab.GPUs(1)))
	e.WaitUnschedulable("next")
	e.Must(e.node.StartKubelet(ctx))
	e.WaitRunning("next")
}

func TestPluginAndTheAPIServer(t *testing.T) {
	ctx := t.Context()
	cluster := newEnv(t, lab.Need{Cluster: true})
	e := pluginEnv{nodeEnv{cluster, cluster.Plugin[0]}, t}
	holder := e.Run("holder", lab.GPUs(1), lab.OnNode(e.node))
	e.waitHolder(holder.GPUs[0], "holder")
	e.waitQuiet()

	// A plugin that starts during an outage serves the kubelet, and misses no fault.
	e.Must(e.StopAPIServer(ctx))
	e.Must(e.node.RestartAgent(ctx, lab.DevicePlugin))
	agent := e.agent()
	e.setMachine(lab.DefaultMachine + "gpus: [{index: 7, xids: [79]}]\n")
	e.Eventually("the kubelet to hear of the fault", func(context.Context) error {
		checkpoint, err := os.ReadFile(e.node.DiskPath("/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"))
		_, registered, _ := strings.Cut(string(checkpoint), "RegisteredDevices")
		if healthy := strings.Count(registered, "GPU-"); err == nil && healthy != 7 {
			return fmt.Errorf("it has %d healthy GPUs", healthy)
		}
		return err
	})
	e.Must(e.StartAPIServer(ctx))
	e.waitFaults("", "", "", "", "", "", "", "XID")
	e.wantUndisturbed(agent, holder)

	e.waitLabels(map[string]string{"gpu.count": "8"})
	e.Upgrade("gfd: {enabled: false}")
	e.waitLabels(map[string]string{"gpu.count": "", "gfd.timestamp": ""})
	e.wantUndisturbed(holder)
}

// waitQuiet waits for a stretch in which the agents look at the node several
// times and no agent writes to the API server.
func (e pluginEnv) waitQuiet() {
	e.T.Helper()
	const looks = 6
	var (
		writes map[string]float64
		since  int
	)
	passes := e.countPasses()
	e.Eventually("the agents to stop writing", func(ctx context.Context) error {
		now, err := e.agentWrites(ctx)
		if err != nil {
			return err
		}
		looked := passes()
		if !maps.Equal(now, writes) {
			writes, since = now, looked
		}
		if looked-since < looks {
			return fmt.Errorf("%v looks since the writes came to %v", looked-since, writes)
		}
		return nil
	})
}

// agentWrites counts requests, so that those that change nothing show too.
func (e pluginEnv) agentWrites(ctx context.Context) (map[string]float64, error) {
	requests, err := e.samples(ctx, "/metrics", "apiserver_request_total")
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(requests, func(labels string, _ float64) bool {
		has := func(label string) bool { return strings.Contains(labels, label) }
		ours := has(`resource="gpunodes"`) || has(`resource="resourceslices"`) ||
			has(`resource="nodes"`) && has(`verb="APPLY"`)
		return !ours || has(`verb="GET"`) || has(`verb="LIST"`) || has(`verb="WATCH"`)
	})
	if len(requests) == 0 {
		return nil, lab.Abort(errors.New("the API server's metrics show no write of an agent, ever"))
	}
	var events corev1.EventList
	err = e.Client.List(ctx, &events, client.MatchingFields{"source": "gpupack-device-plugin"})
	for _, event := range events.Items {
		requests["events"] += float64(event.Count)
	}
	return requests, err
}

// samples returns a metric's values by their labels, as those are written.
func (e pluginEnv) samples(ctx context.Context, path, metric string) (map[string]float64, error) {
	text, err := e.Kube.CoreV1().RESTClient().Get().AbsPath(path).DoRaw(ctx)
	values := map[string]float64{}
	for line := range strings.Lines(string(text)) {
		if sample, ok := strings.CutPrefix(strings.TrimSpace(line), metric+"{"); ok && err == nil {
			labels, value, _ := strings.Cut(sample, "} ")
			values["{"+labels+"}"], err = strconv.ParseFloat(value, 64)
		}
	}
	return values, err
}
