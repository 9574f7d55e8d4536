package gpu_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"
	"text/tabwriter"
	"time"

	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/nvmltest"
)

// TestNVMLCallTimes records the calls that an agent makes. No time fails it.
func TestNVMLCallTimes(t *testing.T) {
	const polls = 5
	// With NVML open already, its start would look quicker than an agent finds it.
	must(t, sharedClient().Close())
	timed := nvmltest.NewTimed(host())
	client := newClient(t, timed)
	discoverAll(t, client)
	logTimings(t, "at the start", timed.Take())
	for range polls {
		_, err := client.Discover(t.Context())
		must(t, err)
	}
	logTimings(t, fmt.Sprintf("in %d polls", polls), timed.Take())
	machine, err := client.Discover(t.Context())
	must(t, err)
	timed.Take()
	for range polls {
		for _, g := range machine.GPUs {
			// A GPU that is slow just now is skipped, as it is by an agent.
			if _, err := client.Usage(t.Context(), g.UUID); !errors.Is(err, nvml.ErrSkipped) {
				must(t, err)
			}
		}
	}
	logTimings(t, fmt.Sprintf("in %d samples of use", polls), timed.Take())
}

func logTimings(t *testing.T, when string, timings []nvmltest.Timing) {
	t.Helper()
	if len(timings) == 0 {
		t.Fatalf("no NVML call was seen %s", when)
	}
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	milliseconds := func(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
	fmt.Fprintln(table, "CALL\tCOUNT\tMEDIAN\tLONGEST\tTOTAL")
	for _, c := range timings {
		fmt.Fprintf(table, "%s\t%d\t%.3f\t%.3f\t%.3f\n",
			c.Call, c.Count, milliseconds(c.Median), milliseconds(c.Longest), milliseconds(c.Total))
	}
	must(t, table.Flush())
	t.Logf("NVML calls %s, in milliseconds, with any wait for the driver's locks:\n%s", when, &text)
}
