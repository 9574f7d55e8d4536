// Under the race detector, sync.Pool drops items at random, so allocations are not those of the product.
//go:build !race

package yamlfile

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
)

func TestCostlyFilesAreBounded(t *testing.T) {
	// The worst of these took gigabytes when they were simply handed to a YAML library.
	const maxAllocated = 64 << 20
	for name, tc := range costlyFiles() {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, err := decode(tc.content)
		runtime.ReadMemStats(&after)
		if message := fmt.Sprint(err); (err == nil) != (tc.want == "") ||
			!strings.Contains(message, tc.want) || len(message) > 1000 {
			t.Errorf("%s: got %.2000s, want a short error with %q", name, message, tc.want)
		}
		if allocated := after.TotalAlloc - before.TotalAlloc; allocated > maxAllocated {
			t.Errorf("%s: allocated %d MiB", name, allocated>>20)
		}
	}
}
