package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/publish"
	"github.com/gpupack/gpupack/internal/schema"
)

// These are where a node's agents remember its GPUs, their faults and their links.
const (
	healthRecord = "/var/lib/kubelet/gpupack/health.json"
	linkRecord   = "/var/lib/kubelet/gpupack/links.json"
)

// ReplaceMachine gives an idle node new hardware and erases its history: the agents restart, and
// remember no fault and no missing GPU. It waits as [Node.WaitOffered] does.
func (n *Node) ReplaceMachine(ctx context.Context, text string) error {
	if err := n.WaitAgents(ctx); err != nil {
		return err
	}
	if current, err := n.Machine(); err != nil {
		return err
	} else if n.edited.Load() || strings.TrimSpace(current) != strings.TrimSpace(text) {
		if err := n.swapHardware(ctx, text); err != nil {
			return err
		}
	}
	return n.WaitOffered(ctx)
}

func (n *Node) swapHardware(ctx context.Context, text string) error {
	containers, err := n.Containers(ctx)
	if err != nil {
		return err
	}
	signalAgents := func(signal string) {
		for _, c := range containers {
			if c.Program == DevicePlugin || c.Program == DRADriver {
				_ = n.Signal(ctx, c, signal) // One that has ended meanwhile needs none.
			}
		}
	}
	// The agents are frozen first, so that they cannot rewrite the files that are removed here.
	signalAgents("STOP")
	defer signalAgents("KILL")
	defer n.edited.Store(false)
	return errors.Join(n.SetMachine(withNewBootID(text)), n.ForgetGPUs(ctx))
}

// ForgetGPUs erases what the agents remember of the node's GPUs. They must be gone or frozen.
func (n *Node) ForgetGPUs(ctx context.Context) error {
	return errors.Join(
		os.RemoveAll(n.DiskPath(healthRecord)),
		os.RemoveAll(n.DiskPath(linkRecord)),
		client.IgnoreNotFound(n.lab.Client.Delete(ctx, &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: n.Name}})),
		n.lab.Client.DeleteAllOf(ctx, &resourcev1.ResourceSlice{}, n.ownSlices()),
	)
}

func (n *Node) ownSlices() client.MatchingFields {
	return client.MatchingFields{
		resourcev1.ResourceSliceSelectorNodeName: n.Name,
		resourcev1.ResourceSliceSelectorDriver:   schema.DriverName,
	}
}

// agents lists the node agents that the release installs.
func (l *Lab) agents(ctx context.Context) ([]string, error) {
	var daemonSets appsv1.DaemonSetList
	if err := l.Client.List(ctx, &daemonSets, client.InNamespace(SystemNamespace)); err != nil {
		return nil, err
	}
	return slices.DeleteFunc([]string{DevicePlugin, DRADriver}, func(program string) bool {
		return !slices.ContainsFunc(daemonSets.Items, func(d appsv1.DaemonSet) bool {
			return strings.HasSuffix(d.Name, program)
		})
	}), nil
}

// WaitAgents waits until the release's agents run on the node.
func (n *Node) WaitAgents(ctx context.Context) error {
	agents, err := n.lab.agents(ctx)
	for _, program := range agents {
		if _, err := n.Agent(ctx, program); err != nil {
			return err
		}
	}
	return err
}

// WaitOffered waits until the agent that the node's label names is ready, and a
// scheduler can see all that it offers. If the release does not install that
// agent, there is nothing to wait for.
func (n *Node) WaitOffered(ctx context.Context) error {
	agents, err := n.lab.agents(ctx)
	if err != nil {
		return err
	}
	return Poll(ctx, n.Name+" to offer its GPUs", func(ctx context.Context) error {
		var node corev1.Node
		if err := n.lab.Client.Get(ctx, client.ObjectKey{Name: n.Name}, &node); err != nil {
			return err
		}
		mode, agent := v1alpha1.ModeDevicePlugin, DevicePlugin
		if node.Labels[schema.LabelMode] == string(v1alpha1.ModeDRA) {
			mode, agent = v1alpha1.ModeDRA, DRADriver
		}
		if !slices.Contains(agents, agent) {
			return nil
		}
		return n.offered(ctx, &node, mode)
	})
}

func (n *Node) offered(ctx context.Context, node *corev1.Node, mode v1alpha1.Mode) error {
	gpuNode, err := n.GPUNode(ctx)
	if err != nil {
		return err
	}
	status := &gpuNode.Status
	if status.Mode != mode || !meta.IsStatusConditionTrue(status.Conditions, v1alpha1.ConditionReady) {
		return fmt.Errorf("GPUNode is in mode %q with conditions %v", status.Mode, status.Conditions)
	}
	if agent := status.Agent; agent != nil {
		var pod corev1.Pod
		err := n.lab.Client.Get(ctx, client.ObjectKey{Namespace: agent.Namespace, Name: agent.Pod}, &pod)
		if err != nil {
			return err
		}
		if !schema.AgentRuns(agent, &pod) {
			return fmt.Errorf("GPUNode was written by %+v, which does not run", *agent)
		}
	}
	if err := allocatableMatches(status, node.Status.Allocatable); err != nil || mode != v1alpha1.ModeDRA {
		return err
	}
	published, err := n.Slices(ctx)
	if err != nil {
		return err
	}
	if len(published) == 0 || int64(len(published)) != published[0].Spec.Pool.ResourceSliceCount {
		return fmt.Errorf("only %d ResourceSlices are published", len(published))
	}
	return nil
}

func allocatableMatches(status *v1alpha1.GPUNodeStatus, allocatable corev1.ResourceList) error {
	offered, reported := map[string]int64{}, map[string]int64{}
	count := func(device v1alpha1.DeviceStatus) {
		if device.Resource != "" && device.Fault == nil {
			offered[device.Resource] += int64(max(1, device.Replicas))
		}
	}
	for _, gpu := range status.GPUs {
		count(gpu.DeviceStatus)
		for _, instance := range gpu.MIGDevices {
			count(instance.DeviceStatus)
		}
	}
	for name, quantity := range allocatable {
		if strings.HasPrefix(string(name), schema.ResourcePrefix) && !quantity.IsZero() {
			reported[string(name)] = quantity.Value()
		}
	}
	if !maps.Equal(offered, reported) {
		return fmt.Errorf("the agent offers %v but the kubelet reports %v", offered, reported)
	}
	return nil
}

// WaitReady waits until gpupack runs and every node offers its GPUs.
func (l *Lab) WaitReady(ctx context.Context) error {
	if err := l.eachNode(ctx, (*Node).waitKubelet); err != nil {
		return err
	}
	if err := l.eachNode(ctx, (*Node).WaitOffered); err != nil {
		return err
	}
	return l.WaitRollout(ctx, SystemNamespace)
}

// GPUNode returns the node's GPUNode as it is now.
func (n *Node) GPUNode(ctx context.Context) (*v1alpha1.GPUNode, error) {
	gpuNode := &v1alpha1.GPUNode{}
	return gpuNode, n.lab.Client.Get(ctx, client.ObjectKey{Name: n.Name}, gpuNode)
}

// Slices returns the node's ResourceSlices of the GPU driver.
func (n *Node) Slices(ctx context.Context) ([]resourcev1.ResourceSlice, error) {
	var list resourcev1.ResourceSliceList
	err := n.lab.Client.List(ctx, &list, n.ownSlices())
	return list.Items, err
}

// SetLabel sets a label of the Node. An empty value removes it.
func (n *Node) SetLabel(ctx context.Context, key, value string) error {
	labels := map[string]*string{key: nil}
	if value != "" {
		labels[key] = &value
	}
	patch, err := json.Marshal(map[string]map[string]map[string]*string{"metadata": {"labels": labels}})
	if err != nil {
		return err
	}
	_, err = n.lab.Kube.CoreV1().Nodes().Patch(ctx, n.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	return err
}

// Update changes the Node, trying again if another writer came first.
func (n *Node) Update(ctx context.Context, change func(*corev1.Node)) error {
	return retry.RetryOnConflict(retry.DefaultBackoff, func() error {
		node := &corev1.Node{}
		if err := n.lab.Client.Get(ctx, client.ObjectKey{Name: n.Name}, node); err != nil {
			return err
		}
		change(node)
		return n.lab.Client.Update(ctx, node)
	})
}

// lease points a namespace's pods at the node, and notes its labels for restore.
func (n *Node) lease(ctx context.Context, namespace string) error {
	return n.Update(ctx, func(node *corev1.Node) {
		delete(node.Labels, labelLease)
		n.labelsBefore = maps.Clone(node.Labels)
		for _, key := range publish.AppliedLabels(node) {
			delete(n.labelsBefore, key)
		}
		node.Labels[labelLease] = namespace
	})
}

// restore undoes what a test did to the node's API objects. It leaves the agents' labels to them:
// the lab would become an owner of one that it wrote back, and no agent could remove it again.
func (n *Node) restore(ctx context.Context) error {
	if n.labelsBefore == nil {
		return nil
	}
	gpuNode := &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: n.Name}}
	return errors.Join(
		n.Update(ctx, func(node *corev1.Node) {
			labels := maps.Clone(n.labelsBefore)
			for _, key := range publish.AppliedLabels(node) {
				labels[key] = node.Labels[key]
			}
			node.Labels = labels
			node.Spec.Unschedulable = false
			node.Spec.Taints = slices.DeleteFunc(node.Spec.Taints, func(taint corev1.Taint) bool {
				return !strings.HasPrefix(taint.Key, "node.kubernetes.io/")
			})
		}),
		client.IgnoreNotFound(n.lab.Client.Patch(ctx, gpuNode,
			client.RawPatch(types.MergePatchType, []byte(`{"spec":null}`)))),
	)
}

// WaitGPUNode waits until a node's GPUNode meets a condition.
func (e *Env) WaitGPUNode(n *Node, what string, condition func(*v1alpha1.GPUNode) bool) *v1alpha1.GPUNode {
	e.T.Helper()
	var gpuNode *v1alpha1.GPUNode
	e.Eventually(fmt.Sprintf("GPUNode %s: %s", n.Name, what), func(ctx context.Context) (err error) {
		gpuNode, err = n.GPUNode(ctx)
		if err != nil || condition(gpuNode) {
			return err
		}
		return fmt.Errorf("it has %+v and conditions %v", gpuNode.Status.Summary, gpuNode.Status.Conditions)
	})
	return gpuNode
}

// WaitAllocatable waits until a node's kubelet reports that much of a resource.
func (e *Env) WaitAllocatable(n *Node, name corev1.ResourceName, want int) {
	e.T.Helper()
	e.Eventually(fmt.Sprintf("%d of %s on %s", want, name, n.Name), func(ctx context.Context) error {
		var node corev1.Node
		if err := e.Client.Get(ctx, client.ObjectKey{Name: n.Name}, &node); err != nil {
			return err
		}
		if got := node.Status.Allocatable[name]; got.Value() != int64(want) {
			return fmt.Errorf("it has %d", got.Value())
		}
		return nil
	})
}
