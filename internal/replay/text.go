package replay

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// String is the summary for a terminal.
func (r *PodReport) String() string {
	var out strings.Builder
	fmt.Fprintf(&out, "%s with %s; %s asking for %.0f%% of them\n",
		plural(r.Nodes, "node"), plural(r.GPUs, "GPU"), plural(r.Pods, "pod"), r.DemandPercent)
	if r.Oversized > 0 {
		fmt.Fprintf(&out, "%s would fit no node even when it is empty\n", plural(r.Oversized, "pod"))
	}
	if r.Seeds > 0 {
		fmt.Fprintf(&out, "Shuffled and measured at 100%% demand, over %s\n", plural(r.Seeds, "seed"))
	}
	out.WriteString("\n")
	rows := "POLICY\tGPUS ALLOCATED\tPODS PLACED\t8-GPU PODS PLACED*\n"
	for _, result := range r.Results {
		rows += fmt.Sprintf("%s\t%.2f%%\t%s\t%s\n",
			result.Policy, result.AllocatedPercent, result.Pods, result.LargePods)
	}
	out.WriteString(align(rows))
	fmt.Fprintf(&out, "\n* of those that arrive before %d%% of the GPUs have been asked for\n", largeBefore)
	return out.String()
}

func (t Tally) String() string {
	if t.Arrived == 0 {
		return "-"
	}
	return fmt.Sprintf("%d/%d", t.Placed, t.Arrived)
}

// String is the summary for a terminal.
func (r *JobReport) String() string {
	var out strings.Builder
	fmt.Fprintf(&out, "%s with %s; %s at %.0f%% load\n",
		plural(r.Nodes, "node"), plural(r.GPUs, "GPU"), plural(r.Jobs, "job"), r.LoadPercent)
	if r.Oversized > 0 {
		fmt.Fprintf(&out, "Left out: %s too large for the empty cluster\n", plural(r.Oversized, "job"))
	}
	results := r.Results
	if r.Pool != nil {
		fmt.Fprintf(&out, "%.4g%% of the jobs may move", 100**r.Movable)
		if r.Seeds > 0 {
			out.WriteString(", over " + plural(r.Seeds, "seed"))
		}
		out.WriteString("\n")
		pool := *r.Pool
		pool.Policy = "pool*"
		results = append(slices.Clip(results), pool)
	}
	out.WriteString("Mean wait in hours\n\n")

	var rows strings.Builder
	addRow := func(gpus, jobs string, cell func(JobResult) string) {
		rows.WriteString(gpus + "\t" + jobs)
		for _, result := range results {
			rows.WriteString("\t" + cell(result))
		}
		rows.WriteString("\n")
	}
	hours := func(seconds float64) string { return fmt.Sprintf("%.2f", seconds/3600) }
	addRow("GPUS", "JOBS", func(j JobResult) string { return strings.ToUpper(string(j.Policy)) })
	for i, size := range r.Results[0].BySize {
		addRow(strconv.Itoa(size.GPUs), strconv.Itoa(size.Jobs), func(j JobResult) string {
			return hours(j.BySize[i].MeanWaitSeconds)
		})
	}
	addRow("all", strconv.Itoa(r.Jobs-r.Oversized), func(j JobResult) string { return hours(j.MeanWaitSeconds) })
	if r.Pool == nil {
		return out.String() + align(rows.String())
	}
	addRow("moves", "", func(j JobResult) string {
		if j.Moves == nil {
			return "-"
		}
		return strconv.Itoa(*j.Moves)
	})
	return out.String() + align(rows.String()) + "\n* if all GPUs were in one node\n"
}

func align(rows string) string {
	var out strings.Builder
	table := tabwriter.NewWriter(&out, 0, 0, 3, ' ', 0)
	// A Builder does not fail.
	_, _ = table.Write([]byte(rows))
	_ = table.Flush()
	return out.String()
}

func plural(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return strconv.Itoa(n) + " " + noun + "s"
}
