package watchdog

import (
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/node/holders"
)

// Object names a ResourceClaim or a pod.
type Object struct {
	Namespace, Name string
	UID             types.UID
}

// GPU is an undivided GPU, and the claims that may use it.
type GPU struct {
	UUID   string
	Index  int
	Shares []Share
}

func (g GPU) String() string { return fmt.Sprintf("GPU %d (%s)", g.Index, g.UUID) }

// Share is all that one claim has of one GPU.
type Share struct {
	Claim Object
	// Bytes is 0 for a claim that is held to no size, as with admin access.
	Bytes int64
	Users []User
}

// User is a pod that has a claim.
type User struct {
	Pod Object
	// Containers names those of its containers that have the claim. It is empty if that is not known.
	Containers []string
}

func (g GPU) hasSizedShare() bool {
	return slices.ContainsFunc(g.Shares, func(s Share) bool { return s.Bytes > 0 })
}

// sharesOf returns a process's pod, and the indexes of the shares that its memory counts against: those of
// its container, or else all of its pod's. There are none for a process of the host or of the MPS daemon's pod.
func (g GPU) sharesOf(p holders.Process) (pod Object, shares []int) {
	var ofPod, ofContainer []int
	for i, share := range g.Shares {
		for _, user := range share.Users {
			if p.Pod == "" || user.Pod.UID != p.Pod {
				continue
			}
			pod, ofPod = user.Pod, append(ofPod, i)
			if len(user.Containers) == 0 || slices.Contains(user.Containers, p.Container) {
				ofContainer = append(ofContainer, i)
			}
		}
	}
	if p.Container == "" || len(ofContainer) == 0 {
		return pod, ofPod
	}
	return pod, ofContainer
}
