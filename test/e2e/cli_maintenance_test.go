package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/manual"
)

// maintainer runs commands on one node, with only the rights that the manual lists.
type maintainer struct {
	nodeEnv
	user string
}

func newMaintainer(t *testing.T, e nodeEnv) maintainer {
	t.Helper()
	m := maintainer{e, e.Namespace + "-maintainer"}
	for i, text := range manual.Read(t, e.Repo("docs", "kubectl-gpu.md")).Under(t, "Rights", "yaml") {
		role := e.Decode(text)[0]
		role.SetName(fmt.Sprint(m.user, i))
		e.Create(role, &rbacv1.ClusterRoleBinding{
			ObjectMeta: metav1.ObjectMeta{Name: role.GetName()},
			RoleRef:    rbacv1.RoleRef{Kind: "ClusterRole", Name: role.GetName()},
			Subjects:   []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: m.user}},
		})
	}
	e.Eventually("the rights of "+m.user, func(ctx context.Context) error {
		_, err := e.Kubectl(ctx, "auth", "can-i", "patch", "gpunodes", "--as", m.user)
		return err
	})
	return m
}

// try runs "VERB ARGS..." on the node, and returns all that it wrote.
func (m maintainer) try(command string) (string, error) {
	words := strings.Fields(command)
	args := slices.Concat([]string{words[0], m.node.Name, "--as", m.user, "--timeout=1m"}, words[1:])
	output, err := m.Command(m.T.Context(), "kubectl-gpu", args...).CombinedOutput()
	m.T.Logf("$ kubectl gpu %s\n%s", command, output)
	return string(output), err
}

func (m maintainer) want(command string, texts ...string) string {
	m.T.Helper()
	output, err := m.try(command)
	m.Must(errors.Join(err, lacking(output, texts...)))
	return output
}

func (m maintainer) wantFailure(command string, texts ...string) {
	m.T.Helper()
	output, err := m.try(command)
	m.Must(lacking(output, texts...))
	if err == nil {
		m.T.Errorf("%s succeeded", command)
	}
}

// wantCordoned objects unless the spec cordons these GPUs and says nothing else,
// and the agent has acted on it.
func (m maintainer) wantCordoned(indexes ...int) {
	m.T.Helper()
	gpuNode, err := m.node.GPUNode(m.T.Context())
	m.Must(err)
	var want v1alpha1.GPUNodeSpec
	for i, g := range gpuNode.Status.GPUs {
		if slices.Contains(indexes, i) {
			want.GPUs = append(want.GPUs, v1alpha1.GPUSpec{UUID: g.UUID, Cordoned: true})
		}
		if shown := g.Fault != nil && g.Fault.Reason == "Cordoned"; shown != slices.Contains(indexes, i) {
			m.T.Errorf("GPU %d has the fault %+v, and %v should be cordoned", i, g.Fault, indexes)
		}
	}
	byUUID := cmpopts.SortSlices(func(a, b v1alpha1.GPUSpec) bool { return a.UUID < b.UUID })
	if diff := cmp.Diff(want, gpuNode.Spec, byUUID); diff != "" {
		m.T.Errorf("the spec (-want +got):\n%s", diff)
	}
}

// wantPods objects unless the namespace has only these pods, beside terminating ones.
func (m maintainer) wantPods(want ...string) {
	m.T.Helper()
	pods, err := m.Kube.CoreV1().Pods(m.Namespace).List(m.T.Context(), metav1.ListOptions{})
	m.Must(err)
	var got []string
	for _, pod := range pods.Items {
		if pod.DeletionTimestamp == nil {
			got = append(got, pod.Name)
		}
	}
	if !slices.Equal(got, want) {
		m.T.Errorf("the pods are %v, want %v", got, want)
	}
}

func (m maintainer) waitGone(pod string) {
	m.T.Helper()
	m.Eventually("the eviction of "+pod, func(ctx context.Context) error {
		_, err := m.Kube.CoreV1().Pods(m.Namespace).Get(ctx, pod, metav1.GetOptions{})
		if err == nil {
			return errors.New("it is still there")
		}
		return client.IgnoreNotFound(err)
	})
}

// guard gives a budget that allows no eviction to the pods that take the option.
func (m maintainer) guard() (*policyv1.PodDisruptionBudget, lab.PodOption) {
	labels := map[string]string{"guarded": "true"}
	budget := &policyv1.PodDisruptionBudget{
		ObjectMeta: metav1.ObjectMeta{Name: "guard"},
		Spec: policyv1.PodDisruptionBudgetSpec{
			MinAvailable: new(intstr.FromInt32(1)), Selector: &metav1.LabelSelector{MatchLabels: labels},
		},
	}
	m.Create(budget)
	return budget, func(pod *corev1.Pod) { pod.Labels = labels }
}

func TestCLIDrainsReplicasAndMIGDevices(t *testing.T) {
	t.Parallel()
	const two = "model: H100-80GB\ncount: 2\n"
	const three = "model: H100-80GB\ncount: 3\ngpus: [{index: 2, mig: [3g.40gb]}]\n"
	e := newPluginEnv(t, three)
	e.useConfig("time-sliced")
	m, uuid := newMaintainer(t, e.nodeEnv), e.gpus()[1].UUID
	e.waitOffers(schema.ResourceGPU, 8)
	// An owner that makes no new pods.
	owner := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: "owner"}}
	e.Create(owner)
	owned := func(pod *corev1.Pod) {
		pod.OwnerReferences = []metav1.OwnerReference{
			*metav1.NewControllerRef(owner, corev1.SchemeGroupVersion.WithKind("ConfigMap")),
		}
	}

	m.want("cordon 0", ") cordoned")
	m.wantCordoned(0)
	budget, guarded := m.guard()
	e.Create(lab.NewPod("bare", lab.GPUs(1)),
		lab.NewPod("guarded", lab.GPUs(1), owned, guarded), lab.NewPod("plain", lab.GPUs(1), owned),
		lab.NewPod("opted-out", lab.GPUs(1), owned, lab.Annotated(schema.AnnotationDoNotEvict, "true")),
		lab.NewPod("slice", lab.Limit("nvidia.com/mig-3g.40gb", 1), owned))
	for _, name := range []string{"bare", "guarded", "plain", "opted-out"} {
		e.wantGPUs(e.WaitRunning(name), 1)
		e.waitHolder(1, name)
	}
	e.WaitRunning("slice")
	m.want("uncordon --all", "GPU 1 ("+uuid+") already uncordoned")
	bystander := e.Run("bystander", lab.GPUs(1), owned)
	e.wantGPUs(bystander, 0)
	e.waitHolder(0, "bystander")

	plan := m.want("drain 1,2", "/plain on GPU 1 would be evicted", "/slice on GPU 2 would be evicted",
		"/guarded on GPU 1 would be waited for: its disruption budget", "/bare on GPU 1 would stay",
		"would stay: it has the annotation "+schema.AnnotationDoNotEvict)
	if strings.Contains(plan, "bystander") {
		t.Error("the plan has a pod of another GPU")
	}
	m.wantCordoned()
	m.wantPods("bare", "bystander", "guarded", "opted-out", "plain", "slice")

	e.Must(e.Client.Delete(t.Context(), budget))
	m.wantFailure("drain 2 --yes "+strings.ToUpper(uuid), "/plain evicted", "/slice evicted", "not drained",
		"/bare: no controller would replace it (use --force", "/opted-out: it has the annotation")
	m.wantPods("bare", "bystander", "opted-out")
	m.wantFailure("drain 1 --yes --force", "already cordoned", "/bare evicted", "/opted-out: it has the annotation")
	m.wantPods("bystander", "opted-out")
	e.DeletePods("opted-out")
	m.want("drain 1 --yes", ") drained")
	m.wantCordoned(1, 2)

	// GPU 2 is taken out, and GPU 1 has a fault that clearing does not mend.
	e.setMachine(two + "gpus: [{index: 1, rowRemapFailed: true}]\n")
	e.waitFaults("", "RowRemapFailed", "Missing")
	m.wantFailure("clear --all", "already cleared",
		"GPU 1 ("+uuid+") was cleared, but is sick again: RowRemapFailed", ") forgotten")
	// The fault hides the cordon in the status.
	gpuNode, err := e.node.GPUNode(t.Context())
	e.Must(err)
	if spec := gpuNode.Spec.GPUs; !slices.Equal(spec, []v1alpha1.GPUSpec{{UUID: uuid, Cordoned: true}}) {
		t.Errorf("the spec has %v, want only the cordon of the GPU that is sick again", spec)
	}
	e.setSpec(`{"gpus": [{"uuid": "GPU-stale", "cordoned": true, "clear": "once"}]}`)
	m.wantFailure("cordon GPU-stale", `no GPU "GPU-stale"`)
	m.want("uncordon gpu-STALE", "GPU-stale removed from the spec")
	m.wantCordoned()
	e.wantUndisturbed(bystander)
}

func TestCLIDrainsClaims(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: H100-80GB\ncount: 3\n")
	m := newMaintainer(t, e.nodeEnv)
	budget, guarded := m.guard()
	onGPU := func(index int) string { return draSelect(fmt.Sprint("gpu.index == ", index)) }
	e.submit("guarded", draShare("10Gi", onGPU(0)), guarded)
	e.submit("share", draShare("10Gi", onGPU(0)))
	e.submit("slice",
		"requests: ["+draRequest("gpu", schema.ClassMIG, draSelect("gpu.profile == '4g.40gb' && gpu.index == 1"))+"]")
	bystander := e.run("bystander", draGPU(onGPU(2)))
	for _, name := range []string{"guarded", "share", "slice"} {
		e.WaitRunning(name)
	}

	var writers errgroup.Group
	for index := range 3 {
		writers.Go(func() error {
			_, err := m.try(fmt.Sprint("cordon ", index))
			return err
		})
	}
	e.Must(writers.Wait())
	m.wantCordoned(0, 1, 2)
	m.wantFailure("drain 0 --yes --force --timeout=5s", "timed out")

	var drain errgroup.Group
	drain.Go(func() error {
		output, err := m.try("drain 0-1 --yes --force")
		return errors.Join(err,
			lacking(output, "will try again", "/slice evicted", "/latecomer evicted", "/guarded evicted", ") drained"))
	})
	t.Cleanup(func() { _ = drain.Wait() }) // Its result is checked below.
	m.waitGone("slice")
	e.force("latecomer", "gpu-0", "10Gi")
	m.waitGone("latecomer")
	// Kubernetes releases only the claims that a scheduler has allocated.
	e.Eventually("the plan to name the claim", func(context.Context) error {
		plan, err := m.try("drain 0")
		return errors.Join(err, lacking(plan, "/latecomer (a claim without a pod) on GPU 0 would be waited for"))
	})
	e.Must(e.Client.Delete(t.Context(), e.claim("latecomer")))
	e.Must(e.Client.Delete(t.Context(), budget))
	e.Must(drain.Wait())
	m.wantPods("bystander")
	e.WaitEvent("guarded", "GPUPodEvicted")

	m.want("release-driver", "driver released")
	m.wantFailure("uncordon 0", "only when it has the driver again", "--undo")
	m.want("release-driver --undo", "driver taken back")
	m.want("clear 1", ") cleared")
	m.wantCordoned(2)
	e.wantUndisturbed(bystander)
}
