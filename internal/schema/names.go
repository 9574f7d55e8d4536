// Package schema holds the resource names, labels and attributes that the agents, the scheduler and the
// CLI share, and converts between API objects and pkg/gpu values.
package schema

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// Extended resources, as NVIDIA names them.
const (
	ResourcePrefix                        = "nvidia.com/"
	ResourceGPU       corev1.ResourceName = ResourcePrefix + "gpu"
	ResourceMIGPrefix                     = ResourcePrefix + "mig-"
	// SharedSuffix marks a time-sliced resource that was renamed by default.
	SharedSuffix = ".shared"
)

// LabelMode is the node label that chooses the agent that owns a node.
const LabelMode = "gpupack.io/mode"

// NVIDIA's node labels.
const (
	// LabelConfig names the node's config file.
	LabelConfig = ResourcePrefix + "device-plugin.config"
	// LabelWorkload tells the GPU Operator whether the node runs containers or
	// virtual machines.
	LabelWorkload = ResourcePrefix + "gpu.workload.config"
	// LabelClique names a multi-node NVLink domain.
	LabelClique = ResourcePrefix + "gpu.clique"
)

// SchedulerName is the spec.schedulerName that selects gpupack's scheduler.
const SchedulerName = "gpupack"

// MIGResource returns the extended resource of a MIG profile.
func MIGResource(profile string) corev1.ResourceName {
	return corev1.ResourceName(ResourceMIGPrefix + strings.ReplaceAll(profile, "+", "."))
}
