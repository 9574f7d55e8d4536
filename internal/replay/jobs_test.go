package replay

import (
	"math/rand/v2"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestJobs(t *testing.T) {
	for name, test := range map[string]struct {
		policy    Policy
		nodes     []Node
		jobs      []Job
		want      []Wait
		oversized int
	}{
		"packing leaves a node free": {
			policy: BestFit, nodes: UniformNodes(2, 8),
			jobs: []Job{{0, 100, 1}, {0, 100, 1}, {10, 5, 8}},
			want: []Wait{{1, 2, 0}, {8, 1, 0}},
		},
		"spreading does not": {
			policy: Spread, nodes: UniformNodes(2, 8),
			jobs: []Job{{0, 100, 1}, {0, 100, 1}, {10, 5, 8}},
			want: []Wait{{1, 2, 0}, {8, 1, 90}},
		},
		"a gang waits whole and is overtaken": {
			policy: Lookahead, nodes: UniformNodes(2, 8),
			jobs: []Job{{0, 100, 1}, {10, 5, 16}, {20, 200, 8}},
			want: []Wait{{1, 1, 0}, {8, 1, 0}, {16, 1, 210}},
		},
		"the oldest starts first, whatever the file's order": {
			policy: Stock, nodes: UniformNodes(1, 8),
			jobs: []Job{{2, 10, 5}, {1, 10, 6}, {0, 10, 8}},
			want: []Wait{{5, 1, 18}, {6, 1, 9}, {8, 1, 0}},
		},
		"the rest of a gang fits a smaller node": {
			policy: Spread, nodes: []Node{{GPUs: 4}, {GPUs: 8}, {GPUs: 2}},
			jobs: []Job{{0, 10, 12}, {0, 10, 13}, {0, 10, 3}},
			want: []Wait{{3, 1, 10}, {12, 1, 0}}, oversized: 1,
		},
		"no time or no GPUs": {
			policy: BestFit, nodes: UniformNodes(1, 8),
			jobs: []Job{{5, 0, 8}, {5, 0, 8}, {5, 9, 0}},
			want: []Wait{{0, 1, 0}, {8, 2, 0}},
		},
		"nothing fits": {
			policy: BestFit, nodes: UniformNodes(1, 8),
			jobs: []Job{{0, 1, 16}},
			want: []Wait{}, oversized: 1,
		},
	} {
		t.Run(name, func(t *testing.T) {
			report, err := Comparison{Nodes: test.nodes, Policies: []Policy{test.policy}}.Jobs(t.Context(), test.jobs)
			if err != nil {
				t.Fatal(err)
			}
			if diff := cmp.Diff(test.want, report.Results[0].BySize); diff != "" {
				t.Errorf("waits (-want +got):\n%s", diff)
			}
			if report.Oversized != test.oversized {
				t.Errorf("%d jobs are oversized, want %d", report.Oversized, test.oversized)
			}
		})
	}
}

func TestJobsThatMove(t *testing.T) {
	// The job of 7 GPUs ends at once, and leaves one small job on each node.
	scattered := func(more ...Job) []Job { return append([]Job{{0, 5000, 1}, {0, 1, 7}, {0, 6000, 1}}, more...) }
	for name, test := range map[string]struct {
		fraction float64
		jobs     []Job
		// wait is that of the last size.
		wait  float64
		moves int
	}{
		"none may":             {jobs: scattered(Job{1000, 10, 8}), wait: 4000},
		"after a minute":       {fraction: 1, jobs: scattered(Job{1000, 10, 8}), wait: 60, moves: 1},
		"once they have run":   {fraction: 1, jobs: scattered(Job{100, 10, 8}), wait: 500, moves: 1},
		"too few GPUs in all":  {fraction: 1, jobs: scattered(Job{1000, 10, 16}), wait: 5000},
		"the move costs a job": {fraction: 1, jobs: scattered(Job{1940, 10, 8}, Job{3000, 10, 16}), wait: 3000, moves: 1},
		// The job that moves at 3,540 loses 2 minutes and the 29 since its checkpoint, so it ends at 6,860.
		"much, just before a checkpoint": {
			fraction: 1, jobs: scattered(Job{3480, 10, 8}, Job{4000, 10, 16}), wait: 2860, moves: 1,
		},
	} {
		t.Run(name, func(t *testing.T) {
			c := Comparison{
				Nodes:    UniformNodes(2, 8),
				Policies: []Policy{BestFit},
				Moving:   &Moving{Fraction: test.fraction},
			}
			report, err := c.Jobs(t.Context(), test.jobs)
			if err != nil {
				t.Fatal(err)
			}
			result := report.Results[0]
			if wait := result.BySize[len(result.BySize)-1].MeanWaitSeconds; wait != test.wait ||
				*result.Moves != test.moves {
				t.Errorf(
					"got a wait of %v s after %d moves, want %v s after %d",
					wait,
					*result.Moves,
					test.wait,
					test.moves,
				)
			}
		})
	}
}

func TestMovingOnUnequalNodes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var jobs []Job
	for i := range 300 {
		jobs = append(jobs, Job{int64(i * 600), random.Int64N(9000), []int{0, 1, 1, 1, 1, 2, 3, 4, 8, 12}[random.IntN(10)]})
	}
	c := Comparison{Nodes: []Node{{GPUs: 8}, {GPUs: 4}, {}, {GPUs: 8}, {GPUs: 2}, {GPUs: 8}}, Policies: Policies()}
	reports := map[float64]*JobReport{}
	still, err := c.Jobs(t.Context(), jobs)
	for _, fraction := range []float64{0, 1} {
		c.Moving = &Moving{Fraction: fraction, Seeds: 2}
		if err == nil {
			reports[fraction], err = c.Jobs(t.Context(), jobs)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	for i, policy := range c.Policies {
		if diff := cmp.Diff(still.Results[i].BySize, reports[0].Results[i].BySize); diff != "" {
			t.Errorf("%s: the waits change though no job may move:\n%s", policy, diff)
		}
		if *reports[1].Results[i].Moves == 0 {
			t.Errorf("%s: no job moves though all may", policy)
		}
	}
}
