package health

import (
	"testing"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/gpu"
)

func TestDeadSince(t *testing.T) {
	type changes = []func(*Observation)
	const never = -1
	byConfig := func(o *Observation) { o.Overrides = &config.Health{Fault: config.XIDSet{"13"}} }
	missing := func(o *Observation) { o.Machine.GPUs = o.Machine.GPUs[1:] }
	ecc := vitals(gpu.Vitals{UncorrectableECC: 1})
	inRightHalf := func(o *Observation) {
		o.Events = []gpu.Event{{Kind: gpu.EventXID, UUID: "GPU-a", XID: 95, GPUInstanceID: 2}}
	}
	// The changes are ten seconds apart, and want is the one at which the device died.
	for name, test := range map[string]struct {
		changes changes
		at      gpu.Placement
		want    int
	}{
		"lost":                        {changes: changes{lost(true), nothing}},
		"silent":                      {changes: changes{silent(true), nothing}, want: never},
		"silent, then lost":           {changes: changes{silent(true), together(silent(false), lost(true)), nothing}, want: 1},
		"lost, then silent":           {changes: changes{lost(true), silent(true)}},
		"missing":                     {changes: changes{nothing, missing, nothing}, want: 1},
		"a fatal XID":                 {changes: changes{xid(79), lost(true)}},
		"a fatal XID, reset":          {changes: changes{xid(79), reset}, want: never},
		"an old driver's doubt":       {changes: changes{xid(999)}, want: never},
		"an XID by config":            {changes: changes{together(byConfig, xid(13))}, want: never},
		"an XID with a demand":        {changes: changes{together(asks(gpu.RecoveryReboot), xid(999)), asks(gpu.RecoveryUnknown)}},
		"draining peers":              {changes: changes{asks(gpu.RecoveryDrainP2P)}, want: never},
		"draining peers, then reset":  {changes: changes{asks(gpu.RecoveryDrainP2P), asks(gpu.RecoveryDrainAndReset), nothing}, want: 1},
		"a demand that is taken back": {changes: changes{asks(gpu.RecoveryReboot), asks(gpu.RecoveryDrainP2P)}, want: never},
		"a memory error":              {changes: changes{ecc, nothing}},
		"one that may be contained":   {changes: changes{ecc}, want: never},
		"one that was contained":      {changes: changes{ecc, xid(94)}, want: never},
		"wear, and the fabric": {
			changes: changes{vitals(gpu.Vitals{RowRemapFailed: true, SRAMThresholdExceeded: true, FabricPending: true}), nothing}, want: never,
		},
		"cordoned":                  {changes: changes{operator(v1alpha1.GPUSpec{UUID: "GPU-a", Cordoned: true})}, want: never},
		"behind a recurrence":       {changes: changes{xid(79), reset, xid(79), reset, xid(79)}, want: 4},
		"a recurrence alone":        {changes: changes{xid(79), reset, xid(79), reset, xid(79), reset}, want: never},
		"an instance":               {changes: changes{inRightHalf}, at: right},
		"the instance beside it":    {changes: changes{inRightHalf}, at: left, want: never},
		"the GPU of that instance":  {changes: changes{inRightHalf}, want: never},
		"an instance of a dead GPU": {changes: changes{xid(79)}, at: left},
	} {
		t.Run(name, func(t *testing.T) {
			at := func(step int) time.Time { return start.Add(time.Duration(step) * 10 * time.Second) }
			dir, o := t.TempDir(), newObservation()
			var got, want time.Time
			for i, change := range test.changes {
				o.Events, o.Now = nil, at(i)
				change(o)
				verdict, err := NewTracker(dir).Judge(o)
				if err != nil {
					t.Fatal(err)
				}
				got = verdict.Faults.DeadSince("GPU-a", test.at)
			}
			if test.want != never {
				want = at(test.want)
			}
			if !got.Equal(want) {
				t.Errorf("dead since %v, want %v", got, want)
			}
		})
	}
}
