package sim

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

func withGPU(settings string) string {
	return "model: H100-80GB\ncount: 2\ngpus:\n- {index: 1, " + settings + "}\n"
}

var invalidFiles = map[string]struct{ content, want string }{
	"empty":               {"# nothing\n", "the file is empty"},
	"too large":           {strings.Repeat("#", maxFileBytes+1), "limit of 256 KiB"},
	"two documents":       {"count: 0\n---\ncount: 1\n", "more than one YAML document"},
	"tab":                 {"count: 0\ngpus:\n\t- index: 0\n", "a tab in the indentation"},
	"paste not indented":  {"model: T4\ntopology: |\n" + pairs, "must be indented"},
	"not keys":            {"- a\n", "want keys with values"},
	"unknown key":         {"count: 0\ngpu: T4\n", "line 2: gpu: unknown key"},
	"unknown GPU key":     {withGPU("xid: 79"), "line 4: gpus[0].xid: unknown key"},
	"GPU over 100%":       {withGPU("utilization: 101"), "gpus[0].utilization: must be from 0 to 100"},
	"unknown throttle":    {withGPU("throttledBy: [cold]"), "gpus[0].throttledBy: unknown value"},
	"repeated key":        {"count: 0\ncount: 1\n", `line 2: the key "count" is given twice`},
	"one key throughout":  {strings.Repeat("a: 1\n", 5000), "given twice"},
	"misplaced key":       {"count: 1\nlost: true\n", "did you mean gpus[*].lost?"},
	"fraction":            {"count: 1.5\n", "line 1: count: want a whole number"},
	"time without a unit": {"count: 0\nlatency: {link: 30}\n", "latency.link: want a length of time"},
	"negative time":       {withGPU("latency: -1s"), "gpus[0].latency: want a length of time"},
	"not a list":          {withGPU("xids: 79"), "want a list"},
	"no model":            {"count: 2\n", "model: is required"},
	"unknown model":       {"model: H1000\ncount: 2\n", `model: unknown value "H1000": want one of A10, `},
	"no count":            {"model: T4\n", "count: is required"},
	"too many":            {"model: T4\ncount: 65\n", "count: must be from 0 to 64"},
	"count differs":       {"count: 3\n" + withTopology(pairs), "count: is 3, but the topology has 4 GPUs"},
	"bad matrix":          {withTopology("hello"), "topology: no header"},
	"too many links":      {withTopology(uniform(2, "NV37")), "row GPU0 has 37 NVLinks"},
	"not a switch":        {"nvswitch: true\n" + withTopology(pairs), "nvswitch: "},
	"unknown driver":      {"count: 0\ndriver: gone\n", "driver: unknown value"},
	"no index":            {"model: T4\ncount: 1\ngpus: [{lost: true}]", "gpus[0].index: is required"},
	"index too large":     {"model: T4\ncount: 1\ngpus: [{index: 1}]", "gpus[0].index: is 1, but"},
	"no PID":              {withGPU("processes: [{memoryMiB: 1}]"), "gpus[0].processes[0].pid: must be from 1"},
	"PID twice":           {withGPU("processes: [{pid: 1}, {pid: 1}]"), "processes[1].pid: 1 is listed twice"},
	"negative memory":     {withGPU("processes: [{pid: 1, memoryMiB: -1}]"), "processes[0].memoryMiB: must be"},
	"over 100 percent":    {withGPU("processes: [{pid: 1, utilization: 101}]"), "processes[0].utilization: must be"},
	"type of process":     {withGPU("processes: [{pid: 1, type: cuda}]"), "processes[0].type: unknown value"},
	"index twice":         {withGPU("") + "- index: 1\n", "gpus[1].index: GPU 1 is listed twice"},
	"minor taken":         {withGPU("minor: 0"), "gpus[0].minor: 0 is also that of GPU 0"},
	"UUID is a path":      {withGPU("uuid: GPU-../x"), "gpus[0].uuid: "},
	"unknown call":        {withGPU("unsupported: [fans]"), "gpus[0].unsupported: unknown value"},
	"unknown recovery":    {withGPU("recovery: pray"), "gpus[0].recovery: "},
	"no such link":        {withGPU("deadLinks: [18]"), "gpus[0].deadLinks: has link 18"},
	"malformed XID":       {withGPU("xids: [{xid: 94, slice: 1}]"), "want an XID, or {xid: N, instance: I}"},
	"MIG on a T4":         {withGPU("model: T4, mig: []"), "gpus[0].mig: this T4 does not support MIG"},
	"unknown profile":     {withGPU("mig: [1g.5gb]"), `gpus[0].mig: H100-80GB has no profile "1g.5gb"`},
	"does not fit":        {withGPU("mig: [3g.40gb, 3g.40gb, 1g.10gb]"), "do not fit"},
	"second +me":          {withGPU("model: A30, mig: [1g.6gb+me, 2g.12gb+me]"), "do not fit"},
	"overlap":             {withGPU("mig: [3g.40gb@0, 1g.10gb@3]"), "do not fit"},
	"wrong start":         {withGPU("mig: [3g.40gb@2]"), "can start only at [0 4]"},
	"wrong split":         {withGPU("mig: [3c.4g.40gb]"), "cannot be split into 3c"},
	"malformed profile": {
		"count: 0\nmodels: [{name: a, product: b, migProfiles: [{name: big}]}]", "models[0].migProfiles[0].name: ",
	},
}

func TestInvalidFiles(t *testing.T) {
	t.Parallel()
	for name, tc := range invalidFiles {
		file := writeFile(t, tc.content)
		if _, err := New(Options{File: file}); err == nil ||
			!strings.Contains(err.Error(), tc.want) || !strings.Contains(err.Error(), file) {
			t.Errorf("%s: %v, want the file's name and %q", name, err, tc.want)
		}
	}
}

func TestFilesAsSaved(t *testing.T) {
	t.Parallel()
	clean := withGPU("mig: [1g.10gb+me, 3g.40gb, 2g.20gb, 1g.10gb], recovery: reset")
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	if err != nil {
		t.Fatal(err)
	}
	want := discover(t, "node", clean)
	for name, content := range map[string]string{
		"BOM and CRLF": "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"web page":     strings.ReplaceAll(clean, " ", "\u00a0"),
		"UTF-16":       utf16,
		"letter case": strings.NewReplacer("H100-80GB", "h100-80gb",
			"3g.40gb", "3G.40GB", "reset", "Reset").Replace(clean),
		"markers":       "# A title\n---\n" + clean + "---\n",
		"quoted switch": strings.Replace(clean, "index: 1,", `index: 1, Lost: "false",`, 1),
		"quoted":        strings.Replace(clean, "count: 2", `count: "2"`, 1),
	} {
		if diff := cmp.Diff(want, discover(t, "node", content)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
	if other := discover(t, "other", clean); other.GPUs[0].UUID == want.GPUs[0].UUID {
		t.Error("two nodes have the same UUIDs")
	}
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, options Options) func() *gpu.Machine {
	t.Helper()
	backend, err := New(options)
	must(t, err)
	client := nvml.New(backend)
	t.Cleanup(func() { must(t, client.Close()) })
	return func() *gpu.Machine {
		t.Helper()
		machine, err := client.Discover(t.Context())
		must(t, err)
		return machine
	}
}

func TestFileInConfigMap(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	file := filepath.Join(dir, "machine.yaml")
	// The kubelet updates a mounted ConfigMap by swapping the link ..data.
	publish := func(content string) {
		next := filepath.Join(dir, "next")
		must(t, os.Symlink(filepath.Dir(writeFile(t, content)), next), os.Rename(next, filepath.Join(dir, "..data")))
	}
	publish("{model: T4, count: 1}")
	must(t, os.Symlink("..data/machine.yaml", file))
	var mu sync.Mutex
	var reported []string
	poll := start(t, Options{File: file, OnError: func(err error) {
		mu.Lock()
		defer mu.Unlock()
		reported = append(reported, err.Error())
	}})

	for _, step := range []struct {
		content       string
		gpus, reports int
	}{
		{"{model: T4, count: 2}", 2, 0},
		{"{model: T4, count: many}", 2, 1},
		{"{model: T4, count: 3}", 3, 1},
		{"{model: T4, count: many}", 3, 2},
	} {
		publish(step.content)
		poll()
		gpus := len(poll().GPUs)
		mu.Lock()
		if gpus != step.gpus || len(reported) != step.reports {
			t.Errorf("after %s: %d GPUs, and reported %q", step.content, gpus, reported)
		}
		mu.Unlock()
	}
}

func TestStateFile(t *testing.T) {
	t.Parallel()
	fixture, err := os.ReadFile("testdata/state-v1.json")
	must(t, err)
	open := func(content []byte) Options {
		options := Options{File: writeFile(t, withGPU("uuid: GPU-1")+"bootID: first"), StateDir: t.TempDir()}
		must(t, os.WriteFile(filepath.Join(options.StateDir, stateFileName), content, 0o600))
		return options
	}

	instances := start(t, open(fixture))().GPUs[1].MIG.Instances
	if len(instances) != 1 || instances[0].UUID != "MIG-1" ||
		instances[0].Profile != "3g.40gb" || instances[0].Placement.Start != 4 {
		t.Errorf("instances from version 1: %+v", instances)
	}
	if start(t, open(fixture[:len(fixture)/2]))().GPUs[1].MIG.Enabled {
		t.Error("a torn file was not forgotten")
	}

	newer, err := json.Marshal(state{Version: stateVersion + 1})
	must(t, err)
	backend, err := New(open(newer))
	must(t, err)
	if _, err := nvml.New(backend).Discover(t.Context()); err == nil || !strings.Contains(err.Error(), "version 2") {
		t.Errorf("with a newer version: %v", err)
	}
}

func FuzzMachineFile(f *testing.F) {
	for _, tc := range invalidFiles {
		f.Add(tc.content[:min(len(tc.content), 1000)])
	}
	f.Add(withGPU("mig: [1c.3g.40gb, 2g.20gb@4], xids: [79, {xid: 94, instance: 0}]"))
	f.Add("model: a\ncount: 1\ngpus: [{index: 0, mig: [1g.5gb]}]\n" +
		"models: [{name: a, product: b, migProfiles: [{name: 1g.5gb, id: 1, max: 2, size: 1, starts: " +
		"[0, 1], memoryMiB: 9}]}]")
	f.Fuzz(func(t *testing.T, content string) {
		m, err := parseMachine([]byte(content), "node")
		if err != nil {
			return
		}
		var st state
		st.reconcile(m, "boot")
		if len(st.GPUs) != len(m.cards) {
			t.Errorf("%d GPUs have %d UUIDs", len(m.cards), len(st.GPUs))
		}
	})
}
