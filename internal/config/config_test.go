package config

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/pflag"
	"golang.org/x/text/encoding/unicode"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// newSource returns a source over a folder with the given files. In args, DIR
// stands for that folder.
func newSource(t *testing.T, files map[string]string, args ...string) *Source {
	t.Helper()
	dir := t.TempDir()
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	fs := pflag.NewFlagSet("", pflag.ContinueOnError)
	source := NewSource(fs)
	for i := range args {
		args[i] = strings.ReplaceAll(args[i], "DIR", dir)
	}
	if err := fs.Parse(args); err != nil {
		t.Fatal(err)
	}
	if err := ApplyEnv(fs); err != nil {
		t.Fatal(err)
	}
	return source
}

func load(t *testing.T, content string, args ...string) (*Config, error) {
	t.Helper()
	return newSource(t, map[string]string{"config.yaml": content},
		append(args, "--config-file=DIR/config.yaml")...).Load("")
}

func mustLoad(t *testing.T, content string, args ...string) *Config {
	t.Helper()
	config, err := load(t, content, args...)
	if err != nil {
		t.Fatal(err)
	}
	return config
}

const everyNVIDIAKey = `version: v1
flags:
  migStrategy: mixed
  failOnInitError: false
  nvidiaDriverRoot: /run/nvidia/driver
  nvidiaDevRoot: /
  mpsRoot: /run/nvidia/mps
  gdrcopyEnabled: true
  gdsEnabled: true
  mofedEnabled: true
  useNodeFeatureAPI: true
  deviceDiscoveryStrategy: nvml
  plugin:
    passDeviceSpecs: true
    deviceListStrategy: [envvar, cdi-cri]
    deviceIDStrategy: index
    cdiAnnotationPrefix: nvidia.cdi.k8s.io/
    nvidiaCTKPath: /opt/nvidia-ctk
    containerDriverRoot: /host
    sharedDevicesAllocationPolicy: packed
  gfd: {oneshot: false, noTimestamp: true, sleepInterval: 60s, outputFile: /gfd, machineTypeFile: /type}
resources:
  gpus: [{pattern: "*A100*", name: a100}]
  mig: [{pattern: 1g.5gb, name: small}]
sharing:
  timeSlicing:
    renameByDefault: true
    failRequestsGreaterThanOne: true
    resources:
    - {name: nvidia.com/gpu, replicas: 4, rename: slice, devices: [0, "1:0"]}
imex: {channelIDs: [], required: false}
`

func TestReadsEveryKeyHoweverItIsSaved(t *testing.T) {
	want := &Config{
		Version: "v1",
		Flags: Flags{
			MIGStrategy: MIGMixed, DriverRoot: "/run/nvidia/driver", DevRoot: "/", MPSRoot: "/run/nvidia/mps",
			GDRCopy: true, GDS: true, MOFED: true, UseNodeFeatureAPI: true, DiscoveryStrategy: "nvml",
			Plugin: Plugin{
				PassDeviceSpecs: true, ListStrategies: ListStrategies{ListEnvVar, ListCDICRI}, IDStrategy: IDIndex,
				CDIAnnotationPrefix: "nvidia.cdi.k8s.io/", HookPath: "/opt/nvidia-ctk",
				ContainerDriverRoot: "/host", SharedPolicy: "packed",
			},
			GFD: GFD{NoTimestamp: true, SleepInterval: "60s", OutputFile: "/gfd", MachineTypeFile: "/type"},
		},
		Resources: Resources{GPUs: []NamedPattern{{"*A100*", "a100"}}, MIG: []NamedPattern{{"1g.5gb", "small"}}},
		Sharing: Sharing{TimeSlicing: TimeSlicing{RenameByDefault: true,
			FailRequestsGreaterThanOne: true, Resources: []SlicedResource{
				{
					Name: "nvidia.com/gpu", Rename: "slice", Replicas: 4,
					Devices: DeviceSelector{Refs: []DeviceRef{"0", "1:0"}},
				},
			}}},
		IMEX:   IMEX{ChannelIDs: []int{}},
		Health: Health{RecurrenceLimit: 3},
	}
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(everyNVIDIAKey)
	if err != nil {
		t.Fatal(err)
	}
	for name, content := range map[string]string{
		"clean":        everyNVIDIAKey,
		"BOM and CRLF": "\ufeff" + strings.ReplaceAll(everyNVIDIAKey, "\n", "\r\n\r\n"),
		"UTF-16":       utf16,
		"a title":      "# GPU settings\n---\n" + everyNVIDIAKey + "---\n",
		"all in quotes": strings.NewReplacer("true", `"true"`, "false", `'False'`,
			"replicas: 4", `replicas: "4"`, "[0,", `["0",`).Replace(everyNVIDIAKey),
		"keys in capitals": strings.NewReplacer("migStrategy",
			"MIGSTRATEGY", "sharing", "Sharing").Replace(everyNVIDIAKey),
	} {
		t.Run(name, func(t *testing.T) {
			if diff := cmp.Diff(want, mustLoad(t, content)); diff != "" {
				t.Errorf("config (-want +got):\n%s", diff)
			}
		})
	}
}

func TestErrorsNameTheFileAndTheKey(t *testing.T) {
	sliced := func(entries string) string { return "sharing: {timeSlicing: {resources: [" + entries + "]}}" }
	for content, want := range map[string]string{
		"flags: {plugin: {colour: red}}": "line 1: flags.plugin.colour: unknown key",
		"flags: {deviceListStrategy: envvar}": "flags.deviceListStrategy: misplaced key; " +
			"did you mean flags.plugin.deviceListStrategy?",
		"sharing: {timeSlicing: {replicas: 2}}":        "did you mean sharing.timeSlicing.resources[*].replicas?",
		"flags: {gdsEnabled: true, GDSEnabled: false}": "given twice",
		"version: v1\nversion: v1":                     "line 2",
		"version: v1\n---\nhide: [0]":                  "more than one YAML document",
		"GPU settings":                                 "want keys with values",
		"version: v2":                                  "version: Unsupported value",
		"flags: {gdsEnabled: maybe}":                   "flags.gdsEnabled: want true or false",
		"flags: {migStrategy: both}": `flags.migStrategy: Unsupported value: "both": ` +
			`supported values: "none", "single", "mixed"`,
		"flags: {plugin: {deviceListStrategy: []}}":      "flags.plugin.deviceListStrategy: Required",
		"flags: {deviceDiscoveryStrategy: tegra}":        "does not support Tegra",
		"flags: {deviceDiscoveryStrategy: vgpu}":         "does not support vGPU",
		"sharing: {mps: {}}":                             "sharing.mps.resources: Required",
		"imex: {channelIDs: [1]}":                        "imex.channelIDs: Invalid value: [1]: must be [] or [0]",
		"flags:\n\u00a0\u00a0migStrategy: mixed":         "line 2: has a pasted no-break space",
		"resources: {gpus: [{pattern: “T4”, name: t4}]}": "line 1: has a pasted left double quotation mark",
		"resources: {gpus: [{name: a, pattern: '" + strings.Repeat("*",
			300) + "'}]}": "resources.gpus[0].pattern: Too long",
		"hide: [" + strings.Repeat("x, ", 40_000) + "]": "and 39990 more",
		"version: " + strings.Repeat("v", 100_000):      `supported values: "v1"`,
		"hostRoot: /":                   "unknown key",
		"hide: 3":                       "hide: want a list",
		"hide: [GPU-1]":                 "hide[0]: Invalid value",
		"health: {ignoreXIDs: [13, x]}": "health.ignoreXIDs[1]",
		"resources: {gpus: [{pattern: '*', name: ../x}]}":                "resources.gpus[0].name",
		sliced("{name: gpu, replicas: 0}"):                               "resources[0].replicas",
		sliced("{name: gpu, replicas: 99999999}"):                        "between 1 and 100000",
		sliced("{replicas: 2}"):                                          "resources[0].name",
		sliced("{name: gpu, replicas: 2, devices: some}"):                `resources[0].devices: want "all"`,
		sliced("{name: gpu, replicas: 2}, {name: gpu, replicas: 3}"):     "resources[1].name",
		sliced("{name: gpu, replicas: 2, rename: example.com/my-slice}"): "resources[0].rename",
		"#" + strings.Repeat(" ", maxFileBytes):                          "larger than the limit",
	} {
		if _, err := load(t, content); err == nil || !strings.Contains(err.Error(), want) ||
			!strings.Contains(err.Error(), "config.yaml") {
			t.Errorf("%.80s: got %v, want the file's name and %q", content, err, want)
		} else if len(err.Error()) > 1000 {
			t.Errorf("%.80s: the error has %d bytes", content, len(err.Error()))
		}
	}
}

func TestFlagBeatsEnvironmentBeatsFileBeatsDefault(t *testing.T) {
	t.Setenv("MIG_STRATEGY", "none")
	t.Setenv("DEVICE_ID_STRATEGY", "uuid")
	t.Setenv("GDS_ENABLED", "")
	t.Setenv("DP_DISABLE_HEALTHCHECKS", "48, 79")
	t.Setenv("NVIDIA_DRIVER_ROOT", "/env")
	c := mustLoad(t, everyNVIDIAKey, "--mig-strategy=single",
		"--nvidia-driver-root=/flag", "--default-device-list-strategy=volume-mounts")
	got := fmt.Sprintf("%v %v %v %v %v %v", c.Flags.MIGStrategy, c.Flags.DriverRoot,
		c.Flags.Plugin.IDStrategy, c.Flags.GDS, c.Flags.Plugin.ListStrategies, c.Health.Ignore)
	if want := "single /flag uuid true [envvar cdi-cri] [48 79]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
	if got := mustLoad(t, "", "--default-device-list-strategy=cdi-cri").Flags.Plugin.ListStrategies; !cmp.Equal(got,
		ListStrategies{ListCDICRI}) {
		t.Errorf("with no key the strategies are %q, want the changed default", got)
	}
	for file, want := range map[string]bool{"": false, "flags: {failOnInitError: true}": true} {
		if got := mustLoad(t, file, "--default-fail-on-init-error=false").Flags.FailOnInitError; got != want {
			t.Errorf("with the file %q, failOnInitError is %t", file, got)
		}
	}
}

func TestLocalRoots(t *testing.T) {
	host := t.TempDir()
	if err := os.Symlink("/opt/driver-580", filepath.Join(host, "current")); err != nil {
		t.Fatal(err)
	}
	for name, tc := range map[string]struct{ flags, arg, driver, dev string }{
		"not in a pod":      {"nvidiaDriverRoot: /opt/a", "--driver-root-ctr-path=DIR/absent", "/opt/a", ""},
		"mounted by itself": {"nvidiaDriverRoot: /opt/a", "--driver-root-ctr-path=" + host, host, ""},
		"the host's root":   {"plugin: {containerDriverRoot: /tmp}", "--host-root=" + host, host, ""},
		"below the host root": {
			"nvidiaDriverRoot: /opt/a, nvidiaDevRoot: /", "--host-root=" + host, host + "/opt/a", host,
		},
		"through a link": {"nvidiaDriverRoot: /current", "--host-root=" + host, host + "/opt/driver-580", ""},
	} {
		if driver, dev := mustLoad(t, "flags: {"+tc.flags+"}", tc.arg).LocalRoots(); driver != tc.driver ||
			dev != tc.dev {
			t.Errorf("%s: got %q and %q, want %q and %q", name, driver, dev, tc.driver, tc.dev)
		}
	}
}

func TestPatterns(t *testing.T) {
	for pattern, want := range map[Pattern]bool{
		"Tesla T4": true, "*": true, "*T4": true, "Tesla*": true, "*la*": true, "T*T**4": true, "Tesla T4*": true,
		"Tesla": false, "T4": false, "*T": false, "esla*": false,
		"*T4*T4": false, "Tesla T*T4": false, "Tesla.T4": false,
	} {
		if got := pattern.Matches("Tesla T4"); got != want {
			t.Errorf("%q matches: %t", pattern, got)
		}
	}
}

func TestIMEX(t *testing.T) {
	const file = "imex: {channelIDs: [0], required: true}"
	for name, tc := range map[string]struct {
		file, variable, arg string
		want                IMEX
	}{
		"off by default":             {},
		"from the file":              {file: file, want: IMEX{[]int{0}, true}},
		"from the environment":       {variable: "0", arg: "--imex-required", want: IMEX{[]int{0}, true}},
		"the flag replaces the list": {file: file, arg: "--imex-channel-ids=0", want: IMEX{[]int{0}, true}},
		"the flag empties the list":  {file: file, arg: "--imex-channel-ids=", want: IMEX{Required: true}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("IMEX_CHANNEL_IDS", tc.variable)
			if diff := cmp.Diff(tc.want, mustLoad(t, tc.file, tc.arg).IMEX); diff != "" {
				t.Errorf("IMEX (-want +got):\n%s", diff)
			}
		})
	}
}

func TestLabelChoosesTheFile(t *testing.T) {
	both := map[string]string{"default": "hide: [0]", "a": "hide: [1]", "..data": ""}
	one := map[string]string{"a": "hide: [1]", "..data": ""}
	for name, tc := range map[string]struct {
		files            map[string]string
		label, arg, want string
	}{
		"by label":            {files: both, label: "a", want: "[1]"},
		"the default":         {files: both, arg: "--default-config=a", want: "[1]"},
		"named":               {files: both, want: "[0]"},
		"single":              {files: one, want: "[1]"},
		"empty":               {files: one, arg: "--fallback-strategies=named,empty", want: "[]"},
		"nothing to fall on":  {files: one, arg: "--fallback-strategies=named", want: "names no config"},
		"a missing key":       {files: both, label: "b", want: `there is no config "b"`},
		"a label is not path": {files: both, label: "./a", want: `there is no config "./a"`},
	} {
		t.Run(name, func(t *testing.T) {
			c, err := newSource(t, tc.files, "--config-dir=DIR", tc.arg).Load(tc.label)
			got := fmt.Sprint(err)
			if err == nil {
				got = fmt.Sprint(c.Hide)
			}
			if !strings.Contains(got, tc.want) {
				t.Errorf("got %s, want %s", got, tc.want)
			}
		})
	}
}

func TestOffers(t *testing.T) {
	const t4 = "GPU-aaaaaaaa-0000-0000-0000-000000000000"
	machine := &gpu.Machine{GPUs: []gpu.GPU{
		{Index: 0, UUID: t4, Product: "Tesla T4"},
		{Index: 1, UUID: "GPU-b", Product: "NVIDIA A100"},
		{Index: 2, UUID: "GPU-c", Product: "NVIDIA A100", MIG: gpu.MIG{Enabled: true, Instances: []gpu.MIGInstance{
			{Index: 0, UUID: "MIG-a", Profile: "1g.5gb+me"}, {Index: 1, UUID: "MIG-b", Profile: "3g.20gb"},
		}}},
		{Index: 3, Lost: true},
		{Index: 4, UUID: "GPU-d", Product: "NVIDIA DGX Display"},
	}}
	const mixed = "flags: {migStrategy: mixed}\n"
	for name, tc := range map[string]struct{ config, want string }{
		"none":   {"", "0=gpu 1=gpu 2=gpu"},
		"single": {"flags: {migStrategy: single}", "0=gpu 1=gpu 2:0=gpu 2:1=gpu"},
		"mixed":  {mixed, "0=gpu 1=gpu 2:0=mig-1g.5gb.me 2:1=mig-3g.20gb"},
		"hidden": {mixed + "hide: [2, " + strings.ToUpper(t4) + "]", "1=gpu"},
		"by model and profile": {
			mixed + "resources: {gpus: [{pattern: A100, name: never}, {pattern: '*A100', name: a100}], mig: " +
				"[{pattern: '1g.*', name: small}]}",
			"0=gpu 1=a100 2:0=small 2:1=mig-3g.20gb",
		},
		"a count, then the rest": {
			"sharing: {timeSlicing: {resources: [{name: gpu, devices: 2, replicas: 2}, {name: gpu, devices: " +
				"all, rename: many, replicas: 8}]}}",
			"0=gpu*2 1=gpu*2 2=many*8",
		},
		"one replica is not shared": {
			"sharing: {timeSlicing: {renameByDefault: true, resources: [{name: gpu, devices: '1', replicas: " +
				"1}, {name: gpu, replicas: 2048}]}}",
			"0=gpu 1=gpu.shared*2048 2=gpu.shared*2048",
		},
		"some, renamed": {
			"flags: {migStrategy: single}\nsharing: {timeSlicing: {renameByDefault: true, resources: [{name: " +
				"gpu, devices: [" + t4 + ", '2:1'], replicas: 3}]}}",
			"0=gpu.shared*3 1=gpu 2:0=gpu 2:1=gpu.shared*3",
		},
	} {
		t.Run(name, func(t *testing.T) {
			var got []string
			for _, offer := range mustLoad(t, tc.config).Offers(machine) {
				text := fmt.Sprintf("%s=%s*%d", IndexRef(offer.GPU, offer.MIG),
					strings.TrimPrefix(string(offer.Resource), "nvidia.com/"), offer.Replicas)
				got = append(got, strings.TrimSuffix(text, "*0"))
			}
			if got := strings.Join(got, " "); got != tc.want {
				t.Errorf("got %s, want %s", got, tc.want)
			}
		})
	}
}

func FuzzConfig(f *testing.F) {
	f.Add([]byte(everyNVIDIAKey))
	f.Add([]byte(`{"hide": [0], "health": {"ignoreXIDs": "13,all"}}`))
	machine := &gpu.Machine{GPUs: []gpu.GPU{{UUID: "GPU-a", Product: "T4"}}}
	f.Fuzz(func(t *testing.T, content []byte) {
		c, err := NewSource(pflag.NewFlagSet("", pflag.ContinueOnError)).build(content)
		if err != nil {
			return
		}
		for _, offer := range c.Offers(machine) {
			if errs := validateResource(nil, offer.Resource); errs != nil || offer.Replicas > maxReplicas {
				t.Errorf("an accepted config offers %d of %q", offer.Replicas, offer.Resource)
			}
		}
	})
}

func TestKeywordsInAnyCase(t *testing.T) {
	const text = "Version: V1\nflags: {migStrategy: ' Mixed ', deviceDiscoveryStrategy: NVML, plugin: " +
		"{deviceListStrategy: [CDI-CRI], deviceIDStrategy: Index, sharedDevicesAllocationPolicy: Packed}}"
	if diff := cmp.Diff(mustLoad(t, strings.ToLower(text)), mustLoad(t, text)); diff != "" {
		t.Errorf("config (-lower +mixed):\n%s", diff)
	}
}

func TestDocumentedConfigsLoad(t *testing.T) {
	page, err := os.ReadFile("../../docs/device-plugin.md")
	if err != nil {
		t.Fatal(err)
	}
	blocks := strings.Split(string(page), "```yaml\n")[1:]
	if len(blocks) == 0 {
		t.Fatal("the page has no config")
	}
	for _, block := range blocks {
		block, _, _ = strings.Cut(block, "```")
		if reflect.DeepEqual(mustLoad(t, block), Default()) {
			t.Errorf("this config sets nothing:\n%s", block)
		}
	}
}
