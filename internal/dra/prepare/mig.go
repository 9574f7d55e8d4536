package prepare

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/pkg/gpu"
)

var errPlaceTaken = errors.New("a MIG instance that the driver did not make has taken its place")

func (g *Grant) marker() marker { return marker{g.GPU, g.ProfileID, g.placement()} }

// refreshAll reads every GPU's MIG state again.
func (l *Ledger) refreshAll(ctx context.Context) error {
	now, err := l.conditions.Hardware.Discover(ctx)
	if err != nil {
		return err
	}
	l.machine = withGPUs(l.machine, func(g *gpu.GPU) {
		if current, ok := now.Find(g.UUID); ok && !current.Lost && !current.Stale {
			g.MIG, g.Lost, g.Stale = current.MIG, false, false
		} else {
			g.Lost = true
		}
	})
	return nil
}

// refresh reads one GPU's MIG state again.
func (l *Ledger) refresh(ctx context.Context, uuid string) error {
	mig, err := l.conditions.Hardware.ReadMIG(ctx, uuid)
	if err != nil {
		return err
	}
	l.machine = withGPUs(l.machine, func(g *gpu.GPU) {
		if g.UUID == uuid {
			g.MIG, g.Lost, g.Stale = mig, false, false
		}
	})
	return nil
}

// withGPUs changes the GPUs of a copy, since snapshots share the machine.
func withGPUs(machine *gpu.Machine, change func(*gpu.GPU)) *gpu.Machine {
	changed := *machine
	changed.GPUs = slices.Clone(machine.GPUs)
	for i := range changed.GPUs {
		change(&changed.GPUs[i])
	}
	return &changed
}

// reachable returns a GPU that answers.
func (l *Ledger) reachable(uuid string) (*gpu.GPU, bool) {
	if l.machine == nil {
		return nil, false
	}
	g, ok := l.machine.Find(uuid)
	return &g, ok && !g.Lost && !g.Stale
}

// configure brings a GPU into the state that a grant needs.
func (l *Ledger) configure(ctx context.Context, grant *Grant) error {
	if grant.Kind == catalog.OnDemandMIG {
		return l.makeInstance(ctx, grant)
	}
	parent, _ := l.machine.Find(grant.GPU)
	if grant.Kind == catalog.FixedMIG || !parent.MIG.Enabled {
		return nil
	}
	if len(parent.MIG.Instances) > 0 || !l.conditions.Inventory.OnDemand {
		return errors.New("the GPU has been put into MIG mode")
	}
	return l.setMode(ctx, grant.GPU, false)
}

func (l *Ledger) setMode(ctx context.Context, uuid string, enabled bool) error {
	if err := l.conditions.Hardware.SetMIGMode(ctx, uuid, enabled); err != nil {
		return err
	}
	step(ctx, "Changed MIG mode", "gpu", uuid, "enabled", enabled)
	return l.refresh(ctx, uuid)
}

func (l *Ledger) mark(ctx context.Context, key marker, uuid string) error {
	if err := l.markers.write(key, uuid); err != nil {
		return err
	}
	step(ctx, "Wrote MIG marker", "marker", key.fileName())
	return nil
}

func (l *Ledger) makeInstance(ctx context.Context, grant *Grant) error {
	// A marker must never come to stand for an instance that was already there.
	if err := l.refresh(ctx, grant.GPU); err != nil {
		return err
	}
	parent, ok := l.reachable(grant.GPU)
	if !ok {
		return errors.New("the GPU does not answer")
	}
	if instance, exists := grant.Instance(parent); exists {
		if !l.markers.owns(grant.GPU, &instance) {
			return errPlaceTaken
		}
		return l.mark(ctx, grant.marker(), instance.UUID)
	}

	if !parent.MIG.Enabled {
		if err := l.mark(ctx, marker{gpu: grant.GPU}, ""); err != nil {
			return err
		}
		if err := l.setMode(ctx, grant.GPU, true); err != nil {
			return err
		}
	} else if _, begun := l.markers.uuids[grant.marker()]; !begun {
		// Someone's GPU instance with no compute instance is not listed, and CreateMIG would adopt it.
		if taken, err := l.conditions.Hardware.HasMIG(ctx, grant.GPU, grant.ProfileID, grant.placement()); taken || err != nil {
			return cmp.Or(err, errPlaceTaken)
		}
	}
	if err := l.mark(ctx, grant.marker(), ""); err != nil {
		return err
	}
	instance, err := l.conditions.Hardware.CreateMIG(ctx, grant.GPU, grant.ProfileID, grant.placement())
	if err != nil {
		return err
	}
	step(ctx, "Created MIG instance", "uuid", instance.UUID)
	return errors.Join(l.mark(ctx, grant.marker(), instance.UUID), l.refresh(ctx, grant.GPU))
}
