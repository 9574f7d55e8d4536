package dra

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/dra/prepare"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// claimsInUse lists the claims for which the kubelet has devices, without UIDs.
func claimsInUse(pods []holders.Pod) []prepare.Ref {
	var refs []prepare.Ref
	for _, pod := range pods {
		for _, name := range pod.Claims {
			refs = append(refs, prepare.Ref{Namespace: pod.Namespace, Name: name})
		}
	}
	return refs
}

// uuidOf returns "" for a MIG device that does not exist.
func uuidOf(grant *prepare.Grant, snapshot prepare.Snapshot) string {
	if grant.Kind == catalog.WholeGPU {
		return grant.GPU
	}
	if snapshot.Machine == nil {
		return ""
	}
	parent, _ := snapshot.Machine.Find(grant.GPU)
	instance, _ := grant.Instance(&parent)
	return instance.UUID
}

// listedUnder returns the UUID of the device under which the GPUNode lists a grant's
// holders. For a MIG device whose GPU is lost or missing, that is the GPU's UUID.
func listedUnder(grant *prepare.Grant, snapshot prepare.Snapshot) string {
	if uuid := uuidOf(grant, snapshot); uuid != "" || snapshot.Machine == nil {
		return uuid
	}
	if parent, present := snapshot.Machine.Find(grant.GPU); !present || parent.Lost {
		return grant.GPU
	}
	return ""
}

// uses lists the pods that hold each device.
func uses(snapshot prepare.Snapshot, pods []holders.Pod) map[string]node.Use {
	uses := map[string]node.Use{}
	users := podsByClaim(pods)
	for _, claim := range snapshot.Claims {
		claimUsers := users[prepare.Ref{Namespace: claim.Namespace, Name: claim.Name}]
		if len(claimUsers) == 0 {
			// The kubelet's list lags, and leaves out init containers.
			claimUsers = claim.Pods
		}
		for i := range claim.Grants {
			grant := &claim.Grants[i]
			if uuid := listedUnder(grant, snapshot); uuid != "" && !grant.Admin {
				uses[uuid] = node.Use{Holders: append(uses[uuid].Holders, holdersOf(claim, grant, claimUsers)...)}
			}
		}
	}
	for _, use := range uses {
		slices.SortStableFunc(use.Holders, func(a, b v1alpha1.Holder) int {
			return cmp.Or(
				cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Name, b.Name), cmp.Compare(a.Claim, b.Claim),
			)
		})
	}
	return uses
}

// noteEmptyMIGGPUs keeps the GPUs that have no device to offer from looking free.
func noteEmptyMIGGPUs(uses map[string]node.Use, machine *gpu.Machine) {
	if machine == nil {
		return
	}
	for i := range machine.GPUs {
		if g := &machine.GPUs[i]; g.MIG.Enabled && len(g.MIG.Instances) == 0 {
			use := uses[g.UUID]
			use.Withheld = &node.Problem{
				Reason:  v1alpha1.FaultNoMIGDevices,
				Message: "the GPU is in MIG mode with no instances, and dynamic MIG is not in use",
			}
			uses[g.UUID] = use
		}
	}
}

func podsByClaim(pods []holders.Pod) map[prepare.Ref][]prepare.Ref {
	users := map[prepare.Ref][]prepare.Ref{}
	for _, pod := range pods {
		user := prepare.Ref{Namespace: pod.Namespace, Name: pod.Name, UID: pod.ObjectUID}
		for _, name := range pod.Claims {
			claim := prepare.Ref{Namespace: pod.Namespace, Name: name}
			users[claim] = append(users[claim], user)
		}
	}
	return users
}

func holdersOf(claim *prepare.Claim, grant *prepare.Grant, pods []prepare.Ref) []v1alpha1.Holder {
	var list []v1alpha1.Holder
	for _, pod := range pods {
		holder := v1alpha1.Holder{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Claim: claim.Name}
		if grant.ShareID != "" {
			holder.Memory = resource.NewQuantity(grant.MemoryBytes, resource.BinarySI)
			holder.ComputePercent, holder.EqualShares = int32(grant.ComputePercent), int32(grant.EqualShares)
		}
		list = append(list, holder)
	}
	return list
}
