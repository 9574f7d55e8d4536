package health

import (
	"slices"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/gpu"
)

func TestDeadSince(t *testing.T) {
	type changes = []func(*Observation)
	const never = -1
	byConfig := func(o *Observation) { o.Overrides = &config.Health{Fault: config.XIDSet{"13", "94"}} }
	missing := func(o *Observation) { o.Machine.GPUs = o.Machine.GPUs[1:] }
	errors := func(count uint64) func(*Observation) { return vitals(gpu.Vitals{UncorrectableECC: count}) }
	ecc := errors(1)
	unheard := func(o *Observation) { o.Previous = nil }
	published48 := func(fatal bool) func(*Observation) {
		fault := &v1alpha1.Fault{Reason: v1alpha1.FaultXID, XID: 48, Fatal: fatal, Since: metav1.NewTime(start)}
		return func(o *Observation) {
			o.Published = []v1alpha1.GPUStatus{{DeviceStatus: v1alpha1.DeviceStatus{UUID: "GPU-a", Fault: fault}}}
		}
	}
	inRightHalf := func(o *Observation) {
		o.Events = []gpu.Event{{Kind: gpu.EventXID, UUID: "GPU-a", XID: 95, GPUInstanceID: 2}}
	}
	// The changes are ten seconds apart, and want is the one at which the device died.
	for name, test := range map[string]struct {
		changes changes
		at      gpu.Placement
		want    int
	}{
		"lost":   {changes: changes{lost(true), nothing}},
		"silent": {changes: changes{silent(true), nothing}, want: never},
		"silent, then lost": {
			changes: changes{silent(true), together(silent(false), lost(true)), nothing}, want: 1,
		},
		"lost, then silent":     {changes: changes{lost(true), silent(true)}},
		"missing":               {changes: changes{nothing, missing, nothing}, want: 1},
		"a fatal XID":           {changes: changes{xid(79), lost(true)}},
		"a fatal XID, reset":    {changes: changes{xid(79), reset}, want: never},
		"an old driver's doubt": {changes: changes{xid(999)}, want: never},
		"an XID by config":      {changes: changes{together(byConfig, xid(13))}, want: never},
		"an XID with a demand": {
			changes: changes{together(asks(gpu.RecoveryReboot), xid(999)), asks(gpu.RecoveryUnknown)},
		},
		"draining peers": {changes: changes{asks(gpu.RecoveryDrainP2P)}, want: never},
		"draining peers, then reset": {
			changes: changes{asks(gpu.RecoveryDrainP2P), asks(gpu.RecoveryReset), nothing}, want: 1,
		},
		"a reset after the work": {
			changes: changes{together(asks(gpu.RecoveryDrainAndReset), xid(999)), nothing}, want: never,
		},
		"a demand that is taken back": {
			changes: changes{asks(gpu.RecoveryReboot), asks(gpu.RecoveryDrainP2P)}, want: never,
		},
		"a memory error":            {changes: changes{nothing, ecc, nothing}, want: 1},
		"one that may be contained": {changes: changes{nothing, ecc}, want: never},
		"one that was contained":    {changes: changes{nothing, ecc, xid(94)}, want: never},
		"one from before the agent": {changes: changes{ecc, nothing}, want: never},
		"one while no agent listened": {
			changes: changes{nothing, together(ecc, unheard), nothing}, want: never,
		},
		"one before the first count": {
			changes: changes{vitals(gpu.Vitals{ECCUnread: true}), ecc, nothing}, want: never,
		},
		"an old one, then another":    {changes: changes{ecc, nothing, errors(2), nothing}, want: 2},
		"one at every poll":           {changes: changes{nothing, ecc, errors(2), errors(3)}, want: 1},
		"a double-bit error":          {changes: changes{xid(48), nothing}},
		"one that a lost record had":  {changes: changes{published48(true), nothing}},
		"a contained one that it had": {changes: changes{published48(false), nothing}, want: never},
		"a contained one that is a fault by config": {
			changes: changes{together(byConfig, xid(48), xid(94)), nothing}, want: never,
		},
		"a contained double-bit error": {
			changes: changes{nothing, together(ecc, xid(48), xid(63), xid(94), asks(gpu.RecoveryDrainAndReset)),
				nothing}, want: never,
		},
		"wear, and the fabric": {
			changes: changes{vitals(gpu.Vitals{RowRemapFailed: true, SRAMThresholdExceeded: true, FabricPending: true}),
				nothing}, want: never,
		},
		"cordoned": {
			changes: changes{operator(v1alpha1.GPUSpec{UUID: "GPU-a", Cordoned: true})}, want: never,
		},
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
				if i > 0 {
					o.Previous = &gpu.Machine{GPUs: slices.Clone(o.Machine.GPUs)}
				}
				change(o)
				evaluation, err := NewTracker(dir).Evaluate(o)
				if err != nil {
					t.Fatal(err)
				}
				got = evaluation.Faults.DeadSince("GPU-a", test.at)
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
