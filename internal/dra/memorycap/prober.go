package memorycap

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/pkg/gpu"
)

const (
	probeTimeout = 10 * time.Second
	// killTimeout is how long a probe that has timed out may take to end.
	killTimeout = 2 * time.Second
	// retryInterval is the pause before a GPU that has refused the cap, or has not answered, is tried again.
	retryInterval = time.Minute
)

var errNotTried = errors.New("the NVIDIA driver has not yet answered whether it can cap the GPU's memory")

// Caps says on which GPUs shares are capped. It is read-only, and nil caps none.
type Caps struct {
	Hook

	// refusals has an entry for each GPU that has answered, which is empty if it took the cap.
	// It is nil if the driver has no such call.
	refusals map[string]string
}

// Works reports whether a GPU takes the cap. It fails while that is not known.
func (c *Caps) Works(uuid string) (bool, error) {
	if c == nil || c.refusals == nil {
		return false, nil
	}
	refusal, answered := c.refusals[uuid]
	if !answered {
		return false, errNotTried
	}
	return refusal == "", nil
}

// Refusal says why a driver that has the call does not cap some GPU, or is empty.
func (c *Caps) Refusal() string {
	if c == nil {
		return ""
	}
	return cmp.Or(slices.Sorted(maps.Values(c.refusals))...)
}

// Node is what a Prober needs of its node.
type Node struct {
	Hook    Hook
	Machine *gpu.Machine
	// HasCall is whether the NVIDIA driver has the call that sets a cap.
	HasCall bool
	// Command prepares a program to be run as the container runtime would run it.
	Command func(ctx context.Context, path string, args ...string) (*exec.Cmd, error)
}

// Prober finds out whether caps work by running the hook's program on the node. That tries all that
// a container's start will need: the node's C library, its cgroups, the driver and the GPU.
type Prober struct {
	Clock clock.PassiveClock
	// Install copies this program to a path.
	Install func(path string) error

	caps      *Caps
	driver    gpu.Driver
	installed bool
	// triedAt is when each GPU was last probed.
	triedAt map[string]time.Time
	// running is set until the last probe has ended.
	running atomic.Bool
}

// Refresh returns the caps of the node. It is cheap unless a GPU is due to be tried.
func (p *Prober) Refresh(ctx context.Context, node Node) *Caps {
	if !node.HasCall {
		p.caps = nil
		return &Caps{Hook: node.Hook}
	}
	if p.caps == nil || p.caps.Hook != node.Hook || p.driver != node.Machine.Driver {
		p.caps, p.driver = &Caps{Hook: node.Hook, refusals: map[string]string{}}, node.Machine.Driver
		p.triedAt = map[string]time.Time{}
	}
	installErr := p.install(node.Hook.Program)
	due := p.dueGPUs(node.Machine)
	if len(due) == 0 || p.running.Load() {
		return p.caps
	}
	refusals := maps.Clone(p.caps.refusals)
	err := installErr
	if err == nil {
		err = p.probe(ctx, node, due, refusals)
	}
	for _, uuid := range due {
		p.triedAt[uuid] = p.Clock.Now()
		// Slow is no refusal: a GPU whose answer is missing only for that stays unknown.
		if _, answered := refusals[uuid]; !answered && err != nil && !errors.Is(err, context.DeadlineExceeded) {
			refusals[uuid] = err.Error()
		}
	}
	p.caps = &Caps{Hook: node.Hook, refusals: refusals}
	return p.caps
}

// install copies the program once, since the image may be new, and again if the file disappears.
func (p *Prober) install(path string) error {
	if _, err := os.Stat(path); p.installed && err == nil {
		return nil
	}
	err := p.Install(path)
	p.installed = err == nil
	return err
}

func (p *Prober) dueGPUs(machine *gpu.Machine) (uuids []string) {
	for i := range machine.GPUs {
		g := &machine.GPUs[i]
		works, _ := p.caps.Works(g.UUID)
		if !works && g.UUID != "" && !g.Lost && !g.Stale && p.Clock.Since(p.triedAt[g.UUID]) >= retryInterval {
			uuids = append(uuids, g.UUID)
		}
	}
	return uuids
}

// probe adds the answers of GPUs to refusals.
func (p *Prober) probe(ctx context.Context, node Node, uuids []string, refusals map[string]string) error {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	cmd, err := node.Command(ctx, node.Hook.Program, node.Hook.args(commandProbe, uuids...)[1:]...)
	if err != nil {
		return err
	}
	output, err := p.output(ctx, cmd)
	for line := range bytes.Lines(output) {
		var a answer
		if json.Unmarshal(line, &a) == nil {
			refusals[a.GPU] = a.Refusal
		}
	}
	if exit, failed := errors.AsType[*exec.ExitError](err); failed && len(exit.Stderr) > 0 {
		line, _, _ := bytes.Cut(bytes.TrimSpace(exit.Stderr), []byte("\n"))
		err = fmt.Errorf("%.300s", bytes.TrimPrefix(line, []byte("Error: ")))
	}
	return cmp.Or(ctx.Err(), err)
}

// output gives up on a command that outlasts its context, since a process that is stuck in the driver cannot be killed.
func (p *Prober) output(ctx context.Context, cmd *exec.Cmd) ([]byte, error) {
	var (
		output []byte
		err    error
	)
	ended := make(chan struct{})
	p.running.Store(true)
	go func() {
		defer close(ended)
		defer p.running.Store(false)
		output, err = cmd.Output()
	}()
	select {
	case <-ended:
	case <-ctx.Done():
	}
	select {
	case <-ended:
		return output, err
	case <-time.After(killTimeout):
		return nil, ctx.Err()
	}
}
