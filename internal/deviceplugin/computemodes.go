package deviceplugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/node/gpusettings"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// changeWait is how long a Sync waits for the changes that it starts. A slow GPU's goes on in the background.
const changeWait = 500 * time.Millisecond

// exclusive keeps a process that cannot reach the MPS server from running beside it, without limits.
var exclusive = gpusettings.Settings{ComputeMode: nvml.ComputeExclusiveProcess}

var errChangePending = errors.New("the GPU has not answered yet")

// computeModes keeps a GPU in exclusive mode while it has MPS clients, and restores it after the last.
type computeModes struct {
	env node.Environment

	// hardware, cancel and changes belong to the caller of sync and stop. hardware is nil while nothing may be changed.
	hardware *nvml.Client
	bootID   string
	cancel   map[string]context.CancelFunc
	changes  sync.WaitGroup

	mutex  sync.Mutex
	keeper *gpusettings.Keeper
	// demands counts, by UUID, the containers that wait to start.
	demands map[string]int
	// changing has the GPUs that are being changed, and failed the error of each one's last change.
	changing sets.Set[string]
	failed   map[string]error
}

func newComputeModes(env node.Environment) *computeModes {
	return &computeModes{
		env: env, cancel: map[string]context.CancelFunc{},
		demands: map[string]int{}, changing: sets.New[string](), failed: map[string]error{},
	}
}

// sync returns why each GPU that should have its own settings back does not. It leaves out lost GPUs.
func (c *computeModes) sync(ctx context.Context, state *node.State, withClients sets.Set[string]) map[string]error {
	if state.Hardware == nil || state.Machine == nil {
		c.stop()
		return nil
	}
	keeper := c.keeperFor(state.Hardware)
	var started []<-chan struct{}
	restoring := sets.New(keeper.Changed()...)
	for i := range state.Machine.GPUs {
		g := &state.Machine.GPUs[i]
		switch {
		case g.Lost:
		case withClients.Has(g.UUID) || c.isDemanded(g.UUID):
			if !keeper.Has(g.UUID, exclusive) {
				started = append(started, c.change(ctx, g.UUID, exclusive))
			}
		case restoring.Has(g.UUID):
			started = append(started, c.change(ctx, g.UUID, gpusettings.Settings{}))
		}
	}
	if len(started) == 0 {
		return nil
	}
	timeout, cancel := context.WithTimeout(ctx, changeWait)
	defer cancel()
	for _, done := range started {
		select {
		case <-done:
		case <-timeout.Done():
		}
	}
	unrestored := map[string]error{}
	for _, uuid := range keeper.Changed() {
		if g, present := state.Machine.Find(uuid); present && !g.Lost && !withClients.Has(uuid) {
			unrestored[uuid] = fmt.Errorf("it still has an earlier holder's settings: %w", c.failure(uuid))
		}
	}
	return unrestored
}

// keeperFor starts afresh after another process, or a reboot, may have changed the GPUs.
func (c *computeModes) keeperFor(hardware *nvml.Client) *gpusettings.Keeper {
	// With no boot ID, a record is never taken for an earlier boot's.
	bootID, _ := hardware.BootID()
	if bootID = cmp.Or(bootID, "unknown"); hardware != c.hardware || bootID != c.bootID {
		c.stop()
		c.hardware, c.bootID = hardware, bootID
		c.mutex.Lock()
		defer c.mutex.Unlock()
		c.keeper = gpusettings.NewKeeper(c.env.StateDir, bootID)
	}
	return c.keeper
}

// change starts a change unless one is under way. The channel is closed when there is nothing new to wait for.
func (c *computeModes) change(ctx context.Context, uuid string, want gpusettings.Settings) <-chan struct{} {
	done := make(chan struct{})
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.changing.Has(uuid) {
		close(done)
		return done
	}
	c.changing.Insert(uuid)
	ctx, cancel := context.WithCancel(ctx)
	c.cancel[uuid] = cancel
	keeper, hardware := c.keeper, c.hardware
	c.changes.Go(func() {
		defer close(done)
		defer cancel()
		err := keeper.Set(ctx, hardware, uuid, want)
		c.mutex.Lock()
		defer c.mutex.Unlock()
		c.failed[uuid] = err
		c.changing.Delete(uuid)
	})
	return done
}

// stop ends the changes that are under way. Their records let the next sync, or the next process, finish them.
func (c *computeModes) stop() {
	for _, cancel := range c.cancel {
		cancel()
	}
	c.changes.Wait()
	c.hardware = nil
}

// demand has GPUs made exclusive even if their holder is not known yet, until the returned function is called.
func (c *computeModes) demand(uuids []string) (end func()) {
	add := func(n int) {
		c.mutex.Lock()
		defer c.mutex.Unlock()
		for _, uuid := range uuids {
			c.demands[uuid] += n
		}
	}
	add(1)
	c.env.Wake()
	return func() { add(-1) }
}

func (c *computeModes) isDemanded(uuid string) bool {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return c.demands[uuid] > 0
}

func (c *computeModes) failure(uuid string) error {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	return cmp.Or(c.failed[uuid], errChangePending)
}

func (c *computeModes) checkExclusive(uuids []string) error {
	c.mutex.Lock()
	keeper := c.keeper
	c.mutex.Unlock()
	for _, uuid := range uuids {
		if keeper == nil || !keeper.Has(uuid, exclusive) {
			return fmt.Errorf("its GPU is not in exclusive mode: %w", c.failure(uuid))
		}
	}
	return nil
}
