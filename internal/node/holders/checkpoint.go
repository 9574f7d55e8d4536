package holders

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/schema"
)

// CheckpointFile is the kubelet's record of device plugins' devices, under its root.
const CheckpointFile = "device-plugins/kubelet_internal_checkpoint"

// checkpoint reads the kubelet's checkpoint. Unlike PodResources it has UIDs and init
// containers, and needs neither a running kubelet nor pod names from the API server. The kubelet
// writes it before it starts a pod, but leaves an ended pod in it until the next allocation.
type checkpoint struct {
	path    string
	content []byte

	// devices holds the GPUs by pod.
	devices map[types.UID][]Device
	// unregistered is set if a pod has GPUs of a resource that has no plugin.
	unregistered bool
}

// checkpointData is the part that we read of the kubelet's format, which has
// been the same since Kubernetes 1.20.
type checkpointData struct {
	Data struct {
		PodDeviceEntries []struct {
			PodUID        types.UID
			ContainerName string
			ResourceName  corev1.ResourceName
			// DeviceIDs is indexed by NUMA node.
			DeviceIDs map[int64][]string
		}
		RegisteredDevices map[corev1.ResourceName]json.RawMessage
	}
}

// read loads the file if it has changed. It keeps the last good state if it fails.
func (c *checkpoint) read() error {
	content, err := os.ReadFile(c.path)
	if errors.Is(err, fs.ErrNotExist) {
		content, err = []byte("{}"), nil
	}
	if err != nil {
		return fmt.Errorf("read the kubelet's checkpoint: %w", err)
	}
	if c.devices != nil && bytes.Equal(content, c.content) {
		return nil
	}
	var stored checkpointData
	if err := json.Unmarshal(content, &stored); err != nil {
		return fmt.Errorf("read the kubelet's checkpoint %s: %w", c.path, err)
	}

	c.content, c.devices, c.unregistered = content, map[types.UID][]Device{}, false
	for _, entry := range stored.Data.PodDeviceEntries {
		_, registered := stored.Data.RegisteredDevices[entry.ResourceName]
		for _, ids := range entry.DeviceIDs {
			for _, id := range ids {
				if isGPU(entry.ResourceName, id) {
					device := Device{Container: entry.ContainerName, Resource: entry.ResourceName, ID: id}
					c.devices[entry.PodUID] = append(c.devices[entry.PodUID], device)
					c.unregistered = c.unregistered || !registered
				}
			}
		}
	}
	for uid, devices := range c.devices {
		c.devices[uid] = sortedDevices(devices)
	}
	return nil
}

// isGPU checks the ID as well as the resource, because NVIDIA's network plugins use the same domain.
func isGPU(resource corev1.ResourceName, id string) bool {
	return strings.HasPrefix(string(resource), schema.ResourcePrefix) &&
		(strings.HasPrefix(id, "GPU-") || strings.HasPrefix(id, "MIG-"))
}
