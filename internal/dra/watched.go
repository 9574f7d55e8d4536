package dra

import (
	"cmp"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"github.com/gpupack/gpupack/internal/dra/prepare"
	"github.com/gpupack/gpupack/internal/dra/watchdog"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// watch tells the watchdog who has what. The watchdog may still finish a reading of earlier
// Hardware, which is harmless: a reading never opens NVML, and closing NVML waits for it.
func (s *service) watch(state *node.State, claims []*prepare.Claim) {
	if state.Hardware == nil || state.Machine == nil {
		s.watchdog.Watch(nil, nil)
		return
	}
	// No container outlives a reboot.
	claims = slices.DeleteFunc(slices.Clone(claims), func(c *prepare.Claim) bool { return c.BootID != s.session.bootID })
	offersShares := func(g gpu.GPU) bool { return s.opts.memoryShares && !state.Config.Hides(g) }
	s.watchdog.Watch(state.Hardware, watchedGPUs(state, claims, offersShares))
}

// watchedGPUs lists the GPUs that have shares or may get some.
func watchedGPUs(state *node.State, claims []*prepare.Claim, offersShares func(gpu.GPU) bool) []watchdog.GPU {
	claims = slices.SortedFunc(slices.Values(claims), func(a, b *prepare.Claim) int { return cmp.Compare(a.Name, b.Name) })
	users := newClaimUsers(state, claims)
	unrecorded := unrecordedClaims(state, claims)
	var gpus []watchdog.GPU
	for _, g := range state.Machine.GPUs {
		if g.Lost || g.MIG.Enabled {
			continue
		}
		var shares []watchdog.Share
		for _, claim := range claims {
			if bytes, has := shareOf(claim, &g); has {
				shares = append(shares, watchdog.Share{Claim: watchdog.Object(claim.Ref), Bytes: bytes, Users: users.of(claim)})
			}
		}
		if len(shares) > 0 || offersShares(g) {
			gpus = append(gpus, watchdog.GPU{UUID: g.UUID, Index: g.Index, Shares: append(shares, unrecorded...)})
		}
	}
	return gpus
}

// shareOf adds up what a claim has of a GPU. bytes is 0 unless all of that is memory shares.
func shareOf(claim *prepare.Claim, parent *gpu.GPU) (bytes int64, has bool) {
	for i := range claim.Grants {
		switch grant := &claim.Grants[i]; {
		case grant.GPU != parent.UUID:
		case !grant.IsShare(parent) || grant.MemoryBytes == 0:
			return 0, true
		default:
			bytes, has = bytes+grant.MemoryBytes, true
		}
	}
	return bytes, has
}

// unrecordedClaims lists, as shares of no size, the claims that the kubelet has given to a pod and that have no
// checkpoint, as while a lost one is rebuilt. They may be of any GPU, so their pods are not held to their other shares.
func unrecordedClaims(state *node.State, claims []*prepare.Claim) []watchdog.Share {
	recorded := sets.New[types.NamespacedName]()
	for _, claim := range claims {
		recorded.Insert(types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name})
	}
	var shares []watchdog.Share
	for _, pod := range state.Pods {
		for _, name := range pod.Claims {
			if !recorded.Has(types.NamespacedName{Namespace: pod.Namespace, Name: name}) {
				shares = append(shares, watchdog.Share{
					Claim: watchdog.Object{Namespace: pod.Namespace, Name: name},
					Users: []watchdog.User{{Pod: watchdog.Object{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}}},
				})
			}
		}
	}
	return shares
}

// claimUsers has the pods of each claim, by the claim's name and then the pod's UID.
type claimUsers map[types.NamespacedName]map[types.UID]watchdog.User

// newClaimUsers joins three sources. The checkpoint lacks the pods that joined a claim later, the kubelet leaves
// out init containers, and the API server forgets a force-deleted pod. Only the last tells the containers.
func newClaimUsers(state *node.State, claims []*prepare.Claim) claimUsers {
	users := claimUsers{}
	for _, claim := range claims {
		for _, pod := range claim.Pods {
			users.add(claim.Name, watchdog.Object(pod))
		}
	}
	for _, pod := range state.Pods {
		for _, name := range pod.Claims {
			users.add(name, watchdog.Object{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID})
		}
	}
	for i := range state.APIPods {
		users.addContainers(&state.APIPods[i])
	}
	return users
}

func (u claimUsers) add(claim string, pod watchdog.Object, containers ...string) {
	name := types.NamespacedName{Namespace: pod.Namespace, Name: claim}
	if u[name] == nil {
		u[name] = map[types.UID]watchdog.User{}
	}
	u[name][pod.UID] = watchdog.User{Pod: pod, Containers: append(u[name][pod.UID].Containers, containers...)}
}

func (u claimUsers) addContainers(pod *corev1.Pod) {
	object := watchdog.Object{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}
	for i := range pod.Spec.ResourceClaims {
		podClaim := &pod.Spec.ResourceClaims[i]
		name, _, _ := resourceclaim.Name(pod, podClaim) // A claim that has no name yet is not prepared either.
		if name == nil {
			continue
		}
		for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
			if slices.ContainsFunc(c.Resources.Claims, func(r corev1.ResourceClaim) bool { return r.Name == podClaim.Name }) {
				u.add(*name, object, c.Name)
			}
		}
	}
	if extended := pod.Status.ExtendedResourceClaimStatus; extended != nil {
		for _, mapping := range extended.RequestMappings {
			u.add(extended.ResourceClaimName, object, mapping.ContainerName)
		}
	}
}

func (u claimUsers) of(claim *prepare.Claim) []watchdog.User {
	return slices.Collect(maps.Values(u[types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}]))
}
