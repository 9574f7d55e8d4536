package objects

import (
	"fmt"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpupack/gpupack/internal/schema"
)

// UnderMPS gives a claim's GPUs the strategy MPS, with that percentage of the threads for each process.
func UnderMPS(claim *resourceapi.ResourceClaim, percent int) *resourceapi.ResourceClaim {
	return withSharing(claim, fmt.Sprintf(`{"strategy": "MPS", "mpsConfig": {"defaultActiveThreadPercentage": %d}}`, percent))
}

// WithInterval gives a claim's GPUs a time-slice interval, such as "Long".
func WithInterval(claim *resourceapi.ResourceClaim, interval string) *resourceapi.ResourceClaim {
	return withSharing(claim, fmt.Sprintf(`{"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": %q}}`, interval))
}

func withSharing(claim *resourceapi.ResourceClaim, sharing string) *resourceapi.ResourceClaim {
	parameters := `{"apiVersion": "resource.nvidia.com/v1beta1", "kind": "GpuConfig", "sharing": ` + sharing + `}`
	claim.Spec.Devices.Config = append(claim.Spec.Devices.Config, resourceapi.DeviceClaimConfiguration{
		DeviceConfiguration: resourceapi.DeviceConfiguration{Opaque: &resourceapi.OpaqueDeviceConfiguration{
			Driver: schema.DriverName, Parameters: runtime.RawExtension{Raw: []byte(parameters)},
		}},
	})
	return claim
}
