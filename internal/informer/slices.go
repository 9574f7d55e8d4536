package informer

import (
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/internal/schema"
)

// PackGPUSlices is the transform for an informer of ResourceSlices. Those of other drivers stay
// as they are, since Kubernetes' allocator may need them for many nodes at once.
func PackGPUSlices(object any) (any, error) {
	slice, ok := object.(*resourceapi.ResourceSlice)
	if !ok || slice.Spec.Driver != schema.DriverName || slice.Spec.NodeName == nil {
		return object, nil
	}
	// A transform owns an object that it sees for the first time, and only then.
	if slice.ManagedFields != nil {
		slice.ManagedFields = nil
	}
	return compact.Pack(slice), nil
}
