package chart

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpupack/gpupack/internal/deviceplugin"
	"github.com/gpupack/gpupack/internal/dra"
	"github.com/gpupack/gpupack/internal/schema"
)

const ourImage = "--set=image.repository=registry.example/gpupack"

func TestNVIDIAValuesFiles(t *testing.T) {
	t.Parallel()
	for file, wantNotes := range map[string][]string{
		"nvidia-device-plugin.yaml": {"  mps: ", "  nfd: ", "  gfd.securityContext: ", "placed by labels of Node Feature Discovery"},
		"nvidia-dra-driver.yaml":    {"  controller: ", "  gpuResourcesEnabledOverride: "},
	} {
		t.Run(file, func(t *testing.T) {
			t.Parallel()
			values := readFile(t, "testdata/"+file)
			wantRefusal(t, values, "image.repository: ", "is NVIDIA's image")
			m := render(t, values, ourImage)
			for _, agent := range agents {
				wantArgs(t, m.pod(t, agent), "--fail-on-init-error=false")
				wantEnv(t, m.pod(t, agent), "NVIDIA_VISIBLE_DEVICES", "void")
			}
			wantFlagsParse(t, m)
			wantAll(t, notes(t, values, ourImage), wantNotes...)
		})
	}
}

func TestValuesBecomeFlags(t *testing.T) {
	t.Parallel()
	m := render(t, `
migStrategy: mixed
failOnInitError: true
deviceListStrategy: [envvar, cdi-annotations]
deviceIDStrategy: index
deviceDiscoveryStrategy: nvml
sharedDevicesAllocationPolicy: packed
compatWithCPUManager: true
gdrcopyEnabled: true
gdsEnabled: false
mofedEnabled: true
nvidiaDevRoot: /
logVerbosity: "4"
metricsPort: 9500
extraArgs: [--profiling]
gfd: {enabled: false, noTimestamp: true}
cdi: {nvidiaHookPath: /usr/local/nvidia/toolkit/nvidia-cdi-hook, featureFlags: "a,b"}
config: {name: mine, default: small, fallbackStrategies: [empty]}
`)
	for _, agent := range agents {
		wantArgs(t, m.pod(t, agent),
			"--mig-strategy=mixed", "--fail-on-init-error=true", "--device-list-strategy=envvar,cdi-annotations",
			"--device-id-strategy=index", "--device-discovery-strategy=nvml", "--shared-devices-allocation-policy=packed",
			"--pass-device-specs=true", "--gdrcopy-enabled=true", "--gds-enabled=false", "--mofed-enabled=true",
			"--dev-root=/", "--v=4", "--profiling", "--http-endpoint=:9500", "--label-node=false", "--no-timestamp=true",
			"--nvidia-cdi-hook-path=/usr/local/nvidia/toolkit/nvidia-cdi-hook", "--cdi-feature-flags=a,b",
			"--config-dir=/available-configs", "--default-config=small", "--fallback-strategies=empty")
	}
	wantFlagsParse(t, m)
	wantArgs(t, render(t, "{nvidiaCDIHookPath: /hook, noTimestamp: true}").pod(t, draDriver), "--nvidia-cdi-hook-path=/hook", "--no-timestamp=true")
}

// A flag would outrank the config files, so an unset value must not become one.
func TestUnsetValuesLeaveConfigFilesInCharge(t *testing.T) {
	t.Parallel()
	for _, arg := range render(t, "").pod(t, devicePlugin).Spec.Containers[0].Args {
		name, _, _ := strings.Cut(arg, "=")
		if slices.Contains([]string{"--mig-strategy", "--device-list-strategy", "--device-id-strategy", "--pass-device-specs", "--gds-enabled"}, name) {
			t.Errorf("the default has %s", arg)
		}
	}
}

func TestValuesReachThePods(t *testing.T) {
	t.Parallel()
	m := render(t, `
nodeSelector: {pool: gpu}
runtimeClassName: nvidia
podLabels: {team: ml, app.kubernetes.io/name: other}
podAnnotations: {a: common}
podSecurityContext: {supplementalGroups: [44]}
securityContext: {privileged: true, readOnlyRootFilesystem: false}
resources: {limits: {memory: 1Gi}}
env: [{name: DP_DISABLE_HEALTHCHECKS, value: "109"}]
devicePlugin:
  enableHostNetwork: true
  resources: {limits: {memory: 2Gi}}
  containers: {main: {env: [{name: DP_DISABLE_HEALTHCHECKS, value: all}]}}
kubeletPlugin:
  nodeSelector: {dra: "yes"}
  priorityClassName: high
  podAnnotations: {a: own}
  tolerations: [{operator: Exists}]
`)
	type seen struct {
		Selector                             map[string]string
		Priority, Annotation, Memory, Health string
		Tolerations                          int
		HostNetwork                          bool
	}
	for agent, want := range map[string]seen{
		devicePlugin: {map[string]string{"kubernetes.io/os": "linux", "pool": "gpu"}, "system-node-critical", "common", "2Gi", "all", 2, true},
		draDriver:    {map[string]string{"kubernetes.io/os": "linux", "pool": "gpu", "dra": "yes"}, "high", "own", "1Gi", "109", 1, false},
	} {
		pod := m.pod(t, agent)
		c := pod.Spec.Containers[0]
		got := seen{
			pod.Spec.NodeSelector, pod.Spec.PriorityClassName, pod.Annotations["a"], c.Resources.Limits.Memory().String(),
			c.Env[len(c.Env)-1].Value, len(pod.Spec.Tolerations), pod.Spec.HostNetwork,
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", agent, diff)
		}
		wantEnv(t, pod, "DP_DISABLE_HEALTHCHECKS", want.Health)
		if pod.Labels["team"] != "ml" || pod.Labels["app.kubernetes.io/name"] != "gpupack" {
			t.Errorf("%s has the labels %v, want the new one and its selector's intact", agent, pod.Labels)
		}
		if *pod.Spec.RuntimeClassName != "nvidia" || len(pod.Spec.SecurityContext.SupplementalGroups) != 1 || *c.SecurityContext.ReadOnlyRootFilesystem {
			t.Errorf("%s lacks the runtime class or a security context: %v", agent, pod.Spec)
		}
	}
}

func TestBadValuesAreNamed(t *testing.T) {
	t.Parallel()
	for values, wants := range map[string][]string{
		"migStrategi: mixed":                                                     {"migStrategi"},
		"scheduler: {routing: {enable: true}}":                                   {"/scheduler/routing", "enable"},
		"resources: {limit: {memory: 1Gi}}":                                      {"/resources", "limit"},
		"tolerations: [{keys: a}]":                                               {"/tolerations/0", "keys"},
		"migStrategy: Mixed":                                                     {"/migStrategy", "'mixed'"},
		"deviceListStrategy: cdi":                                                {"/deviceListStrategy"},
		"scheduler: {policy: binpack}":                                           {"/scheduler/policy", "'best-fit'"},
		"scheduler: {domainLabels: [rack, no key]}":                              {"/scheduler/domainLabels/1"},
		"scheduler: {domainLabels: [rack, rack]}":                                {"/scheduler/domainLabels", "equal"},
		"scheduler: {domainLabels: [a, b, c, d, e, f, g, h, i]}":                 {"/scheduler/domainLabels", "maxItems"},
		"scheduler: {domainLabels: [" + schema.LabelClique + "]}":                {"scheduler.domainLabels: ", "come first"},
		"kubeletRoot: var/lib/kubelet":                                           {"/kubeletRoot"},
		"kubeletRoot: null":                                                      {"kubeletRoot"},
		`gfd: {enabled: "false"}`:                                                {"/gfd/enabled"},
		"image: {tag: 1.10}":                                                     {"/image/tag"},
		"nodeSelector: {gpu: true}":                                              {"/nodeSelector/gpu"},
		"config: {name: a, map: {b: ''}}":                                        {"config.name and config.map"},
		"config: {default: a, map: {b: ''}}":                                     {`config.default: "a"`},
		"deviceDiscoveryStrategy: tegra":                                         {"deviceDiscoveryStrategy: ", "Tegra"},
		"securityContext: {privileged: false}":                                   {"securityContext: ", "privileged"},
		"podSecurityContext: {runAsUser: 1000}":                                  {"podSecurityContext: ", "root"},
		"resources: {gpus: {enabled: false}}":                                    {"draDriver.enabled"},
		`config: {map: {a: "sharing:\n  mps:\n    resources: [{replicas: 2}]"}}`: {"config.map.a: sharing.mps", "MPS"},
	} {
		t.Run(values, func(t *testing.T) {
			t.Parallel()
			wantRefusal(t, values, wants...)
		})
	}
}

func TestEveryListedNVIDIAValueIsAnswered(t *testing.T) {
	t.Parallel()
	var lists map[string][]struct {
		Name string `json:"name"`
	}
	if err := yaml.Unmarshal([]byte(readFile(t, chartDir+"/files/nvidia-values.yaml")), &lists); err != nil {
		t.Fatal(err)
	}
	set := func(list string) (args, lines []string) {
		for _, value := range lists[list] {
			args, lines = append(args, "--set="+value.Name+"=something"), append(lines, " "+value.Name+": ")
		}
		return args, lines
	}

	args, lines := set("ignored")
	wantAll(t, notes(t, "", args...), lines...)
	if diff := cmp.Diff(render(t, ""), render(t, "", args...)); diff != "" {
		t.Errorf("values with no effect have one:\n%s", diff)
	}
	args, lines = set("refused")
	_, err := template(t, "", args...)
	wantAll(t, fmt.Sprint(err), lines...)
}

// Helm removes a value that is set to null, which a template must then do without.
func TestEveryOptionalValueMayBeNull(t *testing.T) {
	t.Parallel()
	var root property
	if err := json.Unmarshal([]byte(readFile(t, chartDir+"/values.schema.json")), &root); err != nil {
		t.Fatal(err)
	}
	delete(root.Properties, "enabled")
	wantFlagsParse(t, render(t, "", root.nulls("")...))
}

type property struct {
	Properties map[string]property `json:"properties"`
	Required   []string            `json:"required"`
}

func (p property) nulls(prefix string) []string {
	var args []string
	for name, child := range p.Properties {
		if slices.Contains(p.Required, name) {
			args = append(args, child.nulls(prefix+name+".")...)
		} else {
			args = append(args, "--set="+prefix+name+"=null")
		}
	}
	return args
}

func wantFlagsParse(t *testing.T, m manifest) {
	t.Helper()
	for agent, command := range map[string]*cobra.Command{devicePlugin: deviceplugin.NewCommand(), draDriver: dra.NewCommand()} {
		if err := command.ParseFlags(m.pod(t, agent).Spec.Containers[0].Args); err != nil {
			t.Errorf("%s: %v", agent, err)
		}
	}
}

func wantEnv(t *testing.T, pod *corev1.PodTemplateSpec, name, want string) {
	t.Helper()
	c := pod.Spec.Containers[0]
	got := slices.DeleteFunc(slices.Clone(c.Env), func(v corev1.EnvVar) bool { return v.Name != name })
	if len(got) != 1 || got[0].Value != want {
		t.Errorf("%s has %v, want %s=%s once", c.Name, got, name, want)
	}
}
