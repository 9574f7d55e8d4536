package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/soak/check"
)

// maxUnhealthy limits how many GPUs are broken at once, so that every job still fits on some node.
const maxUnhealthy = 2

// xid is the defect that only a reset or a reboot repairs.
const xid = "xids: [79]"

// wornOut is the defect that running pods survive.
const wornOut = "sramThresholdExceeded: true"

// defects are entries of the machine file.
var defects = []string{xid, xid, "lost: true", "uncorrectableECC: 1, xids: [95]", wornOut, "recovery: reset"}

type unhealthyGPU struct {
	node   *node
	index  int
	defect string
}

func (g unhealthyGPU) String() string {
	return fmt.Sprintf("GPU %d of %s (%s)", g.index, g.node.Name, g.defect)
}

func (g unhealthyGPU) status(ctx context.Context) (*v1alpha1.GPUStatus, error) {
	gpuNode, err := g.node.GPUNode(ctx)
	if err != nil {
		return nil, err
	}
	if g.index >= len(gpuNode.Status.GPUs) {
		return nil, errors.New("the GPUNode does not list it")
	}
	return &gpuNode.Status.GPUs[g.index], nil
}

// breakGPU makes a GPU unhealthy. It stays so through the faults that follow, until its turn to be repaired.
func (s *soak) breakGPU(random *rand.Rand) {
	if len(s.unhealthy) == maxUnhealthy {
		s.repairAndWait(s.unhealthy[0])
	}
	g := unhealthyGPU{pick(random, s.nodes), random.IntN(wholeGPUs + 1), pick(random, defects)}
	i := slices.IndexFunc(s.unhealthy, func(other unhealthyGPU) bool {
		return other.node == g.node && other.index == g.index
	})
	if i >= 0 {
		s.repairAndWait(s.unhealthy[i])
	}
	s.setDefect(g)
}

func (s *soak) setDefect(g unhealthyGPU) {
	s.logf("  breaking %s", g)
	// Wait first for an earlier fault to leave the GPUNode, so that it is not mistaken for this one.
	s.waitHealthy(g)
	s.unhealthy = append(s.unhealthy, g)
	resource := string(schema.ResourceGPU)
	if g.index == wholeGPUs {
		resource = schema.ResourceMIGPrefix
	}
	defer s.checker.BreakingGPU(g.node.Name, resource)()
	if g.defect != wornOut {
		s.checker.Dying(g.node.Name, g.index)
	}
	s.writeMachine(g.node)
	s.waitFor(g.String()+" to be known as unhealthy", func(ctx context.Context) error {
		status, err := g.status(ctx)
		if err == nil && status.Fault == nil {
			return check.NotSick.Violated("the GPUNode shows no fault")
		}
		return err
	})
	s.checker.KnownUnhealthy(g.node.Name, g.index)
}

// repairAndWait repairs a GPU and waits until it is healthy. If the GPU is dead, it first waits
// until gpupack has evicted its pods.
func (s *soak) repairAndWait(g unhealthyGPU) {
	s.logf("  repairing %s", g)
	if g.defect != wornOut {
		s.waitFor(g.String()+" to be drained", func(ctx context.Context) error {
			holders, err := g.holders(ctx)
			if len(holders) > 0 {
				return fmt.Errorf("%v have it", holders)
			}
			return err
		})
	}
	s.repair(g)
	s.waitHealthy(g)
}

// holders names the pods that have the GPU, or are about to start with it.
func (g unhealthyGPU) holders(ctx context.Context) ([]string, error) {
	status, statusErr := g.status(ctx)
	snapshot, err := g.node.snapshot(ctx)
	if err := errors.Join(statusErr, err); err != nil {
		return nil, err
	}
	var pods []string
	for _, device := range schema.Devices(status) {
		for _, holder := range device.Holders {
			pods = append(pods, holder.Name)
		}
	}
	for _, c := range snapshot.Containers {
		if slices.Contains(c.GPUs, g.index) {
			pods = append(pods, c.Pod)
		}
	}
	return pods, nil
}

func (s *soak) repair(g unhealthyGPU) {
	s.checker.Repairing(g.node.Name, g.index)
	s.unhealthy = slices.DeleteFunc(s.unhealthy, func(other unhealthyGPU) bool { return other == g })
	s.writeMachine(g.node)
}

// waitHealthy waits until a GPU has no fault. It clears the fault only if that is Recurring; any other
// must go away by itself.
func (s *soak) waitHealthy(g unhealthyGPU) {
	patch := fmt.Appendf(nil, `{"spec": {"gpus": [{"uuid": %q, "clear": %q}]}}`, g.node.gpus[g.index].UUID, now())
	s.waitFor(g.String()+" to be healthy", func(ctx context.Context) error {
		status, err := g.status(ctx)
		if err != nil || status.Fault == nil {
			return err
		}
		if status.Fault.Reason == v1alpha1.FaultRecurring {
			gpuNode := &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: g.node.Name}}
			err = s.Client.Patch(ctx, gpuNode, client.RawPatch(types.MergePatchType, patch))
		}
		return errors.Join(err, check.FitsRuns.Violated("it is withdrawn: %s", status.Fault.Message))
	})
}

func (s *soak) writeMachine(n *node) {
	// The machine file ends with the entry of its last GPU.
	var last, others string
	for _, g := range s.unhealthy {
		switch {
		case g.node != n:
		case g.index == wholeGPUs:
			last = "  " + strings.ReplaceAll(g.defect, ", ", "\n  ") + "\n"
		default:
			others += fmt.Sprintf("- {index: %d, %s}\n", g.index, g.defect)
		}
	}
	s.Must(n.SetMachine(machine + last + others))
}
