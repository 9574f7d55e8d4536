package health

import (
	"slices"
	"testing"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// lastCatalogued is the highest code in NVIDIA's catalogue of October 2025.
const lastCatalogued = 172

func span(first, last int) []int {
	var xids []int
	for xid := first; xid <= last; xid++ {
		xids = append(xids, xid)
	}
	return xids
}

func TestEveryXIDOfTheCatalogue(t *testing.T) {
	// outcomes says whether an XID is a fault, by what the driver asks for.
	type outcomes struct{ tooOldToSay, nothing, reset bool }
	never, always, byDriver := outcomes{}, outcomes{true, true, true}, outcomes{tooOldToSay: true, reset: true}
	seen := map[int]bool{}
	for action, tc := range map[string]struct {
		xids []int
		want outcomes
	}{
		"RESTART_APP": {slices.Concat(
			[]int{8, 11, 13, 25, 31, 32, 60, 80, 88, 89, 94, 139},
			span(39, 41), span(68, 72), span(75, 77), span(82, 86), span(96, 105), span(126, 135)), never},
		"IGNORE": {
			[]int{14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161}, never,
		},
		"follow the other XID":   {[]int{45, 154}, never},
		"none, power smoothing":  {span(162, 165), never},
		"RESET_GPU":              {[]int{46, 62, 64, 95, 110, 119, 120, 136, 140, 143, 155, 156, 158}, always},
		"RESET_GPU, but common":  {[]int{109}, outcomes{reset: true}},
		"RESTART_BM, RESTART_VM": {[]int{79, 151}, always},
		"a repair or a workflow": {[]int{48, 54, 74, 78}, always},
		"WORKFLOW_NVLINK5_ERR":   {span(144, 150), byDriver},
		"CHECK_UVM":              {[]int{159}, byDriver},
		"none, errors":           {span(166, 172), byDriver},
		"CONTACT_SUPPORT": {slices.Concat(
			[]int{9, 10, 12, 42, 47, 61, 65, 73, 81, 87, 90, 91, 138, 142},
			span(1, 7), span(15, 24), span(26, 30), span(33, 36), span(49, 53), span(55, 59), span(111, 118),
			span(122, 125)), byDriver},
		"not in the catalogue": {[]int{174, 176, 999}, byDriver},
	} {
		for _, xid := range tc.xids {
			if seen[xid] {
				t.Errorf("XID %d is listed twice", xid)
			}
			seen[xid] = true
			evaluate := func(recovery gpu.RecoveryAction) bool { return isFault(xid, recovery, &config.Health{}) }
			got := outcomes{evaluate(gpu.RecoveryUnknown), evaluate(gpu.RecoveryNone), evaluate(gpu.RecoveryReset)}
			if got != tc.want {
				t.Errorf("XID %d (%s) is a fault: %+v, want %+v", xid, action, got, tc.want)
			}
		}
	}
	for _, xid := range span(1, lastCatalogued) {
		if !seen[xid] {
			t.Errorf("XID %d is not listed", xid)
		}
	}
}
