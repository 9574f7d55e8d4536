package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
)

// ownPlugin is a copy of the release's DaemonSet that serves one node, so that it
// can be rolled while other tests run.
type ownPlugin struct {
	pluginEnv
	key client.ObjectKey
}

func (e pluginEnv) ownPlugin() ownPlugin {
	e.T.Helper()
	ctx := e.T.Context()
	var released appsv1.DaemonSet
	e.Must(e.Client.Get(ctx,
		client.ObjectKey{Namespace: lab.SystemNamespace, Name: lab.Release + "-" + lab.DevicePlugin}, &released))
	set := &appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{Namespace: lab.SystemNamespace, Name: e.Namespace}, Spec: released.Spec,
	}
	set.Spec.Selector = &metav1.LabelSelector{MatchLabels: map[string]string{"test": e.Namespace}}
	set.Spec.Template.Labels = set.Spec.Selector.MatchLabels
	set.Spec.Template.Spec.NodeSelector = map[string]string{corev1.LabelHostname: e.node.Name}
	e.Must(e.node.SetLabel(ctx, lab.LabelSimulated, ""))
	e.waitOffers(schema.ResourceGPU, 0)
	e.Create(set)
	p := ownPlugin{e, client.ObjectKeyFromObject(set)}
	p.waitRolledOut()
	e.Must(e.node.WaitOffered(ctx))
	return p
}

// roll starts a rollout to pods with one more flag, which outranks the earlier ones.
func (p ownPlugin) roll(flag string) {
	p.T.Helper()
	p.Must(retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		var set appsv1.DaemonSet
		if err := p.Client.Get(p.T.Context(), p.key, &set); err != nil {
			return err
		}
		container := &set.Spec.Template.Spec.Containers[0]
		container.Args = append(container.Args, flag)
		return p.Client.Update(p.T.Context(), &set)
	}))
}

// waitRolledOut waits until the node's only plugin is a ready one of the latest version.
func (p ownPlugin) waitRolledOut() {
	p.T.Helper()
	p.Eventually("the rollout", func(ctx context.Context) error {
		var set appsv1.DaemonSet
		containers, err := p.node.Containers(ctx)
		if err := errors.Join(err, p.Client.Get(ctx, p.key, &set)); err != nil {
			return err
		}
		plugins := slices.DeleteFunc(containers, func(c lab.Container) bool { return c.Program != lab.DevicePlugin })
		s := set.Status
		if s.ObservedGeneration < set.Generation ||
			s.UpdatedNumberScheduled != 1 || s.NumberAvailable != 1 || len(plugins) != 1 {
			return fmt.Errorf("%d plugins run, and the status is %+v", len(plugins), s)
		}
		return nil
	})
}

// streamPods sends one GPU pod after another through each scheduler, and fails the
// test if one fails.
func (e pluginEnv) streamPods() (stop func()) {
	var streams sync.WaitGroup
	running, cancel := context.WithCancel(e.T.Context())
	for stream, send := range map[string]func(name string) error{
		"stock":    func(name string) error { return e.runToEnd(name, corev1.DefaultSchedulerName) },
		"packed":   func(name string) error { return e.runToEnd(name, schema.SchedulerName) },
		"admitted": e.admitOnly,
	} {
		streams.Go(func() {
			count := 0
			for ; running.Err() == nil; count++ {
				if err := send(fmt.Sprintf("%s-%d", stream, count)); err != nil {
					e.T.Errorf("%v", err)
					return
				}
			}
			e.T.Logf("The stream %q had %d pods", stream, count)
		})
	}
	return sync.OnceFunc(func() { cancel(); streams.Wait() })
}

func (e pluginEnv) runToEnd(name, scheduler string) error {
	pod := lab.NewPod(name, lab.GPUs(1))
	pod.Spec.SchedulerName = scheduler
	pod.Spec.RestartPolicy = corev1.RestartPolicyNever
	pod.Spec.Containers[0].Args = []string{"exit"}
	return e.createAndWait(pod, "succeed", func() bool { return pod.Status.Phase == corev1.PodSucceeded })
}

// admitOnly is quick enough to hit a short gap: its pod lacks a volume, and never starts.
func (e pluginEnv) admitOnly(name string) error {
	pod := lab.NewPod(name, lab.GPUs(1), needsConfigMap("absent"))
	err := e.createAndWait(pod, "be admitted", func() bool { return admitted(pod) })
	return errors.Join(err, e.Client.Delete(e.T.Context(), pod, client.GracePeriodSeconds(0)))
}

func (e pluginEnv) createAndWait(pod *corev1.Pod, what string, done func() bool) error {
	pod.Namespace = e.Namespace
	if err := e.Client.Create(e.T.Context(), pod); err != nil {
		return err
	}
	return lab.Poll(e.T.Context(), "pod "+pod.Name+" to "+what, func(ctx context.Context) error {
		if err := e.Client.Get(ctx, e.Key(pod.Name), pod); err != nil || done() {
			return err
		}
		err := errors.New("it is " + lab.Describe(pod))
		if pod.Status.Phase == corev1.PodFailed {
			return lab.Abort(err)
		}
		return err
	})
}

func TestPluginUpgradeFailsNoPodSkew(t *testing.T) {
	t.Parallel()
	e := newPluginEnv(t, lab.DefaultMachine).ownPlugin()
	holder := e.Run("holder", lab.GPUs(1))
	// The stock scheduler goes on binding whatever becomes of the plugin.
	thaw := e.FreezeNodeStatus(e.node)
	stop := func() {}
	// An older kubelet drops the new plugin for an instant when the old one leaves.
	if e.Minor() >= 37 {
		stop = e.streamPods()
		defer stop()
	}

	t.Log("A good version")
	e.roll("--v=1")
	e.waitRolledOut()
	e.Must(e.runToEnd("after-the-upgrade", corev1.DefaultSchedulerName))
	if t.Failed() {
		return
	}

	t.Log("A broken one")
	serving := e.agent()
	e.roll("--default-config=" + e.Namespace)
	e.waitEvent(e.node.Name, "RolloutBlocked", "InvalidConfig", e.Namespace)
	e.Must(e.runToEnd("beside-a-broken-one", corev1.DefaultSchedulerName))
	stop()
	thaw()
	// The old plugin does not merely answer from its snapshot.
	e.setMachine(lab.DefaultMachine + fmt.Sprintf("gpus: [{index: %d, xids: [79]}]\n", holder.GPUs[0]))
	e.waitOffers(schema.ResourceGPU, 7)
	e.Must(e.node.WaitOffered(t.Context()))
	e.wantUndisturbed(serving)

	t.Log("A mended one")
	e.roll("--default-config=default")
	e.waitRolledOut()
	e.Must(e.node.WaitOffered(t.Context()))
	if fault := e.gpus()[holder.GPUs[0]].Fault; fault == nil || !fault.Fatal {
		t.Errorf("after the upgrade, the dead GPU has the fault %+v", fault)
	}
	e.waitHolder(holder.GPUs[0], "holder")
	e.Must(e.runToEnd("at-last", schema.SchedulerName))
	e.wantUndisturbed(holder)
}
