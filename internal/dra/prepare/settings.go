package prepare

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/node/gpusettings"
)

// settingsPreparer gives each GPU the compute mode and time slice that its holder needs,
// and otherwise those that it had before.
type settingsPreparer struct {
	keeper   *gpusettings.Keeper
	gpuLocks *keyedMutex[string]
	// holders returns the claims that may be in use, and whether those are all.
	holders func() (claims []*Claim, complete bool)

	events record.EventRecorder
	node   *corev1.ObjectReference
}

// wanted returns the settings that claims need, by UUID. While a checkpoint is lost, any change may be needed.
func (p *settingsPreparer) wanted() (settings map[string]gpusettings.Settings, complete bool) {
	claims, complete := p.holders()
	settings = map[string]gpusettings.Settings{}
	for _, claim := range claims {
		for i := range claim.Grants {
			if grant := &claim.Grants[i]; grant.Settings != (gpusettings.Settings{}) {
				settings[grant.GPU] = grant.Settings
			}
		}
	}
	return settings, complete
}

// apply fails for a GPU that keeps an earlier claim's settings, too.
func (p *settingsPreparer) apply(ctx context.Context, c *call, claim *Claim) error {
	changed := p.keeper.Changed()
	for i := range claim.Grants {
		grant := &claim.Grants[i]
		if !grant.Admin && (grant.Settings != gpusettings.Settings{} || slices.Contains(changed, grant.GPU)) {
			if err := p.reconcile(ctx, c.Hardware, grant.GPU); err != nil {
				return fmt.Errorf("device %s: %w", grant.Device, err)
			}
		}
	}
	return nil
}

func (*settingsPreparer) edits(context.Context, *call, *Grant) (specs.ContainerEdits, error) {
	return specs.ContainerEdits{}, nil
}

// undo never fails, so that a pod can end on a broken GPU. What it cannot restore keeps
// its record, and Observe tries again.
func (p *settingsPreparer) undo(ctx context.Context, c *call, claim *Claim) error {
	for i := range claim.Grants {
		grant := &claim.Grants[i]
		if grant.Settings == (gpusettings.Settings{}) || !c.hasHardware() || !responsive(c.Inventory.Machine, grant.GPU) {
			continue
		}
		if err := p.reconcile(ctx, c.Hardware, grant.GPU); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot restore a GPU's settings")
			p.events.Eventf(p.node, corev1.EventTypeWarning, "SettingsNotRestored", "The driver will keep trying: %v", err)
		}
	}
	return nil
}

// outOfLine returns the GPUs that may not have the settings that they should.
func (p *settingsPreparer) outOfLine() sets.Set[string] {
	wanted, _ := p.wanted()
	uuids := sets.KeySet(wanted).Insert(p.keeper.Changed()...)
	for uuid, settings := range wanted {
		if p.keeper.Has(uuid, settings) {
			uuids.Delete(uuid)
		}
	}
	return uuids
}

func (p *settingsPreparer) reconcile(ctx context.Context, hardware Hardware, uuid string) error {
	if err := p.gpuLocks.lock(ctx, uuid); err != nil {
		return fmt.Errorf("wait for an earlier change of %s: %w", uuid, err)
	}
	defer p.gpuLocks.unlock(uuid)
	return p.reconcileLocked(ctx, hardware, uuid)
}

// reconcileLocked needs the GPU's lock.
func (p *settingsPreparer) reconcileLocked(ctx context.Context, hardware Hardware, uuid string) error {
	wanted, complete := p.wanted()
	if _, held := wanted[uuid]; !held && !complete {
		return nil
	}
	return p.keeper.Set(ctx, hardware, uuid, wanted[uuid])
}
