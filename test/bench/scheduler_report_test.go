package bench

import (
	"errors"
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gpupack/gpupack/test/apicluster"
)

var profiles = flag.String("profiles", "",
	"write the scheduler's CPU and heap profiles of each measured window to this `folder`")

// compare runs a case with the stock scheduler and then with gpupack. Unless only one was selected, check
// gets both results.
func compare[Result any](
	b *testing.B, measure func(*testing.B, apicluster.Scheduler) Result, check func(b *testing.B, ours, stock Result),
) {
	b.Helper()
	var stock *Result
	b.Run("stock", func(b *testing.B) { stock = new(measure(b, apicluster.Scheduler{Stock: true})) })
	b.Run("gpupack", func(b *testing.B) {
		ours := measure(b, apicluster.Scheduler{})
		if stock != nil {
			check(b, ours, *stock)
		}
	})
}

// report adds a figure to the result. It is also logged on a failure, after which Go prints no result.
func report(b *testing.B, value float64, unit string) {
	b.Helper()
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(value, unit)
	b.Cleanup(func() {
		if b.Failed() {
			b.Logf("%.4g %s", value, unit)
		}
	})
}

// wantAtMost reports a figure, and fails if it is over its target.
func wantAtMost(b *testing.B, value, most float64, unit string) {
	b.Helper()
	report(b, value, unit)
	if !(value <= most) {
		b.Errorf("%.4g %s, want at most %g", value, unit, most)
	}
}

func milliseconds(d time.Duration) float64 { return 1000 * d.Seconds() }
func mebibytes(bytes int64) float64        { return float64(bytes >> 20) }
func ratio(a, b time.Duration) float64     { return a.Seconds() / b.Seconds() }

// startProfile profiles a scheduler until stop is called, if the flag asks for that.
func startProfile(b *testing.B, scheduler *apicluster.Monitor, name string) (stop func()) {
	b.Helper()
	if *profiles == "" {
		return func() {}
	}
	prefix := filepath.Join(*profiles, strings.ReplaceAll(b.Name(), "/", "-")+"-"+name)
	stopCPU := scheduler.StartCPUProfile()
	return func() {
		err := errors.Join(
			os.MkdirAll(*profiles, 0o755),
			os.WriteFile(prefix+".cpu.pprof", stopCPU(), 0o644),
			os.WriteFile(prefix+".heap.pprof", scheduler.HeapProfile(), 0o644),
		)
		if err != nil {
			b.Fatal(err)
		}
	}
}
