package deviceplugin

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"reflect"

	"github.com/google/renameio/v2"
	"tags.cncf.io/container-device-interface/pkg/parser"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// The names are NVIDIA's, and so are the files', which ours thus replace. The
// kubelet repeats the names whenever it restarts a container, also one that got
// its GPUs from NVIDIA's plugin.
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
	key := editsKey{uuid: device.UUID(), driver: d.machine.Driver, minor: device.GPU.Minor, migEnabled: device.GPU.MIG.Enabled}
	if device.MIG != nil {
		key.gpuInstance, key.computeInstance = device.MIG.GPUInstanceID, device.MIG.ComputeInstanceID
	}
	return key
}

// findDeviceEdits leaves out a device whose files are missing, and notes why. It
// asks a GPU only if it must, so that a slow one neither holds it up nor fails.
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
	gpus := &specs.Spec{ContainerEdits: common}
	for _, device := range reachableDevices(d.machine) {
		if edits, ok := d.deviceEdits[d.keyOf(device)]; ok {
			// Both forms, for the pods from before a change of ID strategy.
			gpus.Devices = append(gpus.Devices,
				specs.Device{Name: device.UUID(), ContainerEdits: edits},
				specs.Device{Name: string(config.IndexRef(device.GPU, device.MIG)), ContainerEdits: edits})
		}
	}
	channels := &specs.Spec{}
	for _, c := range d.channels {
		nodes := []*specs.DeviceNode{{Path: c.node.Path, HostPath: c.node.HostPath}}
		channels.Devices = append(channels.Devices, specs.Device{Name: c.id, ContainerEdits: specs.ContainerEdits{DeviceNodes: nodes}})
		d.extraCDINames = append(d.extraCDINames, cdiName(channelClass, c.id))
	}
	if err := cmp.Or(writeSpec(cdiRoot, gpuClass, gpus), writeSpec(cdiRoot, channelClass, channels)); err != nil {
		return err
	}
	for _, f := range enabledFeatures(d.config) {
		edits, err := d.hardware.FeatureEdits(ctx, f.kind)
		if err != nil {
			return err
		}
		if reflect.ValueOf(edits).IsZero() {
			continue // This machine does not have it.
		}
		class := string(f.kind)
		if err := writeSpec(cdiRoot, class, &specs.Spec{Devices: []specs.Device{{Name: "all", ContainerEdits: edits}}}); err != nil {
			return err
		}
		d.extraCDINames = append(d.extraCDINames, cdiName(class, "all"))
	}
	return nil
}

func writeSpec(cdiRoot, class string, spec *specs.Spec) (err error) {
	if len(spec.Devices) == 0 {
		return nil // A spec must have a device.
	}
	path := filepath.Join(cdiRoot, cdiVendor+"-"+class+".json")
	defer func() {
		if err != nil {
			err = fmt.Errorf("write CDI spec %s: %w", path, err)
		}
	}()
	spec.Kind = cdiVendor + "/" + class
	// The lowest version that can say it is the one that most runtimes read.
	if spec.Version, err = specs.MinimumRequiredVersion(spec); err != nil {
		return err
	}
	content, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	// A file that is right already is not written, so a full disk costs nothing.
	if old, _ := os.ReadFile(path); bytes.Equal(old, content) {
		return nil
	}
	if err := os.MkdirAll(cdiRoot, 0o755); err != nil {
		return err
	}
	return renameio.WriteFile(path, content, 0o644, renameio.WithTempDir(cdiRoot))
}
