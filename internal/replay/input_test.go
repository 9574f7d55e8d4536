package replay

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
)

func writeFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "list.csv")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

const (
	podHeader  = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n"
	podRows    = "a,4000,1024,1,500,V100|T4|T4\nb,2000,2048,0,0,\n"
	nodeHeader = "sn,cpu_milli,memory_mib,gpu,model\n"
	jobHeader  = "submission_time,duration,num_gpu\n"
)

func nodeList(count int) string {
	list := []byte(nodeHeader)
	for i := range count {
		list = fmt.Appendf(list, "n%d,64000,262144,8,T4\n", i)
	}
	return string(list)
}

func TestReadPodsAsPeopleSaveThem(t *testing.T) {
	const clean = podHeader + podRows
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	if err != nil {
		t.Fatal(err)
	}
	want := []Pod{
		{Name: "a", CPU: 4000, Memory: 1 << 30, GPUs: 1, Share: 500, Models: []string{"T4", "V100"}},
		{Name: "b", CPU: 2000, Memory: 2 << 30},
	}
	for name, content := range map[string]string{
		"clean":               clean,
		"CRLF and BOM":        "\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                  strings.ReplaceAll(clean, "\n", "\r"),
		"UTF-16":              utf16,
		"semicolons":          strings.ReplaceAll(clean, ",", ";"),
		"tabs":                strings.ReplaceAll(clean, ",", "\t"),
		"spaces":              strings.ReplaceAll(clean, ",", " , "),
		"letter case":         "Name,CPU Milli,Memory-MiB,NUM_GPU,GPU_Milli,GPU_Spec\n" + strings.ToLower(podRows),
		"title":               "Pods of the \"east\" cluster\n\n" + clean,
		"blank rows":          podHeader + ",,,,,\n\n" + podRows + " \n",
		"joined files":        podHeader + strings.Replace(podRows, "\n", "\n"+podHeader, 1),
		"spreadsheet numbers": podHeader + "a,4.00E+03,1024.0,1,500.00,T4|V100\nb,2000,2048,0\n",
		"other columns": "qos,gpu_spec,gpu_milli,num_gpu,memory_mib,cpu_milli,name\n" +
			"LS,T4|V100,500,1,1024,4000,a\nBE,,0,0,2048,2000,b\n",
	} {
		t.Run(name, func(t *testing.T) {
			got, err := ReadPods(writeFile(t, content))
			if err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("ReadPods (-want +got):\n%s", diff)
			}
		})
	}
}

func TestBadInputIsNamed(t *testing.T) {
	pods := func(path string) error { _, err := ReadPods(path); return err }
	nodes := func(path string) error { _, err := ReadNodes(path); return err }
	jobs := func(path string) error { _, err := ReadJobs(path); return err }
	for name, test := range map[string]struct {
		read          func(string) error
		content, want string
	}{
		"empty":            {pods, "", "no header with the column name"},
		"header only":      {pods, podHeader, "no pods below the header"},
		"the other list":   {nodes, podHeader + podRows, "no header with the column sn, gpu:"},
		"a column twice":   {pods, "name," + podHeader, "the column name twice"},
		"no name":          {pods, podHeader + "\n,1,1,0,0,\n", "line 3: name is empty"},
		"a unit":           {pods, podHeader + "a,1,4Gi,0,0,\n", `line 2: memory_mib is "4Gi"`},
		"negative":         {pods, podHeader + "a,-1,1,0,0,\n", `line 2: cpu_milli is "-1"`},
		"maybe a thousand": {pods, podHeader + "a,1,1,1,1.000,\n", `line 2: gpu_milli is "1.000"`},
		"a fraction":       {pods, podHeader + "a,1,1,0.5,1000,\n", `line 2: num_gpu is "0.5"`},
		"more than a GPU": {
			pods, podHeader + "a,1,1,2,2000,\n", `line 2: gpu_milli is "2000": want a whole number from 0 to 1000`,
		},
		"a share of nothing": {pods, podHeader + "a,1,1,0,500,\n", "line 2: num_gpu is 0 and gpu_milli is 500"},
		"too many cells":     {pods, podHeader + "a,1,1,1,500,T4,V100\n", "line 2: 7 cells under a header of 6"},
		"an open quote":      {pods, podHeader + "\"a,1,1,0,0,\n", "line 2"},
		"terminal codes":     {pods, podHeader + "a,\x1b[2J,1,0,0,\n", `"\x1b[2J"`},
		"a node twice":       {nodes, nodeHeader + "n,1,1,1,T4\nn,1,1,1,T4\n", `line 3: node "n" is listed twice`},
		"totals": {
			nodes, nodeHeader + "n,1,1,1,T4\nTotal,1,1,1,\n", `line 3: "Total" looks like a row of totals`,
		},
		"a stray line":   {nodes, nodeHeader + "n,1,1,1,T4\n```\n", "line 3: \"```\" is no row"},
		"too many GPUs":  {nodes, nodeHeader + "n,1,1,65,T4\n", "from 0 to 64"},
		"a date":         {jobs, jobHeader + "2024-01-02,1,1\n", `line 2: submission_time is "2024-01-02"`},
		"too many jobs":  {jobs, jobHeader + strings.Repeat("1,1,1\n", maxPods+1), "limit of 200000 jobs"},
		"too many pods":  {pods, podHeader + strings.Repeat("a,1,1,0\n", maxPods+1), "limit of 200000 pods"},
		"too many nodes": {nodes, nodeList(MaxNodes + 1), "limit of 10000 nodes"},
		"too long a line": {
			pods, podHeader + strings.Repeat(",", maxLineBytes+1), "line 2: longer than the limit of 64 KiB",
		},
	} {
		t.Run(name, func(t *testing.T) {
			path := writeFile(t, test.content)
			err := test.read(path)
			if err == nil || !strings.Contains(err.Error(), test.want) || !strings.Contains(err.Error(), path) {
				t.Errorf("got the error %v, want the path and %q", err, test.want)
			}
		})
	}
}

func TestTooLargeAFileIsRefused(t *testing.T) {
	path := writeFile(t, podHeader+podRows)
	if err := os.Truncate(path, maxFileBytes+1); err != nil {
		t.Fatal(err)
	}
	if _, err := ReadPods(path); err == nil || !strings.Contains(err.Error(), "limit of 64 MiB") {
		t.Errorf("got the error %v, want the limit", err)
	}
}

func TestListsAtTheLimitsAreRead(t *testing.T) {
	nodes, nodesErr := ReadNodes(writeFile(t, nodeList(MaxNodes)))
	pods, podsErr := ReadPods(writeFile(t, podHeader+strings.Repeat("a,1,1,0\n", maxPods)))
	if err := errors.Join(nodesErr, podsErr); err != nil || len(nodes) != MaxNodes || len(pods) != maxPods {
		t.Errorf("read %d nodes and %d pods, with the error %v", len(nodes), len(pods), err)
	}
}

// FuzzReplay checks that whatever is accepted can be replayed and reported.
func FuzzReplay(f *testing.F) {
	f.Add([]byte(nodeList(2)), []byte(podHeader+podRows))
	f.Add([]byte(nodeList(2)), []byte(jobHeader+"0,60,12\n0,0,0\n5,1,8\n"))
	f.Add([]byte(nodeHeader+"n,0,0,64\n"),
		[]byte("title\n"+strings.ReplaceAll(podHeader, ",", ";")+"\"a\";1e3;1,0;8;1\n"))
	f.Fuzz(func(t *testing.T, nodeText, workload []byte) {
		nodes, _ := parseTable(nodeText, nodeLayout, nodeNames{}.parseNode)
		pods, _ := parseTable(workload, podLayout, parsePod)
		jobs, _ := parseTable(workload, jobLayout, parseJob)
		if capacity(nodes) == 0 {
			return
		}
		for _, p := range pods {
			if p.Name == "" || p.CPU < 0 || p.Memory < 0 || (p.GPUs > 0) != (p.demand() > 0) {
				t.Errorf("accepted %+v", p)
			}
		}
		packed := inOrder(t, nodes, pods, Policies()...)
		waited, err := Comparison{Nodes: nodes, Policies: Policies()}.Jobs(t.Context(), jobs)
		if err != nil {
			t.Fatal(err)
		}
		for _, report := range []fmt.Stringer{packed, waited} {
			if _, err := json.Marshal(report); err != nil || strings.Contains(report.String(), "NaN") {
				t.Errorf("the report is %s, and as JSON gives the error %v", report, err)
			}
		}
		for _, result := range packed.Results {
			if result.AllocatedPercent > min(packed.DemandPercent, 100) {
				t.Errorf("%s allocated %v%% for a demand of %v%%",
					result.Policy, result.AllocatedPercent, packed.DemandPercent)
			}
		}
	})
}
