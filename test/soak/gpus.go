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

// mostSick leaves every job a node on which it fits.
const mostSick = 2

// xid is the ailment that only a reset or a reboot mends.
const xid = "xids: [79]"

// wornOut is the ailment that running pods survive.
const wornOut = "sramThresholdExceeded: true"

// ailments are entries of the machine file.
var ailments = []string{xid, xid, "lost: true", "uncorrectableECC: 1, xids: [95]", wornOut, "recovery: reset"}

type sickGPU struct {
	node    *node
	index   int
	ailment string
}

func (g sickGPU) String() string {
	return fmt.Sprintf("GPU %d of %s (%s)", g.index, g.node.Name, g.ailment)
}

func (g sickGPU) status(ctx context.Context) (*v1alpha1.GPUStatus, error) {
	gpuNode, err := g.node.GPUNode(ctx)
	if err != nil {
		return nil, err
	}
	if g.index >= len(gpuNode.Status.GPUs) {
		return nil, errors.New("the GPUNode does not list it")
	}
	return &gpuNode.Status.GPUs[g.index], nil
}

// breakGPU leaves a GPU sick through the faults that follow, until its turn to
// be mended.
func (s *soak) breakGPU(random *rand.Rand) {
	if len(s.sick) == mostSick {
		s.mend(s.sick[0])
	}
	g := sickGPU{pick(random, s.nodes), random.IntN(wholeGPUs + 1), pick(random, ailments)}
	if i := slices.IndexFunc(s.sick, func(other sickGPU) bool { return other.node == g.node && other.index == g.index }); i >= 0 {
		s.mend(s.sick[i])
	}
	s.sicken(g)
}

func (s *soak) sicken(g sickGPU) {
	s.logf("  breaking %s", g)
	// What an earlier fault left in the GPUNode must not pass for knowledge of this one.
	s.awaitHealthy(g)
	s.sick = append(s.sick, g)
	resource := string(schema.ResourceGPU)
	if g.index == wholeGPUs {
		resource = schema.ResourceMIGPrefix
	}
	defer s.checker.BreakingGPU(g.node.Name, resource)()
	if g.ailment != wornOut {
		s.checker.Dying(g.node.Name, g.index)
	}
	s.writeMachine(g.node)
	s.await(g.String()+" to be known as sick", func(ctx context.Context) error {
		status, err := g.status(ctx)
		if err == nil && status.Fault == nil {
			return check.NotSick.Violated("the GPUNode shows no fault")
		}
		return err
	})
	s.checker.KnownSick(g.node.Name, g.index)
}

// mend waits until gpupack has evicted the pods of a dead GPU.
func (s *soak) mend(g sickGPU) {
	s.logf("  mending %s", g)
	if g.ailment != wornOut {
		s.await(g.String()+" to be drained", func(ctx context.Context) error {
			holders, err := g.holders(ctx)
			if len(holders) > 0 {
				return fmt.Errorf("%v have it", holders)
			}
			return err
		})
	}
	s.repair(g)
	s.awaitHealthy(g)
}

// holders names the pods that have the GPU, or are about to start with it.
func (g sickGPU) holders(ctx context.Context) ([]string, error) {
	status, statusErr := g.status(ctx)
	look, err := g.node.look(ctx)
	if err := errors.Join(statusErr, err); err != nil {
		return nil, err
	}
	var pods []string
	for _, device := range schema.Devices(status) {
		for _, holder := range device.Holders {
			pods = append(pods, holder.Name)
		}
	}
	for _, c := range look.Containers {
		if slices.Contains(c.GPUs, g.index) {
			pods = append(pods, c.Pod)
		}
	}
	return pods, nil
}

func (s *soak) repair(g sickGPU) {
	s.checker.Mending(g.node.Name, g.index)
	s.sick = slices.DeleteFunc(s.sick, func(other sickGPU) bool { return other == g })
	s.writeMachine(g.node)
}

// awaitHealthy clears only a GPU that has been sick too often. Any other must
// come back by itself.
func (s *soak) awaitHealthy(g sickGPU) {
	patch := fmt.Appendf(nil, `{"spec": {"gpus": [{"uuid": %q, "clear": %q}]}}`, g.node.gpus[g.index].UUID, now())
	s.await(g.String()+" to be healthy", func(ctx context.Context) error {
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
	for _, g := range s.sick {
		switch {
		case g.node != n:
		case g.index == wholeGPUs:
			last = "  " + strings.ReplaceAll(g.ailment, ", ", "\n  ") + "\n"
		default:
			others += fmt.Sprintf("- {index: %d, %s}\n", g.index, g.ailment)
		}
	}
	s.Must(n.SetMachine(machine + last + others))
}
