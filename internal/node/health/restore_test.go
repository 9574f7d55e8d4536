package health

import (
	"testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

func TestLostRecordIsRestoredFromTheGPUNode(t *testing.T) {
	with := func(reason string) v1alpha1.DeviceStatus {
		return v1alpha1.DeviceStatus{UUID: "GPU-a", Fault: &v1alpha1.Fault{Reason: reason, XID: 79}}
	}
	unhealthySlice := []v1alpha1.MIGDeviceStatus{
		{Start: 0, Size: 4}, {Start: 4, Size: 4, DeviceStatus: with(v1alpha1.FaultXID)},
	}
	for name, test := range map[string]struct {
		published        v1alpha1.GPUStatus
		want, afterReset string
		leftIsHealthy    bool
	}{
		"an XID": {
			published: v1alpha1.GPUStatus{DeviceStatus: with(v1alpha1.FaultXID), MIGDevices: unhealthySlice},
			want:      "a:XID",
		},
		"a recurrence": {
			published: v1alpha1.GPUStatus{DeviceStatus: with(v1alpha1.FaultRecurring)},
			want:      "a:Recurring", afterReset: "a:Recurring",
		},
		"a polled fault": {published: v1alpha1.GPUStatus{DeviceStatus: with(v1alpha1.FaultLost)}, leftIsHealthy: true},
		"another GPU": {
			published: v1alpha1.GPUStatus{DeviceStatus: v1alpha1.DeviceStatus{UUID: "GPU-z"},
				MIGDevices: unhealthySlice}, leftIsHealthy: true,
		},
		"an instance": {
			published: v1alpha1.GPUStatus{DeviceStatus: v1alpha1.DeviceStatus{UUID: "GPU-a"},
				MIGDevices: unhealthySlice}, want: "a:XID", leftIsHealthy: true,
		},
	} {
		t.Run(name, func(t *testing.T) {
			dir, o := t.TempDir(), newObservation()
			// The token was used up before the record was lost.
			o.Published = []v1alpha1.GPUStatus{test.published}
			o.Specs = []v1alpha1.GPUSpec{{UUID: "GPU-a", Clear: "old"}}
			evaluate := func(want string) Faults {
				t.Helper()
				evaluation, err := NewTracker(dir).Evaluate(o)
				if got := describe(evaluation.Faults); err != nil || got != want {
					t.Fatalf("got %q and %v, want %q", got, err, want)
				}
				return evaluation.Faults
			}
			if healthy := evaluate(test.want).OfSlices("GPU-a", left) == nil; healthy != test.leftIsHealthy {
				t.Errorf("the left instance is healthy: %t, want %t", healthy, test.leftIsHealthy)
			}
			// With a record again, the GPUNode is no longer believed.
			reset(o)
			evaluate(test.afterReset)
			o.Events = nil
			evaluate(test.afterReset)
		})
	}
}
