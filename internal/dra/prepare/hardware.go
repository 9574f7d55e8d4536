package prepare

import (
	"context"
	"errors"
	"sync"
	"time"

	"k8s.io/utils/clock"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/node/gpusettings"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// Hardware is the part of [nvml.Client] that a Ledger uses. Values must be comparable.
type Hardware interface {
	gpusettings.Hardware

	ReadMIG(ctx context.Context, uuid string) (gpu.MIG, error)
	SetMIGMode(ctx context.Context, uuid string, enabled bool) error
	HasMIG(ctx context.Context, uuid string, profileID int, at gpu.Placement) (bool, error)
	CreateMIG(ctx context.Context, uuid string, profileID int, at gpu.Placement) (gpu.MIGInstance, error)
	DestroyMIG(ctx context.Context, uuid string, profileID int, at gpu.Placement) error
	CommonEdits(ctx context.Context) (specs.ContainerEdits, error)
	DeviceEdits(ctx context.Context, device nvml.Device) (specs.ContainerEdits, error)
	CheckEdits(edits specs.ContainerEdits) error
}

// drainTimeout is how long calls may go on using Hardware that is being taken away.
// It lets a working GPU finish, and bounds how long a hung one delays the agent.
const drainTimeout = 5 * time.Second

var (
	errClosed     = errors.New("the driver is stopping")
	errNoHardware = errors.New("the NVIDIA driver is not available; see the node's GPUNode")
)

// callGroup tracks the calls that use one Hardware, which the agent may close
// only when they have ended.
type callGroup struct {
	running sync.WaitGroup
	// canceled is done once the calls must end.
	canceled context.Context
	cancel   context.CancelFunc
}

func newCallGroup() *callGroup {
	canceled, cancel := context.WithCancel(context.Background())
	return &callGroup{canceled: canceled, cancel: cancel}
}

// bind returns a context that also ends when the group's calls are canceled.
func (g *callGroup) bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(g.canceled, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// drain waits for the calls to end, and cancels them after drainTimeout.
func (g *callGroup) drain(clock clock.Clock) {
	ended := make(chan struct{})
	go func() {
		g.running.Wait()
		close(ended)
	}()
	timeout := clock.NewTimer(drainTimeout)
	defer timeout.Stop()
	select {
	case <-ended:
	case <-timeout.C():
	}
	g.cancel()
	<-ended
}

// A call is one operation of a Ledger, with the conditions under which it began.
// Their Hardware stays open until the call ends.
type call struct {
	Conditions

	group *callGroup
}

// beginCall returns the context for a new call, and a function that ends the call.
func (l *Ledger) beginCall(ctx context.Context) (context.Context, *call, func(), error) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	if l.closed {
		return nil, nil, nil, errClosed
	}
	c := &call{Conditions: l.conditions, group: l.calls}
	c.group.running.Add(1)
	ctx, cancel := c.group.bind(ctx)
	return ctx, c, func() {
		cancel()
		c.group.running.Done()
	}, nil
}
