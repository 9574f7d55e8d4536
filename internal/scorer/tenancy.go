package scorer

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	corelisters "k8s.io/client-go/listers/core/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

// tenancy tells which of a node's claims stay allocated when some of its pods leave.
// kube-controller-manager deallocates a claim some time after its last pod has gone.
type tenancy struct {
	object    *corev1.Node
	inventory *clusterstate.Inventory
	// pinned is indexed like the inventory's claims, and is set for those that outlast all of the node's pods.
	pinned []bool
	// used has the indexes of each tenant's claims.
	used map[types.UID][]int
}

// newTenancy takes all of the node's pods. Without a lister, it takes any other pod to have gone.
func newTenancy(
	object *corev1.Node, tenants []*corev1.Pod, inventory *clusterstate.Inventory, pods corelisters.PodLister,
) *tenancy {
	inventory = cmp.Or(inventory, &clusterstate.Inventory{})
	t := &tenancy{
		object: object, inventory: inventory,
		pinned: make([]bool, len(inventory.Claims)), used: make(map[types.UID][]int, len(tenants)),
	}
	hasTenant := make([]bool, len(inventory.Claims))
	for _, pod := range tenants {
		t.used[pod.UID] = t.claimsOf(pod)
		for _, i := range t.used[pod.UID] {
			hasTenant[i] = true
		}
	}
	for i, claim := range inventory.Claims {
		t.pinned[i] = !hasTenant[i]
		// A claim is reserved only once its pod is being bound.
		if len(claim.Status.ReservedFor) > 0 {
			t.pinned[i] = !isDeallocatedWhenUnused(claim) || t.hasOtherConsumer(claim, pods)
		}
	}
	return t
}

// isDeallocatedWhenUnused is false for a claim that no scheduler has allocated, unless it is deleted with its owner.
func isDeallocatedWhenUnused(claim *resourceapi.ResourceClaim) bool {
	return slices.Contains(claim.Finalizers, resourceapi.Finalizer) || metav1.GetControllerOfNoCopy(claim) != nil
}

// hasOtherConsumer looks for a PodGroup, and for a pod that some scheduler has yet to bind.
func (t *tenancy) hasOtherConsumer(claim *resourceapi.ResourceClaim, pods corelisters.PodLister) bool {
	return slices.ContainsFunc(claim.Status.ReservedFor, func(consumer resourceapi.ResourceClaimConsumerReference) bool {
		if consumer.APIGroup != "" || consumer.Resource != string(corev1.ResourcePods) {
			return true
		}
		if _, isTenant := t.used[consumer.UID]; isTenant || pods == nil {
			return false
		}
		pod, err := pods.Pods(claim.Namespace).Get(consumer.Name)
		return err == nil && pod.UID == consumer.UID && !workload.HasEnded(pod)
	})
}

// claimsOf takes any pod, also one that is yet to come to the node.
func (t *tenancy) claimsOf(pod *corev1.Pod) []int {
	indexes, isTenant := t.used[pod.UID]
	if isTenant || len(t.inventory.Claims) == 0 {
		return indexes
	}
	names := schema.AllClaimNames(pod)
	isPod := func(consumer resourceapi.ResourceClaimConsumerReference) bool { return consumer.UID == pod.UID }
	for i, claim := range t.inventory.Claims {
		if claim.Namespace == pod.Namespace && (slices.Contains(names, claim.Name) ||
			metav1.IsControlledBy(claim, pod) || slices.ContainsFunc(claim.Status.ReservedFor, isPod)) {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

// keptBy returns the inventory once only these pods use the node's claims. It is the tenancy's own
// if that frees none.
func (t *tenancy) keptBy(lists ...[]*corev1.Pod) *clusterstate.Inventory {
	kept := slices.Clone(t.pinned)
	for _, pods := range lists {
		for _, pod := range pods {
			for _, i := range t.claimsOf(pod) {
				kept[i] = true
			}
		}
	}
	if !slices.Contains(kept, false) {
		return t.inventory
	}
	var claims []*resourceapi.ResourceClaim
	for i, claim := range t.inventory.Claims {
		if kept[i] {
			claims = append(claims, claim)
		}
	}
	return t.inventory.WithClaims(claims)
}

// releasingNodes has the nodes with a claim whose pods have all gone, and which is about to be deallocated.
type releasingNodes struct {
	names sets.Set[string]
	// version is that of the nodes when they were last looked at.
	version int64
}

// nodesReleasingClaims returns them by name, as the latest cycle has seen them.
func (p *planner) nodesReleasingClaims() []*nodeState {
	r := &p.releasing
	if r.names == nil {
		r.names = sets.New[string]()
	}
	for _, n := range p.nodes.changedSince(r.version) {
		r.names.Delete(n.name)
		if n.inventory != nil && slices.ContainsFunc(n.inventory.Claims, n.lacksConsumerOf) {
			r.names.Insert(n.name)
		}
	}
	r.version = p.nodes.version
	var nodes []*nodeState
	for _, name := range sets.List(r.names) {
		n := p.nodes.byName[name]
		if n == nil {
			r.names.Delete(name)
		} else if t := newTenancy(n.Object, n.Pods, n.inventory, p.pods); t.keptBy(n.Pods) != t.inventory {
			nodes = append(nodes, n)
		}
	}
	return nodes
}

func (n *nodeState) lacksConsumerOf(claim *resourceapi.ResourceClaim) bool {
	return slices.ContainsFunc(claim.Status.ReservedFor, func(consumer resourceapi.ResourceClaimConsumerReference) bool {
		isConsumer := func(pod *corev1.Pod) bool { return pod.UID == consumer.UID }
		return consumer.APIGroup == "" && !slices.ContainsFunc(n.Pods, isConsumer)
	})
}
