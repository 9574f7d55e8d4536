package prepare

import (
	"strings"
	"testing"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/schema"
)

type configEntry = resourceapi.DeviceAllocationConfiguration

func ofClaim(kind, rest string, requests ...string) configEntry {
	return rawEntry(`{"apiVersion": "resource.nvidia.com/v1beta1", "kind": "`+kind+`"`+rest+`}`, requests...)
}

func rawEntry(parameters string, requests ...string) configEntry {
	entry := configEntry{Source: resourceapi.AllocationConfigSourceClaim, Requests: requests}
	entry.Opaque = &resourceapi.OpaqueDeviceConfiguration{
		Driver: schema.DriverName, Parameters: runtime.RawExtension{Raw: []byte(parameters)},
	}
	return entry
}

func ofClass(entry configEntry) configEntry {
	entry.Source = resourceapi.AllocationConfigSourceClass
	return entry
}

// These are the fields of a config that follow its kind.
const (
	timeSlicing = `, "sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Default"}}`
	longSlices  = `, "sharing": {"strategy": "TimeSlicing", "timeSlicingConfig": {"interval": "Long"}}`
	badMPS      = `, "sharing": {"strategy": "MPS",
		"mpsConfig": {"defaultActiveThreadPercentage": 101, "defaultPinnedDeviceMemoryLimit": "10Gi"}}`
	strayMPS = `, "sharing": {"strategy": "TimeSlicing", "mpsConfig": {}}`
	typo     = `, "sharing": {"stratgy": "MPS"}`
)

func withInterval(interval string) string { return strings.Replace(longSlices, "Long", interval, 1) }

func withMPS(fields string) string {
	return `, "sharing": {"strategy": "MPS", "mpsConfig": {` + fields + `}}`
}

func withMemoryLimit(limit string) string {
	return withMPS(`"defaultPinnedDeviceMemoryLimit": ` + limit)
}

func TestConfig(t *testing.T) {
	list := func(entries ...configEntry) []configEntry { return entries }
	otherDrivers := rawEntry(`{"mtu": 9000}`)
	otherDrivers.Opaque.Driver = "net.example.com"
	tests := map[string]struct {
		entries []configEntry
		want    string
	}{
		"none":                        {},
		"no sharing":                  {entries: list(ofClaim(kindGPU, ""))},
		"time slicing":                {entries: list(ofClaim(kindGPU, timeSlicing))},
		"another driver's":            {entries: list(otherDrivers)},
		"another request's":           {entries: list(ofClaim(kindGPU, badMPS, "other"))},
		"another alternative's":       {entries: list(ofClaim(kindGPU, badMPS, "gpu/small"))},
		"for the claim's MIG devices": {entries: list(ofClaim(kindMIG, badMPS))},
		"the claim outranks a class":  {entries: list(ofClaim(kindGPU, timeSlicing), ofClass(ofClaim(kindGPU, badMPS)))},
		"the last one wins": {
			entries: list(ofClaim(kindGPU, timeSlicing), ofClaim(kindGPU, badMPS, "gpu")),
			want:    `config[1].opaque.parameters.sharing.mpsConfig.defaultActiveThreadPercentage: Invalid value: 101`,
		},
		"a class with MPS":    {list(ofClass(ofClaim(kindGPU, badMPS, "gpu/large"))), "between 0 and 100"},
		"a long interval":     {entries: list(ofClaim(kindGPU, longSlices))},
		"an unknown interval": {list(ofClaim(kindGPU, withInterval("long"))), `Config.interval: Unsupported value: "long"`},
		"a limit in bytes":    {entries: list(ofClaim(kindGPU, withMemoryLimit("1048576")))},
		"a tiny limit":        {list(ofClaim(kindGPU, withMemoryLimit(`"1M"`))), `MemoryLimit: Invalid value: "1M"`},
		"a negative limit":    {list(ofClaim(kindGPU, withMemoryLimit(`"-1Gi"`))), "at least 1Mi"},
		"an endless limit":    {list(ofClaim(kindGPU, withMemoryLimit(`"1e-2000000000"`))), "at least 1Mi"},
		"an interval under MPS": {
			list(ofClaim(kindGPU, strings.Replace(longSlices, "TimeSlicing", "MPS", 1))), "timeSlicingConfig: Forbidden",
		},
		"VFIO":              {list(ofClaim(kindVFIO, `, "iommu": {}`)), "VFIO passthrough is not supported"},
		"an unknown field":  {list(ofClaim(kindGPU, typo)), `unknown field "sharing.stratgy"`},
		"the wrong type":    {list(ofClaim(kindGPU, `, "sharing": 3`)), "sharing"},
		"no strategy":       {list(ofClaim(kindGPU, `, "sharing": {}`)), "sharing.strategy: Unsupported value"},
		"an unknown kind":   {list(ofClaim("GPUConfig", "")), `kind: Unsupported value: "GPUConfig"`},
		"an old version":    {list(rawEntry(`{"apiVersion": "gpu.nvidia.com/v1alpha1"}`)), "apiVersion: Unsupported"},
		"the other's kind":  {list(ofClaim(kindMIG, "", "gpu")), "takes a GpuConfig"},
		"stray MPS setting": {list(ofClaim(kindGPU, strayMPS)), "sharing.mpsConfig: Forbidden"},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			_, err := configFor(test.entries, "gpu/large", catalog.WholeGPU)
			if (err == nil) != (test.want == "") || err != nil && !strings.Contains(err.Error(), test.want) {
				t.Errorf("got error %v, want %q", err, test.want)
			}
		})
	}
}

func FuzzConfig(f *testing.F) {
	f.Add(string(ofClaim(kindGPU, timeSlicing).Opaque.Parameters.Raw))
	f.Add(string(ofClaim(kindMIG, badMPS).Opaque.Parameters.Raw))
	f.Fuzz(func(t *testing.T, parameters string) {
		_, err := configFor([]configEntry{rawEntry(parameters)}, "gpu", catalog.WholeGPU)
		if err != nil && !strings.HasPrefix(err.Error(), "status.allocation.devices.config[0].opaque.parameters") {
			t.Errorf("the error does not name the field: %v", err)
		}
	})
}
