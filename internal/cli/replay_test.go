package cli

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/internal/replay"
	"github.com/gpupack/gpupack/internal/version"
)

func execute(t *testing.T, commandLine string) (string, error) {
	t.Helper()
	var stdout, stderr strings.Builder
	cmd := NewCommand()
	cmd.SetArgs(strings.Fields(commandLine))
	cmd.SetOut(&stdout)
	cmd.SetErr(&stderr)
	err := cmd.ExecuteContext(t.Context())
	return stdout.String(), err
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(content)
}

// inScratchFolder moves to a folder with a copy of the example, at the place
// that it has in the repository, and with three small files.
func inScratchFolder(t *testing.T) {
	t.Helper()
	const example = "deployments/examples/replay"
	dir := t.TempDir()
	if err := os.CopyFS(filepath.Join(dir, example), os.DirFS("../../"+example)); err != nil {
		t.Fatal(err)
	}
	t.Chdir(dir)
	for name, content := range map[string]string{
		"n.csv": "sn,cpu_milli,memory_mib,gpu,model\nbig,8000,8192,4,A10\nsmall,8000,8192,2,T4\n",
		"p.csv": "name,cpu_milli,memory_mib,num_gpu,gpu_milli\npair,1,1,2,1000\nhalf,1,1,1,500\nfour,1,1,4,1000\n",
		"j.csv": "submission_time,duration,num_gpu\n0,7200,4\n0,60,4\n",
	} {
		if err := os.WriteFile(name, []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
}

func TestDocumentedReplays(t *testing.T) {
	pages, err := filepath.Glob("../../*.md")
	if err != nil {
		t.Fatal(err)
	}
	var text string
	for _, page := range append(pages, "../../docs/replay.md") {
		text += strings.ReplaceAll(readFile(t, page), "\\\n", "")
	}
	examples := regexp.MustCompile("(?m)^(\\$ )?bin/kubectl-gpu (replay .*)\n([^$`]*)").FindAllStringSubmatch(text, -1)
	if len(examples) == 0 {
		t.Fatal("the pages have no examples")
	}
	inScratchFolder(t)
	for _, example := range examples {
		prompt, command, want := example[1], example[2], example[3]
		command, _, _ = strings.Cut(command, " #")
		got, err := execute(t, command)
		if err != nil {
			t.Errorf("%s: %v", command, err)
		}
		// Other processors round differently, which can move a pod under lookahead.
		if diff := cmp.Diff(want, got); diff != "" && prompt != "" && runtime.GOARCH == "amd64" {
			t.Errorf("%s (-documented +got):\n%s", command, diff)
		}
	}
}

func TestReplayWritesFiles(t *testing.T) {
	inScratchFolder(t)
	if _, err := execute(t, "replay --nodes n.csv --pods p.csv --placements out.csv --svg out.svg"); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff("pod,node,gpus\npair,small,0|1\nhalf,big,0\nfour,,\n", readFile(t, "out.csv")); diff != "" {
		t.Errorf("placements (-want +got):\n%s", diff)
	}
	if svg := readFile(t, "out.svg"); !strings.Contains(svg, "best-fit") {
		t.Errorf("the picture does not name the policy:\n%s", svg)
	}
}

func executeJSON[T any](t *testing.T, commandLine string) T {
	t.Helper()
	out, err := execute(t, commandLine+" -o json")
	if err != nil {
		t.Fatal(err)
	}
	var value T
	if err := json.Unmarshal([]byte(out), &value); err != nil {
		t.Fatal(err)
	}
	return value
}

func TestReplayAsJSON(t *testing.T) {
	inScratchFolder(t)
	pods := executeJSON[replay.PodReport](t,
		"replay --nodes n.csv --pods p.csv --seeds 3 --policy Stock,lookahead --policy stock")
	if len(pods.Results) != 2 || pods.Results[1].Policy != replay.Lookahead ||
		len(pods.Results[1].AllocatedBySeed) != 3 {
		t.Errorf("got %+v, want stock and lookahead over three seeds", pods)
	}
	jobs := executeJSON[replay.JobReport](t, "replay --nodes n.csv --jobs j.csv --policy spread")
	want := replay.JobReport{Nodes: 2, GPUs: 6, Jobs: 2, Results: []replay.JobResult{
		{Policy: replay.Spread, MeanWaitSeconds: 3600, BySize: []replay.Wait{
			{GPUs: 4, Jobs: 2, MeanWaitSeconds: 3600},
		}},
	}}
	if diff := cmp.Diff(want, jobs); diff != "" {
		t.Errorf("report (-want +got):\n%s", diff)
	}
}

func TestReplayAsYAML(t *testing.T) {
	inScratchFolder(t)
	out, err := execute(t, "replay --nodes n.csv --jobs j.csv -o YAML")
	if err != nil || !strings.Contains(out, "\nnodes: 2\n") {
		t.Errorf("got %q and the error %v, want YAML", out, err)
	}
}

func TestReplayRefusals(t *testing.T) {
	inScratchFolder(t)
	if err := os.Symlink("p.csv", "link.csv"); err != nil {
		t.Fatal(err)
	}
	const files = "--nodes n.csv --pods p.csv "
	before := readFile(t, "p.csv")
	for flags, want := range map[string]string{
		"":                              "give --nodes with --pods or --jobs",
		"--nodes gone.csv --pods p.csv": "gone.csv",
		"--nodes p.csv --pods n.csv":    "p.csv: no header with the column sn",
		"--node-count 0 --jobs j.csv":   "--node-count is 0: want 1 to 10000",
		"--node-count 1 --jobs j.csv --movable 60":     "want 0 to 1, such as 0.6",
		files + "--movable 0.6":                        "--movable cannot be used with --pods",
		files + "--jobs j.csv":                         "--jobs cannot be used with --pods",
		files + "--policy tight":                       "want stock, spread, best-fit or lookahead",
		files + "--seeds 101":                          "--seeds is 101: want 1 to 100",
		files + "-o xml":                               "want one of json, yaml",
		files + "--svg deployments":                    "cannot write deployments",
		files + "--placements n.csv/x":                 "cannot write n.csv/x",
		files + "--seeds 2 --placements x":             "--placements cannot be used with --seeds",
		files + "--placements link.csv":                "refusing to write link.csv",
		files + "--placements x --svg ./x":             "refusing to write ./x",
		files + "--svg missing/x.svg":                  "cannot write missing/x.svg",
		files + "--placements x --policy stock,spread": "--placements takes one --policy",
	} {
		if _, err := execute(t, "replay "+flags); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got the error %v, want %q", flags, err, want)
		}
	}
	if readFile(t, "p.csv") != before {
		t.Error("an input was overwritten")
	}
}

func TestProgressLine(t *testing.T) {
	for name, test := range map[string]struct {
		terminal bool
		want     string
	}{
		"log":      {false, "Replaying: 50% after 6s\n"},
		"terminal": {true, eraseLine + "Replaying: 25% after 3s" + eraseLine + "Replaying: 50% after 6s" + eraseLine},
	} {
		t.Run(name, func(t *testing.T) {
			var out strings.Builder
			var now time.Time
			p := newProgressLine(&out, func() time.Time { return now })
			p.terminal = test.terminal
			for done := range 3 {
				p.update(done, 4)
				now = now.Add(3 * time.Second)
			}
			p.finish()
			if out.String() != test.want {
				t.Errorf("wrote %q, want %q", out.String(), test.want)
			}
		})
	}
}

func TestVersion(t *testing.T) {
	if out, err := execute(t, "--version"); err != nil || !strings.Contains(out, version.String()) {
		t.Errorf("--version gave %q, %v", out, err)
	}
}
