package dra

import (
	"context"
	"fmt"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/schema"
)

// probeFeatures asks the API server what it would keep of a slice. It silently
// drops the fields of a feature that is off, so publishing first would be unsafe.
func probeFeatures(ctx context.Context, client kubernetes.Interface, nodeName string) (catalog.Features, error) {
	ctx, cancel := context.WithTimeout(ctx, apiTimeout)
	defer cancel()
	dryRun := func(device resourceapi.Device) (resourceapi.Device, error) {
		device.Name = "probe"
		slice, err := client.ResourceV1().ResourceSlices().Create(ctx, &resourceapi.ResourceSlice{
			ObjectMeta: metav1.ObjectMeta{GenerateName: "gpupack-probe-"},
			Spec: resourceapi.ResourceSliceSpec{
				Driver:   schema.DriverName,
				NodeName: &nodeName,
				Pool:     resourceapi.ResourcePool{Name: nodeName, ResourceSliceCount: 1},
				Devices:  []resourceapi.Device{device},
			},
		}, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if err != nil {
			return resourceapi.Device{}, fmt.Errorf("dry run of a ResourceSlice: %w", err)
		}
		return slice.Spec.Devices[0], nil
	}

	kept, err := dryRun(resourceapi.Device{
		AllowMultipleAllocations: new(true),
		Taints: []resourceapi.DeviceTaint{
			{Key: schema.TaintFault, Effect: resourceapi.DeviceTaintEffectNoSchedule},
		},
	})
	if err != nil {
		return catalog.Features{}, err
	}
	features := catalog.Features{Shares: kept.AllowMultipleAllocations != nil, Taints: len(kept.Taints) > 0}

	// Kubernetes 1.34 wants counters in the same slice as their devices, and so finds
	// this slice invalid. Ours would not fit there, so that counts as no support.
	kept, err = dryRun(resourceapi.Device{ConsumesCounters: []resourceapi.DeviceCounterConsumption{{
		CounterSet: "probe",
		Counters:   map[string]resourceapi.Counter{"probe": {Value: resource.MustParse("1")}},
	}}})
	if err != nil && !apierrors.IsInvalid(err) {
		return catalog.Features{}, err
	}
	features.Counters = len(kept.ConsumesCounters) > 0
	return features, nil
}
