// Package leader elects a leader among the processes of one agent on one node, of
// which a rolling update runs two. Only the leader writes the node's records and its GPUNode.
//
// The election uses file locks, so it needs no API server, and a process that dies holds nothing.
package leader

import (
	"errors"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// Lock is one process's handle on its agent's leadership. It is not safe for concurrent use.
type Lock struct {
	// held is locked by the leader, requested by a process that wants to lead, and
	// backup by former leaders that could lead again.
	held, requested, backup *flock.Flock
}

// New returns a lock that is not held.
func New(stateDir string, mode v1alpha1.Mode) *Lock {
	lock := func(name string) *flock.Flock { return flock.New(filepath.Join(stateDir, string(mode)+"."+name)) }
	return &Lock{held: lock("leader"), requested: lock("requested"), backup: lock("backup")}
}

// Held reports whether this process is the leader.
func (l *Lock) Held() bool { return l.held.Locked() }

// IsBackup reports whether this process gave up the lock by [Lock.ReleaseAsBackup].
func (l *Lock) IsBackup() bool { return l.backup.RLocked() }

// TryAcquire takes the lock if it is free.
func (l *Lock) TryAcquire() (bool, error) {
	if taken, err := l.held.TryLock(); !taken {
		return false, err
	}
	return true, errors.Join(l.requested.Unlock(), l.backup.Unlock())
}

// Request asks the leader to release the lock. The caller repeats it until TryAcquire succeeds.
func (l *Lock) Request() error {
	_, err := l.requested.TryLock()
	return err
}

// Requested reports whether a process is waiting for the lock.
func (l *Lock) Requested() bool {
	probe := flock.New(l.requested.Path())
	defer probe.Close()
	free, err := probe.TryRLock()
	return !free && err == nil
}

// HasBackup reports whether a former leader is ready to take the lock back.
func (l *Lock) HasBackup() bool {
	probe := flock.New(l.backup.Path())
	defer probe.Close()
	free, err := probe.TryLock()
	return !free && err == nil
}

// ReleaseAsBackup releases the lock, and shows the next leader that this process can take it back.
func (l *Lock) ReleaseAsBackup() error {
	return errors.Join(l.backup.RLock(), l.held.Unlock())
}

// Release releases the lock, withdraws any request, and ends this process's role as a backup.
func (l *Lock) Release() error {
	return errors.Join(l.requested.Unlock(), l.backup.Unlock(), l.held.Unlock())
}
