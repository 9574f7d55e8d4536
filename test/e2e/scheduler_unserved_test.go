package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	noAgent     = "no agent serving their GPUs"
	fewHealthy  = "too few healthy GPUs"
	agentSuffix = "-agent"
)

func wantRefusedBecause(e *lab.Env, pod, want string) {
	e.T.Helper()
	if reason := e.WaitUnschedulable(pod); !strings.Contains(reason, want) {
		e.T.Fatalf("pod %s is pending because %q, want %q", pod, reason, want)
	}
}

func waitUnserved(e *lab.Env, node *lab.Node) {
	e.T.Helper()
	e.WaitGPUNode(node, "not Ready", func(n *v1alpha1.GPUNode) bool {
		return meta.IsStatusConditionFalse(n.Status.Conditions, v1alpha1.ConditionReady)
	})
}

// The first node's kubelet says all along that it has four GPUs, and packing prefers it.
func TestLateKubeletReportFailsNoPod(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 2, Machine: "model: H100-80GB\ncount: 4\n"})
	late, other := pluginEnv{nodeEnv{e, e.Plugin[0]}, t}, e.Plugin[1]
	wantPlaced(e, e.Run("first", lab.Packed, lab.GPUs(1), lab.OnNode(late.node)), late.node, 0)
	e.FreezeNodeStatus(late.node)

	late.setSpec(fmt.Sprintf(`{"gpus": [{"uuid": %q, "cordoned": true}]}`, late.gpus()[3].UUID))
	late.waitFaults("", "", "", "Cordoned")
	e.Create(lab.NewPod("three", lab.Packed, lab.GPUs(3), lab.OnNode(late.node)))
	wantRefusedBecause(e, "three", fewHealthy)
	late.setSpec(`{"gpus": null}`)
	e.WaitRunning("three")
	e.DeletePods("three")

	for _, outage := range []struct {
		name       string
		begin, end func()
	}{
		{"released", func() { late.setSpec(`{"releaseDriver": true}`) },
			func() { late.setSpec(`{"releaseDriver": false}`) }},
		{
			"removed",
			func() { e.Must(late.node.SetLabel(t.Context(), lab.LabelSimulated, "")) },
			func() { e.Must(late.node.SetLabel(t.Context(), lab.LabelSimulated, "true")) },
		},
	} {
		outage.begin()
		waitUnserved(e, late.node)
		e.Create(lab.NewPod(outage.name, lab.Packed, lab.GPUs(1)),
			lab.NewPod(outage.name+"-pinned", lab.Packed, lab.GPUs(1), lab.OnNode(late.node)))
		wantBound(e, outage.name, other)
		wantRefusedBecause(e, outage.name+"-pinned", noAgent)
		e.WaitRunning(outage.name)
		e.DeletePods(outage.name)
		outage.end()
		e.WaitRunning(outage.name + "-pinned")
	}
}

// The kubelet keeps the slices of a driver that has gone for half a minute.
func TestNodeWithoutItsDRADriverGetsNoPod(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: H100-80GB\ncount: 1\n")
	e.Must(e.node.SetLabel(t.Context(), lab.LabelSimulated, ""))
	waitUnserved(e.Env, e.node)
	e.submit("worker", draGPU(), lab.Packed)
	wantRefusedBecause(e.Env, "worker", noAgent)
	e.Must(e.node.SetLabel(t.Context(), lab.LabelSimulated, "true"))
	e.WaitRunning("worker")
}

// addAgent gives a node's GPUNode a running agent.
func (c apiNodes) addAgent(node string) {
	c.t.Helper()
	c.Create(lab.NewPod(node+agentSuffix, objects.BoundTo(node)))
	c.runAgent(node, "containerd://1")
	c.patchGPUNode(node, fmt.Sprintf(`[{"op": "add", "path": "/status/agent", `+
		`"value": {"namespace": %q, "pod": %q, "containerID": "containerd://1"}}]`, apicluster.Namespace, node+agentSuffix))
}

func (c apiNodes) runAgent(node, containerID string) {
	c.t.Helper()
	c.patchStatus(lab.NewPod(node+agentSuffix),
		fmt.Sprintf(`{"containerStatuses": [{"name": %q, "containerID": %q, "state": {"running": {}}}]}`,
			lab.MainContainer, containerID))
}

func (c apiNodes) patchStatus(object client.Object, status string) {
	c.t.Helper()
	if _, isPod := object.(*corev1.Pod); isPod {
		object.SetNamespace(apicluster.Namespace)
	}
	c.Must(c.Client.Status().Patch(c.t.Context(), object,
		client.RawPatch(types.MergePatchType, []byte(`{"status": `+status+`}`))))
}

func on(node string) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node} }
}

// Each GPUNode says that it serves, and Kubernetes offers all of the node's GPUs.
func (c apiNodes) unservedNodes() {
	c.addPluginNodes(objects.Pairs, "restarted", "to-dra", "uninstalled")
	c.addDRANodes(objects.Pairs, "to-plugin")
	for _, node := range []string{"restarted", "to-dra", "uninstalled", "to-plugin"} {
		c.addAgent(node)
	}
	c.runAgent("restarted", "containerd://2")
	c.patch(objects.Node("to-dra", 0), fmt.Sprintf(`{"metadata": {"labels": {%q: "dra"}}}`, schema.LabelMode))
	c.patch(objects.Node("to-plugin", 0),
		fmt.Sprintf(`{"metadata": {"labels": {%q: "device-plugin"}}}`, schema.LabelMode))
	c.remove("uninstalled" + agentSuffix)
	c.Create(objects.Claim("to-plugin", objects.GPUs(1)))
	c.Run(apicluster.Scheduler{})

	for _, node := range []string{"restarted", "to-dra", "uninstalled"} {
		c.wantPending(noAgent, node, lab.GPUs(1), on(node))
		c.want(node, node+"-cpu", on(node))
	}
	c.wantPending(noAgent, "to-plugin", lab.Claim("to-plugin"))

	c.patchGPUNode("restarted", `[{"op": "replace", "path": "/status/agent/containerID", "value": "containerd://2"}]`)
	// Without the label, a node is in the mode that its GPUNode says.
	for _, node := range []string{"to-dra", "to-plugin"} {
		c.patch(objects.Node(node, 0), fmt.Sprintf(`{"metadata": {"labels": {%q: null}}}`, schema.LabelMode))
	}
	// The kubelet still offers the GPUs long after our agent has gone, so another plugin serves them.
	c.patchStatus(objects.Node("uninstalled", 0),
		fmt.Sprintf(`{"conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": %q}]}`,
			time.Now().Add(time.Hour).Format(time.RFC3339)))
	for _, pod := range []string{"restarted", "to-dra", "uninstalled", "to-plugin"} {
		c.WaitBound(pod)
	}
}

// The kubelet of "numa" fails the Job's pod, as its Topology Manager would.
func (c apiNodes) rejectingNode() {
	c.Create(objects.Node("numa", 4), objects.Node("roomy", 8))
	job := objects.Job(lab.NewPod("rejected"), 2)
	c.Create(job)
	c.Run(apicluster.Scheduler{})
	c.want("numa", "rejected-1", lab.GPUs(2), objects.OwnedBy(job))
	c.patchStatus(lab.NewPod("rejected-1"), `{"phase": "Failed", "reason": "TopologyAffinityError"}`)
	c.want("numa", "of-another-workload", lab.GPUs(1))
	c.want("roomy", "rejected-2", lab.GPUs(1), objects.OwnedBy(job))
	c.want("numa", "rejected-3", lab.GPUs(1), objects.OwnedBy(job), on("numa"))
}

func (c apiNodes) claimOnWithdrawnGPU() {
	slice := objects.Slices("withdrawn", objects.Machine(c.t, objects.Pairs), false)[0]
	slice.Spec.Devices[0].Taints = []resourceapi.DeviceTaint{
		{Key: schema.TaintLost, Effect: resourceapi.DeviceTaintEffectNoSchedule},
	}
	claim := objects.Claim("withdrawn", objects.GPUs(1))
	holder := lab.NewPod("holder", lab.Claim("withdrawn"), objects.BoundTo("withdrawn"))
	c.Create(objects.Node("withdrawn", 0), slice, claim, holder)
	objects.Allocate(claim, holder, "gpu-0", "80Gi")
	c.Must(c.Client.Status().Update(c.t.Context(), claim))
	// Where the cluster has no device taints, a sick GPU is left out of the slices.
	unlisted := objects.Claim("unlisted", objects.GPUs(1))
	user := lab.NewPod("user", lab.Claim("unlisted"), objects.BoundTo("withdrawn"))
	c.Create(unlisted, user)
	objects.Allocate(unlisted, user, "gpu-9", "80Gi")
	c.Must(c.Client.Status().Update(c.t.Context(), unlisted))
	c.Run(apicluster.Scheduler{})
	c.wantPending("GPU that is withdrawn", "replacement", lab.Claim("withdrawn"))
	c.wantPending("GPU that is withdrawn", "next-user", lab.Claim("unlisted"))

	c.remove("holder")
	claim.Status = resourceapi.ResourceClaimStatus{}
	c.Must(c.Client.Status().Update(c.t.Context(), claim))
	c.WaitBound("replacement")
	c.wantDevices("withdrawn", "withdrawn/gpu-1")

	// No kubelet starts the pod, so its eviction looks like that of an overbooked one.
	eviction := &policyv1.Eviction{ObjectMeta: metav1.ObjectMeta{Namespace: apicluster.Namespace, Name: "replacement"}}
	c.Must(c.Kube.CoreV1().Pods(apicluster.Namespace).EvictV1(c.t.Context(), eviction))
	c.wantPending("another of its pods could not start", "third", lab.Claim("withdrawn"))
	c.remove("replacement")
	claim = &resourceapi.ResourceClaim{
		ObjectMeta: metav1.ObjectMeta{Namespace: apicluster.Namespace, Name: "withdrawn"},
	}
	c.patchStatus(claim, `{"reservedFor": null}`)
	c.WaitBound("third")
}

// If "single" reached the kubelet first, it could take a GPU of the pair.
func (c apiNodes) admissionOrder() {
	c.addPluginNodes(objects.Pairs, "node")
	c.addAgent("node")
	c.Run(apicluster.Scheduler{})
	c.want("node", "pair", lab.GPUs(2), needsNVLink)

	// The scheduler nominates a pod's node when it has to wait before binding.
	c.Create(lab.NewPod("single", lab.Packed, lab.GPUs(1)))
	c.Must(lab.Poll(c.t.Context(), "the pod to wait", func(ctx context.Context) error {
		pod, err := c.Kube.CoreV1().Pods(apicluster.Namespace).Get(ctx, "single", metav1.GetOptions{})
		switch {
		case err != nil:
			return err
		case pod.Spec.NodeName != "":
			return lab.Abort(errors.New("it was bound before the pair had been admitted"))
		case pod.Status.NominatedNodeName == "":
			return errors.New("it has not been placed")
		}
		return nil
	}))
	c.patchStatus(lab.NewPod("pair"), fmt.Sprintf(`{"startTime": %q}`, time.Now().Format(time.RFC3339)))
	c.WaitBound("single")
}
