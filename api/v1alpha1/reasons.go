package v1alpha1

// ConditionReady is true while the node's agent offers GPUs to the kubelet.
// Otherwise its reason and message say what the agent is waiting for.
const ConditionReady = "Ready"

// ReasonServing is the reason of a true ConditionReady.
const ReasonServing = "Serving"

// Reasons of a false ConditionReady that follow from the agent's life cycle.
const (
	// ReasonStarting means that the agent has not finished its first reconcile. Only its probe and metrics show it.
	ReasonStarting = "Starting"
	// ReasonStopping means that the agent has been told to stop.
	ReasonStopping = "Stopping"
	// ReasonAgentNotRunning means that the agent ended without reporting it. The scheduler's leader writes it.
	ReasonAgentNotRunning = "AgentNotRunning"
	// ReasonReconfiguring means that the agent is about to cordon a GPU, release the driver or change its config.
	ReasonReconfiguring = "Reconfiguring"
	// ReasonInvalidConfig means that the config is invalid, and that the agent has no earlier one to serve with.
	ReasonInvalidConfig = "InvalidConfig"
	// ReasonUnsupported means that the node is set up for vGPU or passthrough, or is WSL.
	ReasonUnsupported = "Unsupported"
)

// Reasons of a false ConditionReady that concern which agent owns the node.
const (
	// ReasonDraining means that the agent is handing the node over to the agent of the other Mode.
	ReasonDraining = "Draining"
	// ReasonAwaitingHandover means that the other Mode's agent, or its pods, still have the node's GPUs.
	ReasonAwaitingHandover = "AwaitingHandover"
	// ReasonNVIDIAAgentServing means that NVIDIA's device plugin or DRA driver hands out the GPUs.
	ReasonNVIDIAAgentServing = "NVIDIAAgentServing"
	// ReasonOwnerRecordFailed means that the agent cannot store on the node that it owns the GPUs.
	ReasonOwnerRecordFailed = "OwnerRecordFailed"
)

// Reasons of a false ConditionReady that concern NVIDIA's driver.
const (
	// ReasonNoDriver means that the node has GPUs, but no driver was found.
	ReasonNoDriver = "NoDriver"
	// ReasonDriverMismatch means that the driver's library and kernel module differ in version.
	ReasonDriverMismatch = "DriverMismatch"
	// ReasonDriverError means that NVML failed in another way, or does not answer.
	ReasonDriverError = "DriverError"
	// ReasonDriverReleased means that the agent has closed NVML, as spec.releaseDriver asks.
	ReasonDriverReleased = "DriverReleased"
)

// Reasons of a false ConditionReady under which no container would get its GPUs.
const (
	// ReasonDeviceFilesMissing means that a file that every GPU container needs is missing, or that no GPU has
	// its device file. If only some GPUs lack theirs, the node stays ready, and they get FaultDeviceFilesMissing.
	ReasonDeviceFilesMissing = "DeviceFilesMissing"
	// ReasonCDIDisabled means that the container runtime has CDI turned off.
	ReasonCDIDisabled = "CDIDisabled"
	// ReasonCDISpecsNotRead means that the container runtime does not read the agent's CDI directory.
	ReasonCDISpecsNotRead = "CDISpecsNotRead"
	// ReasonCDISpecFailed means that the DRA driver cannot write its claims' CDI specs.
	ReasonCDISpecFailed = "CDISpecFailed"
	// ReasonCDIHookMissing means that the program that CDI hooks run is not on the node.
	ReasonCDIHookMissing = "CDIHookMissing"
	// ReasonCDIHookFailed means that the program that CDI hooks run fails on the node.
	ReasonCDIHookFailed = "CDIHookFailed"
	// ReasonDeviceListIgnored means that the container runtime would ignore the configured deviceListStrategy.
	ReasonDeviceListIgnored = "DeviceListIgnored"
)

// Reasons of a false ConditionReady that concern the kubelet or the API server.
const (
	// ReasonNotRegistered means that the kubelet has not registered the agent.
	ReasonNotRegistered = "NotRegistered"
	// ReasonKubeletStarting means that the kubelet has restarted, and has not read its pods yet.
	ReasonKubeletStarting = "KubeletStarting"
	// ReasonHoldersUnknown means that the device plugin cannot read the kubelet's checkpoint of allocated devices.
	ReasonHoldersUnknown = "HoldersUnknown"
	// ReasonTooManyDevices means that the config makes more replicas than fit in one message to the kubelet.
	ReasonTooManyDevices = "TooManyDevices"
	// ReasonCannotServe means that the DRA driver cannot open its sockets.
	ReasonCannotServe = "CannotServe"
	// ReasonPublishing means that the DRA driver has not written its ResourceSlices yet.
	ReasonPublishing = "Publishing"
	// ReasonCannotPublish means that the API server refuses the DRA driver's ResourceSlices.
	ReasonCannotPublish = "CannotPublish"
)

// ConditionIsolated is false if the node's container runtime lets an unprivileged
// pod take GPUs that it was not given. Its message then has the fix. The node goes
// on serving, since withdrawing its GPUs would not stop such a pod.
const ConditionIsolated = "Isolated"

// Reasons of ConditionIsolated.
const (
	// ReasonNoNVIDIARuntime (true) means that no runtime handler runs NVIDIA's container runtime.
	ReasonNoNVIDIARuntime = "NoNVIDIARuntime"
	// ReasonVariableRefused (true) means that NVIDIA's runtime ignores what unprivileged pods ask for.
	ReasonVariableRefused = "VariableRefused"
	// ReasonVariableAccepted (false) means that a pod can take GPUs by setting NVIDIA_VISIBLE_DEVICES.
	ReasonVariableAccepted = "VariableAccepted"
	// ReasonAnnotationsAccepted (false) means that a pod can take GPUs by naming them in an annotation.
	ReasonAnnotationsAccepted = "AnnotationsAccepted"
	// ReasonRuntimeNotInspected (unknown) means that the agent cannot tell how the runtime is set up.
	ReasonRuntimeNotInspected = "RuntimeNotInspected"
)

// Reasons of a Fault for which the GPU itself is unhealthy. Like all fault reasons, they are valid label values.
const (
	// FaultXID means that the driver reported an error that needs a reset. Fault.XID has its number.
	FaultXID = "XID"
	// FaultLost means that NVML reports the GPU as lost, or that the GPU has stopped answering.
	FaultLost = "Lost"
	// FaultMissing means that the node had the GPU, and the driver no longer lists it.
	FaultMissing = "Missing"
	// FaultUncorrectableECC means that the GPU's memory had an uncorrectable error that was not contained.
	FaultUncorrectableECC = "UncorrectableECC"
	// FaultRowRemapFailed means that bad memory could not be replaced by spare rows.
	FaultRowRemapFailed = "RowRemapFailed"
	// FaultSRAMThresholdExceeded means that the GPU's caches had more uncorrectable errors than NVIDIA allows.
	FaultSRAMThresholdExceeded = "SRAMThresholdExceeded"
	// FaultRecoveryAction means that the driver asks for a reset, a drain or a reboot.
	FaultRecoveryAction = "RecoveryAction"
	// FaultFabricNotReady means that the fabric manager has not brought up the GPU's NVLinks.
	FaultFabricNotReady = "FabricNotReady"
	// FaultRecurring means that the GPU became unhealthy three times in a day. It lasts until it is cleared.
	FaultRecurring = "Recurring"
)

// Reasons of a Fault that say nothing of the GPU's own health.
const (
	// FaultCordoned means that an operator has cordoned the GPU in the GPUNode's spec.
	FaultCordoned = "Cordoned"
	// FaultDriverUnavailable is on every GPU while the agent cannot use NVML, or no container would get its GPUs.
	// ConditionReady has the cause.
	FaultDriverUnavailable = "DriverUnavailable"
)

// Reasons of a Fault for which an agent withholds a healthy device. See [IsWithheld].
const (
	// FaultDeviceFilesMissing means that a file that a container needs to use the device is missing.
	FaultDeviceFilesMissing = "DeviceFilesMissing"
	// FaultNoMIGDevices means that a DRA node's GPU is in MIG mode with no instances, and dynamic MIG is off.
	FaultNoMIGDevices = "NoMIGDevices"
	// FaultMIGModeEnabled means that the GPU is in MIG mode, but the device plugin's config offers it whole.
	FaultMIGModeEnabled = "MIGModeEnabled"
	// FaultHeldUnderOldConfig means that a pod holds the device under a resource name or ID of an earlier config.
	FaultHeldUnderOldConfig = "HeldUnderOldConfig"
	// FaultMPSUnavailable means that the GPU is shared by MPS, and that no daemon serves it with the config's limits.
	FaultMPSUnavailable = "MPSUnavailable"
	// FaultSettingsNotRestored means that the GPU still has the compute mode or time slice of an earlier holder.
	FaultSettingsNotRestored = "SettingsNotRestored"
)

// IsWithheld reports whether a Fault's reason is one for which an agent withholds
// a healthy device. Such a fault harms no running pod, and clearing it has no effect.
func IsWithheld(reason string) bool {
	switch reason {
	case FaultDeviceFilesMissing, FaultNoMIGDevices, FaultMIGModeEnabled, FaultHeldUnderOldConfig,
		FaultMPSUnavailable, FaultSettingsNotRestored:
		return true
	}
	return false
}
