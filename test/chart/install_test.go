package chart

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
)

// everything turns on every object that the chart has.
const everything = `
priorityClassQuota: true
simulate: {enabled: true}
config: {map: {default: "version: v1"}}
draDriver: {extendedResources: true}
monitoring: {podMonitor: {enabled: true}, prometheusRule: {enabled: true}, dashboard: {enabled: true}}
`

func TestLint(t *testing.T) {
	t.Parallel()
	if out, err := helm(t, everything, "lint", "--strict", "--values=-", chartDir); err != nil {
		t.Error(out, err)
	}
}

func TestDefaultsAreFitForProduction(t *testing.T) {
	t.Parallel()
	m := render(t, "")
	for component, priority := range map[string]string{
		devicePlugin: "system-node-critical", draDriver: "system-node-critical", scheduler: "system-cluster-critical",
	} {
		pod := m.pod(t, component).Spec
		c := pod.Containers[0]
		if c.LivenessProbe == nil || c.ReadinessProbe == nil {
			t.Errorf("%s lacks a probe", component)
		}
		if c.Resources.Requests.Cpu().IsZero() || c.Resources.Requests.Memory().IsZero() {
			t.Errorf("%s requests %v", component, c.Resources.Requests)
		}
		if pod.PriorityClassName != priority {
			t.Errorf("%s has the priority class %q, want %q", component, pod.PriorityClassName, priority)
		}
		if component == scheduler {
			continue
		}
		if !slices.Contains(pod.Tolerations, corev1.Toleration{Operator: corev1.TolerationOpExists}) {
			t.Errorf("%s does not tolerate every taint", component)
		}
		if pod.Affinity != nil || len(pod.NodeSelector) != 1 {
			t.Errorf("%s needs labels that a node may lack: %v, %v", component, pod.NodeSelector, pod.Affinity)
		}
	}
	if m.find("PodDisruptionBudget", "gpupack-scheduler") == nil {
		t.Error("the scheduler has no disruption budget")
	}
	if m.find("MutatingAdmissionPolicy", "gpupack-scheduler") == nil {
		t.Error("GPU pods are left to two schedulers")
	}
}

func TestEachComponentInstallsAlone(t *testing.T) {
	t.Parallel()
	for _, component := range []string{devicePlugin, draDriver, scheduler} {
		t.Run(component, func(t *testing.T) {
			t.Parallel()
			m := render(t, fmt.Sprintf("{devicePlugin: {enabled: %t}, draDriver: {enabled: %t}, scheduler: {enabled: %t}}",
				component == devicePlugin, component == draDriver, component == scheduler))
			account := m.pod(t, component).Spec.ServiceAccountName
			bound := false
			for _, object := range m {
				other := object.GetLabels()["app.kubernetes.io/component"]
				if other != component && slices.Contains([]string{devicePlugin, draDriver, scheduler}, other) {
					t.Errorf("%s %s belongs to %s", object.GetKind(), object.GetName(), other)
				}
				if object.GetKind() == "ClusterRoleBinding" {
					var binding rbacv1.ClusterRoleBinding
					convert(t, object, &binding)
					bound = bound || binding.Subjects[0].Name == account &&
						m.find("ClusterRole", binding.RoleRef.Name) != nil
				}
			}
			if !bound || m.find("ServiceAccount", account) == nil {
				t.Errorf("the account %s is missing or has no rights", account)
			}
		})
	}
}

// Argo CD runs `helm template` at every sync, applies the result, and shows any
// difference from the last as drift.
func TestTemplateAloneIsTheWholeRelease(t *testing.T) {
	t.Parallel()
	args := []string{"--kube-version=1.37.0"}
	first := render(t, everything, args...)
	diff := cmp.Diff(first, render(t, everything, append(args, "--is-upgrade", "--include-crds", "--no-hooks")...))
	if diff != "" {
		t.Errorf("two renderings differ:\n%s", diff)
	}
	clusterWide := []string{
		"Cluster", "CustomResourceDefinition", "DeviceClass", "MutatingAdmissionPolicy", "ValidatingAdmissionPolicy",
	}
	for _, object := range first {
		want := namespace
		hasKind := func(kind string) bool { return strings.HasPrefix(object.GetKind(), kind) }
		if slices.ContainsFunc(clusterWide, hasKind) {
			want = ""
		}
		if object.GetNamespace() != want || object.GetLabels()["app.kubernetes.io/instance"] != "gpupack" {
			t.Errorf("%s %s has the namespace %q and the labels %v",
				object.GetKind(), object.GetName(), object.GetNamespace(), object.GetLabels())
		}
	}
	templates, _ := filepath.Glob(chartDir + "/templates/*.*")
	nested, _ := filepath.Glob(chartDir + "/templates/*/*.*")
	for _, file := range append(templates, nested...) {
		if text := readFile(t, file); strings.Contains(text, "(lookup ") || strings.Contains(text, "= lookup ") {
			t.Errorf("%s asks the cluster, which helm template cannot", file)
		}
	}
}

func TestCRD(t *testing.T) {
	t.Parallel()
	for values, want := range map[string]string{"": "keep", "crds: {keep: false}": ""} {
		crd := render(t, values).find("CustomResourceDefinition", "gpunodes.gpupack.io")
		if crd == nil || crd.GetAnnotations()["helm.sh/resource-policy"] != want {
			t.Errorf("%q: want a CRD with the resource policy %q", values, want)
		}
	}
	if render(t, "crds: {enabled: false}").find("CustomResourceDefinition", "gpunodes.gpupack.io") != nil {
		t.Error("the CRD cannot be left out")
	}
}

func TestKubernetesVersions(t *testing.T) {
	t.Parallel()
	render(t, "", "--kube-version=v1.34.1-eks-113cf36")
	if _, err := template(t, "", "--kube-version=1.33.5"); err == nil {
		t.Error("the chart installs on 1.33")
	}
}

func TestNamespaceOverride(t *testing.T) {
	t.Parallel()
	for _, object := range render(t, everything+`namespaceOverride: "2024"`) {
		if strings.Contains(fmt.Sprint(object.Object), namespace) {
			t.Errorf("%s %s names the release's namespace", object.GetKind(), object.GetName())
		}
	}
}

func TestLongReleaseName(t *testing.T) {
	t.Parallel()
	seen := map[string]bool{}
	for _, object := range render(t, everything+"fullnameOverride: "+strings.Repeat("x", 70)) {
		id := object.GetKind() + " " + object.GetName()
		if len(object.GetName()) > 63 || seen[id] {
			t.Errorf("%s is too long, or there twice", id)
		}
		seen[id] = true
	}
}

func TestAsSubchart(t *testing.T) {
	t.Parallel()
	parent := t.TempDir()
	if err := os.CopyFS(filepath.Join(parent, "charts", "gpupack"), os.DirFS(chartDir)); err != nil {
		t.Fatal(err)
	}
	chart := "{apiVersion: v2, name: platform, version: 1.0.0, " +
		"dependencies: [{name: gpupack, version: '*', condition: gpupack.enabled}]}"
	if err := os.WriteFile(filepath.Join(parent, "Chart.yaml"), []byte(chart), 0o644); err != nil {
		t.Fatal(err)
	}
	out, err := helm(t, "{global: {team: ml}, gpupack: {enabled: true, migStrategy: mixed}}",
		"template", "prod", parent, "--values=-")
	if err != nil {
		t.Fatal(err)
	}
	wantAll(t, out, "name: prod-gpupack-device-plugin", "--mig-strategy=mixed")
}

func TestMovedRoots(t *testing.T) {
	t.Parallel()
	const root = "/var/snap/microk8s/common/var/lib/kubelet"
	m := render(t,
		"{kubeletRoot: "+root+"/, nvidiaDriverRoot: /run/nvidia/driver, nvidiaDevRoot: /, cdi: {root: /etc/cdi}}")
	for _, agent := range agents {
		pod := m.pod(t, agent)
		paths := hostPaths(pod)
		for inside, want := range map[string]string{
			// The kubelet does not move this one.
			root + "/device-plugins": "/var/lib/kubelet/device-plugins",
			// The kubelet and the runtime are told paths in these, so they are the same inside.
			root + "/plugins/gpu.nvidia.com": root + "/plugins/gpu.nvidia.com",
			root + "/gpupack":                root + "/gpupack",

			root + "/pod-resources": root + "/pod-resources",
			"/driver-root":          "/run/nvidia/driver",
			"/dev-root/dev":         "/dev",
			"/var/run/cdi":          "/etc/cdi",
			"/host/proc":            "/proc",
		} {
			if paths[inside] != want {
				t.Errorf("%s has %q at %s, want %s", agent, paths[inside], inside, want)
			}
		}
		wantArgs(t, pod, "--kubelet-root="+root, "--driver-root=/run/nvidia/driver",
			"--dev-root=/", "--dev-root-ctr-path=/dev-root", "--proc-root=/host/proc")
	}
}

func TestImage(t *testing.T) {
	t.Parallel()
	digest := "sha256:" + strings.Repeat("ab", 32)
	for values, want := range map[string]string{
		"tag: 20260101":                  "registry.example:5000/gpupack:20260101",
		`tag: "1.10", digest: ` + digest: "registry.example:5000/gpupack:1.10@" + digest,
	} {
		m := render(t,
			"{imagePullSecrets: [{name: pull}], image: {repository: 'registry.example:5000/gpupack', "+values+"}}")
		for _, component := range []string{devicePlugin, draDriver, scheduler} {
			if pod := m.pod(t, component).Spec; pod.Containers[0].Image != want || len(pod.ImagePullSecrets) != 1 {
				t.Errorf("%s runs %s with %v, want %s with a secret",
					component, pod.Containers[0].Image, pod.ImagePullSecrets, want)
			}
		}
	}
}

func TestNotes(t *testing.T) {
	t.Parallel()
	wantAll(t, notes(t, everything), "kubectl get gpunodes", `"schedulerName":"gpupack"`,
		"gpupack.io/mode=dra", "are routed", "simulated", "no registry")
	alone := notes(t,
		"{image: {repository: registry.example/gpupack}, draDriver: {enabled: false}, scheduler: {enabled: false}}")
	wantAll(t, alone, "kubectl run")
	for _, unwanted := range []string{"scheduler", "mode=dra", "WARNING", "no effect"} {
		if strings.Contains(alone, unwanted) {
			t.Errorf("the device plugin's notes speak of %q:\n%s", unwanted, alone)
		}
	}
}

func wantArgs(t *testing.T, pod *corev1.PodTemplateSpec, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if c := pod.Spec.Containers[0]; !slices.Contains(c.Args, want) {
			t.Errorf("%s lacks %s: %q", c.Name, want, c.Args)
		}
	}
}
