package deviceplugin

import (
	"cmp"
	"context"
	"reflect"

	"tags.cncf.io/container-device-interface/pkg/parser"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/cdispec"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// The CDI names and file names are those of NVIDIA's plugin, so our specs replace
// its specs. The kubelet passes the same names again whenever it restarts a
// container, including one that got its GPUs from NVIDIA's plugin.
const (
	cdiVendor    = "k8s.device-plugin.nvidia.com"
	gpuClass     = "gpu"
	channelClass = "imex-channel"
)

func cdiName(class, device string) string {
	return parser.QualifiedName(cdiVendor, class, device)
}

// editsKey is what a device's edits depend on, besides the host's files.
type editsKey struct {
	uuid                         string
	driver                       gpu.Driver
	minor                        int
	migEnabled                   bool
	gpuInstance, computeInstance int
}

func (d *delivery) keyOf(device nvml.Device) editsKey {
	key := editsKey{
		uuid: device.UUID(), driver: d.machine.Driver, minor: device.GPU.Minor, migEnabled: device.GPU.MIG.Enabled,
	}
	if device.MIG != nil {
		key.gpuInstance, key.computeInstance = device.MIG.GPUInstanceID, device.MIG.ComputeInstanceID
	}
	return key
}

// findDeviceEdits leaves out a device whose files are missing, and records why. It
// reuses the previous edits while they are valid, so that it does not wait for a slow GPU.
func (d *delivery) findDeviceEdits(ctx context.Context, previous *delivery) {
	var known map[editsKey]specs.ContainerEdits
	if previous != nil && previous.hardware == d.hardware {
		known = previous.deviceEdits
	}
	d.deviceEdits = map[editsKey]specs.ContainerEdits{}
	for _, device := range reachableDevices(d.machine) {
		edits, ok := known[d.keyOf(device)]
		if !ok || d.hardware.CheckEdits(edits) != nil {
			var err error
			if edits, err = d.hardware.DeviceEdits(ctx, device); err != nil {
				d.failed[device.UUID()] = err
				continue
			}
		}
		d.deviceEdits[d.keyOf(device)] = edits
	}
}

func (d *delivery) writeSpecs(ctx context.Context, cdiRoot string) error {
	common, err := d.hardware.CommonEdits(ctx)
	if err != nil {
		return err
	}
	dir := cdispec.Dir(cdiRoot)
	gpus := specs.Spec{ContainerEdits: common}
	for _, device := range reachableDevices(d.machine) {
		if edits, ok := d.deviceEdits[d.keyOf(device)]; ok {
			// Each device has both names, for the pods from before a change of ID strategy.
			gpus.Devices = append(gpus.Devices,
				specs.Device{Name: device.UUID(), ContainerEdits: edits},
				specs.Device{Name: string(config.IndexRef(device.GPU, device.MIG)), ContainerEdits: edits})
		}
	}
	channels := specs.Spec{}
	for _, c := range d.channels {
		edits := specs.ContainerEdits{DeviceNodes: []*specs.DeviceNode{{Path: c.node.Path, HostPath: c.node.HostPath}}}
		channels.Devices = append(channels.Devices, specs.Device{Name: c.id, ContainerEdits: edits})
		d.extraCDINames = append(d.extraCDINames, cdiName(channelClass, c.id))
	}
	if err := cmp.Or(writeSpec(dir, gpuClass, gpus), writeSpec(dir, channelClass, channels)); err != nil {
		return err
	}
	for _, f := range enabledFeatures(d.config) {
		edits, err := d.hardware.FeatureEdits(ctx, f.kind)
		if err != nil {
			return err
		}
		if reflect.ValueOf(edits).IsZero() {
			continue // This machine lacks the feature.
		}
		class := string(f.kind)
		spec := specs.Spec{Devices: []specs.Device{{Name: "all", ContainerEdits: edits}}}
		if err := writeSpec(dir, class, spec); err != nil {
			return err
		}
		d.extraCDINames = append(d.extraCDINames, cdiName(class, "all"))
	}
	return nil
}

func writeSpec(dir cdispec.Dir, class string, spec specs.Spec) error {
	if len(spec.Devices) == 0 {
		return nil // A spec without devices is invalid.
	}
	spec.Kind = cdiVendor + "/" + class
	return dir.Write(cdiVendor+"-"+class, spec)
}
