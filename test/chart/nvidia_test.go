package chart

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

// nvidiaChart returns the chart of the device plugin that hack/nvidia pins.
func nvidiaChart(t *testing.T) string {
	t.Helper()
	out, err := exec.CommandContext(t.Context(), "go", "mod", "download",
		"-C", "../../hack/nvidia", "-json", "github.com/NVIDIA/k8s-device-plugin").Output()
	if err != nil && os.Getenv("CI") != "true" {
		t.Skipf("NVIDIA's module cannot be downloaded: %v\n%s", err, out)
	}
	var module struct{ Dir string }
	if err := json.Unmarshal(out, &module); err != nil || module.Dir == "" {
		t.Fatalf("download NVIDIA's module: %v\n%s", err, out)
	}
	return filepath.Join(module.Dir, "deployments/helm/nvidia-device-plugin")
}

// The error for a stray key says that NVIDIA's chart ignored it, which must be true.
func TestEveryValueThatNVIDIAsChartReadsIsKnown(t *testing.T) {
	t.Parallel()
	dir := nvidiaChart(t)
	templates, _ := filepath.Glob(dir + "/templates/*")
	var root property
	err := json.Unmarshal([]byte(readFile(t, chartDir+"/values.schema.json")), &root)
	if err != nil || len(templates) == 0 {
		t.Fatalf("%v, and %d templates in %s", err, len(templates), dir)
	}
	for _, file := range templates {
		for _, match := range regexp.MustCompile(`\.Values\.([\w.]+)`).FindAllStringSubmatch(readFile(t, file), -1) {
			section := root
			for key := range strings.SplitSeq(match[1], ".") {
				inner, known := section.Properties[key]
				if !known && section.Properties != nil {
					t.Errorf("%s reads %s", filepath.Base(file), match[1])
				}
				section = inner
			}
		}
	}
	render(t, readFile(t, dir+"/values.yaml"), ourImage)
}

func TestFormsThatNVIDIAsChartRenders(t *testing.T) {
	t.Parallel()
	theirs := nvidiaChart(t)
	const none = `{affinity: %[1]s, nodeSelector: %[1]s, tolerations: %[1]s, imagePullSecrets: %[1]s,
  podSecurityContext: %[1]s, priorityClassName: %[1]s, runtimeClassName: %[1]s, migStrategy: %[1]s,
  deviceListStrategy: %[1]s, deviceIDStrategy: %[1]s,
  nvidiaDriverRoot: %[1]s, nvidiaDevRoot: %[1]s, fullnameOverride: %[1]s, namespace: %[1]s, image: {tag: %[1]s},
  cdi: {nvidiaHookPath: %[1]s, featureFlags: %[1]s}, config: {default: %[1]s}}`
	const unset = "{tolerations: null, priorityClassName: null}"
	for name, tc := range map[string]struct{ written, plain string }{
		"switches in quotes": {
			`{failOnInitError: "false", gdsEnabled: "True", mofedEnabled: "no", gdrcopyEnabled: 1,
  compatWithCPUManager: "0", noTimestamp: "true", gfd: {enabled: "false"},
  devicePlugin: {enabled: "true", enableHostNetwork: "false"}}`,
			`{failOnInitError: false, gdsEnabled: true, mofedEnabled: false, gdrcopyEnabled: true,
  compatWithCPUManager: false, noTimestamp: true, gfd: {enabled: false}}`,
		},
		"switches left empty": {
			`{failOnInitError: "", gdsEnabled: {}, gfd: {enabled: null}, devicePlugin: {enabled: ""}}`,
			"{gfd: {enabled: false}, devicePlugin: {enabled: false}}",
		},
		"empty text":  {fmt.Sprintf(none, `""`), unset},
		"empty lists": {fmt.Sprintf(none, "[]"), unset},
		"false":       {fmt.Sprintf(none, "false"), unset},
		"no resources": {`{resources: "", updateStrategy: [], securityContext: ""}`,
			"{resources: null, updateStrategy: null}"},
		"keywords in capitals": {
			"{migStrategy: Mixed, deviceIDStrategy: UUID, image: {pullPolicy: always}}",
			"{migStrategy: mixed, deviceIDStrategy: uuid, image: {pullPolicy: Always}}",
		},
		"numbers as names": {
			`{config: {default: 4090, map: {4090: "version: v1"}}, priorityClassName: 20260101, ` +
				`nodeSelector: {gpu: true, generation: 9}, podAnnotations: {port: 9400}}`,
			`{config: {default: "4090", map: {"4090": "version: v1"}}, priorityClassName: "20260101", ` +
				`nodeSelector: {gpu: "true", generation: "9"}, podAnnotations: {port: "9400"}}`,
		},
		"lists and commas": {
			`{config: {name: mine, fallbackStrategies: "named, empty"}, cdi: {featureFlags: [a, b]}, ` +
				`imagePullSecrets: [pull]}`,
			`{config: {name: mine, fallbackStrategies: [named, empty]}, cdi: {featureFlags: "a,b"}, ` +
				`imagePullSecrets: [{name: pull}]}`,
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			_, err := helm(t, tc.written, "template", "nvidia", theirs, "--namespace="+namespace, "--values=-")
			if err != nil {
				t.Errorf("NVIDIA's chart does not render this: %v", err)
			}
			if diff := cmp.Diff(render(t, tc.plain), render(t, tc.written)); diff != "" {
				t.Errorf("(-plain +written):\n%s", diff)
			}
		})
	}
}

func TestStrayKeysAreToldWhereTheyBelong(t *testing.T) {
	t.Parallel()
	const values = `
flags: {migStrategy: mixed}
sharing: {timeSlicing: {}}
timeSlicing: {}
MIG_STRATEGY: single
gfd.enabled: true
mig: {strategy: single}
toolkit: {enabled: false}
devicePlugin: {config: {name: mine}}
gfd: {nodeSelector: {a: b}}
config: {hide: [0]}
colour: red
` + "cdi:\n  nvidiaHookPath: null\n\u00a0\u00a0featureFlags: a\n"
	theirs := nvidiaChart(t)
	withStrays, err := helm(t, values, "template", "nvidia", theirs, "--namespace="+namespace, "--values=-")
	without, _ := helm(t, "", "template", "nvidia", theirs, "--namespace="+namespace)
	if err != nil || withStrays != without {
		t.Errorf("NVIDIA's chart does not ignore these keys: %v", err)
	}
	const ignored = ": There is no such value. NVIDIA's chart ignored this key too, so it has had no effect. "
	wantRefusal(t, values,
		"- flags"+ignored+"It belongs in a config file under config.map, as flags. "+
			"At the top level of the values you can set migStrategy.",
		"- sharing"+ignored+"It belongs in a config file",
		"- timeSlicing"+ignored+"It belongs in a config file under config.map, as sharing.timeSlicing.",
		"- MIG_STRATEGY"+ignored+"It belongs at migStrategy, or in a config file under config.map, as flags.migStrategy.",
		"- gfd.enabled"+ignored+"Its dots must be levels of indentation.",
		"- mig"+ignored+"The GPU Operator's `mig.strategy` is `migStrategy` here.",
		"- toolkit"+ignored+"It belongs in the GPU Operator's release.",
		"- devicePlugin.config"+ignored+"It belongs at config.",
		"- gfd.nodeSelector"+ignored+"It belongs at nodeSelector.",
		"- config.hide"+ignored+"It belongs in a config file under config.map, as hide.",
		`- \u00a0\u00a0featureFlags`+ignored+"It has a pasted character",
		"- colour"+ignored+"Remove it")
}
