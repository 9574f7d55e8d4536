package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestRecoveryOnAPluginNode(t *testing.T) {
	t.Parallel()
	plugin := newPluginEnv(t, manyT4s)
	e, ctx := recoveryEnv{plugin.nodeEnv}, t.Context()
	for _, app := range []string{"victim", "neighbour", "cordoned", "silent"} {
		e.deploy(app, lab.GPUs(1))
	}
	e.submitExampleJob("job")
	victim, job := e.running("victim"), e.running("job")
	neighbour, cordoned, silent := e.running("neighbour"), e.running("cordoned"), e.running("silent")

	// These faults come first, so their pods' turn is over when the victim's has come.
	hung := fmt.Sprintf("{index: %d, hung: true}", silent.GPUs[0])
	plugin.setSpec(`{"gpus": [{"cordoned": true, "uuid": "` + plugin.gpus()[cordoned.GPUs[0]].UUID + `"}]}`)
	plugin.setMachine(manyT4s + "gpus: [" + hung + "]\n")
	e.WaitGPUNode(e.node, "two faults", func(n *v1alpha1.GPUNode) bool {
		return n.Status.GPUs[cordoned.GPUs[0]].Fault != nil && n.Status.GPUs[silent.GPUs[0]].Fault != nil
	})
	e.waitGPUFailed(corev1.ConditionFalse, "")

	plugin.setMachine(manyT4s + fmt.Sprintf("gpus: [%s, {index: %d, xids: [79]}, {index: %d, lost: true}]\n",
		hung, victim.GPUs[0], job.GPUs[0]))
	e.wantReplaced("victim", victim.Pod, "XID 79", victim.GPUs[0])
	e.wantReplaced("job", job.Pod, "Lost", job.GPUs[0])
	e.wantKept(neighbour, cordoned, silent)
	e.waitGPUFailed(corev1.ConditionTrue, fmt.Sprintf("GPU %d (XID 79)", victim.GPUs[0]))
	listed := plugin.runDocumented("recovery.md", "# What was evicted")
	if lacking(listed, victim.Pod, e.node.Name) != nil {
		t.Errorf("the documented commands print:\n%s\nwant %s and its node", listed, victim.Pod)
	}

	plugin.setMachine(manyT4s)
	e.waitGPUFailed(corev1.ConditionFalse, "")
	// A scheduler that still runs puts the condition back.
	output := plugin.runDocumented("recovery.md", "# Remove the condition", "NODE="+e.node.Name)
	if strings.Contains(output, "no change") {
		t.Errorf("the documented command says %q", output)
	}
	e.waitGPUFailed(corev1.ConditionFalse, "")

	// A frozen agent cannot say that it is being stopped.
	agent := plugin.agent()
	e.Must(e.node.Signal(ctx, agent, "STOP"))
	e.Must(e.Kube.CoreV1().Pods(agent.Namespace).Delete(ctx, agent.Pod, metav1.DeleteOptions{}))
	e.WaitGPUNode(e.node, "the agent's absence", func(n *v1alpha1.GPUNode) bool {
		ready := meta.FindStatusCondition(n.Status.Conditions, v1alpha1.ConditionReady)
		return ready.Status == metav1.ConditionFalse &&
			ready.Reason == v1alpha1.ReasonAgentNotRunning && n.Status.Summary.Free == 0
	})
	e.Must(e.node.Signal(ctx, agent, "KILL"))
	plugin.waitState("Serving", "")
	e.wantKept(neighbour, cordoned, silent)
}

func TestRecoveryOnADRANode(t *testing.T) {
	t.Parallel()
	const machine = "model: T4\ncount: 25\ngpus: [{index: 24, model: A30, mig: [2g.12gb]%s]\n"
	dra := newDRAEnv(t, fmt.Sprintf(machine, "}"))
	e := recoveryEnv(dra)
	e.createClaimTemplate("share", objects.Share("1Gi"))
	e.createClaimTemplate("whole", objects.GPUs(1))
	e.createClaimTemplate("slice", objects.MIG("2g.12gb"))
	tolerant := objects.Share("1Gi")
	tolerant.Tolerations = []resourceapi.DeviceToleration{
		{Key: schema.TaintXID, Operator: resourceapi.DeviceTolerationOpExists},
	}
	e.createClaimTemplate("tolerant", tolerant)
	budget := &policyv1.PodDisruptionBudget{
		ObjectMeta: metav1.ObjectMeta{Name: "budget"},
		Spec: policyv1.PodDisruptionBudgetSpec{
			Selector: selecting("budgeted"), MinAvailable: new(intstr.FromInt32(1)),
		},
	}
	e.Create(budget)

	// The shares are packed onto one GPU.
	bare := e.Run("bare", lab.Packed, lab.ClaimTemplate("share"))
	dead := bare.GPUs[0]
	e.deploy("victim", lab.ClaimTemplate("share"))
	e.deploy("budgeted", lab.ClaimTemplate("share"))
	e.deploy("opted-out", lab.ClaimTemplate("share"), lab.Annotated(schema.AnnotationDoNotEvict, "true"))
	e.deploy("tolerant", lab.ClaimTemplate("tolerant"))
	e.deploy("neighbour", lab.ClaimTemplate("whole"))
	e.deploy("sliced", lab.ClaimTemplate("slice"))
	// The kubelet prepares a pod's claims only once it has mounted its volumes.
	e.submitExampleJob("pending-job", func(pod *corev1.Pod) {
		source := &corev1.ConfigMapVolumeSource{LocalObjectReference: corev1.LocalObjectReference{Name: "late"}}
		pod.Spec.Volumes = []corev1.Volume{{Name: "late", VolumeSource: corev1.VolumeSource{ConfigMap: source}}}
		pod.Spec.Containers[0].VolumeMounts = []corev1.VolumeMount{{Name: "late", MountPath: "/late"}}
	})
	victim := e.running("victim")
	budgeted := e.running("budgeted")
	optedOut := e.running("opted-out")
	tolerating := e.running("tolerant")
	for _, c := range []lab.Container{victim, budgeted, optedOut, tolerating} {
		e.wantGPUs(c, dead)
	}
	neighbour, sliced := e.running("neighbour"), e.running("sliced")

	pending := e.podOf("pending-job", func(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" })
	cordoned := e.cordonGPUOf(dra.claim(e.Pod(pending).Status.ExtendedResourceClaimStatus.ResourceClaimName))
	e.Create(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "late"}})
	loser := e.allocateTwice("loser", "whole", fmt.Sprint("gpu-", neighbour.GPUs[0]))
	e.Must(e.node.SetMachine(fmt.Sprintf(machine, fmt.Sprintf(", removed: true}, {index: %d, xids: [79]}", dead))))

	// This is what a failed binding leaves, if the pod is then deleted.
	abandoned := objects.Claim("abandoned", objects.GPUs(1))
	abandoned.Finalizers = []string{resourceapi.Finalizer}
	e.Create(abandoned)
	objects.Allocate(abandoned, lab.NewPod("gone", objects.BoundTo(e.node.Name)), "gpu-23", "")
	abandoned.Status.ReservedFor = nil
	e.Must(e.Client.Status().Update(t.Context(), abandoned))

	e.wantEvent(bare.Pod, "GPUPodNotEvicted", "no controller")
	e.wantEvent(optedOut.Pod, "GPUPodNotEvicted", schema.AnnotationDoNotEvict)
	e.wantEvent(budgeted.Pod, "GPUPodNotEvicted", "disruption budget")
	e.wantKept(budgeted)
	e.Must(e.Client.Patch(t.Context(), budget,
		client.RawPatch(types.MergePatchType, []byte(`{"spec": {"minAvailable": 0}}`))))
	e.waitGPUFailed(corev1.ConditionTrue, fmt.Sprintf("GPU %d (XID 79)", dead))

	e.wantReplaced("victim", victim.Pod, "XID 79", dead)
	e.wantReplaced("budgeted", budgeted.Pod, "XID 79", dead)
	e.wantEvent(sliced.Pod, "GPUPodEvicted", "Missing")
	e.wantReplaced("loser", loser, "other pods", neighbour.GPUs[0])
	e.wantReplaced("pending-job", pending, "withdrawn", cordoned)
	e.Eventually("the abandoned claim to be deallocated", func(context.Context) error {
		if claim := dra.claim("abandoned"); claim.Status.Allocation != nil || len(claim.Finalizers) > 0 {
			return fmt.Errorf("it has %v and %v", claim.Status.Allocation, claim.Finalizers)
		}
		return nil
	})
	e.wantKept(bare, optedOut, tolerating, neighbour)
}

// cordonGPUOf waits until the GPU of a claim is cordoned, and returns its index.
func (e recoveryEnv) cordonGPUOf(claim *resourceapi.ResourceClaim) int {
	e.T.Helper()
	var index int
	_, err := fmt.Sscanf(claim.Status.Allocation.Devices.Results[0].Device, "gpu-%d", &index)
	e.Must(err)
	gpuNode, err := e.node.GPUNode(e.T.Context())
	e.Must(err)
	patch := fmt.Appendf(nil, `{"spec": {"gpus": [{"cordoned": true, "uuid": %q}]}}`, gpuNode.Status.GPUs[index].UUID)
	e.Must(e.Client.Patch(e.T.Context(), gpuNode, client.RawPatch(types.MergePatchType, patch)))
	e.WaitGPUNode(e.node, "the cordon", func(n *v1alpha1.GPUNode) bool { return n.Status.GPUs[index].Fault != nil })
	return index
}

// allocateTwice does what a second scheduler would: it gives a ReplicaSet's first
// pod a device that is taken. Later pods are gpupack's to place.
func (e recoveryEnv) allocateTwice(app, template, device string) string {
	e.T.Helper()
	ctx := e.T.Context()
	set := &appsv1.ReplicaSet{ObjectMeta: metav1.ObjectMeta{Name: app}, Spec: appsv1.ReplicaSetSpec{
		Selector: selecting(app),
		Template: templateOfApp(app, lab.ClaimTemplate(template), func(pod *corev1.Pod) {
			pod.Spec.SchedulerName = "nobody"
		}),
	}}
	e.Create(set)
	pod := e.Pod(e.podOf(app, func(pod *corev1.Pod) bool { return len(pod.Status.ResourceClaimStatuses) > 0 }))
	e.Must(e.Client.Patch(ctx, set, client.RawPatch(types.MergePatchType,
		[]byte(`{"spec": {"template": {"spec": {"schedulerName": "gpupack"}}}}`))))

	claim := draEnv(e).claim(*pod.Status.ResourceClaimStatuses[0].ResourceClaimName)
	pod.Spec.NodeName = e.node.Name
	objects.Allocate(claim, pod, device, "")
	e.Must(e.Client.Status().Update(ctx, claim))
	binding := &corev1.Binding{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name}, Target: corev1.ObjectReference{Kind: "Node", Name: e.node.Name},
	}
	e.Must(e.Kube.CoreV1().Pods(e.Namespace).Bind(ctx, binding, metav1.CreateOptions{}))
	return pod.Name
}
