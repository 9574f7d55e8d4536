package allocator

import (
	"math"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/pkg/gpu"
)

func h100Profiles() []gpu.MIGProfile {
	profile := func(name string, compute, size int, starts ...int) gpu.MIGProfile {
		p := gpu.MIGProfile{Name: name, ComputeSlices: compute}
		for _, start := range starts {
			p.Placements = append(p.Placements, gpu.Placement{Start: start, Size: size})
		}
		return p
	}
	return []gpu.MIGProfile{
		profile("1g", 1, 1, 0, 1, 2, 3, 4, 5, 6),
		profile("1g.20gb", 1, 2, 0, 2, 4, 6),
		profile("2g", 2, 2, 0, 2, 4),
		profile("3g", 3, 4, 0, 4),
		profile("4g", 4, 4, 0),
		profile("7g", 7, 8, 0),
	}
}

func TestMIGCostKeepsLargeProfilesPossible(t *testing.T) {
	type location struct{ GPU, Start int }
	for name, test := range map[string]struct {
		profiles []string
		want     []location
	}{
		"three 1g leave a 4g":  {[]string{"1g", "1g", "1g", "4g"}, []location{{0, 6}, {0, 4}, {0, 5}, {0, 0}}},
		"a 3g leaves a 4g":     {[]string{"3g", "4g"}, []location{{0, 4}, {0, 0}}},
		"2g and 1g leave a 4g": {[]string{"2g", "1g", "4g"}, []location{{0, 4}, {0, 6}, {0, 0}}},
		"one GPU is kept whole": {
			[]string{"3g", "2g", "1g", "1g", "7g"}, []location{{0, 4}, {0, 0}, {0, 2}, {0, 3}, {1, 0}},
		},
	} {
		t.Run(name, func(t *testing.T) {
			profiles := h100Profiles()
			placements := map[string][]gpu.Placement{}
			for _, p := range profiles {
				placements[p.Name] = p.Placements
			}
			var used [2][]gpu.Placement
			var got []location
			for _, name := range test.profiles {
				best, least := location{}, int64(math.MaxInt64)
				for i := range used {
					for _, p := range placements[name] {
						if cost, ok := MIGCost(profiles, used[i], p); ok && cost < least {
							best, least = location{i, p.Start}, cost
						}
					}
				}
				placement := gpu.Placement{Start: best.Start, Size: placements[name][0].Size}
				used[best.GPU] = append(used[best.GPU], placement)
				got = append(got, best)
			}
			if diff := cmp.Diff(test.want, got); diff != "" {
				t.Errorf("placements (-want +got):\n%s", diff)
			}
		})
	}
}
