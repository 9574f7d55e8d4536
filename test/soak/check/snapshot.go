package check

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/gpupack/gpupack/test/lab"
)

// How the driver numbers /dev/nvidia-caps: each GPU has a block, in which each
// GPU instance has a node for itself and eight for its compute instances.
const (
	firstCapability         = 3
	capabilitiesPerGPU      = 135
	capabilitiesPerInstance = 9
)

const noInstance = -1

// Ask is what a pod asks for: whole GPUs, a share or a MIG device.
type Ask struct {
	GPUs       int
	ShareBytes int64
	Profile    string
	// ComputePercent is set for a share or a GPU that runs under MPS.
	ComputePercent int
	// InitGPUs is the limit of its init container.
	InitGPUs int
	// Limit is set if it asks by an extended resource, and not by a claim.
	Limit bool
	// SharedClaim names the claim, if other pods use it too.
	SharedClaim string
}

// Snapshot is a node at one instant.
type Snapshot struct {
	Node       string
	Containers []lab.Container
	// GPUs is the hardware's own state, by minor number.
	GPUs []GPU
	// Daemons tells, by container ID, one MPS daemon that a container can reach from any other.
	Daemons map[string]string
}

// GPU is the state of one device.
type GPU struct {
	// MemoryBytes leaves out what the driver reserves.
	MemoryBytes int64
	MIGEnabled  bool
	// Instances holds its GPU instances by ID.
	Instances map[int]Instance
}

// Instance is a MIG instance. One that is made again has a new UUID.
type Instance struct {
	Profile, UUID string
}

// holder is a container, with what its devices stand for.
type holder struct {
	lab.Container

	pod *pod
	// shareBytes is what the DRA driver told it that it has, or else zero.
	shareBytes int64
	// computePercent is what MPS was told to give it, and daemon its entry of Daemons.
	computePercent int
	daemon         string
	inMIGMode      bool
	instanceID     int
	// instance is zero if it has none, or one that does not exist.
	instance Instance
}

func (h holder) String() string { return fmt.Sprintf("pod %s on %s", h.Pod, h.Node) }

// tenant returns a key that is equal for containers that are allowed to share a device.
func (h holder) tenant() string { return cmp.Or(h.pod.SharedClaim, h.Pod) }

func (h holder) isSlice() bool { return h.instanceID != noInstance }

func (h holder) fromPlugin() bool { return h.pod.Limit && h.shareBytes == 0 }

func (l *Snapshot) holders() []holder {
	var holders []holder
	for _, c := range l.Containers {
		h := holder{Container: c, instanceID: noInstance}
		h.shareBytes, _ = strconv.ParseInt(c.Env["GPUPACK_MEMORY_BYTES"], 10, 64) // Zero stands for none.
		h.computePercent, _ = strconv.Atoi(c.Env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"])
		h.daemon = l.Daemons[c.ID]
		h.inMIGMode = slices.ContainsFunc(c.GPUs, func(gpu int) bool { return l.gpu(gpu).MIGEnabled })
		for _, device := range c.Devices {
			var n int
			if _, err := fmt.Sscanf(device, "/dev/nvidia-caps/nvidia-cap%d", &n); err == nil {
				n -= firstCapability
				h.instanceID = n % capabilitiesPerGPU / capabilitiesPerInstance
				h.instance = l.gpu(n / capabilitiesPerGPU).Instances[h.instanceID]
			}
		}
		holders = append(holders, h)
	}
	return holders
}

func (l *Snapshot) gpu(minor int) GPU {
	if minor >= len(l.GPUs) {
		return GPU{}
	}
	return l.GPUs[minor]
}
