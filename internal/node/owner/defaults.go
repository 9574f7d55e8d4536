package owner

import (
	"errors"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/record"
)

// defaults holds the default mode that each agent last ran with. It is a stored format.
//
// The two DaemonSets reach a node at different times. If each agent went by its own default,
// one would give the node up long before the other would take it.
type defaults struct {
	DevicePlugin v1alpha1.Mode `json:"devicePlugin,omitempty"`
	DRADriver    v1alpha1.Mode `json:"draDriver,omitempty"`
	// Agreed is the last default that all installed agents had.
	Agreed v1alpha1.Mode `json:"agreed,omitempty"`
}

// AgreeOnDefault records this agent's default mode, and returns the one that holds on the
// node. That changes only once both agents have the new one, or the other has been
// uninstalled. It is empty if they have never agreed, or if the record cannot be used.
func (c *Candidate) AgreeOnDefault(own v1alpha1.Mode, now time.Time) (v1alpha1.Mode, error) {
	lock, err := c.lock()
	if err != nil {
		return "", err
	}
	defer lock.Close()

	old, loadErr := c.defaults.Load()
	if loadErr != nil && !errors.Is(loadErr, record.ErrDamaged) {
		return "", loadErr
	}
	changed := old
	if c.mode == v1alpha1.ModeDRA {
		changed.DRADriver = own
	} else {
		changed.DevicePlugin = own
	}
	otherUninstalled := c.otherUninstalled(now)
	if changed.DevicePlugin == changed.DRADriver || otherUninstalled {
		changed.Agreed = own
	}
	if changed != old {
		if err := c.defaults.Save(changed); err != nil {
			return old.Agreed, err
		}
	}
	return changed.Agreed, loadErr
}
