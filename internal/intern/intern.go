// Package intern shares values that many nodes have in common. It is like the standard package
// unique, for values that are costly to make or cannot be compared.
package intern

import (
	"runtime"
	"sync"
	"weak"
)

// Table holds one value for each key, for as long as something else refers to that value.
// The zero Table is ready, and safe for concurrent use.
type Table[T any] struct {
	mutex  sync.Mutex
	values map[string]weak.Pointer[T]
}

// Get returns the key's value, which it creates if there is none. All callers share it.
func (t *Table[T]) Get(key []byte, create func(key string) *T) *T {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if value := t.values[string(key)].Value(); value != nil {
		return value
	}
	if t.values == nil {
		t.values = map[string]weak.Pointer[T]{}
	}
	stored := string(key)
	value := create(stored)
	t.values[stored] = weak.Make(value)
	runtime.AddCleanup(value, t.forget, stored)
	return value
}

func (t *Table[T]) forget(key string) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	// The key may have been given a new value since the old one was collected.
	if t.values[key].Value() == nil {
		delete(t.values, key)
	}
}
