package deviceplugin

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"google.golang.org/protobuf/testing/protocmp"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"tags.cncf.io/container-device-interface/pkg/cdi"
)

const (
	uuid0 = "GPU-00000000-0000-0000-0000-000000000000"
	uuid1 = "GPU-11111111-1111-1111-1111-111111111111"
	// The minors differ from the indexes, as they may on hardware.
	twoGPUs = "model: T4\ncount: 2\ngpus:\n" +
		"- {index: 0, minor: 5, uuid: " + uuid0 + "}\n" +
		"- {index: 1, minor: 3, uuid: " + uuid1 + "}\n"

	interleavedPairs = `model: A100-80GB
topology: |
  GPU0 GPU1 GPU2 GPU3 CPU Affinity NUMA Affinity
  GPU0 X NODE NV12 SYS 0-31 0
  GPU1 NODE X SYS NV12 0-31 0
  GPU2 NV12 SYS X NODE 32-63 1
  GPU3 SYS NV12 NODE X 32-63 1
`
)

func TestAllocateAnswersAsNVIDIAsPlugin(t *testing.T) {
	t.Parallel()
	nodes := func(paths ...string) (specs []*pluginapi.DeviceSpec) {
		for _, path := range paths {
			specs = append(specs, &pluginapi.DeviceSpec{ContainerPath: path, HostPath: "/dev/null", Permissions: "rw"})
		}
		return specs
	}
	cdiDevices := []*pluginapi.CDIDevice{
		{Name: "k8s.device-plugin.nvidia.com/gpu=" + uuid0}, {Name: "k8s.device-plugin.nvidia.com/gpu=" + uuid1},
	}
	for name, tc := range map[string]struct {
		args, env []string
		want      *pluginapi.ContainerAllocateResponse
	}{
		"the default is the variable": {
			want: &pluginapi.ContainerAllocateResponse{Envs: map[string]string{visibleDevicesEnv: uuid0 + "," + uuid1}},
		},
		"indexes, by NVIDIA's environment": {
			env: []string{
				"DEVICE_ID_STRATEGY=index", "GDRCOPY_ENABLED=true", "GDS_ENABLED=true", "MOFED_ENABLED=true",
			},
			want: &pluginapi.ContainerAllocateResponse{
				Envs: map[string]string{
					visibleDevicesEnv: "0,1", "NVIDIA_GDRCOPY": "enabled",
					"NVIDIA_GDS": "enabled", "NVIDIA_MOFED": "enabled",
				},
			},
		},
		"mounts override the variable": {
			args: []string{"--device-list-strategy=volume-mounts,envvar", "--device-id-strategy=index"},
			want: &pluginapi.ContainerAllocateResponse{
				Envs: map[string]string{visibleDevicesEnv: "/var/run/nvidia-container-devices"},
				Mounts: []*pluginapi.Mount{
					{HostPath: "/dev/null", ContainerPath: "/var/run/nvidia-container-devices/0"},
					{HostPath: "/dev/null", ContainerPath: "/var/run/nvidia-container-devices/1"},
				},
			},
		},
		"CDI alone passes no device specs": {
			args: []string{"--device-list-strategy=cdi-cri", "--pass-device-specs"},
			want: &pluginapi.ContainerAllocateResponse{
				CdiDevices: cdiDevices, Envs: map[string]string{visibleDevicesEnv: "void"},
			},
		},
		"device specs go by minor": {
			args: []string{"--pass-device-specs"},
			want: &pluginapi.ContainerAllocateResponse{
				Envs:    map[string]string{visibleDevicesEnv: uuid0 + "," + uuid1},
				Devices: nodes("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia5", "/dev/nvidia3"),
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := newBench(t, twoGPUs)
			b.env = tc.env
			b.start(tc.args...)
			got, err := b.allocate(b.await(gpuResource, 2, 0), uuid1, uuid0)
			b.must(err)
			if diff := cmp.Diff(tc.want, got, protocmp.Transform(), cmpopts.EquateEmpty()); diff != "" {
				t.Errorf("response (-want +got):\n%s", diff)
			}
		})
	}
}

func TestAnnotatedCDINamesResolve(t *testing.T) {
	t.Parallel()
	b := newBench(t, twoGPUs)
	b.start("--device-list-strategy=cdi-annotations", "--gdrcopy-enabled")
	response, err := b.allocate(b.await(gpuResource, 2, 0), uuid1)
	b.must(err)

	keys, names, err := cdi.ParseAnnotations(response.GetAnnotations())
	b.must(err)
	if len(keys) != 1 || !strings.HasPrefix(keys[0], "cdi.k8s.io/nvidia-device-plugin_") {
		t.Errorf("annotation keys = %q, want NVIDIA's one", keys)
	}
	cache, err := cdi.NewCache(cdi.WithSpecDirs(b.path("cdi")), cdi.WithAutoRefresh(false))
	b.must(err)
	if errs := cache.GetErrors(); len(errs) > 0 {
		t.Errorf("the CDI library finds fault with %q: %v", slices.Collect(maps.Keys(errs)), errs)
	}
	// The index form is for pods from before a change of ID strategy.
	for _, name := range append(names, "k8s.device-plugin.nvidia.com/gpu=1") {
		device := cache.GetDevice(name)
		if device == nil {
			t.Fatalf("%s is in no spec", name)
		}
		if path := device.ContainerEdits.DeviceNodes[0].Path; strings.Contains(name, "/gpu=") &&
			path != "/dev/nvidia3" {
			t.Errorf("%s gives %s, want /dev/nvidia3", name, path)
		}
	}
}

func TestReplicas(t *testing.T) {
	t.Parallel()
	b := newBench(t, twoGPUs)
	b.write("config.yaml", "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}")
	b.start("--config-file", b.path("config.yaml"))
	p := b.await(gpuResource, 4, 0)
	ids := []string{uuid0 + "::0", uuid0 + "::1", uuid1 + "::0", uuid1 + "::1"}
	if diff := cmp.Diff(ids, p.IDs(pluginapi.Healthy)); diff != "" {
		t.Errorf("IDs (-want +got):\n%s", diff)
	}
	if diff := cmp.Diff([]string{ids[0], ids[2]}, b.prefer(p, 2, ids)); diff != "" {
		t.Errorf("two replicas should be of two GPUs (-want +got):\n%s", diff)
	}
	response, err := b.allocate(p, ids[0], ids[1])
	b.must(err)
	if got := response.GetEnvs()[visibleDevicesEnv]; got != uuid0 {
		t.Errorf("two replicas of one GPU give %q, want it once", got)
	}

	b.write("config.yaml", "sharing: {timeSlicing: {renameByDefault: true, failRequestsGreaterThanOne: "+
		"true, resources: [{name: gpu, replicas: 2}]}}")
	p = b.await("nvidia.com/gpu.shared", 4, 0)
	b.await(gpuResource, 0, 0)
	if _, err := b.allocate(p, ids[0], ids[2]); err == nil ||
		!strings.Contains(err.Error(), "failRequestsGreaterThanOne") {
		t.Errorf("two replicas: %v, want a refusal that names the setting", err)
	}
	if _, err := b.allocate(p, uuid0); err == nil || !strings.Contains(err.Error(), "unknown device") {
		t.Errorf("an ID that is not offered: %v, want unknown device", err)
	}
}

func TestPreference(t *testing.T) {
	t.Parallel()
	b := newBench(t, interleavedPairs)
	b.start()
	p := b.await(gpuResource, 4, 0)
	id := p.IDs(pluginapi.Healthy)
	for i, want := range []int64{0, 0, 1, 1} {
		if got := p.Devices()[i].GetTopology().GetNodes()[0].GetID(); got != want {
			t.Errorf("GPU %d is on NUMA node %d, want %d", i, got, want)
		}
	}
	for name, tc := range map[string]struct {
		size                         int32
		available, mustInclude, want []string
	}{
		"a linked pair":       {size: 2, available: []string{id[3], id[0], id[1]}, want: []string{id[1], id[3]}},
		"the last pair stays": {size: 1, available: []string{id[0], id[2], id[3]}, want: []string{id[3]}},
		"must include":        {size: 2, available: id, mustInclude: id[3:], want: []string{id[1], id[3]}},
		"unknown IDs do no harm": {
			size: 2, available: []string{"x", "y", id[2]}, mustInclude: []string{"y"}, want: []string{"y", id[2]},
		},
		"more than there are":     {size: 9, available: id[:1], want: id[:1]},
		"nothing, or less than 0": {size: -1, available: id},
	} {
		if diff := cmp.Diff(tc.want, b.prefer(p, tc.size, tc.available, tc.mustInclude...)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}
