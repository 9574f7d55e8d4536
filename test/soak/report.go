package soak

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/gpupack/gpupack/test/soak/check"
)

// report is what a run has to show, whether or not it came to its end.
type report struct {
	plan  plan
	began time.Time
	// before and after are the processes' usage around the second round.
	before, after map[string]check.Usage
}

func (r *report) format(s *soak) string {
	var out strings.Builder
	table := tabwriter.NewWriter(&out, 0, 0, 2, ' ', 0)
	counts := s.checker.Counts()
	fmt.Fprintf(table, "Seed %d took %s.\n\n", r.plan.seed, time.Since(r.began).Round(time.Second))
	fmt.Fprintf(table, "Pods that ran\t%d\n", counts.Ran)
	fmt.Fprintf(table, "Of those, under MPS\t%d\n", counts.UnderMPS)
	for _, fault := range []check.Fault{check.Reboot, check.KubeletKill, check.PluginKill, check.BrokenGPU} {
		fmt.Fprintf(table, "Failed by a kubelet just after %s\t%d\n", fault, counts.Failed[fault])
	}
	fmt.Fprintf(table, "Evicted from a dead GPU\t%d\n", counts.EvictedForDeadGPU)
	fmt.Fprintf(table, "Evicted as unable to start\t%d\n", counts.EvictedUnstarted)
	fmt.Fprintf(table, "Preempted\t%d\n", counts.Preempted)
	fmt.Fprintf(table, "Of those, running on a DRA node\t%d\n", counts.PreemptedFromDRA)
	fmt.Fprintf(table, "Moved\t%d\n", counts.Moved)
	for _, reason := range []string{"MakeRoom", "Reserve"} {
		fmt.Fprintf(table, "Holds for the reason %s\t%d\n", reason, counts.Holds[reason])
	}
	fmt.Fprintf(table, "Calls of PodResources List by another program\t%d\n", s.lists())

	fmt.Fprint(table, "\nFault\tTimes\n")
	for _, name := range slices.Sorted(maps.Keys(s.injected)) {
		fmt.Fprintf(table, "%s\t%d\n", name, s.injected[name])
	}

	if r.after != nil {
		fmt.Fprint(table, "\nIdle, before and after the second round\tGoroutines\tOpen files\tResident MiB\n")
	}
	for _, name := range slices.Sorted(maps.Keys(r.after)) {
		was, is := r.before[name], r.after[name]
		fmt.Fprintf(table, "%s\t%d, %d\t%d, %d\t%d, %d\n", name,
			was.Goroutines, is.Goroutines, was.Files, is.Files, was.MemoryBytes>>20, is.MemoryBytes>>20)
	}
	_ = table.Flush() // A Builder takes everything.
	return out.String()
}
