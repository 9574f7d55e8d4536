package e2e

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const lacksGPUs = "Insufficient " + string(schema.ResourceGPU)

func onHost(node string) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node} }
}

func withCPUs(count int) lab.PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = objects.Count(count)
	}
}

func (c apiNodes) pod(name string) *corev1.Pod {
	c.t.Helper()
	pod, err := c.Kube.CoreV1().Pods(apicluster.Namespace).Get(c.t.Context(), name, metav1.GetOptions{})
	c.Must(err)
	return pod
}

// waitReason waits until a pod's condition says why it is pending.
func (c apiNodes) waitReason(pod, reason string) {
	c.t.Helper()
	c.Must(lab.Poll(c.t.Context(), fmt.Sprintf("pod %s to be pending because %q", pod, reason), func(context.Context) error {
		if conditions := fmt.Sprint(c.pod(pod).Status.Conditions); !strings.Contains(conditions, reason) {
			return errors.New(conditions)
		}
		return nil
	}))
}

// Each pod fits nowhere until the last step of its case. A lost wake-up would cost it five minutes.
func (c apiNodes) backlogWakes() {
	c.addDRANodes(objects.Pairs, "released")
	c.Create(objects.Node("published", 0))
	c.Create(objects.Node("tainted", 4), objects.Node("grown", 2), objects.Node("resized", 4), objects.Node("mixed", 4))
	c.Run(apicluster.Scheduler{})

	// The reason changes twice, and the second time the pod itself must change.
	c.occupy("tainted", 4)
	c.wantPending(lacksGPUs, "tolerant", lab.GPUs(4), onHost("tainted"))
	c.patch(objects.Node("tainted", 4), `{"spec": {"taints": [{"key": "repair", "effect": "NoSchedule"}]}}`)
	c.waitReason("tolerant", "untolerated taint")
	c.remove("tainted-4")
	tolerant := c.pod("tolerant")
	tolerant.Spec.Tolerations = append(tolerant.Spec.Tolerations,
		corev1.Toleration{Key: "repair", Operator: corev1.TolerationOpExists})
	c.Must(c.Client.Update(c.t.Context(), tolerant))
	c.WaitBound("tolerant")

	c.wantPending(lacksGPUs, "for-allocatable", lab.GPUs(4), onHost("grown"))
	// A reason that has gone leaves the message.
	c.waitReason("for-allocatable", "untolerated taint")
	c.patch(objects.Node("tainted", 4), `{"spec": {"taints": null}}`)
	c.waitReason("for-allocatable", "5 node(s) didn't match")
	c.Must(c.Client.Status().Patch(c.t.Context(), objects.Node("grown", 2),
		client.RawPatch(types.MergePatchType, []byte(`{"status": {"allocatable": {"nvidia.com/gpu": "4"}}}`))))
	c.WaitBound("for-allocatable")

	c.wantPending("didn't match", "for-node", lab.GPUs(4), onHost("new"))
	c.Create(objects.Node("new", 4))
	c.WaitBound("for-node")

	c.occupy("resized", 1, withCPUs(60))
	c.wantPending("Insufficient cpu", "for-resize", lab.GPUs(1), withCPUs(10), onHost("resized"))
	smaller := c.pod("resized-1")
	withCPUs(1)(smaller)
	c.Must(c.Client.SubResource("resize").Update(c.t.Context(), smaller))
	c.WaitBound("for-resize")

	// Evicting the pod of low priority helps only once the other has left.
	c.occupy("mixed", 1, quickToEnd)
	c.occupy("mixed", 3, withPriority("system-node-critical"))
	c.wantPending(lacksGPUs, "preemptor", lab.GPUs(4), onHost("mixed"), withPriority("system-cluster-critical"))
	c.remove("mixed-3")
	c.WaitBound("preemptor")

	c.backlogWakesForClaims()
}

// No pod ends here, so nothing else would wake the Job.
func (c apiNodes) backlogWakesForJobs() {
	moveTo := func(rack, node string) {
		c.patch(objects.Node(node, 0), fmt.Sprintf(`{"metadata": {"labels": {%q: %q}}}`, rackLabel, rack))
	}
	c.addPluginNodes(objects.Switched, "faulty", "spare")
	moveTo("first", "faulty")
	moveTo("second", "spare")
	c.occupy("spare", 1)
	c.patchGPUNode("faulty", `[{"op": "add", "path": "/status/gpus/0/fault",
		"value": {"reason": "XID", "message": "", "since": "2026-01-01T00:00:00Z"}}]`)
	c.Run(apicluster.Scheduler{})

	job := objects.Job(lab.NewPod("racked"), 2)
	c.Create(job)
	member := []lab.PodOption{lab.GPUs(4), withinRack, objects.OwnedBy(job)}
	c.wantPending("no room for the job's 2 pods", "racked-0", member...)
	c.patchGPUNode("faulty", `[{"op": "remove", "path": "/status/gpus/0/fault"}]`)
	c.WaitBound("racked-0")

	c.occupy("faulty", 4)
	c.wantPending("outside the job's", "racked-1", member...)
	moveTo("second", "faulty")
	c.WaitBound("racked-1")
}

func (c apiNodes) backlogWakesForClaims() {
	const lacksDevices = "cannot allocate all claims"
	claims := map[string]*resourceapi.ResourceClaim{}
	for name, gpus := range map[string]int{"backlog-holder": 3, "for-release": 2, "for-slices": 4, "for-own-claim": 9} {
		claims[name] = objects.Claim(name, objects.GPUs(gpus))
		c.Create(claims[name])
	}
	c.want("released", "backlog-holder", lab.Claim("backlog-holder"))
	for _, name := range []string{"for-release", "for-slices", "for-own-claim"} {
		c.wantPending(lacksDevices, name, lab.Claim(name))
	}
	c.remove("backlog-holder")
	holder := claims["backlog-holder"]
	c.Must(c.Client.Get(c.t.Context(), client.ObjectKeyFromObject(holder), holder))
	c.Delete(holder)
	c.WaitBound("for-release")

	c.Create(apicluster.AsObjects(objects.Slices("published", objects.Machine(c.t, objects.Pairs), false))...)
	c.WaitBound("for-slices")

	c.Delete(claims["for-own-claim"])
	c.Create(objects.Claim("for-own-claim", objects.GPUs(2)))
	c.WaitBound("for-own-claim")
}

// No pod may preempt, so only the order of the queue can give the room to the highest.
func (c apiNodes) backlogKeepsPriority() {
	for name, value := range map[string]int32{"backlog-middle": 10, "backlog-high": 20} {
		c.Create(&schedulingv1.PriorityClass{
			ObjectMeta: metav1.ObjectMeta{Name: name}, Value: value, PreemptionPolicy: new(corev1.PreemptNever),
		})
	}
	c.Create(objects.Node("node", 4), objects.Node("port-taken", 4))
	c.occupy("node", 4)
	c.occupy("port-taken", 2, withHostPort)
	c.Run(apicluster.Scheduler{})

	for _, name := range numbered("low", 5) {
		c.wantPending(lacksGPUs, name, lab.GPUs(3))
	}
	c.wantPending(lacksGPUs, "middle", lab.GPUs(4), withPriority("backlog-middle"))
	// A node has the GPUs for this one, so upstream's hints and back-off apply to it.
	c.wantPending("free ports", "high", lab.GPUs(2), withHostPort, withPriority("backlog-high"))
	leaving := "node-4"
	for _, next := range []string{"high", "middle", "low-000", "low-001"} {
		c.remove(leaving)
		c.WaitBound(next)
		leaving = next
	}
}

// Pods of random shapes come and go, several at a time, while the scheduler works.
func (c apiNodes) backlogUnderChurn() {
	const gpusPerNode, cpusPerNode = 8, 64
	nodes, random := numbered("node", 6), rand.New(rand.NewPCG(1, 2))
	c.addPluginNodes(objects.Switched, nodes...)
	c.Run(apicluster.Scheduler{})
	for round := range 12 {
		var arriving, leaving []client.Object
		for _, name := range numbered(fmt.Sprint("round-", round), 10) {
			pod := lab.NewPod(name, lab.Packed, lab.GPUs(1<<random.IntN(4)), withCPUs(1+20*random.IntN(3)))
			if random.IntN(4) == 0 {
				onHost(nodes[random.IntN(len(nodes))])(pod)
			}
			arriving = append(arriving, pod)
		}
		c.Create(arriving...)
		for _, pod := range c.pods() {
			if random.IntN(3) == 0 && pod.Spec.NodeName != "" {
				leaving = append(leaving, &pod)
			}
		}
		c.Delete(leaving...)
		c.Must(lab.Poll(c.t.Context(), "every pod that fits to be bound", func(context.Context) error {
			return checkNoPendingPodFits(c.pods(), nodes, amounts{gpusPerNode, cpusPerNode})
		}))
	}
}

func (c apiNodes) pods() []corev1.Pod {
	c.t.Helper()
	list, err := c.Kube.CoreV1().Pods(apicluster.Namespace).List(c.t.Context(), metav1.ListOptions{})
	c.Must(err)
	return list.Items
}

type amounts struct{ gpus, cpus int64 }

func checkNoPendingPodFits(pods []corev1.Pod, nodes []string, size amounts) error {
	plus := func(a amounts, pod *corev1.Pod) amounts {
		requests := pod.Spec.Containers[0].Resources.Requests
		return amounts{a.gpus + requests.Name(schema.ResourceGPU, "").Value(), a.cpus + requests.Cpu().Value()}
	}
	used := map[string]amounts{}
	for i := range pods {
		used[pods[i].Spec.NodeName] = plus(used[pods[i].Spec.NodeName], &pods[i])
	}
	for i := range pods {
		pod := &pods[i]
		for _, node := range nodes {
			host, with := pod.Spec.NodeSelector[corev1.LabelHostname], plus(used[node], pod)
			if pod.Spec.NodeName == "" && (host == "" || host == node) && with.gpus <= size.gpus && with.cpus <= size.cpus {
				return fmt.Errorf("pod %s fits node %s", pod.Name, node)
			}
		}
	}
	return nil
}
