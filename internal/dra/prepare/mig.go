package prepare

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/record"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

var errPlaceTaken = errors.New("a MIG instance that the driver did not make has taken its place")

// migPreparer gives each GPU the MIG mode and the instances that its claims need.
// A method whose name ends in Locked needs the lock of the GPU that it is given.
type migPreparer struct {
	state    *migState
	gpuLocks *keyedMutex[string]
	// needed selects the markers that claims need at present.
	needed func() markerFilter

	events record.EventRecorder
	node   *corev1.ObjectReference
}

func (p *migPreparer) withGPULock(ctx context.Context, uuid string, work func() error) error {
	if err := p.gpuLocks.lock(ctx, uuid); err != nil {
		return fmt.Errorf("wait for an earlier MIG change of %s: %w", uuid, err)
	}
	defer p.gpuLocks.unlock(uuid)
	return work()
}

func (p *migPreparer) apply(ctx context.Context, c *call, claim *Claim) error {
	for i := range claim.Grants {
		grant := &claim.Grants[i]
		if grant.Admin || grant.Kind == catalog.FixedMIG {
			continue
		}
		err := p.withGPULock(ctx, grant.GPU, func() error {
			if grant.Kind == catalog.OnDemandMIG {
				return p.createInstanceLocked(ctx, c.Hardware, grant)
			}
			return p.makeWholeLocked(ctx, c, grant.GPU)
		})
		if err != nil {
			return fmt.Errorf("device %s: %w", grant.Device, err)
		}
	}
	return nil
}

func (p *migPreparer) edits(ctx context.Context, c *call, grant *Grant) (specs.ContainerEdits, error) {
	if grant.Kind == catalog.WholeGPU {
		return specs.ContainerEdits{}, nil
	}
	parent, present := findGPU(p.state.machine(), grant.GPU)
	if !present {
		return specs.ContainerEdits{}, errGPUMissing
	}
	instance, exists := grant.Instance(&parent)
	if !exists {
		return specs.ContainerEdits{}, errors.New("the MIG instance does not exist")
	}
	return c.Hardware.DeviceEdits(ctx, nvml.Device{GPU: parent, MIG: &instance})
}

// makeWholeLocked takes a GPU that has no instances out of MIG mode.
func (p *migPreparer) makeWholeLocked(ctx context.Context, c *call, uuid string) error {
	parent, _ := findGPU(p.state.machine(), uuid)
	switch {
	case !parent.MIG.Enabled:
		return nil
	case len(parent.MIG.Instances) > 0 || !c.Inventory.OnDemand:
		return errors.New("the GPU has been put into MIG mode")
	}
	return p.setModeLocked(ctx, c.Hardware, uuid, false)
}

func (p *migPreparer) createInstanceLocked(ctx context.Context, hardware Hardware, grant *Grant) error {
	// The GPU is read first, so that no marker is written for someone else's instance.
	mig, err := p.readLocked(ctx, hardware, grant.GPU)
	if err != nil {
		return err
	}
	// The reading has dropped the marker if the instance that it named is gone.
	key := grant.marker()
	marked := p.state.anyMarker(func(other marker) bool { return other == key })
	if instance, exists := grant.Instance(&gpu.GPU{MIG: mig}); exists {
		if !marked {
			return errPlaceTaken
		}
		return p.markLocked(ctx, key, instance.UUID)
	}

	if !mig.Enabled {
		if err := p.markLocked(ctx, marker{gpu: grant.GPU}, ""); err != nil {
			return err
		}
		if err := p.setModeLocked(ctx, hardware, grant.GPU, true); err != nil {
			return err
		}
	} else if !marked {
		// A reading omits a GPU instance that has no compute instance, and CreateMIG would adopt that.
		if taken, err := hardware.HasMIG(ctx, grant.GPU, grant.ProfileID, grant.placement()); taken || err != nil {
			return cmp.Or(err, errPlaceTaken)
		}
	}
	if err := p.markLocked(ctx, key, ""); err != nil {
		return err
	}
	instance, err := hardware.CreateMIG(ctx, grant.GPU, grant.ProfileID, grant.placement())
	if err != nil {
		return err
	}
	step(ctx, "Created MIG instance", "uuid", instance.UUID)
	markErr := p.markLocked(ctx, key, instance.UUID)
	_, err = p.readLocked(ctx, hardware, grant.GPU)
	return errors.Join(markErr, err)
}

// readLocked drops the markers of instances that are gone, as after a reset: a new one in that place is not ours.
func (p *migPreparer) readLocked(ctx context.Context, hardware Hardware, uuid string) (gpu.MIG, error) {
	mig, err := hardware.ReadMIG(ctx, uuid)
	if err != nil {
		return gpu.MIG{}, err
	}
	for _, key := range p.state.record(uuid, mig) {
		emptied, lookErr := isEmptied(ctx, hardware, key, mig)
		if lookErr == nil && !emptied {
			lookErr = p.state.unmark(key)
		}
		err = errors.Join(err, lookErr)
	}
	return mig, err
}

// isEmptied reports whether a marker's GPU instance is there without a compute instance, and so without
// a UUID. NVML destroys the two in separate calls, and the driver may have stopped in between.
func isEmptied(ctx context.Context, hardware Hardware, key marker, reading gpu.MIG) (bool, error) {
	isInPlace := func(instance gpu.MIGInstance) bool { return markerOf(key.gpu, &instance) == key }
	if !reading.Enabled || slices.ContainsFunc(reading.Instances, isInPlace) {
		return false, nil
	}
	return hardware.HasMIG(ctx, key.gpu, key.profileID, key.placement)
}

func (p *migPreparer) setModeLocked(ctx context.Context, hardware Hardware, uuid string, enabled bool) error {
	if err := hardware.SetMIGMode(ctx, uuid, enabled); err != nil {
		return err
	}
	step(ctx, "Changed MIG mode", "gpu", uuid, "enabled", enabled)
	_, err := p.readLocked(ctx, hardware, uuid)
	return err
}

func (p *migPreparer) markLocked(ctx context.Context, key marker, instanceUUID string) error {
	if err := p.state.mark(key, instanceUUID); err != nil {
		return err
	}
	step(ctx, "Wrote MIG marker", "marker", key.fileName())
	return nil
}
