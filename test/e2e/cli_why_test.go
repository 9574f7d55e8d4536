package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/cli/why"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const whyMachine = "model: H100-80GB\ncount: 2\n"

// createServer creates a Deployment or a StatefulSet whose pods ask for one GPU each.
// The pods' spec gets the further fields, each followed by a comma.
func (e cliEnv) createServer(kind, name string, replicas int, fields string) {
	e.T.Helper()
	e.Create(e.Decode(fmt.Sprintf(`{apiVersion: apps/v1, kind: %s, metadata: {name: %s}, spec: {replicas: %d,
  selector: {matchLabels: {app: %[2]s}}, template: {
    metadata: {labels: {app: %[2]s}, annotations: {gpupack.io/do-not-evict: "true"}},
    spec: {%[4]s schedulerName: gpupack, terminationGracePeriodSeconds: 1,
      containers: [{name: main, image: any, resources: {limits: {nvidia.com/gpu: 1}}}]}}}}`,
		kind, name, replicas, fields))...)
}

func (e cliEnv) kubectl(command string) string {
	e.T.Helper()
	output, err := e.Kubectl(e.T.Context(), append(strings.Fields(command), "-n", e.Namespace)...)
	e.Must(err)
	return output
}

func (e cliEnv) waitRolledOut(object string) {
	e.T.Helper()
	e.kubectl("rollout status --timeout=3m " + object)
}

// waitNoPods deletes objects, and waits until the namespace has no pod left.
func (e cliEnv) waitNoPods(objects string) {
	e.T.Helper()
	e.kubectl("delete " + objects)
	e.Eventually("the pods to go", func(context.Context) error {
		if left := e.kubectl("get pods -o name"); left != "" {
			return errors.New(left)
		}
		return nil
	})
}

func (e cliEnv) wantWithout(output string, texts ...string) {
	e.T.Helper()
	for _, text := range texts {
		if lacking(output, text) == nil {
			e.T.Errorf("want no %q in:\n%s", text, output)
		}
	}
}

// TestWhyOfWorkloads follows the advice of `why`, which must work.
func TestWhyOfWorkloads(t *testing.T) {
	t.Parallel()
	e := cliEnv{newEnv(t, lab.Need{Plugin: 2, Machine: whyMachine})}
	onFirstNode := "nodeSelector: {kubernetes.io/hostname: " + e.Plugin[0].Name + "},"

	e.run(t, "Rollout", func(e cliEnv) {
		e.createServer("Deployment", "full", 2, onFirstNode)
		e.waitRolledOut("deployment/full")
		e.kubectl("rollout restart deployment/full")
		report := e.waitCause("deployment/full", why.RolloutStuck, "0 of 2 pods updated", "0 free, 1 needed")
		e.waitOutput("why", "1 pod and 1 workload", "The rollout of deployment/full is stuck")
		e.apply(report, "Set maxUnavailable to 1")
		e.waitRolledOut("deployment/full")
		e.waitNoPods("deployment/full")
	})
	e.run(t, "TopologySpread", func(e cliEnv) {
		// The tainted node counts as an empty domain, as a node without GPUs would.
		e.Must(e.Plugin[1].Update(e.T.Context(), func(n *corev1.Node) {
			n.Spec.Taints = []corev1.Taint{{Key: "other", Effect: corev1.TaintEffectNoSchedule}}
		}))
		e.createServer("Deployment", "spread", 1, `topologySpreadConstraints: [{maxSkew: 1,
      topologyKey: kubernetes.io/hostname, whenUnsatisfiable: DoNotSchedule,
      labelSelector: {matchLabels: {app: spread}}}],`)
		e.waitRolledOut("deployment/spread")
		e.kubectl("rollout restart deployment/spread")
		e.wantWithout(e.waitOutput("why deployment/spread", "because of its topology spread", "matchLabelKeys"), "room")
		e.apply(e.waitCause("deployment/spread", why.RolloutStuck), "Set maxUnavailable to 1")
		e.waitRolledOut("deployment/spread")
		e.waitNoPods("deployment/spread")
	})
	e.run(t, "Volume", func(e cliEnv) {
		e.wantRefused(packedPod("stateful", 1, func(pod *corev1.Pod) {
			pod.Spec.Volumes = []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{
				PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: "absent"},
			}}}
		}), why.Volume, `persistentvolumeclaim "absent" not found`)
		e.DeletePods("stateful")
	})
	e.run(t, "GangPriority", func(e cliEnv) {
		e.Create(e.Decode("{apiVersion: scheduling.k8s.io/v1, kind: PriorityClass, " +
			"metadata: {name: " + e.Namespace + "}, value: 7}")...)
		e.Create(objects.Gang("gang", 1), packedPod("member", 1, func(pod *corev1.Pod) {
			pod.Spec.PriorityClassName = e.Namespace
			pod.Spec.SchedulingGroup = &corev1.PodSchedulingGroup{PodGroupName: new("gang")}
		}))
		e.waitCause("podgroup/gang", why.GangMismatch, "pods, 7, differs from that of their PodGroup gang, 0",
			"should have the same priority")
		e.DeletePods("member")
	})
	e.run(t, "UnhealthyReplica", func(e cliEnv) {
		e.createServer("StatefulSet", "serve", 2, onFirstNode)
		e.waitRolledOut("statefulset/serve")
		e.waitOutput("why sts/serve", "running 2 of 2 pods", "with 1 more like it")
		// The first pod is not the one that stands for both.
		held := e.waitReport("serve-0").GPUs[0]
		e.Must(e.Plugin[0].SetMachine(fmt.Sprintf("%sgpus: [{index: %d, xids: [79]}]\n", whyMachine, *held.Index)))
		e.wantWithout(e.waitOutput("why sts/serve", "serve-0 is Running", "XID 79"), "more like it")
	})
}

// TestWhyForATenant impersonates a user who has the role "view" in one namespace,
// and the chart's role for tenants.
func TestWhyForATenant(t *testing.T) {
	t.Parallel()
	e := cliEnv{newEnv(t, lab.Need{Plugin: 1, DRA: 1, Machine: whyMachine})}
	plugin, dra, user := e.Plugin[0], e.DRA[0], e.Namespace+"-tenant"
	subjects, named := []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: user}}, metav1.ObjectMeta{Name: user}
	e.Create(
		&rbacv1.RoleBinding{
			ObjectMeta: named, Subjects: subjects, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "view"},
		},
		&rbacv1.ClusterRoleBinding{
			ObjectMeta: named, Subjects: subjects,
			RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "gpupack-tenant-viewer"},
		})

	// Another team holds a GPU of each node. Every name of its objects has the word "rival".
	rivals := newEnv(t, lab.Need{})
	rivals.Create(objects.Claim("rival-claim", objects.GPUs(1)))
	rivals.Run("rival-limit", lab.Packed, lab.GPUs(1), lab.OnNode(plugin))
	rivals.Run("rival-claimer", lab.Packed, lab.Claim("rival-claim"), lab.OnNode(dra))

	e.Create(packedPod("pair", 2), packedPod("large", 3), packedPod("picky", 1, func(pod *corev1.Pod) {
		pod.Spec.NodeSelector = map[string]string{"rack": "none"}
	}))
	e.Create(objects.Claim("model", objects.GPUs(1, `device.attributes["gpu.nvidia.com"].productName == "T4"`)))
	e.Create(lab.NewPod("model", lab.Packed, lab.Claim("model")))
	as := " --as " + user
	e.waitCause("pair"+as, why.TooFewGPUs, "where other pods have the GPUs", "Insufficient nvidia.com/gpu")
	e.waitCause("large"+as, why.NoNodeLargeEnough, "at most 2 on one node")
	e.waitCause("picky"+as, why.NoMatchingNode, "with the label rack=none")
	e.waitCause("model"+as, why.NoMatchingDevice, `GPUs on offer: "NVIDIA H100`)
	e.waitOutput("why"+as, "4 pods")
	// The check below can fail, as an administrator does see the names.
	e.Must(lacking(e.kubectl("get gpunodes -o yaml"), "rival-limit"))

	// Faults add text to Nodes and slices, also about GPUs that the other team holds.
	e.Run("mine", lab.GPUs(1), lab.OnNode(plugin), lab.Annotated(schema.AnnotationDoNotEvict, "true"))
	for _, node := range e.Leased() {
		e.Must(node.SetMachine(whyMachine + "gpus: [{index: 0, xids: [79]}, {index: 1, xids: [79]}]\n"))
	}
	e.waitCause("mine"+as, why.SickGPUs, "as unhealthy")
	e.waitCause("pair"+as, why.SickGPUs)

	var read []string
	for resource := range strings.FieldsSeq(e.kubectl("api-resources --verbs=list -o name")) {
		for _, scope := range []string{"--all-namespaces", "--namespace=" + e.Namespace} {
			if output, err := e.Kubectl(t.Context(), "get", resource, scope, "-o", "yaml", "--as", user); err == nil {
				read = append(read, resource)
				if strings.Contains(output, "rival-") || strings.Contains(output, rivals.Namespace) {
					t.Errorf("%s %s names the other team:\n%s", resource, scope, output)
				}
				break
			}
		}
	}
	for _, want := range []string{"nodes", "events", "resourceslices.resource.k8s.io"} {
		if !slices.Contains(read, want) {
			t.Errorf("the tenant could read only %v, and not %s", read, want)
		}
	}
}

// TestWhyNamesChartValues turns on the values that `why` names, after which the pods must run.
func TestWhyNamesChartValues(t *testing.T) {
	t.Parallel()
	e := cliEnv{newEnv(t, lab.Need{DRA: 1, Cluster: true, Machine: whyMachine})}
	e.Upgrade("draDriver: {extendedResources: false, dynamicMIG: false}")
	// The upgrade returns when the new drivers run, which is before they have replaced the old slices.
	e.Eventually("the slices to have no MIG devices", func(ctx context.Context) error {
		list, err := e.Kube.ResourceV1().ResourceSlices().List(ctx, metav1.ListOptions{})
		if err != nil {
			return err
		}
		isMIG := func(device resourceapi.Device) bool { return strings.Contains(device.Name, "-mig-") }
		for i := range list.Items {
			if slices.ContainsFunc(list.Items[i].Spec.Devices, isMIG) {
				return fmt.Errorf("%s has some", list.Items[i].Name)
			}
		}
		return nil
	})
	e.Create(objects.Claim("slice", objects.MIG("1g.10gb")), objects.Claim("absurd", objects.MIG("1g.11gb")))
	e.wantRefused(lab.NewPod("slice", lab.Packed, lab.Claim("slice")),
		why.NoMatchingDevice, "--set draDriver.dynamicMIG=true")
	e.wantRefused(packedPod("limit", 1, lab.OnNode(e.DRA[0])),
		why.ResourceNotOffered, "--set draDriver.extendedResources=true")
	report := e.wantRefused(lab.NewPod("absurd", lab.Packed, lab.Claim("absurd")), why.NoMatchingDevice)
	if value := report.Causes[0].ChartValue; value != "" {
		t.Errorf("%s is named for a profile that no GPU has", value)
	}
	e.Upgrade("draDriver: {extendedResources: true, dynamicMIG: true}")
	e.WaitRunning("slice")
	e.WaitRunning("limit")
}

// TestWhyOfWithheldGPUs has healthy GPUs that no pod holds whole, and that Kubernetes still does not hand out.
func TestWhyOfWithheldGPUs(t *testing.T) {
	t.Parallel()
	const machine = "model: H100-80GB\ncount: 4\n"
	plugin := newPluginEnv(t, machine)
	e, node := cliEnv{plugin.Env}, plugin.node.Name

	e.run(t, "OldConfig", func(e cliEnv) {
		plugin.useConfig("time-sliced")
		plugin.waitOffers(schema.ResourceGPU, 16)
		e.Run("first", lab.Packed, lab.GPUs(1))
		plugin.useConfig("default")
		plugin.waitOffers(schema.ResourceGPU, 3)
		e.wantRefused(packedPod("second", 4), why.TooFewGPUs, "held under an old config, by "+e.Namespace+"/first")
		e.DeletePods("first")
		e.WaitRunning("second")
		e.DeletePods("second")
	})
	// The kubelet takes the failed GPU from allocatable, and the scheduler still counts its pod's request.
	e.run(t, "PodOnFailedGPU", func(e cliEnv) {
		held := e.Run("stuck", lab.Packed, lab.GPUs(1)).GPUs[0]
		plugin.setMachine(fmt.Sprintf("%sgpus: [{index: %d, xids: [79]}]\n", machine, held))
		plugin.waitOffers(schema.ResourceGPU, 3)
		e.wantRefused(packedPod("three", 3), why.SickGPUs, "XID 79")
		e.waitOutput("top "+node, "2 free", "Largest pod that fits now: 2")
		e.wantWithout(e.waitOutput("topo "+node, "2 GPUs"), "3 GPUs")
		e.Run("two", lab.Packed, lab.GPUs(2))
		e.waitCause("stuck", why.SickGPUs, "Recovery says")
	})
}
