package prepare

import (
	"context"
	"sync"
)

// keyedMutex has a lock for each key. Unlike k8s.io/utils/keymutex, two keys never
// share a lock, and a caller can stop waiting. The zero value is ready to use.
type keyedMutex[K comparable] struct {
	mutex sync.Mutex
	// held has a channel for each locked key, which unlock closes.
	held map[K]chan struct{}
}

// acquire returns nil if it took the lock, and otherwise the holder's channel.
func (m *keyedMutex[K]) acquire(key K) <-chan struct{} {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	if unlocked, taken := m.held[key]; taken {
		return unlocked
	}
	if m.held == nil {
		m.held = map[K]chan struct{}{}
	}
	m.held[key] = make(chan struct{})
	return nil
}

func (m *keyedMutex[K]) tryLock(key K) bool { return m.acquire(key) == nil }

func (m *keyedMutex[K]) lock(ctx context.Context, key K) error {
	for {
		unlocked := m.acquire(key)
		if unlocked == nil {
			return nil
		}
		select {
		case <-unlocked:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (m *keyedMutex[K]) unlock(key K) {
	m.mutex.Lock()
	defer m.mutex.Unlock()
	close(m.held[key])
	delete(m.held, key)
}
