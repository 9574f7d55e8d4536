package schema

import (
	"strconv"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// FaultTaint returns the taint that the DRA driver puts on a device with a fault of that reason and XID.
// Its effect is NoSchedule, so it evicts no pod. It has NVIDIA's key where there is one.
func FaultTaint(reason string, xid int) resourceapi.DeviceTaint {
	taint := resourceapi.DeviceTaint{Key: TaintFault, Value: reason, Effect: resourceapi.DeviceTaintEffectNoSchedule}
	switch reason {
	case v1alpha1.FaultXID:
		taint.Key, taint.Value = TaintXID, strconv.Itoa(xid)
	case v1alpha1.FaultLost, v1alpha1.FaultMissing:
		taint.Key, taint.Value = TaintLost, ""
	}
	return taint
}
