// Package owner keeps the record of which agent hands out a node's GPUs. The
// record is a locked file on the host, so it stands when the API server is away
// and when an agent crashes.
package owner

import (
	"cmp"
	"errors"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/record"
)

// abandonedAfter is how long an agent must have no process before the other stops waiting
// for it. That outlasts a restart, so the agent has been uninstalled.
const abandonedAfter = 2 * time.Minute

// Record says which agent owns the node. It is a stored format.
type Record struct {
	// Owner is empty between two owners.
	Owner v1alpha1.Mode `json:"owner,omitempty"`
	// Next is the agent that the node should go to, if that is not the owner.
	Next v1alpha1.Mode `json:"next,omitempty"`
}

// Other returns the other agent.
func Other(mode v1alpha1.Mode) v1alpha1.Mode {
	if mode == v1alpha1.ModeDRA {
		return v1alpha1.ModeDevicePlugin
	}
	return v1alpha1.ModeDRA
}

// Facts is what an agent knows when it looks at the record.
type Facts struct {
	// Asked is the mode of the node's label or, if it has none, the agreed default. It is empty when unknown.
	Asked v1alpha1.Mode
	// Default is this agent's own default mode. It decides only for a node that never had an owner.
	Default v1alpha1.Mode
	// OwnModeInUse is set if pods are known to hold GPUs through this agent's API.
	OwnModeInUse bool
	// OtherModeIdle is set if no pod can be holding one through the other's.
	OtherModeIdle bool
	Now           time.Time
}

// Wanted returns the agent that should have the node.
func (f Facts) Wanted(r Record) v1alpha1.Mode {
	return cmp.Or(f.Asked, r.Next, r.Owner, f.Default)
}

// Candidate is one agent's handle on the record.
type Candidate struct {
	mode     v1alpha1.Mode
	dir      string
	file     record.File[Record]
	defaults record.File[defaults]
	running  *flock.Flock
	// absentSince is when the other agent was first seen to have no process, and zero while it has one.
	absentSince time.Time
}

// New returns a candidate. The other agent sees this one as running until it is closed.
func New(stateDir string, mode v1alpha1.Mode) (*Candidate, error) {
	c := &Candidate{
		mode: mode, dir: stateDir, file: record.File[Record]{Path: filepath.Join(stateDir, "owner.json"), Version: 1},
		defaults: record.File[defaults]{Path: filepath.Join(stateDir, "default-mode.json"), Version: 1},
	}
	c.running = c.runningLock(mode)
	// The lock is shared, as a rolling update runs two instances.
	return c, c.running.RLock()
}

// Close marks this process as no longer running. It leaves the record as it is.
func (c *Candidate) Close() error {
	return c.running.Close()
}

// Acquire takes the node if this agent should own it and no GPU can be handed
// out twice. It returns the record that now holds, even with an error.
func (c *Candidate) Acquire(facts Facts) (Record, error) {
	return c.update(func(r Record) Record {
		wanted := facts.Wanted(r)
		mine := Record{Owner: c.mode}
		if wanted != c.mode {
			mine.Next = wanted
		}
		otherUninstalled := c.otherUninstalled(facts.Now)
		switch {
		case r.Owner == c.mode:
			return mine
		case wanted == c.mode && facts.OtherModeIdle && (r.Owner == "" || otherUninstalled):
			return mine
		case wanted != c.mode && facts.OwnModeInUse && r.Owner == "":
			// The record was lost, or NVIDIA's agent served before. Own the node until this mode's pods have ended.
			return mine
		}
		return r
	})
}

// Keeps reports whether this agent owns the node, and no other is next. It is true if the record cannot be read.
func (c *Candidate) Keeps() bool {
	r, err := c.update(func(r Record) Record { return r })
	return err != nil || r == Record{Owner: c.mode}
}

// Release gives up a node that should go to the other agent.
func (c *Candidate) Release(next v1alpha1.Mode) error {
	_, err := c.update(func(r Record) Record {
		if r.Owner == c.mode {
			return Record{Next: next}
		}
		return r
	})
	return err
}

func (c *Candidate) update(change func(Record) Record) (Record, error) {
	lock, err := c.lock()
	if err != nil {
		return Record{}, err
	}
	defer lock.Close()

	old, loadErr := c.file.Load()
	if loadErr != nil && !errors.Is(loadErr, record.ErrDamaged) {
		return Record{}, loadErr
	}
	changed := change(old)
	if changed == old {
		return old, loadErr
	}
	err = c.file.Save(changed)
	if err != nil && changed.Owner != old.Owner {
		return old, err
	}
	// If only Next could not be stored, the change still holds, so that the owner stops offering GPUs.
	return changed, errors.Join(loadErr, err)
}

// lock keeps the other agent from the records until it is closed.
func (c *Candidate) lock() (*flock.Flock, error) {
	lock := flock.New(filepath.Join(c.dir, "owner.lock"))
	return lock, lock.Lock()
}

// otherUninstalled reports whether the other agent has had no process for abandonedAfter.
func (c *Candidate) otherUninstalled(now time.Time) bool {
	lock := c.runningLock(Other(c.mode))
	defer lock.Close()
	if gone, _ := lock.TryLock(); !gone {
		c.absentSince = time.Time{}
		return false
	}
	if c.absentSince.IsZero() {
		c.absentSince = now
	}
	return now.Sub(c.absentSince) >= abandonedAfter
}

func (c *Candidate) runningLock(mode v1alpha1.Mode) *flock.Flock {
	return flock.New(filepath.Join(c.dir, string(mode)+".running"))
}
