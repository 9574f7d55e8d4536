package hold

import (
	"encoding/json"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/schema"
)

// maxClockSkew is how far the clock of a move's writer, which may be a laptop, can be ahead of the API server's.
const maxClockSkew = time.Minute

// Move records that a pod was evicted to go to a node. The record is on that node, since the one
// that the pod left may be removed.
type Move struct {
	// Time is from just before the eviction.
	Time     metav1.Time `json:"time"`
	Workload Workload    `json:"workload"`
	Pod      string      `json:"pod"`
	From     string      `json:"from"`
	Reason   Reason      `json:"reason"`
	// For is the waiting workload. It is zero under Compact.
	For Workload `json:"for,omitzero"`
}

type moveList struct {
	Version int    `json:"version"`
	Moves   []Move `json:"moves"`
}

// MovesTo returns the recent moves to a node, the oldest first. An annotation that cannot be read has none.
func MovesTo(node *corev1.Node) []Move {
	value, set := node.Annotations[schema.AnnotationMoves]
	if !set {
		return nil
	}
	var list moveList
	if err := json.Unmarshal([]byte(value), &list); err != nil || list.Version != version {
		return nil
	}
	return list.Moves
}

// MayHaveMade reports whether a pod may be the replacement of the one that moved.
func (m *Move) MayHaveMade(pod *corev1.Pod) bool {
	return WorkloadOf(pod) == m.Workload && m.Time.Sub(pod.CreationTimestamp.Time) <= maxClockSkew
}

// WithMoves returns a copy of a Node that has these records and no other annotation, for simulations.
func WithMoves(node *corev1.Node, moves []Move) *corev1.Node {
	with := *node
	with.Annotations = nil
	if len(moves) > 0 {
		value, _ := json.Marshal(moveList{version, moves}) // These types always encode.
		with.Annotations = map[string]string{schema.AnnotationMoves: string(value)}
	}
	return &with
}
