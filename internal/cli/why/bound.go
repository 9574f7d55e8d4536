package why

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/evict"
	"github.com/gpupack/gpupack/internal/workload"
)

// The kubelet's reasons.
const (
	reasonPrepareFailed  = "FailedPrepareDynamicResources"
	reasonAdmissionError = "UnexpectedAdmissionError"
	reasonOutOfPrefix    = "OutOf"
)

// The reasons of the recovery controller's Events, apart from those of evictions.
const (
	reasonNotNVLinked    = "NotNVLinked"
	reasonRecoveryPaused = "GPURecoveryPaused"
)

// explainBound explains a pod that has a node, or has ended.
func (e *evidence) explainBound(r *Report) {
	node := e.cluster.Node(e.pod.Spec.NodeName)
	var own, others []snapshot.Holding
	if node != nil {
		for _, h := range node.Holdings() {
			if h.Is(e.pod) {
				own = append(own, h)
			} else {
				others = append(others, h)
			}
		}
		describeGPUs(r, node, own)
	}

	status := &e.pod.Status
	switch {
	case status.Phase == corev1.PodFailed &&
		(status.Reason == reasonAdmissionError || strings.HasPrefix(status.Reason, reasonOutOfPrefix)):
		r.Causes = []Cause{e.admissionFailed(node, others)}
	case status.Phase == corev1.PodFailed:
		r.Causes = []Cause{e.failed()}
	case status.Phase == corev1.PodSucceeded, e.pod.DeletionTimestamp != nil:
	case e.isStuckInPrepare():
		r.Causes = []Cause{e.prepareFailed(node)}
	default:
		r.Causes = e.notStarted(node)
	}
	if status.Phase != corev1.PodSucceeded {
		r.Causes = append(e.killedForOverrun(), r.Causes...)
	}
	if e.holdsUnhealthyGPU() {
		r.Causes = append(r.Causes, e.unhealthyGPU(node))
	}
	if event := latest(e.events, reasonNotNVLinked); event != nil && !workload.HasEnded(e.pod) {
		r.Causes = append(r.Causes, causef(NoLinkedSet, "%s.", event.Message))
	}
	if note := e.recovery(); note != "" && len(r.Causes) > 0 {
		r.Causes[0].Details = slices.Insert(r.Causes[0].Details, 0, note)
	}
}

func describeGPUs(r *Report, node *snapshot.Node, own []snapshot.Holding) {
	var indexes []int
	for _, h := range own {
		held := HeldGPU{UUID: h.Device.UUID, Part: h.Part(), Claim: h.Claim, Predicted: h.Predicted}
		held.Enforcement = h.Enforcement()
		if h.GPU != nil {
			held.Model = h.GPU.Model
		}
		if h.GPU != nil && !node.Counted {
			held.Index = &h.GPU.Index
		}
		if h.GPU != nil && node.Model.Reported {
			indexes = append(indexes, h.GPU.Index)
			if numa := node.Model.Status.Object.Status.GPUs[h.GPU.Index].NUMANode; numa != nil {
				held.NUMANode = new(int(*numa))
			}
		}
		r.GPUs = append(r.GPUs, held)
	}
	// MIG devices cannot use the links.
	if slices.ContainsFunc(own, func(h snapshot.Holding) bool { return h.Slice != nil }) {
		return
	}
	indexes = slices.Compact(indexes)
	for i, a := range indexes {
		for _, b := range indexes[i+1:] {
			r.Links = append(r.Links, Link{[2]int{a, b}, node.Model.Status.Topology.Between(a, b).String()})
		}
	}
}

func (e *evidence) admissionFailed(node *snapshot.Node, others []snapshot.Holding) Cause {
	c := causef(AdmissionFailed, "The kubelet refused to admit it, and does not try again.")
	c.detailf("It says: %s: %s", e.pod.Status.Reason, e.pod.Status.Message)
	var holders []string
	requests := workload.RequestsOf(e.pod)
	for _, h := range others {
		if requests.Of(h.Device.Resource) > 0 && !slices.Contains(holders, h.String()) {
			holders = append(holders, h.String())
		}
	}
	if len(holders) > 0 {
		c.detailf("The node's GPUs are now held by %s.", screen.Some(holders, mostNamed))
	}
	if node != nil {
		c.Details, c.Fixes = append(c.Details, repair.Faults(node)...), e.Kubectl.Fixes(node)
	}
	c.fix("Delete the pod; a controller then makes a new one, and a bare pod must be created again",
		e.command("delete", "pod", e.pod.Name))
	return c
}

func (e *evidence) failed() Cause {
	c := causef(Failed, "It has failed.")
	if status := &e.pod.Status; status.Reason != "" {
		c.detailf("%s: %s", status.Reason, status.Message)
	}
	for _, container := range containerStatuses(e.pod) {
		if ended := container.State.Terminated; ended != nil && ended.ExitCode != 0 {
			c.detailf("Container %s ended with status %d (%s).", container.Name, ended.ExitCode, ended.Reason)
			c.fix("Read its log", e.command("logs", e.pod.Name, "-c", container.Name))
		}
	}
	return c
}

func containerStatuses(pod *corev1.Pod) []corev1.ContainerStatus {
	return slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
}

// holdsUnhealthyGPU reports whether the pod's node, or the kubelet in the pod's
// status, says that one of its devices is unhealthy. A tenant may see only the latter.
func (e *evidence) holdsUnhealthyGPU() bool {
	return len(e.faults()) > 0 || len(unhealthyDevices(e.pod)) > 0
}

// faults lists those of the pod's devices. A device that is only withheld from further pods has none.
func (e *evidence) faults() []*v1alpha1.Fault {
	node := e.cluster.Node(e.pod.Spec.NodeName)
	if node == nil {
		return nil
	}
	var faults []*v1alpha1.Fault
	for _, h := range node.Holdings() {
		if h.Is(e.pod) && h.GPU != nil {
			faults = append(faults, h.Device.Fault, h.GPU.Fault)
		}
	}
	return where(faults, func(fault *v1alpha1.Fault) bool { return fault != nil && !v1alpha1.IsWithheld(fault.Reason) })
}

// recovery says what gpupack's recovery controller has done about the pod or will do, or returns "".
func (e *evidence) recovery() string {
	event := latest(e.events, evict.EventEvicted, evict.EventDryRun, evict.EventNotEvicted, reasonRecoveryPaused)
	switch optOut := evict.OptOut(e.pod, e.Now); {
	case event != nil:
		return "Recovery says: " + event.Message
	case !slices.ContainsFunc(e.faults(), func(fault *v1alpha1.Fault) bool { return fault.Fatal }):
		return ""
	case optOut != "":
		return "The fault is fatal, but recovery will not evict the pod, which has the annotation " + optOut + "."
	case metav1.GetControllerOfNoCopy(e.pod) == nil:
		return "The fault is fatal, but recovery will not evict the pod, since no controller would replace it."
	default:
		return "The fault is fatal, so recovery will evict the pod, unless scheduler.recovery.failedGPUs is off."
	}
}

// unhealthyDevices describes the devices that the kubelet reports as unhealthy in a pod's status.
func unhealthyDevices(pod *corev1.Pod) []string {
	var lines []string
	for _, container := range containerStatuses(pod) {
		for _, status := range container.AllocatedResourcesStatus {
			for _, device := range status.Resources {
				if device.Health == corev1.ResourceHealthStatusUnhealthy && !workload.HasEnded(pod) {
					line := fmt.Sprintf("The kubelet reports %s as unhealthy: %s",
						device.ResourceID, ptr.Deref(device.Message, ""))
					lines = append(lines, strings.TrimSuffix(line, ": "))
				}
			}
		}
	}
	return lines
}

func (e *evidence) unhealthyGPU(node *snapshot.Node) Cause {
	c := causef(SickGPUs, "It holds a GPU that is unhealthy or cordoned.")
	if node != nil {
		c.Details, c.Fixes = repair.Faults(node), e.Kubectl.Fixes(node)
	}
	if node == nil || node.Model.Status == nil {
		c.Details = append(c.Details, unhealthyDevices(e.pod)...)
		c.fix("Delete the pod, so that a new one gets a healthy GPU", e.command("delete", "pod", e.pod.Name))
	}
	return c
}

// isStuckInPrepare is false once the pod has a sandbox, which comes after Prepare.
func (e *evidence) isStuckInPrepare() bool {
	return e.pod.Status.Phase == corev1.PodPending && latest(e.events, reasonPrepareFailed) != nil &&
		!hasCondition(e.pod, corev1.PodReadyToStartContainers)
}

func (e *evidence) prepareFailed(node *snapshot.Node) Cause {
	c := causef(PrepareFailed, "The DRA driver could not prepare its devices.")
	c.detailf("The kubelet says: %s", latest(e.events, reasonPrepareFailed).Message)
	if node == nil {
		return c
	}
	var conflicts []string
	for _, own := range pointers(node.Model.Allocations) {
		if !own.HasPod(e.pod) {
			continue
		}
		for _, other := range node.Model.Conflicts(own) {
			pod := snapshot.HoldersOf(node.Model, &other)[0].Pod
			conflicts = append(conflicts, fmt.Sprintf("Its claim %s conflicts with claim %s/%s of pod %s, on GPU %d.",
				own.Claim, other.Namespace, other.Claim, cmp.Or(pod, "(none)"), own.Device.GPU))
		}
	}
	c.Details = append(conflicts, c.Details...)
	if len(conflicts) > 0 {
		c.fix("Wait: the kubelet tries again about once a minute, and the pod starts once the other has ended", "")
		c.fix("Or delete this pod and its claim, to be given other devices. If two schedulers allocate GPUs here, "+
			"this will recur", "")
		return c
	}
	if node.Problem != "" {
		c.detailf("%s: %s", node.Name, node.Problem)
	}
	c.fix("If the claim is at fault, create it and the pod again. "+
		"Otherwise the kubelet tries again about once a minute", "")
	return c
}

// notStarted is empty for a pod whose containers run or have completed.
func (e *evidence) notStarted(node *snapshot.Node) []Cause {
	c := causef(NotStarted, "It has its node, but not all of its containers run.")
	for _, container := range containerStatuses(e.pod) {
		if waiting := container.State.Waiting; waiting != nil {
			line := fmt.Sprintf("Container %s: %s: %s", container.Name, waiting.Reason, waiting.Message)
			c.detailf("%s", strings.TrimSuffix(line, ": "))
		}
	}
	if len(c.Details) == 0 && e.pod.Status.Phase == corev1.PodRunning {
		return nil
	}
	if len(containerStatuses(e.pod)) == 0 {
		c.detailf("The kubelet has not reported on it.")
	}
	warning := slices.IndexFunc(e.events, func(event corev1.Event) bool {
		return event.Type == corev1.EventTypeWarning && event.Reason != reasonFailedScheduling
	})
	if warning >= 0 {
		c.detailf("Latest warning: %s: %s", e.events[warning].Reason, e.events[warning].Message)
	}
	if node != nil && node.Problem != "" {
		c.detailf("%s: %s", node.Name, node.Problem)
	}
	c.fix("See its Events", e.command("describe", "pod", e.pod.Name))
	return []Cause{c}
}
