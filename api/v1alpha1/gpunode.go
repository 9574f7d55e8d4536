package v1alpha1

import (
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// GPUNode describes the GPUs of the Node of the same name: how they are linked,
// whether they are healthy and which pods hold them. The node's agent writes
// the status; operators write the spec.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster,shortName=gn
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name="Mode",type=string,JSONPath=`.status.mode`
// +kubebuilder:printcolumn:name="Model",type=string,JSONPath=`.status.summary.model`
// +kubebuilder:printcolumn:name="GPUs",type=integer,JSONPath=`.status.summary.total`
// +kubebuilder:printcolumn:name="Healthy",type=integer,JSONPath=`.status.summary.healthy`
// +kubebuilder:printcolumn:name="Free",type=integer,JSONPath=`.status.summary.free`
// +kubebuilder:printcolumn:name="Status",type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].reason`
// +kubebuilder:printcolumn:name="Driver",type=string,JSONPath=`.status.driverVersion`,priority=1
// +kubebuilder:printcolumn:name="Message",type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].message`,priority=1
// +kubebuilder:printcolumn:name="Age",type=date,JSONPath=`.metadata.creationTimestamp`
type GPUNode struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	// +optional
	Spec GPUNodeSpec `json:"spec,omitempty"`
	// +optional
	Status GPUNodeStatus `json:"status,omitempty"`
}

// GPUNodeList is a list of GPUNodes.
//
// +kubebuilder:object:root=true
type GPUNodeList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []GPUNode `json:"items"`
}

// GPUNodeSpec holds an operator's instructions to the node's agent.
type GPUNodeSpec struct {
	// GPUs holds instructions for single GPUs.
	// +optional
	// +listType=map
	// +listMapKey=uuid
	// +kubebuilder:validation:MaxItems=128
	GPUs []GPUSpec `json:"gpus,omitempty"`

	// ReleaseDriver makes the agent close NVML, which would otherwise block a
	// GPU reset, a MIG mode change or a driver upgrade. No GPU of the node is
	// handed out meanwhile; running pods are left alone.
	// +optional
	ReleaseDriver bool `json:"releaseDriver,omitempty"`
}

// GPUSpec holds an operator's instructions for one GPU.
type GPUSpec struct {
	// UUID is the GPU's, as in the status.
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=64
	UUID string `json:"uuid"`

	// Cordoned keeps new pods off the GPU.
	// +optional
	Cordoned bool `json:"cordoned,omitempty"`

	// Clear forgets the GPU's recorded faults, once for each new value. Any
	// text will do, such as a date or a ticket. A fault that is still present
	// is recorded again.
	// +optional
	// +kubebuilder:validation:MaxLength=128
	Clear string `json:"clear,omitempty"`
}

// Mode names the agent that hands out a node's GPUs.
// +kubebuilder:validation:Enum=device-plugin;dra
type Mode string

// The values of the node label gpupack.io/mode.
const (
	ModeDevicePlugin Mode = "device-plugin"
	ModeDRA          Mode = "dra"
)

// GPUNodeStatus is what the node's agent last saw.
type GPUNodeStatus struct {
	// Mode is the agent that owns the node's GPUs.
	// +optional
	Mode Mode `json:"mode,omitempty"`

	// Agent is the container that wrote this status, which holds only while that
	// container runs. It is absent if the agent does not know its own pod.
	// +optional
	Agent *Agent `json:"agent,omitempty"`

	// +optional
	DriverVersion string `json:"driverVersion,omitempty"`

	// +optional
	Summary Summary `json:"summary"`

	// GPUs is in NVML's order. GPUs that have gone missing follow the rest.
	// +optional
	// +listType=atomic
	// +kubebuilder:validation:MaxItems=128
	GPUs []GPUStatus `json:"gpus,omitempty"`

	// SharedPolicy is how the device plugin picks among replicas.
	// +optional
	SharedPolicy SharedPolicy `json:"sharedPolicy,omitempty"`
	// SingleReplica is set if the device plugin fails a container that asks for several replicas.
	// +optional
	SingleReplica bool `json:"singleReplica,omitempty"`
	// EqualShares is how many shares the DRA driver divides each GPU into, if it does.
	// +optional
	EqualShares int32 `json:"equalShares,omitempty"`

	// +optional
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// Agent names a node agent's pod and container.
type Agent struct {
	Namespace string `json:"namespace"`
	Pod       string `json:"pod"`
	// ContainerID is as in the pod's status. It is empty until the kubelet has
	// reported the container.
	// +optional
	ContainerID string `json:"containerID,omitempty"`
}

// SharedPolicy is how replicas are picked among time-sliced devices.
// +kubebuilder:validation:Enum=distributed;packed
type SharedPolicy string

// The values of SharedPolicy.
const (
	// SharedDistributed takes the device with the fewest replicas in use.
	SharedDistributed SharedPolicy = "distributed"
	// SharedPacked takes the device with the most replicas in use.
	SharedPacked SharedPolicy = "packed"
)

// Summary counts a node's physical GPUs.
type Summary struct {
	// Model lists the node's GPU products.
	// +optional
	Model string `json:"model,omitempty"`
	Total int32  `json:"total"`
	// Healthy counts the GPUs that have no fault and are not cordoned.
	Healthy int32 `json:"healthy"`
	// Free counts the GPUs that a new pod could get: healthy, offered, not divided
	// into MIG devices, and with no part held.
	Free int32 `json:"free"`
}

// The patterns of quantities allow no exponent: decoding one such as
// 1e-2000000000 would stall every reader of GPUNodes.

// GPUStatus describes one physical GPU.
type GPUStatus struct {
	// Index is the GPU's position in the list.
	// +kubebuilder:validation:Minimum=0
	Index int32 `json:"index"`
	// Product is empty for a GPU that has never answered.
	// +optional
	Product string `json:"product,omitempty"`
	// Memory is absent for a GPU that cannot report it.
	// +optional
	// +kubebuilder:validation:XIntOrString
	// +kubebuilder:validation:Pattern=`^[0-9]{1,19}([KMGTPE]i|[kMGTPE])?$`
	Memory *resource.Quantity `json:"memory,omitempty"`
	// ReservedMemory is the part of Memory that the driver keeps for itself.
	// +optional
	// +kubebuilder:validation:XIntOrString
	// +kubebuilder:validation:Pattern=`^[0-9]{1,19}([KMGTPE]i|[kMGTPE])?$`
	ReservedMemory *resource.Quantity `json:"reservedMemory,omitempty"`
	// +optional
	PCIAddress string `json:"pciAddress,omitempty"`
	// +optional
	NUMANode *int32 `json:"numaNode,omitempty"`
	// Clique is the GPU's multi-node NVLink domain.
	// +optional
	Clique string `json:"clique,omitempty"`

	// Links lists the connections to the GPUs of higher index.
	// +optional
	// +listType=atomic
	// +kubebuilder:validation:MaxItems=63
	Links []Link `json:"links,omitempty"`

	// Hidden is set for a GPU that the node's config keeps from Kubernetes.
	// +optional
	Hidden bool `json:"hidden,omitempty"`
	// UsedOutsideKubernetes is set while a process that is in no pod uses the GPU.
	// Such a GPU is handed out last.
	// +optional
	UsedOutsideKubernetes bool `json:"usedOutsideKubernetes,omitempty"`
	// Enforcement is what holds the GPU's memory shares to their size. It is absent
	// on a device plugin's node.
	// +optional
	Enforcement Enforcement `json:"enforcement,omitempty"`

	DeviceStatus `json:",inline"`

	// MemorySlices is how many parts MIG can cut the GPU's memory into. It is
	// absent for a GPU without MIG.
	// +optional
	MemorySlices int32 `json:"memorySlices,omitempty"`
	// MIGEnabled is set while the GPU is in MIG mode.
	// +optional
	MIGEnabled bool `json:"migEnabled,omitempty"`
	// +optional
	// +listType=atomic
	// +kubebuilder:validation:MaxItems=16
	MIGDevices []MIGDeviceStatus `json:"migDevices,omitempty"`
}

// Enforcement is what holds a memory share to its size.
// +kubebuilder:validation:Enum=driver;watchdog;none
type Enforcement string

// The levels of Enforcement, strongest first.
const (
	// EnforcementDriver has the NVIDIA driver refuse an allocation past the share.
	EnforcementDriver Enforcement = "driver"
	// EnforcementWatchdog has the agent stop a claim's processes after the fact.
	EnforcementWatchdog Enforcement = "watchdog"
	// EnforcementNone only counts shares.
	EnforcementNone Enforcement = "none"
)

// Link is the connection from one GPU to another.
type Link struct {
	// Peer is the index of the other GPU.
	Peer int32 `json:"peer"`
	// PCIe is the level as `nvidia-smi topo -m` names it, such as PIX or SYS.
	// +optional
	PCIe string `json:"pcie,omitempty"`
	// NVLinks counts the working NVLinks between the two.
	// +optional
	NVLinks int32 `json:"nvlinks,omitempty"`
	// NVSwitch is set when those links pass through a switch.
	// +optional
	NVSwitch bool `json:"nvswitch,omitempty"`
}

// MIGDeviceStatus describes one MIG device.
type MIGDeviceStatus struct {
	// Profile is NVIDIA's name, such as 3g.40gb.
	Profile string `json:"profile"`
	// Start is the first of the GPU's memory slices that the device takes.
	Start int32 `json:"start"`
	// Size is how many it takes.
	Size int32 `json:"size"`

	DeviceStatus `json:",inline"`
}

// DeviceStatus is what GPUs and MIG devices have in common.
type DeviceStatus struct {
	// UUID is empty for a GPU that has never answered.
	// +optional
	UUID string `json:"uuid,omitempty"`

	// Resource is the name under which the device plugin offers the device.
	// It is empty if the plugin does not offer it, as on a DRA node.
	// +optional
	Resource string `json:"resource,omitempty"`
	// Replicas is how many times a device that is time-sliced, or shared by MPS, is offered.
	// +optional
	Replicas int32 `json:"replicas,omitempty"`

	// Fault says why the device is not handed out. It is absent when it is.
	// +optional
	Fault *Fault `json:"fault,omitempty"`

	// Holders lists the pods that hold the device.
	// +optional
	// +listType=atomic
	Holders []Holder `json:"holders,omitempty"`
}

// Fault is why a device is withdrawn.
type Fault struct {
	// Reason is a CamelCase word, such as XID, Lost or Cordoned.
	Reason string `json:"reason"`
	// Message says what happened and what brings the device back.
	Message string `json:"message"`
	// XID is the driver's error number, if the reason is XID.
	// +optional
	XID int32 `json:"xid,omitempty"`
	// Fatal is set if the device is certainly dead to the pods that hold it: it
	// is lost, had an uncontained error, or needs a reset now. Such pods are evicted.
	// +optional
	Fatal bool `json:"fatal,omitempty"`
	// +optional
	Since metav1.Time `json:"since,omitzero"`
}

// Holder is a pod that holds a device, or a part of it.
type Holder struct {
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// UID is empty while the agent knows the pod only from the kubelet.
	// +optional
	UID types.UID `json:"uid,omitempty"`

	// Replicas is how many replicas of the device the pod holds.
	// +optional
	Replicas int32 `json:"replicas,omitempty"`

	// Claim is the ResourceClaim through which the pod holds the device.
	// +optional
	Claim string `json:"claim,omitempty"`
	// Memory is that claim's share of the device.
	// +optional
	// +kubebuilder:validation:XIntOrString
	// +kubebuilder:validation:Pattern=`^[0-9]{1,19}([KMGTPE]i|[kMGTPE])?$`
	Memory *resource.Quantity `json:"memory,omitempty"`
	// ComputePercent is that claim's share of the GPU's compute.
	// +optional
	ComputePercent int32 `json:"computePercent,omitempty"`
	// EqualShares is how many of the node's equal shares that claim has.
	// +optional
	EqualShares int32 `json:"equalShares,omitempty"`

	// IdleSince is when the pod last used the device. It is set only once the pod
	// has been idle for as long as the agent's --idle-after.
	// +optional
	IdleSince metav1.Time `json:"idleSince,omitzero"`
}
