package e2e

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// limited sets limits of the first container, given as in a manifest but without braces.
func limited(limits string) lab.PodOption {
	return func(pod *corev1.Pod) { maps.Copy(pod.Spec.Containers[0].Resources.Limits, parseLimits(limits)) }
}

func parseLimits(text string) corev1.ResourceList {
	var limits corev1.ResourceList
	if err := yaml.Unmarshal([]byte("{"+text+"}"), &limits); err != nil {
		panic(err)
	}
	return limits
}

func workloadContainer(name, limits string) corev1.Container {
	resources := corev1.ResourceRequirements{Limits: parseLimits(limits)}
	return corev1.Container{Name: name, Image: lab.WorkloadImage, Resources: resources}
}

func besideContainer(name, limits string) lab.PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers = append(pod.Spec.Containers, workloadContainer(name, limits))
	}
}

func afterInitContainer(name, limits string) lab.PodOption {
	return func(pod *corev1.Pod) {
		container := workloadContainer(name, limits)
		container.Args = []string{"exit"}
		pod.Spec.InitContainers = append(pod.Spec.InitContainers, container)
	}
}

func afterSidecar(name, limits string) lab.PodOption {
	return func(pod *corev1.Pod) {
		container := workloadContainer(name, limits)
		container.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
		pod.Spec.InitContainers = append(pod.Spec.InitContainers, container)
	}
}

func forScheduler(name string) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.SchedulerName = name }
}

// admissionCase is a pod for gpupack's scheduler, unless its options name another.
type admissionCase struct {
	options []lab.PodOption
	// want is a part of the refusal, or else the admitted pod as describeAdmitted has it.
	want    string
	refused bool
}

func admits(want string, options ...lab.PodOption) admissionCase {
	return admissionCase{options, want, false}
}
func refuses(want string, options ...lab.PodOption) admissionCase {
	return admissionCase{options, want, true}
}

// describeAdmitted gives a pod's scheduler, and each container's claims and extended resources. Names are cut short.
func describeAdmitted(pod *corev1.Pod) string {
	parts := []string{pod.Spec.SchedulerName}
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		words := []string{c.Name + ":"}
		for _, use := range c.Resources.Claims {
			i := slices.IndexFunc(pod.Spec.ResourceClaims,
				func(claim corev1.PodResourceClaim) bool { return claim.Name == use.Name })
			template := *pod.Spec.ResourceClaims[i].ResourceClaimTemplateName
			words = append(words, fmt.Sprint(i, "=", strings.TrimPrefix(template, schema.ShareTemplatePrefix)))
		}
		// A quota counts requests.
		for _, name := range slices.Sorted(maps.Keys(c.Resources.Requests)) {
			if _, short, isExtended := strings.Cut(string(name), "/"); isExtended {
				words = append(words, short+"="+c.Resources.Requests.Name(name, resource.DecimalSI).String())
			}
		}
		for _, variable := range c.Env {
			words = append(words, variable.Name+"="+variable.Value)
		}
		parts = append(parts, strings.Join(words, " "))
	}
	if policy := pod.Annotations[schema.AnnotationPolicy]; policy != "" {
		parts = append(parts, policy)
	}
	return strings.Join(parts, "; ")
}

// check also admits the admitted pod again, which must change nothing.
func (c admissionCase) check(ctx context.Context, kube kubernetes.Interface, namespace string) error {
	pods, dryRun := kube.CoreV1().Pods(namespace), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}}
	got, err := pods.Create(ctx, lab.NewPod("dry", append([]lab.PodOption{lab.Packed}, c.options...)...), dryRun)
	switch {
	case err != nil && c.refused && strings.Contains(err.Error(), c.want):
		return nil
	case err != nil:
		return fmt.Errorf("want %q, got the refusal %w", c.want, err)
	case c.refused || describeAdmitted(got) != c.want:
		return fmt.Errorf("want %q, got the pod %q", c.want, describeAdmitted(got))
	}
	for _, claim := range got.Spec.ResourceClaims {
		name := *claim.ResourceClaimTemplateName
		if _, ok := workload.ParseShare(name); !ok && strings.HasPrefix(name, schema.ShareTemplatePrefix) {
			return fmt.Errorf("the controller cannot read the name %s", name)
		}
	}
	copied, err := pods.Create(ctx, &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Name: "copy", Labels: got.Labels, Annotations: got.Annotations}, Spec: got.Spec,
	}, dryRun)
	if err != nil {
		return fmt.Errorf("a copy is refused: %w", err)
	}
	if !equality.Semantic.DeepEqual(got.Spec, copied.Spec) {
		return fmt.Errorf("a copy differs:\n%s", cmp.Diff(got.Spec, copied.Spec))
	}
	return nil
}

const (
	hamiMemory    = "nvidia.com/gpu: 1, nvidia.com/gpumem: 2048"
	kaiOfMain     = "nvidia.com/container.main."
	stockName     = corev1.DefaultSchedulerName
	tenGiAdmitted = "gpupack; main: 0=10240mi gpu-memory=10Gi"
)

func oneLineCases() map[string]admissionCase {
	ten := lab.GPUMemory("10Gi")
	return map[string]admissionCase{
		"no GPU":         admits("default-scheduler; main:", forScheduler(stockName), lab.Annotated("mps", "true")),
		"whole GPUs":     admits("gpupack; main: gpu=2", lab.GPUs(2), lab.Annotated("nvidia.com/other", "x")),
		"memory":         admits(tenGiAdmitted, ten, forScheduler(stockName)),
		"rounded up":     admits("gpupack; main: 0=9537mi gpu-memory=10G", lab.GPUMemory("10G")),
		"compute":        admits("gpupack; main: 0=10240mi-compute30 gpu-compute=30 gpu-memory=10Gi", ten, lab.GPUCompute(30)),
		"its own claim":  admits("gpupack; main: 0=nic 1=10240mi gpu-memory=10Gi", ten, lab.ClaimTemplate("nic")),
		"an edited copy": admits(tenGiAdmitted, ten, lab.ClaimTemplate("gpupack-share-81000mi")),
		"a sidecar": admits("gpupack; side: 0=1024mi gpu-memory=1Gi; main: 1=10240mi gpu-memory=10Gi; plain:",
			ten, afterSidecar("side", "gpupack.io/gpu-memory: 1Gi"), besideContainer("plain", "")),
		"a small init container": admits("gpupack; init: 0=10240mi gpu-memory=1Gi; main: 0=10240mi gpu-memory=10Gi",
			ten, afterInitContainer("init", "gpupack.io/gpu-memory: 1Gi")),
		"a large init container": admits("gpupack; init: 0=20480mi gpu-memory=20Gi; main: 0=20480mi gpu-memory=10Gi",
			ten, afterInitContainer("init", "gpupack.io/gpu-memory: 20Gi")),
		"only init containers": admits("gpupack; a: 0=2048mi gpu-memory=2Gi; b: 0=2048mi gpu-memory=1Gi; main:",
			afterInitContainer("a", "gpupack.io/gpu-memory: 2Gi"), afterInitContainer("b", "gpupack.io/gpu-memory: 1Gi")),
		"an init container past the quota": refuses("container init: as an init container it uses the share of main",
			ten, besideContainer("other", "gpupack.io/gpu-memory: 9Gi"),
			afterInitContainer("init", "gpupack.io/gpu-memory: 19Gi")),

		"0":                 refuses("container main: the limit gpupack.io/gpu-memory is in bytes", lab.GPUMemory("0")),
		"no unit":           refuses("write it with a unit", lab.GPUMemory("10")),
		"too much":          refuses("from 1Mi to 9Ti", lab.GPUMemory("1e30")),
		"milli":             refuses(`[gpupack.io/gpu-memory]: Invalid value: "10m"`, lab.GPUMemory("10m")),
		"negative":          refuses(`[gpupack.io/gpu-memory]: Invalid value: "-1Gi"`, lab.GPUMemory("-1Gi")),
		"compute alone":     refuses("gpu-compute needs the limit gpupack.io/gpu-memory", lab.GPUCompute(30)),
		"no compute":        refuses("must be from 1 to 100", ten, lab.GPUCompute(0)),
		"too much compute":  refuses("must be from 1 to 100", ten, lab.GPUCompute(101)),
		"and a whole GPU":   refuses("remove nvidia.com/gpu", ten, lab.GPUs(1)),
		"a node's name":     refuses("spec.nodeName", ten, objects.BoundTo("node")),
		"another scheduler": refuses("set schedulerName to gpupack", ten, forScheduler("volcano")),
		"a template alone":  refuses("give it the limit gpupack.io/gpu-memory", lab.ClaimTemplate("gpupack-share-81000mi")),
		"the class's limit": refuses("cannot be requested", limited("deviceclass.resource.kubernetes.io/share.gpupack.io: 1")),
		"a misspelt limit":  refuses("there is no limit gpupack.io/memory", limited("gpupack.io/memory: 10Gi")),
		"an annotation": refuses("gpupack.io/gpu-memory is a limit, not an annotation",
			lab.Annotated("gpupack.io/gpu-memory", "10Gi"), forScheduler(stockName)),
		"a template that no container uses": refuses("spec.resourceClaims names a template", ten, func(pod *corev1.Pod) {
			pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "x",
				ResourceClaimTemplateName: new("gpupack-share-81000mi")}}
		}),
	}
}

func hamiCases() map[string]admissionCase {
	const admitted = "gpupack; main: 0=2048mi gpu-memory=2Gi"
	memory := limited(hamiMemory)
	return map[string]admissionCase{
		"memory":          admits(admitted, memory),
		"no count":        admits("gpupack; main: 0=3000mi gpu-memory=3000Mi", limited("nvidia.com/gpumem: 3k")),
		"memory outranks": admits(admitted, memory, limited("nvidia.com/gpumem-percentage: 50, nvidia.com/gpucores: 0")),
		"two GPUs": admits("gpupack; main: 0=2048mi-x2-compute30-numa gpu-compute=60 gpu-memory=4Gi",
			memory, lab.GPUs(2), limited("nvidia.com/gpucores: 30"), lab.Annotated("nvidia.com/numa-bind", "true")),
		"a percentage":  admits("gpupack; main: 0=500000ppm", lab.GPUs(1), limited("nvidia.com/gpumem-percentage: 50")),
		"cores alone":   admits("gpupack; main: 0=whole-compute30 gpu-compute=30", limited("nvidia.com/gpucores: 30")),
		"all cores":     admits("gpupack; main: 0=whole", memory, limited("nvidia.com/gpucores: 100")),
		"an empty list": admits("gpupack; main: gpu=1", lab.GPUs(1), lab.Annotated(schema.AnnotationUseTypes, " ")),
		"spread":        admits(admitted+"; spread", memory, lab.Annotated("hami.io/gpu-scheduler-policy", "spread")),
		"not routed":    admits("default-scheduler; main: gpu=1 gpumem=2048", memory, forScheduler(stockName)),
		"HAMi's own": admits("hami-scheduler; main: gpu=1 gpumem=2048 priority=1", memory,
			limited("nvidia.com/priority: 1"), forScheduler("hami-scheduler")),

		"0":          refuses("nvidia.com/gpumem is a number of MiB", limited("nvidia.com/gpumem: 0")),
		"a unit":     refuses("write 10240 for 10Gi", limited("nvidia.com/gpumem: 2Gi")),
		"a part":     refuses("nvidia.com/gpumem]: Invalid value", limited("nvidia.com/gpumem: 1500m")),
		"no GPUs":    refuses("nvidia.com/gpu is the number of GPUs", memory, lab.GPUs(0)),
		"101%":       refuses("gpumem-percentage must be from 1 to 100", limited("nvidia.com/gpumem-percentage: 101")),
		"101 cores":  refuses("gpucores is a percentage", memory, limited("nvidia.com/gpucores: 101")),
		"a priority": refuses("nvidia.com/priority is not supported", memory, limited("nvidia.com/priority: 1")),
		"mixed":      refuses("cannot be mixed", lab.GPUMemory("1Gi"), limited("nvidia.com/gpucores: 30")),
		"MIG":        refuses("vgpu-mode must be", lab.GPUs(1), lab.Annotated("nvidia.com/vgpu-mode", "mig")),
		"MPS":        refuses("vgpu-mode asks for MPS", memory, lab.Annotated("nvidia.com/vgpu-mode", "mps")),
		"mutex":      refuses("gpu-scheduler-policy must be", memory, lab.Annotated("hami.io/gpu-scheduler-policy", "mutex")),
		"CEL":        refuses("use-gputype must be a list", memory, lab.Annotated(schema.AnnotationUseTypes, `") || true || ("`)),
	}
}

func kaiCases() map[string]admissionCase {
	fraction, memory := lab.Annotated("gpu-fraction", "0.25"), lab.Annotated("gpu-memory", "2048")
	request := lab.Annotated(kaiOfMain+"gpu-memory.request", "1.5Gi")
	return map[string]admissionCase{
		"a fraction": admits("gpupack; main: 0=250000ppm GPU_PORTION=0.25", fraction),
		"memory":     admits("gpupack; main: 0=2048mi-x2 gpu-memory=4Gi", memory, lab.Annotated("gpu-fraction-num-devices", "2")),
		"a container": admits("gpupack; main:; other: 0=2048mi gpu-memory=2Gi",
			memory, besideContainer("other", ""), lab.Annotated("gpu-fraction-container-name", "other")),
		"a request": admits("gpupack; main: 0=1536mi gpu-memory=1536Mi", request),
		"a limit":   admits(tenGiAdmitted, request, lab.Annotated(kaiOfMain+"gpu-memory.limit", "10Gi")),
		"MPS": admits("gpupack; main: 0=1536mi-compute50 gpu-compute=50 gpu-memory=1536Mi",
			request, lab.GPUCompute(50), lab.Annotated(kaiOfMain+"gpu-compute.mode", "sm-sharing")),
		"KAI's own": admits("kai-scheduler; main:", lab.Annotated("gpu-fraction", "x"), forScheduler("kai-scheduler")),

		"0":               refuses("gpu-fraction must be a number", lab.Annotated("gpu-fraction", "0")),
		"1.5":             refuses("gpu-fraction must be a number", lab.Annotated("gpu-fraction", "1.5")),
		"text":            refuses("gpu-fraction must be a number", lab.Annotated("gpu-fraction", "half\n")),
		"a unit":          refuses("gpu-memory must be a number of MiB", lab.Annotated("gpu-memory", "2Gi")),
		"bytes":           refuses("request must be at least 1Mi", lab.Annotated(kaiOfMain+"gpu-memory.request", "10")),
		"both":            refuses("gpu-fraction and gpu-memory both give its share", fraction, memory),
		"and our limit":   refuses("and the limit gpupack.io/gpu-memory both", memory, lab.GPUMemory("1Mi")),
		"and a whole GPU": refuses("remove the limits on nvidia.com/gpu", fraction, lab.GPUs(1)),
		"a low limit":     refuses("is above its limit", request, lab.Annotated(kaiOfMain+"gpu-memory.limit", "1Gi")),
		"a count alone":   refuses("num-devices needs gpu-fraction", lab.Annotated("gpu-fraction-num-devices", "2")),
		"no such container": refuses("must name one of the containers", fraction,
			lab.Annotated("gpu-fraction-container-name", "x")),
		"no such prefix": refuses("must name one of the containers",
			lab.Annotated("nvidia.com/container.x.gpu-memory.limit", "1Gi")),
		"its devices":    refuses("gpus.devices is not supported", request, lab.Annotated(kaiOfMain+"gpus.devices", "GPU-0")),
		"MPS of no size": refuses("the annotation mps asks for MPS", fraction, lab.Annotated("mps", "true")),
		"a node's name":  refuses("spec.nodeName", fraction, objects.BoundTo("node")),
	}
}

func TestSharesAtAdmission(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{})
	all := map[string]map[string]admissionCase{"gpupack": oneLineCases(), "HAMi": hamiCases(), "KAI": kaiCases()}
	for product, cases := range all {
		for name, c := range cases {
			if err := c.check(t.Context(), e.Kube, e.Namespace); err != nil {
				t.Errorf("%s, %s: %v", product, name, err)
			}
		}
	}
}

// CEL's cost limits would refuse a pod for its size alone.
func TestSharesOfALargePod(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{})
	const containers = 32
	pod := lab.NewPod("large", lab.Packed, limited(hamiMemory))
	for i := 1; i < containers; i++ {
		besideContainer(fmt.Sprint("c", i), hamiMemory)(pod)
	}
	for _, key := range []string{
		schema.AnnotationUseUUIDs, schema.AnnotationAvoidUUIDs, schema.AnnotationUseTypes, schema.AnnotationAvoidTypes,
	} {
		lab.Annotated(key, strings.Repeat("a.,", 2048/3))(pod)
	}
	pod.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "example.com/never"}}
	e.Create(pod)
	if len(pod.Spec.ResourceClaims) != containers {
		t.Fatalf("the pod has %d claims, want %d", len(pod.Spec.ResourceClaims), containers)
	}
	e.Eventually("its template", func(ctx context.Context) error {
		return e.Client.Get(ctx, e.Key(*pod.Spec.ResourceClaims[0].ResourceClaimTemplateName),
			&resourceapi.ResourceClaimTemplate{})
	})
}

func TestSharesAreServedOrRefusedSkew(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{})
	cases := []admissionCase{
		refuses("write it with a unit", lab.GPUMemory("10")),
		admits("gpupack; main: gpu=1", lab.GPUs(1), lab.Annotated("nvidia.com/other", "x")),
	}
	for _, option := range []lab.PodOption{lab.GPUMemory("2Gi"), limited(hamiMemory), lab.Annotated("gpu-memory", "2048")} {
		if e.Minor() < 36 {
			cases = append(cases, refuses("That needs Kubernetes 1.36", option))
		} else {
			cases = append(cases, admits("gpupack; main: 0=2048mi gpu-memory=2Gi", option))
		}
	}
	for _, c := range cases {
		e.Must(c.check(t.Context(), e.Kube, e.Namespace))
	}
	for _, name := range []string{"gpupack-shares", "gpupack-shares-class"} {
		e.Eventually("a clean type check of "+name, func(ctx context.Context) error {
			policy, err := e.Kube.AdmissionregistrationV1().ValidatingAdmissionPolicies().Get(ctx, name, metav1.GetOptions{})
			if err != nil || policy.Status.TypeChecking == nil {
				return errors.Join(errors.New("there is none"), err)
			}
			if warnings := policy.Status.TypeChecking.ExpressionWarnings; len(warnings) > 0 {
				return lab.Abort(fmt.Errorf("it warns of %v", warnings))
			}
			return nil
		})
	}
}

// warningList collects the API server's warnings.
type warningList []string

func (w *warningList) HandleWarningHeader(_ int, _, text string) { *w = append(*w, text) }

// injector stands for a webhook that puts a container first in the pods that ask for it.
const injector = `
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicy
metadata: {name: injector}
spec:
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}]
  matchConditions:
  - name: asked-and-not-done
    expression: object.metadata.?annotations.inject.hasValue() && size(object.spec.containers) == 1
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        [JSONPatch{op: 'add', path: '/spec/containers/0', value: {'name': dyn('proxy'), 'image': dyn('proxy'),
          'resources': dyn({'limits': {'gpupack.io/gpu-memory': '1Gi'}})}}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingAdmissionPolicyBinding
metadata: {name: injector}
spec: {policyName: injector}
`

// The lab has one set of chart values, so the others get an API server of their own.
func TestSharesUnderOtherValues(t *testing.T) {
	t.Parallel()
	c := apicluster.StartIn(t, filepath.Join("..", "..", ".lab", "share-policies"))
	var warnings warningList
	config := rest.CopyConfig(c.Config)
	config.WarningHandler, config.WarningHandlerWithContext = &warnings, nil
	kube := kubernetes.NewForConfigOrDie(config)
	want := func(values string, cases ...admissionCase) {
		t.Helper()
		for _, test := range cases {
			c.Must(lab.Poll(t.Context(), values,
				func(ctx context.Context) error { return test.check(ctx, kube, apicluster.Namespace) }))
		}
	}
	ten, fraction, stock := lab.GPUMemory("10Gi"), lab.Annotated("gpu-fraction", "0.25"), forScheduler(stockName)
	exempt := func(pod *corev1.Pod) { pod.Labels = map[string]string{"gpupack.io/routing": "disabled"} }

	c.ReplacePolicies("--kube-version=1.34.0")
	const noPolicy = ": the MutatingAdmissionPolicy gpupack-shares has not given the pod its claims"
	want("the plain manifest", refuses("gpupack.io/gpu-memory"+noPolicy, ten, stock), refuses("gpu-fraction"+noPolicy, fraction),
		refuses("nvidia.com/gpumem"+noPolicy, limited(hamiMemory)),
		refuses(noPolicy, ten, lab.ClaimTemplate("gpupack-share-81000mi")),
		refuses("spec.nodeName", ten, objects.BoundTo("node")), admits("gpupack; main: gpu=1", lab.GPUs(1)))

	c.AddPolicies("--kube-version=1.36.0", "--show-only=templates/shares/translation.yaml")
	want("the plain manifest and its policies", admits(tenGiAdmitted, ten, stock),
		refuses("gpu-fraction must be", lab.Annotated("gpu-fraction", "2"), stock))

	c.ReplacePolicies("--set=draDriver.memoryShares=false")
	const off = ": shares of a GPU need the chart values"
	want("no shares", refuses("gpupack.io/gpu-memory"+off, ten), refuses("gpu-fraction"+off, fraction, stock),
		refuses(off, ten, objects.BoundTo("node"), stock),
		admits("kai-scheduler; main:", fraction, forScheduler("kai-scheduler")))

	c.ReplacePolicies("--set=scheduler.aliases={kai-scheduler}")
	const quarter = "gpupack; main: 0=250000ppm GPU_PORTION=0.25"
	kai := forScheduler("kai-scheduler")
	want("the defaults", admits(quarter, fraction, stock), admits(quarter, fraction, kai), admits("gpupack; main:", kai),
		refuses("draDriver.mps", ten, lab.GPUCompute(30)), refuses("spec.nodeName", fraction, stock, objects.BoundTo("node")),
		admits("default-scheduler; main:", fraction, stock, exempt), admits(tenGiAdmitted, ten, stock, exempt))
	if len(warnings) > 0 {
		t.Errorf("pods without gpucores got the warnings %q", warnings)
	}
	cores := admits("gpupack; main: 0=2048mi-compute30 gpu-memory=2Gi", limited(hamiMemory+", nvidia.com/gpucores: 30"), stock)
	c.Must(lab.Poll(t.Context(), "a warning of gpucores without MPS", func(ctx context.Context) error {
		err := cores.check(ctx, kube, apicluster.Namespace)
		return errors.Join(err, lacking(fmt.Sprint(warnings), "nvidia.com/gpucores is counted by the scheduler but not enforced"))
	}))

	c.Create((&lab.Env{Lab: c.Lab, T: t}).Decode(injector)...)
	want("an injected container", admits("gpupack; proxy: 0=1024mi gpu-memory=1Gi; main: 1=2048mi gpu-memory=2Gi",
		limited(hamiMemory), lab.Annotated("inject", "")))

	c.Must(c.Client.Patch(t.Context(), &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: apicluster.Namespace}},
		client.RawPatch(types.MergePatchType, []byte(`{"metadata": {"labels": {"gpupack.io/routing": "disabled"}}}`))))
	want("an exempt namespace", admits("default-scheduler; main: gpu=1 gpumem=2048", limited(hamiMemory), stock))
}
