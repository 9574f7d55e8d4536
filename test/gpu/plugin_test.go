package gpu_test

import (
	"context"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/internal/deviceplugin"
	"github.com/gpupack/gpupack/test/registrar"
)

// startPlugin runs the plugin under a kubelet root of its own, until it lists devices.
func startPlugin(ctx context.Context, t *testing.T) *registrar.Plugin {
	t.Helper()
	root := registrar.Root(t)
	kubelet, socket := registrar.Start(t, root), filepath.Join(root, "device-plugins", "kubelet.sock")

	// Flags outrank the environment, which on a node may name the real kubelet.
	command := deviceplugin.NewCommand()
	command.SetArgs([]string{
		"--kubelet-root=" + root, "--kubelet-socket=" + socket, "--cdi-root=" + filepath.Join(root, "cdi"),
		"--driver-root=" + *driverRoot, "--driver-root-ctr-path=" + *driverRoot, "--node-name=", "--config-file=",
		"--mig-strategy=none", "--device-list-strategy=envvar",
		"--device-id-strategy=uuid", "--pass-device-specs=false",
	})
	var exit error
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		exit = command.ExecuteContext(ctx)
	}()
	t.Cleanup(func() {
		<-ended
		must(t, exit)
	})

	for {
		if plugin := kubelet.Plugin("nvidia.com/gpu"); len(plugin.Devices()) > 0 {
			return plugin
		}
		select {
		case <-ended:
			t.Fatal("the plugin ended without listing a device")
		case <-time.After(20 * time.Millisecond):
		}
	}
}

func TestPluginServesKubelet(t *testing.T) {
	client, machine := hardware(t)
	must(t, client.Close())
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	plugin := startPlugin(ctx, t)

	var want, got []string
	for _, g := range machine.GPUs {
		want = append(want, g.UUID+" "+pluginapi.Healthy)
	}
	for _, device := range plugin.Devices() {
		got = append(got, device.GetID()+" "+device.GetHealth())
	}
	slices.Sort(want)
	slices.Sort(got)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("devices (-want +got):\n%s", diff)
	}

	uuid := machine.GPUs[0].UUID
	response, err := plugin.Allocate(ctx, &pluginapi.AllocateRequest{
		ContainerRequests: []*pluginapi.ContainerAllocateRequest{{DevicesIds: []string{uuid}}},
	})
	must(t, err)
	if env := response.GetContainerResponses()[0].GetEnvs(); env["NVIDIA_VISIBLE_DEVICES"] != uuid {
		t.Errorf("a container that is given %s gets %v", uuid, env)
	}
}
