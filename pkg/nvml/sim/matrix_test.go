package sim

import (
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// pairs has NVLink pairs 0-2 and 1-3, as nvidia-smi prints them.
const pairs = "\tGPU0\tGPU1\tGPU2\tGPU3\tNIC0\tCPU Affinity\tNUMA Affinity\tGPU NUMA ID\n" +
	"GPU0\t X \tSYS\tNV4\tSYS\tPXB\t0-15,32-47\t0\t\tN/A\n" +
	"GPU1\tSYS\t X \tSYS\tNV4\tSYS\t16-31,48-63\t1\t\tN/A\n" +
	"GPU2\tNV4\tSYS\t X \tSYS\tPIX\t0-15,32-47\t0\t\tN/A\n" +
	"GPU3\tSYS\tNV4\tSYS\t X \tSYS\t16-31,48-63\t1\t\tN/A\n" +
	"NIC0\tPXB\tSYS\tPIX\tSYS\t X \t\t\t\t\n"

const legend = "\nLegend:\n\n  X    = Self\n  SYS  = Across NUMA nodes (e.g., QPI/UPI)\n" +
	"  NV#  = A bonded set of # NVLinks\n\nNIC Legend:\n\n  NIC0: mlx5_0\n"

// pastes are the ways in which a matrix is changed without changing its meaning.
var pastes = map[string]func(string) string{
	"as printed":        func(m string) string { return m },
	"SOC":               strings.NewReplacer("SYS", "SOC").Replace,
	"spaces":            strings.NewReplacer("\t", "    ").Replace,
	"web page":          strings.NewReplacer("\t", "\u00a0 ").Replace,
	"CRLF":              strings.NewReplacer("\n", "\r\n").Replace,
	"blank rows":        strings.NewReplacer("\n", "\n\n").Replace,
	"lower case":        strings.ToLower,
	"tab lost":          strings.TrimSpace,
	"underlined":        func(m string) string { return underline(m, "\x1b") },
	"escape lost":       func(m string) string { return underline(m, "") },
	"escape shown":      func(m string) string { return underline(m, "^[") },
	"prompt and legend": func(m string) string { return "gpu01:~$ nvidia-smi topo -m\n" + m + legend },
	"prompt on GPU0":    func(m string) string { return "gpu0:~# nvidia-smi topo -m\n" + m },
	"fenced":            func(m string) string { return "```\n" + m + "```\n" },
	"Markdown table":    func(m string) string { return table(m, "| ", " | ", " |", "|:---|:-:|---:|") },
	"bare table":        func(m string) string { return table(m, "", "|", "", "---|---") },
	"bold names": func(m string) string {
		return deviceName.ReplaceAllString(table(m, "|", "|", "|", "|-|-|"), "**$0**")
	},
	"code names":        func(m string) string { return deviceName.ReplaceAllString(m, "`$0`") },
	"named corner":      func(m string) string { return table("GPU"+m, "|", "|", "|", "|-|-|") },
	"Jira table":        func(m string) string { return table(m, "||", "||", "||", "") },
	"ASCII grid":        func(m string) string { return table(m, "|", "|", "|", "+====+====+") },
	"box drawing":       func(m string) string { return table(m, "│", "│", "│", "├────┼────┤") },
	"semicolons":        strings.NewReplacer("\t", ";").Replace,
	"CSV":               asCSV,
	"quoted in a mail":  func(m string) string { return table(m, "> > ", "\t", "", ">") },
	"in a comment":      func(m string) string { return table(m, "# ", "\t", "", "") },
	"zero-width spaces": strings.NewReplacer("\t", "\u200b\t\u2060").Replace,
	"en dashes":         strings.NewReplacer("-", "–").Replace,
	"HTML spaces":       strings.NewReplacer("\t", "&nbsp;").Replace,
	"escaped tabs":      strings.NewReplacer("\t", `\t`).Replace,
}

var deviceName = regexp.MustCompile(`(GPU|NIC)\d+`)

// table draws borders around and between the cells, and a rule below the header.
func table(m, left, between, right, rule string) string {
	var rows []string
	for line := range strings.Lines(m) {
		rows = append(rows, left+strings.ReplaceAll(strings.TrimSuffix(line, "\n"), "\t", between)+right)
	}
	return strings.Join(slices.Insert(rows, 1, rule), "\n") + "\n"
}

// asCSV is the matrix as a spreadsheet exports it.
func asCSV(m string) string {
	return strings.ReplaceAll(regexp.MustCompile(`\S+,\S+`).ReplaceAllString(m, `"$0"`), "\t", ",")
}

func underline(m, escape string) string {
	return strings.Replace(strings.Replace(m, "GPU0", escape+"[4mGPU0", 1), "\n", escape+"[0m\n", 1)
}

func withTopology(text string) string {
	return "model: A100-80GB\ntopology: |\n  " + strings.ReplaceAll(text, "\n", "\n  ") + "\ngpus: []\n"
}

func numaNodes(m *gpu.Machine) []int {
	var nodes []int
	for _, g := range m.GPUs {
		nodes = append(nodes, g.NUMANode)
	}
	return nodes
}

func checkPastes(t *testing.T, text string, want *gpu.Machine) {
	t.Helper()
	for name, paste := range pastes {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if diff := cmp.Diff(want, discover(t, "node", withTopology(paste(text)))); diff != "" {
				t.Errorf("(-want +got):\n%s", diff)
			}
		})
	}
}

func TestPastedMatrix(t *testing.T) {
	t.Parallel()
	machine := discover(t, "node", withTopology(pairs))
	far := gpu.Link{PCIe: gpu.PCIeSystem}
	byCard, byNUMA := gpu.Link{PCIe: gpu.PCIeSeveralBridges, NVLinks: 4}, gpu.Link{PCIe: gpu.PCIeNUMANode, NVLinks: 4}
	want := gpu.Topology{{{}, far, byCard, far}, {far, {}, far, byNUMA}, {byCard, far, {}, far}, {far, byNUMA, far, {}}}
	if diff := cmp.Diff(want, machine.Topology); diff != "" {
		t.Errorf("topology (-want +got):\n%s", diff)
	}
	if diff := cmp.Diff([]int{0, 1, 0, 1}, numaNodes(machine)); diff != "" {
		t.Errorf("NUMA nodes (-want +got):\n%s", diff)
	}
	checkPastes(t, pairs, machine)
}

func TestAffinity(t *testing.T) {
	t.Parallel()
	const all, two, one = "CPU Affinity\tNUMA Affinity\tGPU NUMA ID", "CPU Affinity\tNUMA Affinity", "CPU Affinity"
	for name, tc := range map[string]struct {
		columns, first, second string
		want                   []int
	}{
		"no columns":     {"", "", "", []int{-1, -1}},
		"empty":          {all, "\t\tN/A", "\t\tN/A", []int{-1, -1}},
		"one row empty":  {all, "0-7\t3\t\tN/A", "\t\t\tN/A", []int{3, -1}},
		"no CPUs":        {all, "\t1\t\tN/A", "\t0\t\tN/A", []int{1, 0}},
		"N/A":            {two, "0-7\t\tN/A", "N/A\tN/A", []int{-1, -1}},
		"range":          {two, "0-7\t0-1", "0-7\t0,2", []int{-1, -1}},
		"one CPU":        {two, "4\t1", "5\t0", []int{1, 0}},
		"GPU NUMA ID":    {all, "0-71\t0\t\t4", "72-143\t1\t\t12", []int{0, 1}},
		"CPU sets":       {one, "14-27", "0-13,28", []int{1, 0}},
		"one set of CPU": {one, "0-27", "0-27", []int{-1, -1}},
	} {
		m, err := parseMatrix(fmt.Sprintf("\tGPU0\tGPU1\t%s\nGPU0\t X \tPHB\t%s\nGPU1\tPHB\t X \t%s\n",
			tc.columns, tc.first, tc.second))
		if err != nil {
			t.Errorf("%s: %v", name, err)
		} else if diff := cmp.Diff(tc.want, m.numaNodes); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

func uniform(gpus int, cell string) string {
	var header, rows string
	for a := range gpus {
		header += fmt.Sprintf(" GPU%d", a)
		rows += fmt.Sprintf("GPU%d%s X%s\n", a, strings.Repeat(" "+cell, a), strings.Repeat(" "+cell, gpus-a-1))
	}
	return header + "\n" + rows
}

func TestSwitchIsInferred(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		gpus, links int
		switched    bool
	}{
		"bridged pair":    {2, 18, false},
		"mesh of four":    {4, 6, false},
		"half of a board": {4, 12, true},
		"sixteen":         {16, 6, true},
		"most links":      {8, 36, true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			got := discover(t, "node", withTopology(uniform(tc.gpus, "NV"+strconv.Itoa(tc.links)))).Topology[0][1]
			if got.NVLinks != tc.links || got.NVSwitch != tc.switched {
				t.Errorf("link %+v", got)
			}
		})
	}
}

func TestRefusedMatrices(t *testing.T) {
	t.Parallel()
	edit := func(from, to string) string { return strings.Replace(pairs, from, to, 1) }
	for name, tc := range map[string]struct{ text, want string }{
		"fused links":      {edit("NV4\tSYS\tPXB", "NV4SYS\tPXB"), `row GPU0: column "GPU2" has "NV4SYS"`},
		"fused with CPUs":  {edit("PIX\t0-15", "PIX0-15"), "row GPU2: "},
		"fused affinities": {edit("48-63\t1", "48-631"), "row GPU1: has fewer affinity cells"},
		"fused rows":       {edit("N/A\nGPU2", "N/AGPU2"), "row GPU1: "},
		"fused names":      {edit("GPU1\tGPU2", "GPU1GPU2"), "header: "},
		"wrapped links":    {edit("SYS\t X \tSYS\tNV4", "SYS\t X \nSYS\tNV4"), `row GPU1: ends before column "GPU2"`},
		"wrapped affinity": {
			edit("SYS\t X \tSYS\t16-31,48-63\t", "SYS\t X \tSYS\t16-31,48-63\n"), "row GPU3: goes on in the next line",
		},
		"wrapped header": {edit("NUMA Affinity", "NUMA\nAffinity"), "header: "},
		"no header":      {strings.SplitN(pairs, "\n", 2)[1], "no header"},
		"missing row":    {strings.Split(pairs, "GPU3\tSYS")[0], "row GPU3: is missing"},
		"two matrices":   {pairs + pairs, "row GPU0: comes after"},
		"asymmetric":     {edit("GPU2\tNV4", "GPU2\tNV2"), "row GPU2: has NV2 to GPU0, whose row has NV4"},
		"misplaced X":    {edit("GPU1\tSYS\t X ", "GPU1\tSYS\tSYS"), "row GPU1: "},
		"too many GPUs":  {uniform(65, "SYS"), "more than 64 GPUs"},
	} {
		if _, err := parseMatrix(tc.text); err == nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%s: %v, want %q", name, err, tc.want)
		}
	}
}

// checkDamage wraps a line at every place, and closes every gap, one at a time.
func checkDamage(t *testing.T, text string) {
	t.Helper()
	want, err := parseMatrix(text)
	must(t, err)
	var damaged []string
	for i := range text {
		damaged = append(damaged, text[:i]+"\n"+text[i:])
	}
	for _, gap := range regexp.MustCompile(`\s+`).FindAllStringIndex(text, -1) {
		damaged = append(damaged, text[:gap[0]]+text[gap[1]:])
	}
	for _, text := range damaged {
		got, err := parseMatrix(text)
		if err == nil && (!reflect.DeepEqual(want.links, got.links) || !slices.Equal(want.numaNodes, got.numaNodes)) {
			t.Fatalf("misread as %v on NUMA nodes %v:\n%s", got.links, got.numaNodes, text)
		}
	}
}

func TestDamageIsNeverMisread(t *testing.T) {
	t.Parallel()
	checkDamage(t, pairs)
	checkDamage(t, "GPU0 GPU1 CPU Affinity NUMA Affinity\nGPU0 X NV12 0-13 0\nGPU1 NV12 X 14-27 11\n")
	checkDamage(t, "GPU0 GPU1 CPU Affinity\nGPU0 X NV12 0-13,28-41\nGPU1 NV12 X 14-27,42-55\n")
}

// TestCollectedMatrices reads the matrices of real machines in the folder
// $GPUPACK_DATA/topologies, and compares each cell with the text.
func TestCollectedMatrices(t *testing.T) {
	t.Parallel()
	dir := os.Getenv("GPUPACK_DATA")
	if dir == "" {
		t.Skip("GPUPACK_DATA does not name a folder of public data")
	}
	files, err := filepath.Glob(filepath.Join(dir, "topologies", "*.txt"))
	if err != nil || len(files) == 0 {
		t.Fatalf("no matrices in %s: %v", dir, err)
	}
	for _, file := range files {
		t.Run(filepath.Base(file), func(t *testing.T) {
			t.Parallel()
			text, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			machine := discover(t, "node", withTopology(string(text)))
			rows := regexp.MustCompile(`(?m)^GPU\d+\s(.*)$`).FindAllStringSubmatch(string(text), -1)
			if len(rows) != len(machine.GPUs) {
				t.Fatalf("%d GPUs from %d rows", len(machine.GPUs), len(rows))
			}
			for a, row := range rows {
				for b, cell := range strings.Fields(row[1])[:len(rows)] {
					if got := machine.Topology[a][b].String(); a != b && got != cell {
						t.Errorf("GPU%d to GPU%d is %s, want %s", a, b, got, cell)
					}
				}
			}
			t.Logf("NUMA nodes %v, NVSwitch %t", numaNodes(machine), machine.Topology[0][len(rows)-1].NVSwitch)
			checkRoundTrip(t, machine)
			if len(rows) > 1 { // A lone row cannot tell fused affinities from an empty one.
				checkDamage(t, string(text))
			}
			checkPastes(t, string(text), machine)
		})
	}
}

func FuzzMatrix(f *testing.F) {
	for _, paste := range pastes {
		f.Add(paste(pairs))
	}
	f.Add(uniform(3, "NV12"))
	f.Fuzz(func(t *testing.T, text string) {
		m, err := parseMatrix(text)
		if err != nil {
			return
		}
		// What was read can be written, and then reads the same.
		machine := &gpu.Machine{Topology: m.links}
		for _, node := range m.numaNodes {
			machine.GPUs = append(machine.GPUs, gpu.GPU{NUMANode: node})
		}
		again, err := parseMatrix(formatMatrix(machine, gpu.Link.String))
		if err != nil || !cmp.Equal(m.links, again.links) || !cmp.Equal(m.numaNodes, again.numaNodes) {
			t.Errorf("read %+v, and then %+v (%v)", m, again, err)
		}
	})
}
