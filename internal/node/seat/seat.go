// Package seat lets two processes of one agent take turns, as they must while a
// rolling update runs both on a node. Only the one that has the seat writes the
// node's records and its GPUNode.
//
// All of it is file locks, so a process that dies leaves nothing behind.
package seat

import (
	"errors"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// Seat is one process's view of its agent's seat. It is not safe for concurrent use.
type Seat struct {
	// held is locked by the process that has the seat, asked by one that wants it,
	// and spare by those that have left it and could take it back.
	held, asked, spare *flock.Flock
}

// New returns a view in which the process does not have the seat.
func New(stateDir string, mode v1alpha1.Mode) *Seat {
	lock := func(name string) *flock.Flock { return flock.New(filepath.Join(stateDir, string(mode)+"."+name)) }
	return &Seat{held: lock("seat"), asked: lock("asked"), spare: lock("spare")}
}

// Held reports whether this process has the seat.
func (s *Seat) Held() bool { return s.held.Locked() }

// IsSpare reports whether this process left the seat by [Seat.LeaveAsSpare].
func (s *Seat) IsSpare() bool { return s.spare.RLocked() }

// Take takes the seat if it is free.
func (s *Seat) Take() (bool, error) {
	if taken, err := s.held.TryLock(); !taken {
		return false, err
	}
	return true, errors.Join(s.asked.Unlock(), s.spare.Unlock())
}

// Ask tells the holder to leave. It is to be repeated until Take succeeds.
func (s *Seat) Ask() error {
	_, err := s.asked.TryLock()
	return err
}

// Asked reports whether a process is waiting for the seat.
func (s *Seat) Asked() bool {
	probe := flock.New(s.asked.Path())
	defer probe.Close()
	free, err := probe.TryRLock()
	return !free && err == nil
}

// HasSpare reports whether a process that served well is ready to take the seat back.
func (s *Seat) HasSpare() bool {
	probe := flock.New(s.spare.Path())
	defer probe.Close()
	free, err := probe.TryLock()
	return !free && err == nil
}

// LeaveAsSpare frees the seat, and lets the next holder know that it can give it back.
func (s *Seat) LeaveAsSpare() error {
	return errors.Join(s.spare.RLock(), s.held.Unlock())
}

// Leave frees the seat, and withdraws from it in every other way.
func (s *Seat) Leave() error {
	return errors.Join(s.asked.Unlock(), s.spare.Unlock(), s.held.Unlock())
}
