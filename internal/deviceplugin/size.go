package deviceplugin

import (
	"fmt"

	"google.golang.org/protobuf/proto"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// maxMessageBytes is gRPC's default, which the kubelet keeps. It drops a plugin
// that sends more, and tells only its own log.
const maxMessageBytes = 4 << 20

// checkSize says whether all of a node's devices fit one message. The IDs that
// the kubelet sends back for a preference then fit too.
func checkSize(cfg *config.Config, machine *gpu.Machine) error {
	devices, size := 0, 0
	for _, offer := range cfg.Offers(machine) {
		count := max(offer.Replicas, 1)
		devices += count
		// Replicas whose numbers have as many digits take as many bytes.
		for first, end := 0, 10; first < count; first, end = end, end*10 {
			// A fault must not make the list too long, and Unhealthy is the longer word.
			one := []*pluginapi.Device{listedDevice(&offer, first, pluginapi.Unhealthy)}
			size += (min(end, count) - first) * proto.Size(&pluginapi.ListAndWatchResponse{Devices: one})
		}
	}
	if size > maxMessageBytes {
		return fmt.Errorf("sharing.timeSlicing: the replicas make %d devices on this node, "+
			"and the kubelet's limit of %d MiB for their list has room for about %d",
			devices, maxMessageBytes>>20, maxMessageBytes*devices/size)
	}
	return nil
}
