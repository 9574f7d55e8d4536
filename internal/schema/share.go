package schema

import corev1 "k8s.io/api/core/v1"

// The limits with which a container asks for a share in one line. No node offers them: the chart's
// admission policy gives the container a claim, and leaves the limits for quotas to count.
const (
	// ResourceGPUMemory is in bytes.
	ResourceGPUMemory corev1.ResourceName = "gpupack.io/gpu-memory"
	// ResourceGPUCompute is in percent of a GPU.
	ResourceGPUCompute corev1.ResourceName = "gpupack.io/gpu-compute"
)

const (
	// ClassShare is the DeviceClass of the claims that are made for ResourceGPUMemory. It keeps them out of a
	// quota on whole GPUs.
	ClassShare = "share.gpupack.io"
	// ShareTemplatePrefix starts the names of the ResourceClaimTemplates that the admission policy refers to.
	ShareTemplatePrefix = "gpupack-share-"
	// ReasonShareTemplateFailed is that of an Event about a pod whose template cannot be created.
	ReasonShareTemplateFailed = "FailedShareTemplateCreation"
)

// HAMi's limits, which the admission policy replaces. Each is for one of the container's GPUs.
const (
	// ResourceHAMiMemory is in MiB.
	ResourceHAMiMemory        corev1.ResourceName = ResourcePrefix + "gpumem"
	ResourceHAMiMemoryPercent corev1.ResourceName = ResourcePrefix + "gpumem-percentage"
	ResourceHAMiCores         corev1.ResourceName = ResourcePrefix + "gpucores"
)

// HAMi's annotations that choose among GPUs. Each is a list with commas.
const (
	AnnotationUseUUIDs   = ResourcePrefix + "use-gpuuuid"
	AnnotationAvoidUUIDs = ResourcePrefix + "nouse-gpuuuid"
	AnnotationUseTypes   = ResourcePrefix + "use-gputype"
	AnnotationAvoidTypes = ResourcePrefix + "nouse-gputype"
)

// KAI's annotations that ask for a share.
const (
	AnnotationKAIFraction = "gpu-fraction"
	AnnotationKAIMemory   = "gpu-memory"
	// AnnotationKAIContainerPrefix is followed by a container's name, and a suffix such as ".gpu-memory.request".
	AnnotationKAIContainerPrefix = ResourcePrefix + "container."
)
