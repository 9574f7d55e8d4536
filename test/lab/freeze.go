package lab

import (
	"context"
	"errors"

	"github.com/gpupack/gpupack/test/lab/internal/machine"
)

// Freeze stops every process of the container until thaw is called or its node is
// powered off. The runtime and the kubelet still take it for running. Calling thaw
// again, or after the container has ended, does nothing.
//
// On cgroup v1 a frozen container outlives SIGKILL, as one that is stuck in the
// driver does, and ends when it is thawed. On cgroup v2 SIGKILL ends it at once.
// [Container.OutlivesKillWhenFrozen] tells which.
func (c *Container) Freeze(ctx context.Context) (thaw func() error, err error) {
	freezer, err := machine.FreezerOf(c.Proc)
	if err != nil {
		return nil, err
	}
	if err := Poll(ctx, c.Pod+" to freeze", func(context.Context) error { return freezer.Freeze() }); err != nil {
		return nil, errors.Join(err, freezer.Thaw())
	}
	return freezer.Thaw, nil
}

// OutlivesKillWhenFrozen is true on cgroup v1. A test that relies on it must be
// skipped elsewhere. The container must be running.
func (c *Container) OutlivesKillWhenFrozen() (bool, error) {
	freezer, err := machine.FreezerOf(c.Proc)
	return freezer.DefersKill(), err
}
