package bench

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	gpusPerNode  = 8
	nodesPerRack = 80
	zones        = 4
	rackLabel    = "topology.kubernetes.io/rack"
)

// nodeKind is how a node of eight H100s offers them.
type nodeKind string

const (
	pluginNodes nodeKind = "limits"
	draNodes    nodeKind = "claims"
	migNodes    nodeKind = "mig"
)

// gpuCluster is an API server with nodes of one kind, on which schedulers take turns.
type gpuCluster struct {
	*apicluster.Cluster
	kind  nodeKind
	nodes int
	// named counts the pods, so that no name is used twice.
	named int
}

func startCluster(b *testing.B, kind nodeKind, nodes int) *gpuCluster {
	b.Helper()
	c := &gpuCluster{Cluster: apicluster.Start(b), kind: kind}
	c.growTo(b, nodes)
	return c
}

func nodeName(index int) string { return fmt.Sprintf("node-%04d", index) }
func zoneName(node int) string  { return fmt.Sprint("zone-", node%zones) }
func rackName(node int) string  { return fmt.Sprint("rack-", node/nodesPerRack) }

func (c *gpuCluster) growTo(b *testing.B, nodes int) {
	b.Helper()
	for c.nodes < nodes {
		// The slices of all nodes at once would take gigabytes.
		var list []client.Object
		for end := min(c.nodes+100, nodes); c.nodes < end; c.nodes++ {
			list = append(list, c.nodeObjects(b, c.nodes)...)
		}
		c.For(b).Create(list...)
	}
}

func (c *gpuCluster) nodeObjects(b *testing.B, index int) []client.Object {
	b.Helper()
	name := nodeName(index)
	machine := objects.WithOwnUUIDs(objects.Machine(b, objects.Switched), name)
	node, mode := objects.Node(name, gpusPerNode), v1alpha1.ModeDevicePlugin
	var list []client.Object
	if c.kind != pluginNodes {
		node, mode = objects.Node(name, 0), v1alpha1.ModeDRA
		list = apicluster.AsObjects(objects.Slices(name, machine, c.kind == migNodes))
	}
	node.Labels[corev1.LabelTopologyZone], node.Labels[rackLabel] = zoneName(index), rackName(index)
	return append(list, node, objects.GPUNode(name, machine, mode))
}

// gpuPod is a pod and its claim, if it has one.
type gpuPod struct {
	*corev1.Pod
	claim *resourceapi.ResourceClaim
	// devices is what the claim of a pod that is bound from the start holds, and memory how much of each.
	devices []string
	memory  string
}

// cpus is a pod option that sets its request.
func cpus(count int) lab.PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = objects.Count(count)
	}
}

// twoCPUs is enough for the stock scorers to tell nodes apart.
func twoCPUs(pod *corev1.Pod) { cpus(2)(pod) }

func (c *gpuCluster) newPod(options ...lab.PodOption) gpuPod {
	c.named++
	options = append([]lab.PodOption{lab.Packed, twoCPUs}, options...)
	return gpuPod{Pod: lab.NewPod(fmt.Sprintf("pod-%05d", c.named), options...)}
}

func (c *gpuCluster) podWithClaim(requests []objects.Request, options ...lab.PodOption) gpuPod {
	pod := c.newPod(options...)
	pod.claim = objects.Claim(pod.Name, requests...)
	lab.Claim(pod.Name)(pod.Pod)
	return pod
}

// podWithGPUs asks for whole GPUs in the way that the nodes offer them.
func (c *gpuCluster) podWithGPUs(count int, options ...lab.PodOption) gpuPod {
	if c.kind == pluginNodes {
		return c.newPod(append(options, lab.GPUs(count))...)
	}
	return c.podWithClaim([]objects.Request{objects.GPUs(count)}, options...)
}

// typicalPod returns a pod of an endless queue. Limits are of 1, 2, 1 and 4 GPUs in turn, claims are for
// a share that fits a GPU twice, and every three MIG devices fill a GPU.
func (c *gpuCluster) typicalPod(index int, options ...lab.PodOption) gpuPod {
	switch c.kind {
	case pluginNodes:
		return c.podWithGPUs([]int{1, 2, 1, 4}[index%4], options...)
	case draNodes:
		return c.podWithClaim([]objects.Request{objects.Share("30Gi")}, options...)
	default:
		profile := []string{"4g.40gb", "2g.20gb", "1g.10gb"}[index%3]
		return c.podWithClaim([]objects.Request{objects.MIG(profile)}, options...)
	}
}

// holder returns a pod that is bound to a node, and has count whole GPUs from the index first on.
func (c *gpuCluster) holder(b *testing.B, node, first, count int) gpuPod {
	b.Helper()
	pod := c.podWithGPUs(count, objects.BoundTo(nodeName(node)))
	for index := first; index < first+count; index++ {
		pod.devices = append(pod.devices, fmt.Sprint("gpu-", index))
	}
	pod.memory = fmt.Sprint(objects.Machine(b, objects.Switched).GPUs[first].MemoryBytes)
	return pod
}

// gpus counts the whole GPUs that a pod asks for.
func (p gpuPod) gpus() int {
	if p.claim != nil {
		return int(p.claim.Spec.Devices.Requests[0].Exactly.Count)
	}
	limit := p.Spec.Containers[0].Resources.Limits[schema.ResourceGPU]
	return int(limit.Value())
}

func makePods(count int, makePod func(index int) gpuPod) []gpuPod {
	pods := make([]gpuPod, count)
	for i := range pods {
		pods[i] = makePod(i)
	}
	return pods
}

func namesOf(pods []gpuPod) []string {
	names := make([]string, len(pods))
	for i, pod := range pods {
		names[i] = pod.Name
	}
	return names
}

func objectsOf(list []gpuPod) (pods, claims []client.Object) {
	for _, pod := range list {
		pods = append(pods, pod.Pod)
		if pod.claim != nil {
			claims = append(claims, pod.claim)
		}
	}
	return pods, claims
}

// createPods creates pods after their claims, and allocates the claims of those that are bound.
func createPods(cluster *apicluster.Cluster, list ...gpuPod) {
	pods, claims := objectsOf(list)
	cluster.Create(claims...)
	cluster.Create(pods...)
	var allocated []client.Object
	for _, pod := range list {
		if pod.claim != nil && pod.devices != nil {
			objects.AllocateEach(pod.claim, pod.Pod, pod.devices, pod.memory)
			allocated = append(allocated, pod.claim)
		}
	}
	cluster.UpdateStatus(allocated...)
}

// deletePods deletes pods, and then their claims.
func deletePods(cluster *apicluster.Cluster, list ...gpuPod) {
	pods, claims := objectsOf(list)
	cluster.Delete(pods...)
	cluster.Delete(claims...)
}
