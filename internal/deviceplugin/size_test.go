package deviceplugin

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
)

func TestDevicesMustFitOneMessage(t *testing.T) {
	t.Parallel()
	const (
		twoGPUs = "model: T4\ncount: 2\ngpus: [{index: 0, numaNode: 1}, {index: 1, numaNode: 1}]\n"
		// most is how many replicas of each make a list of just under 4 MiB.
		most = 31_003
	)
	b := newBench(t, twoGPUs)
	share := func(replicas int) {
		b.write("config.yaml", fmt.Sprintf("sharing: {timeSlicing: {resources: [{name: gpu, replicas: %d}]}}",
			replicas))
	}

	share(most + 1)
	b.start("--config-file", b.path("config.yaml"))
	b.awaitHTTP("/readyz", http.StatusServiceUnavailable,
		"TooManyDevices: sharing.timeSlicing: the replicas make 62008 devices")

	share(most)
	p := b.await(gpuResource, 2*most, 0)
	if got := b.prefer(p, 2, p.IDs(pluginapi.Healthy)); len(got) != 2 {
		t.Errorf("with every replica available, the preference is %q", got)
	}

	share(2 * most)
	b.awaitHTTP("/readyz", http.StatusOK, "keeping the last good config")
	b.write("machine.yaml", twoGPUs+"driver: mismatch\n")
	b.await(gpuResource, 0, 2*most)
}

func TestBadReloadsLeaveThePluginServing(t *testing.T) {
	t.Parallel()
	b := newBench(t, fourT4s)
	b.write("config.yaml", "hide: [0]")
	b.start("--config-file", b.path("config.yaml"))
	b.await(gpuResource, 3, 0)

	b.write("config.yaml", fmt.Sprintf("version: &long %0100000d\nhide: [%s]", 0, strings.Repeat("*long,", 40_000)))
	b.awaitHTTP("/readyz", http.StatusOK, "with its aliases expanded")
	b.write("machine.yaml", strings.Repeat("a: 1\n", 5000))
	b.write("config.yaml", "hide: [0, 1]")
	b.await(gpuResource, 2, 0)
}
