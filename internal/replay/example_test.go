package replay

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

var update = flag.Bool("update", false, "write the files of "+exampleDir)

const exampleDir = "../../deployments/examples/replay"

// The example is made up, and small enough to read and to replay in a moment.
func TestExampleIsGenerated(t *testing.T) {
	files := map[string]string{"nodes.csv": exampleNodes(), "pods.csv": examplePods(), "jobs.csv": exampleJobs()}
	for name, want := range files {
		path := filepath.Join(exampleDir, name)
		if *update {
			if err := os.WriteFile(path, []byte(want), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		got, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(want, string(got)); diff != "" {
			t.Errorf("%s is stale; run this test with -update (-want +got):\n%s", name, diff)
		}
	}
}

func exampleNodes() string {
	var out strings.Builder
	out.WriteString("sn,cpu_milli,memory_mib,gpu,model\n")
	for _, pool := range []struct {
		model                   string
		nodes, cores, gib, gpus int
	}{
		{"H100", 32, 96, 1024, 8},
		{"L40S", 20, 64, 384, 4},
		{"T4", 12, 48, 192, 2},
	} {
		for i := range pool.nodes {
			fmt.Fprintf(&out, "%s-%02d,%d,%d,%d,%s\n",
				strings.ToLower(pool.model), i, pool.cores*1000, pool.gib*1024, pool.gpus, pool.model)
		}
	}
	return out.String()
}

// draw picks an index with a chance that follows its weight.
func draw(random *rand.Rand, weights ...int) int {
	var urn []int
	for i, weight := range weights {
		for range weight {
			urn = append(urn, i)
		}
	}
	return urn[random.IntN(len(urn))]
}

// examplePods asks for as much GPU as the nodes have.
func examplePods() string {
	shapes := []struct {
		name                    string
		cores, gib, gpus, share int
		models                  string
	}{
		{"notebook", 2, 16, 1, 250, ""},
		{"serve", 8, 24, 1, 400, ""},
		{"embed", 4, 24, 1, 600, ""},
		{"tune", 10, 64, 1, 1000, ""},
		{"render", 20, 48, 1, 1000, "L40S|T4"},
		{"llm", 12, 160, 2, 1000, "H100"},
		{"train", 80, 768, 8, 1000, ""},
		{"etl", 12, 48, 0, 0, ""},
	}
	var out strings.Builder
	out.WriteString("name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec\n")
	random := newRandom(1, workloadStream)
	for i, demand := 0, 0; demand < 360*1000; i++ {
		s := shapes[draw(random, 14, 20, 16, 24, 8, 6, 4, 8)]
		fmt.Fprintf(&out, "%s-%03d,%d,%d,%d,%d,%s\n", s.name, i, s.cores*1000, s.gib*1024, s.gpus, s.share, s.models)
		demand += s.gpus * s.share
	}
	return out.String()
}

func exampleJobs() string {
	var out strings.Builder
	out.WriteString("job_id,submission_time,duration,num_gpu\n")
	random, now := newRandom(1, workloadStream), 0
	for i := range 400 {
		now += random.IntN(1500)
		fmt.Fprintf(&out, "job-%03d,%d,%d,%d\n", i, now, 600+random.IntN(8*3600), 1<<draw(random, 60, 15, 12, 11, 2))
	}
	return out.String()
}
