package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

// The soak reads these Node annotations by itself, so that a fault in gpupack's reader hides nothing.
const (
	annotationHold  = "gpupack.io/hold"
	annotationMoves = "gpupack.io/moves"
)

// moveRecord is what the scheduler writes just before it evicts a pod to move it.
// A move without one counts as the eviction of a pod whose GPU works.
type moveRecord struct {
	Time time.Time `json:"time"`
	Pod  string    `json:"pod"`
	For  struct {
		Name string `json:"name"`
	} `json:"for"`
}

type moveRecords struct {
	Moves []moveRecord `json:"moves"`
}

// readNodes reads the holds and moves of the leased nodes, and shows the holds to the checker.
func (l *load) readNodes(ctx context.Context) error {
	var nodes corev1.NodeList
	if err := l.env.Client.List(ctx, &nodes); err != nil {
		return err
	}
	l.holds, l.moves = map[string]check.Hold{}, map[string]moveRecord{}
	var errs []error
	for i := range nodes.Items {
		node := &nodes.Items[i]
		if !l.isLeased(node.Name) {
			continue
		}
		var hold check.Hold
		var moves moveRecords
		errs = append(errs, readAnnotation(node, annotationHold, &hold), readAnnotation(node, annotationMoves, &moves))
		if _, held := node.Annotations[annotationHold]; held {
			l.holds[node.Name] = hold
			l.checker.Held(node.Name, hold)
		}
		for _, move := range moves.Moves {
			l.moves[move.Pod] = move
		}
	}
	return errors.Join(errs...)
}

func (l *load) isLeased(node string) bool {
	return slices.ContainsFunc(l.env.Leased(), func(n *lab.Node) bool { return n.Name == node })
}

func readAnnotation[T any](node *corev1.Node, key string, into *T) error {
	if value, set := node.Annotations[key]; set {
		if err := json.Unmarshal([]byte(value), into); err != nil {
			return fmt.Errorf("the annotation %s of %s: %w", key, node.Name, err)
		}
	}
	return nil
}

// isClosedTo reports whether a node is held against a job's pods.
func (l *load) isClosedTo(node string, j *job) bool {
	hold, held := l.holds[node]
	return held && j.terms.Priority <= hold.Priority && !j.isCalled(hold.For.Name)
}

// leftoverHolds finds the holds that remain when no job waits.
func (l *load) leftoverHolds() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var errs []error
	for node, hold := range l.holds {
		errs = append(errs, check.HoldsEnd.Violated("%s is still held for %s", node, hold.For.Name))
	}
	return errors.Join(errs...)
}
