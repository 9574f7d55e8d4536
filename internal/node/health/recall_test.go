package health

import (
	"testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

func TestLostRecordIsRecalledFromTheGPUNode(t *testing.T) {
	with := func(reason string) v1alpha1.DeviceStatus {
		return v1alpha1.DeviceStatus{UUID: "GPU-a", Fault: &v1alpha1.Fault{Reason: reason, XID: 79}}
	}
	sickSlice := []v1alpha1.MIGDeviceStatus{{Start: 0, Size: 4}, {Start: 4, Size: 4, DeviceStatus: with(v1alpha1.FaultXID)}}
	for name, test := range map[string]struct {
		published        v1alpha1.GPUStatus
		want, afterReset string
		leftIsWell       bool
	}{
		"an XID":         {published: v1alpha1.GPUStatus{DeviceStatus: with(v1alpha1.FaultXID), MIGDevices: sickSlice}, want: "a:XID"},
		"a recurrence":   {published: v1alpha1.GPUStatus{DeviceStatus: with(v1alpha1.FaultRecurring)}, want: "a:Recurring", afterReset: "a:Recurring"},
		"a polled fault": {published: v1alpha1.GPUStatus{DeviceStatus: with(v1alpha1.FaultLost)}, leftIsWell: true},
		"another GPU":    {published: v1alpha1.GPUStatus{DeviceStatus: v1alpha1.DeviceStatus{UUID: "GPU-z"}, MIGDevices: sickSlice}, leftIsWell: true},
		"an instance": {
			published: v1alpha1.GPUStatus{DeviceStatus: v1alpha1.DeviceStatus{UUID: "GPU-a"}, MIGDevices: sickSlice}, want: "a:XID", leftIsWell: true,
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir, o := t.TempDir(), newObservation()
			// The token was used up before the record was lost.
			o.Published, o.Operator = []v1alpha1.GPUStatus{test.published}, []v1alpha1.GPUSpec{{UUID: "GPU-a", Clear: "old"}}
			judge := func(want string) Faults {
				t.Helper()
				verdict, err := NewTracker(dir).Judge(o)
				if got := describe(verdict.Faults); err != nil || got != want {
					t.Fatalf("got %q and %v, want %q", got, err, want)
				}
				return verdict.Faults
			}
			if well := judge(test.want).OfSlices("GPU-a", left) == nil; well != test.leftIsWell {
				t.Errorf("the left instance is well: %t, want %t", well, test.leftIsWell)
			}
			// With a record again, the GPUNode is no longer believed.
			reset(o)
			judge(test.afterReset)
			o.Events = nil
			judge(test.afterReset)
		})
	}
}
