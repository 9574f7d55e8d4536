package sim

import (
	"path/filepath"

	"github.com/gofrs/flock"
)

// usersFileName is locked, shared, by each process that has the library open.
const usersFileName = "simulated-gpus.users"

// attach makes the caller a user of the GPUs, until it calls detach or dies. Without persistence mode, the
// driver starts an idle GPU afresh for its first user. That restarts its counters, and repairs nothing.
func (s *simulator) attach() (detach func()) {
	first, detach := true, func() {}
	if s.store.dir != "" {
		users := flock.New(filepath.Join(s.store.dir, usersFileName))
		// If the file cannot be locked, the GPUs merely seem to be in use.
		first, _ = users.TryLock()
		_ = users.RLock()
		detach = func() { _ = users.Close() }
	}
	if first && !s.machine.persistenceMode {
		_ = s.change(func(st *state) { st.restartIdleGPUs(s.machine) }) // OnError is told of an error.
	}
	return detach
}

func (s *state) restartIdleGPUs(m *machine) {
	for slot, cond := range m.conditions {
		if g := s.GPUs[m.cards[slot].uuid]; !cond.Busy {
			g.Restarts++
			g.ForgottenECC = int(cond.UncorrectableECC)
		}
	}
}
