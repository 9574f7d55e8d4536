package node

import (
	"context"
	"fmt"
	"path/filepath"
	"reflect"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/record"
	"github.com/gpupack/gpupack/internal/schema"
)

// instructions is what operators ask of the node through the API server. It is
// a stored format, so that it holds across a restart while the server is away.
type instructions struct {
	// Config is the value of the config label.
	Config string `json:"config,omitempty"`
	// Workload is the value of the GPU Operator's workload label.
	Workload string               `json:"workload,omitempty"`
	Spec     v1alpha1.GPUNodeSpec `json:"spec"`
}

// instructionStore keeps the instructions last read from the API server, in memory and on the node.
type instructionStore struct {
	file record.File[*instructions]
	// stored is what the file holds, and nil if there is none.
	stored  *instructions
	current instructions
}

func newInstructionStore(stateDir string) *instructionStore {
	return &instructionStore{
		file: record.File[*instructions]{Path: filepath.Join(stateDir, "instructions.json"), Version: 1},
	}
}

func (s *instructionStore) load() (err error) {
	s.stored, err = s.file.Load()
	if s.stored != nil {
		s.current = *s.stored
	}
	return err
}

// update takes the instructions from the API objects. A nil object leaves its part unchanged.
func (s *instructionStore) update(node *corev1.Node, gpuNode *v1alpha1.GPUNode) {
	if node != nil {
		s.current.Config, s.current.Workload = node.Labels[schema.LabelConfig], node.Labels[schema.LabelWorkload]
	}
	if gpuNode != nil {
		s.current.Spec = gpuNode.Spec
	}
}

func (s *instructionStore) save() error {
	if reflect.DeepEqual(s.stored, &s.current) {
		return nil
	}
	saved := s.current
	if err := s.file.Save(&saved); err != nil {
		return fmt.Errorf("store the node's instructions: %w", err)
	}
	s.stored = &saved
	return nil
}

// readAPIObjects reads the cached Node and GPUNode into the agent's state. It
// returns the Node, or nil if that is not known.
func (a *agent) readAPIObjects(ctx context.Context) *corev1.Node {
	if a.cluster == nil {
		return nil
	}
	node, gpuNode := a.cluster.Node(ctx), a.cluster.GPUNode(ctx)
	a.instructions.update(node, gpuNode)
	if gpuNode != nil {
		a.inventory.published, a.events.gpuNodeUID = gpuNode.Status.GPUs, gpuNode.UID
	}
	return node
}
