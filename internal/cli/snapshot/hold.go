package snapshot

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/hold"
)

// Hold is a [hold.Hold] that closes its node at present.
type Hold struct {
	Reason hold.Reason `json:"reason"`
	// For is the waiting workload. It is absent under Compact.
	For hold.Workload `json:"for,omitzero"`
	// Priority is the highest that is kept off the node.
	Priority int32       `json:"priority"`
	Since    metav1.Time `json:"since"`
	// Purpose completes "The node is held".
	Purpose string `json:"purpose"`

	// Source is what all of the above was taken from.
	Source *hold.Hold `json:"-"`
}

func holdOf(n *clusterstate.Node) *Hold {
	h := hold.Of(n.Object)
	if h == nil || !h.Closes(h.Priority, n.Pods) {
		return nil
	}
	return &Hold{
		Reason: h.Reason, For: h.For, Priority: h.Priority, Since: h.AcquireTime, Purpose: h.Purpose(), Source: h,
	}
}
