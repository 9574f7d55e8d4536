package bench

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/gpupack/gpupack/internal/replay"
)

// BenchmarkWaiting replays the itp traces at about 60% and 80% load, and fails
// unless packing cuts the wait of 8-GPU jobs, against spread, by the given part.
func BenchmarkWaiting(b *testing.B) {
	for _, test := range []struct {
		trace string
		nodes int
		cut   float64
	}{
		{"cluster04", 104, 0.80},
		{"cluster04", 78, 0.25},
		{"cluster07", 54, 0.80},
		{"cluster07", 40, 0.25},
	} {
		b.Run(fmt.Sprintf("%s/%d-nodes", test.trace, test.nodes), func(b *testing.B) {
			jobs, err := replay.ReadJobs(dataFile(b, "itp", test.trace+".csv"))
			if err != nil {
				b.Fatal(err)
			}
			comparison := replay.Comparison{Nodes: replay.UniformNodes(test.nodes, 8), Policies: replay.Policies()}
			var report *replay.JobReport
			for b.Loop() {
				if report, err = comparison.Jobs(b.Context(), jobs); err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(report.LoadPercent, "%load")
			hours := map[replay.Policy]float64{}
			for _, result := range report.Results {
				i := slices.IndexFunc(result.BySize, func(w replay.Wait) bool { return w.GPUs == 8 })
				if i < 0 {
					b.Fatal("the trace has no 8-GPU jobs")
				}
				hours[result.Policy] = result.BySize[i].MeanWaitSeconds / 3600
				b.ReportMetric(hours[result.Policy], "h-"+string(result.Policy))
			}
			for _, policy := range []replay.Policy{replay.BestFit, replay.Lookahead} {
				if limit := (1 - test.cut) * hours[replay.Spread]; hours[policy] > limit {
					b.Errorf("under %s they wait %.3f h, want at most %.3f h", policy, hours[policy], limit)
				}
			}
		})
	}
}

// BenchmarkMoving replays the traces under best-fit with moves, and reports how much of the gap in large jobs' mean
// wait between no moves and the pool they close. The aim is 80%, which cluster04 misses, since jobs that may not
// move keep some of the gap open. On both traces the run in which all may move must close 90%.
func BenchmarkMoving(b *testing.B) {
	const movable, seeds, mostMovesPer100Jobs = 0.6, 10, 6
	for _, test := range []struct {
		trace string
		nodes int
		// closes is the least percentage for the mean of the draws.
		closes float64
	}{
		{"cluster04", 78, 50}, {"cluster04", 90, 70}, {"cluster04", 104, 70},
		{"cluster07", 40, 80}, {"cluster07", 46, 80}, {"cluster07", 54, 80},
	} {
		b.Run(fmt.Sprintf("%s/%d-nodes", test.trace, test.nodes), func(b *testing.B) {
			jobs, err := replay.ReadJobs(dataFile(b, "itp", test.trace+".csv"))
			if err != nil {
				b.Fatal(err)
			}
			run := func(moving *replay.Moving) *replay.JobReport {
				nodes, policies := replay.UniformNodes(test.nodes, 8), []replay.Policy{replay.BestFit}
				report, err := replay.Comparison{Nodes: nodes, Policies: policies, Moving: moving}.Jobs(b.Context(), jobs)
				if err != nil {
					b.Fatal(err)
				}
				return report
			}
			var none, some, all *replay.JobReport
			for b.Loop() {
				none, all = run(nil), run(&replay.Moving{Fraction: 1})
				some = run(&replay.Moving{Fraction: movable, Seeds: seeds})
			}
			still, moved, pool := none.Results[0], some.Results[0], *some.Pool
			closed := func(r replay.JobResult) float64 {
				return 100 * (largeJobsWait(still) - largeJobsWait(r)) / (largeJobsWait(still) - largeJobsWait(pool))
			}
			least, most := math.Inf(1), math.Inf(-1)
			for _, draw := range moved.BySeed {
				least, most = min(least, closed(draw)), max(most, closed(draw))
			}
			moves := 100 * float64(*moved.Moves) / float64(len(jobs))
			for unit, value := range map[string]float64{
				"h-still": largeJobsWait(still), "h-moved": largeJobsWait(moved), "h-pool": largeJobsWait(pool),
				"%closed": closed(moved), "%closed-least": least, "%closed-most": most,
				"%closed-if-all-move": closed(all.Results[0]), "moves/100jobs": moves,
				"%change-of-all":         100 * (moved.MeanWaitSeconds/still.MeanWaitSeconds - 1),
				"%change-of-all-in-pool": 100 * (pool.MeanWaitSeconds/still.MeanWaitSeconds - 1),
			} {
				b.ReportMetric(value, unit)
			}
			if moves > mostMovesPer100Jobs || closed(moved) < test.closes || closed(all.Results[0]) < 90 {
				b.Errorf("%.1f moves per 100 jobs close %.0f%% of the gap, and %.0f%% if all jobs may move",
					moves, closed(moved), closed(all.Results[0]))
			}
		})
	}
}

// largeJobsWait is the mean wait in hours of the jobs of 8 GPUs or more.
func largeJobsWait(r replay.JobResult) float64 {
	seconds, jobs := 0.0, 0
	for _, w := range r.BySize {
		if w.GPUs >= 8 {
			seconds, jobs = seconds+w.MeanWaitSeconds*float64(w.Jobs), jobs+w.Jobs
		}
	}
	return seconds / float64(jobs) / 3600
}
