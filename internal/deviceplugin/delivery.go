package deviceplugin

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/google/uuid"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// The names that NVIDIA's container runtime knows.
const (
	visibleDevicesEnv = "NVIDIA_VISIBLE_DEVICES"
	channelsEnv       = "NVIDIA_IMEX_CHANNELS"
	deviceMountRoot   = "/var/run/nvidia-container-devices"
	annotationPlugin  = "nvidia-device-plugin"
)

// delivery is an immutable snapshot of what containers need to get each device. It
// is gathered in advance, so that Allocate waits for neither NVML nor the disk.
type delivery struct {
	machine  *gpu.Machine
	config   *config.Config
	hardware *nvml.Client

	// deviceEdits is each device's part of the CDI spec.
	deviceEdits map[editsKey]specs.ContainerEdits
	// extraCDINames is the channels and features that this machine has, of those
	// asked for.
	extraCDINames []string
	channels      []channel

	controlNodes []nvml.DeviceNode
	deviceNodes  map[string][]nvml.DeviceNode

	// err is why no device can be delivered. failed has, by UUID, why a single device cannot.
	err    error
	failed map[string]error
}

func usesCDI(cfg *config.Config) bool {
	return cfg.Flags.Plugin.ListStrategies.Has(config.ListCDICRI, config.ListCDIAnnotations)
}

func passesNodes(cfg *config.Config) bool {
	return cfg.Flags.Plugin.PassDeviceSpecs &&
		cfg.Flags.Plugin.ListStrategies.Has(config.ListEnvVar, config.ListVolumeMounts)
}

// channel is an IMEX channel, through which GPUs of different nodes share memory.
type channel struct {
	id   string
	node nvml.DeviceNode
}

// prepareDelivery checks the host's files afresh, since an upgrade or a daemon may change them at
// any time. It reuses the costly results of previous, which may be nil, where they still hold.
func prepareDelivery(ctx context.Context, previous *delivery, state *node.State, cdiRoot string) *delivery {
	d := &delivery{machine: state.Machine, config: state.Config, hardware: state.Hardware, failed: map[string]error{}}
	if d.hardware == nil {
		return d // Every device has a fault, and the files on the host stay.
	}
	d.err = d.findChannels()
	if usesCDI(d.config) {
		d.findDeviceEdits(ctx, previous)
		d.err = cmp.Or(d.writeSpecs(ctx, cdiRoot), d.err)
	}
	if passesNodes(d.config) {
		d.controlNodes, d.deviceNodes = d.hardware.ControlNodes(), map[string][]nvml.DeviceNode{}
		for _, device := range reachableDevices(d.machine) {
			nodes, err := d.hardware.DeviceNodes(device)
			if err != nil {
				d.failed[device.UUID()] = err
				continue
			}
			d.deviceNodes[device.UUID()] = nodes
		}
	}
	return d
}

// findChannels finds the configured IMEX channels. One that the host lacks is left out, or is an error if required.
func (d *delivery) findChannels() error {
	for _, id := range d.config.IMEX.ChannelIDs {
		if found, exists := d.hardware.IMEXChannel(id); exists {
			d.channels = append(d.channels, channel{id: strconv.Itoa(id), node: found})
		} else if d.config.IMEX.Required {
			return fmt.Errorf("imex.required is set, and the node has no %s; "+
				"load the driver with NVreg_CreateImexChannel0=1", nvml.IMEXChannelPath(id))
		}
	}
	return nil
}

// reachableDevices lists the GPUs that are not lost, and their MIG devices. It
// includes those that the config does not offer, since running pods may hold them.
func reachableDevices(machine *gpu.Machine) []nvml.Device {
	var devices []nvml.Device
	for _, g := range machine.GPUs {
		if g.Lost {
			continue
		}
		devices = append(devices, nvml.Device{GPU: g})
		for i := range g.MIG.Instances {
			devices = append(devices, nvml.Device{GPU: g, MIG: &g.MIG.Instances[i]})
		}
	}
	return devices
}

func (d *delivery) failure(offer *config.Offer) error {
	if d.err != nil {
		return d.err
	}
	return d.failed[offer.UUID()]
}

// problem says why no device at all can be delivered. A single device's failure must not make the
// node unready: the scheduler would then avoid the whole node, and a rollout would stop at it.
func (d *delivery) problem() *node.Problem {
	err := d.err
	if err == nil && len(d.failed) > 0 && len(d.failed) == len(reachableDevices(d.machine)) {
		err = d.failed[slices.Min(slices.Collect(maps.Keys(d.failed)))]
	}
	if err == nil {
		return nil
	}
	return &node.Problem{Reason: v1alpha1.ReasonDeviceFilesMissing, Message: err.Error()}
}

// respond builds one container's response, with the parts of every configured strategy.
func (d *delivery) respond(offers []*config.Offer) *pluginapi.ContainerAllocateResponse {
	plugin := &d.config.Flags.Plugin
	var ids, cdiNames []string
	for _, offer := range offers {
		id := offer.UUID()
		if plugin.IDStrategy == config.IDIndex {
			id = string(config.IndexRef(offer.GPU, offer.MIG))
		}
		ids, cdiNames = append(ids, id), append(cdiNames, cdiName(gpuClass, id))
	}
	cdiNames = append(cdiNames, d.extraCDINames...)

	var channelIDs []string
	for _, c := range d.channels {
		channelIDs = append(channelIDs, c.id)
	}

	// The CDI spec sets the variable to void too, but a runtime may ignore the spec.
	// NVIDIA's runtime would then obey the NVIDIA_VISIBLE_DEVICES=all of CUDA images.
	response := &pluginapi.ContainerAllocateResponse{Envs: map[string]string{visibleDevicesEnv: "void"}}
	if plugin.ListStrategies.Has(config.ListEnvVar) {
		response.Envs[visibleDevicesEnv] = strings.Join(ids, ",")
		if len(channelIDs) > 0 {
			response.Envs[channelsEnv] = strings.Join(channelIDs, ",")
		}
	}
	if plugin.ListStrategies.Has(config.ListVolumeMounts) {
		response.Envs[visibleDevicesEnv] = deviceMountRoot
		for _, id := range ids {
			response.Mounts = append(response.Mounts, requestMount(id))
		}
		for _, id := range channelIDs {
			response.Mounts = append(response.Mounts, requestMount("imex/"+id))
		}
	}
	if plugin.ListStrategies.Has(config.ListCDIAnnotations) {
		key := plugin.CDIAnnotationPrefix + annotationPlugin + "_" + uuid.NewString()
		response.Annotations = map[string]string{key: strings.Join(cdiNames, ",")}
	}
	if plugin.ListStrategies.Has(config.ListCDICRI) {
		for _, name := range cdiNames {
			response.CdiDevices = append(response.CdiDevices, &pluginapi.CDIDevice{Name: name})
		}
	}
	for _, f := range enabledFeatures(d.config) {
		response.Envs[f.env] = "enabled"
	}
	response.Devices = d.deviceSpecs(offers)
	return response
}

// requestMount asks NVIDIA's runtime for a device by the name of an empty file.
func requestMount(name string) *pluginapi.Mount {
	return &pluginapi.Mount{HostPath: "/dev/null", ContainerPath: path.Join(deviceMountRoot, name)}
}

func (d *delivery) deviceSpecs(offers []*config.Offer) []*pluginapi.DeviceSpec {
	if !passesNodes(d.config) {
		return nil
	}
	nodes := slices.Clone(d.controlNodes)
	for _, offer := range offers {
		nodes = append(nodes, d.deviceNodes[offer.UUID()]...)
	}
	for _, c := range d.channels {
		nodes = append(nodes, c.node)
	}
	var devices []*pluginapi.DeviceSpec
	for i, n := range nodes {
		// The MIG devices of one GPU share its node.
		if !slices.Contains(nodes[:i], n) {
			devices = append(devices, &pluginapi.DeviceSpec{
				ContainerPath: n.Path, HostPath: n.HostPath, Permissions: "rw",
			})
		}
	}
	return devices
}

// feature is an extra that every GPU container of the node gets.
type feature struct {
	kind nvml.Feature
	env  string
}

func enabledFeatures(cfg *config.Config) []feature {
	var features []feature
	if cfg.Flags.GDRCopy {
		features = append(features, feature{nvml.FeatureGDRCopy, "NVIDIA_GDRCOPY"})
	}
	if cfg.Flags.GDS {
		features = append(features, feature{nvml.FeatureGDS, "NVIDIA_GDS"})
	}
	if cfg.Flags.MOFED {
		features = append(features, feature{nvml.FeatureMOFED, "NVIDIA_MOFED"})
	}
	return features
}
