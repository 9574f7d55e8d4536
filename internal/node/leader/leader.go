// Package seat lets two processes of one agent take turns, as they must while a
// rolling update runs both on a node. Only the one that has the seat writes the
// node's records and its GPUNode.
//
// All of it is file locks, so a process that dies leaves nothing behind.
package leader

import (
	"errors"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// Lock is one process's view of its agent's seat. It is not safe for concurrent use.
type Lock struct {
	// held is locked by the process that has the seat, asked by one that wants it,
	// and spare by those that have left it and could take it back.
	held, requested, backup *flock.Flock
}

// New returns a view in which the process does not have the seat.
func New(stateDir string, mode v1alpha1.Mode) *Lock {
	lock := func(name string) *flock.Flock { return flock.New(filepath.Join(stateDir, string(mode)+"."+name)) }
	return &Lock{held: lock("leader"), requested: lock("requested"), backup: lock("backup")}
}

// Held reports whether this process has the seat.
func (l *Lock) Held() bool { return l.held.Locked() }

// IsBackup reports whether this process left the seat by [Seat.ReleaseAsBackup].
func (l *Lock) IsBackup() bool { return l.backup.RLocked() }

// TryAcquire takes the seat if it is free.
func (l *Lock) TryAcquire() (bool, error) {
	if taken, err := l.held.TryLock(); !taken {
		return false, err
	}
	return true, errors.Join(l.requested.Unlock(), l.backup.Unlock())
}

// Request tells the holder to leave. It is to be repeated until Take succeeds.
func (l *Lock) Request() error {
	_, err := l.requested.TryLock()
	return err
}

// Requested reports whether a process is waiting for the seat.
func (l *Lock) Requested() bool {
	probe := flock.New(l.requested.Path())
	defer probe.Close()
	free, err := probe.TryRLock()
	return !free && err == nil
}

// HasBackup reports whether a process that served well is ready to take the seat back.
func (l *Lock) HasBackup() bool {
	probe := flock.New(l.backup.Path())
	defer probe.Close()
	free, err := probe.TryLock()
	return !free && err == nil
}

// ReleaseAsBackup frees the seat, and lets the next holder know that it can give it back.
func (l *Lock) ReleaseAsBackup() error {
	return errors.Join(l.backup.RLock(), l.held.Unlock())
}

// Release frees the seat, and withdraws from it in every other way.
func (l *Lock) Release() error {
	return errors.Join(l.requested.Unlock(), l.backup.Unlock(), l.held.Unlock())
}
