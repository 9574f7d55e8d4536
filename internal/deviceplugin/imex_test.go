package deviceplugin

import (
	"net/http"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/testing/protocmp"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"tags.cncf.io/container-device-interface/pkg/cdi"
)

const (
	twoGPUsInAClique = twoGPUs + "clique: rack-1\n"
	channelPath      = "/dev/nvidia-caps-imex-channels/channel0"
	channelCDIName   = "k8s.device-plugin.nvidia.com/imex-channel=0"
)

func TestIMEXChannelUnderEachStrategy(t *testing.T) {
	t.Parallel()
	node := func(path string) *pluginapi.DeviceSpec {
		return &pluginapi.DeviceSpec{ContainerPath: path, HostPath: "/dev/null", Permissions: "rw"}
	}
	for strategy, want := range map[string]*pluginapi.ContainerAllocateResponse{
		"envvar": {
			Envs: map[string]string{visibleDevicesEnv: uuid0, "NVIDIA_IMEX_CHANNELS": "0"},
			Devices: []*pluginapi.DeviceSpec{
				node("/dev/nvidiactl"), node("/dev/nvidia-uvm"), node("/dev/nvidia5"), node(channelPath),
			},
		},
		"volume-mounts": {
			Envs: map[string]string{visibleDevicesEnv: "/var/run/nvidia-container-devices"},
			Mounts: []*pluginapi.Mount{
				{HostPath: "/dev/null", ContainerPath: "/var/run/nvidia-container-devices/" + uuid0},
				{HostPath: "/dev/null", ContainerPath: "/var/run/nvidia-container-devices/imex/0"},
			},
			Devices: []*pluginapi.DeviceSpec{
				node("/dev/nvidiactl"), node("/dev/nvidia-uvm"), node("/dev/nvidia5"), node(channelPath),
			},
		},
		"cdi-cri": {
			Envs: map[string]string{visibleDevicesEnv: "void"},
			CdiDevices: []*pluginapi.CDIDevice{
				{Name: "k8s.device-plugin.nvidia.com/gpu=" + uuid0}, {Name: channelCDIName},
			},
		},
	} {
		t.Run(strategy, func(t *testing.T) {
			t.Parallel()
			b := newBench(t, twoGPUsInAClique)
			b.start("--imex-channel-ids=0", "--pass-device-specs", "--device-list-strategy="+strategy)
			got, err := b.allocate(b.await(gpuResource, 2, 0), uuid0)
			b.must(err)
			if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
				t.Errorf("response (-want +got):\n%s", diff)
			}
		})
	}
}

func TestIMEXChannelThatComesLate(t *testing.T) {
	t.Parallel()
	b := newBench(t, twoGPUs)
	b.write("config.yaml", "imex: {channelIDs: [0]}")
	b.start("--config-file", b.path("config.yaml"), "--device-list-strategy=cdi-annotations")
	allocatedNames := func() []string {
		response, err := b.allocate(b.await(gpuResource, 2, 0), uuid0)
		b.must(err)
		_, names, err := cdi.ParseAnnotations(response.GetAnnotations())
		b.must(err)
		return names
	}
	if names := allocatedNames(); len(names) != 1 {
		t.Errorf("without the channel a container gets %q, want the GPU alone", names)
	}

	b.write("config.yaml", "imex: {channelIDs: [0], required: true}")
	b.awaitHTTP("/readyz", http.StatusServiceUnavailable, channelPath)
	b.await(gpuResource, 0, 2)

	b.write("machine.yaml", twoGPUsInAClique)
	if names := allocatedNames(); len(names) != 2 || names[1] != channelCDIName {
		t.Errorf("a container gets %q, want the GPU and the channel", names)
	}
	cache, err := cdi.NewCache(cdi.WithSpecDirs(b.path("cdi")), cdi.WithAutoRefresh(false))
	b.must(err)
	if device := cache.GetDevice(channelCDIName); device == nil ||
		device.ContainerEdits.DeviceNodes[0].Path != channelPath {
		t.Errorf("%s is %+v, want %s", channelCDIName, device, channelPath)
	}
}
