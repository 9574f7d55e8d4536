// Package record keeps small, versioned JSON records on the host, in files that
// stay whole after a crash or a full disk.
//
// A record of an older version is migrated as it is loaded. A record of a newer
// version, which a rollback leaves behind, is neither loaded nor replaced.
package record

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
)

var (
	// ErrDamaged is wrapped by the error for a file that cannot be understood.
	ErrDamaged = errors.New("damaged record")
	// ErrNewerVersion is wrapped by the error for a file that a later release wrote.
	ErrNewerVersion = errors.New("a newer release of gpupack wrote the record")
)

// DamagedSuffix ends the name of a damaged file that has been set aside.
const DamagedSuffix = ".damaged"

// A Migration converts a record's data from one version to the next.
type Migration func(data json.RawMessage) (json.RawMessage, error)

// File stores one value of type T.
type File[T any] struct {
	Path string
	// Version is the version of T's JSON form, from 1. Raise it only for a change that
	// earlier releases must not ignore, because they cannot read the file after a rollback.
	Version int
	// Migrations has an entry for each version before Version, keyed by the version that it reads.
	Migrations map[int]Migration
	// Validate, if set, finds damage that is still valid JSON.
	Validate func(T) error
}

type envelope[T any] struct {
	Version int `json:"version"`
	Data    T   `json:"data"`
}

// Load returns the stored value, or the zero value if there is none. It moves a
// damaged file to "<path>.damaged", so that the damage is reported only once.
// A migrated file keeps its old version until the next Save.
func (f File[T]) Load() (T, error) {
	var zero T
	content, err := os.ReadFile(f.Path)
	if errors.Is(err, fs.ErrNotExist) {
		return zero, nil
	}
	if err != nil {
		return zero, err
	}
	if err := f.checkNotNewer(content); err != nil {
		return zero, err
	}
	value, err := f.decode(content)
	if err != nil {
		aside := f.Path + DamagedSuffix
		return zero, errors.Join(fmt.Errorf("%w set aside as %s: %w", ErrDamaged, aside, err), os.Rename(f.Path, aside))
	}
	return value, nil
}

func (f File[T]) checkNotNewer(content []byte) error {
	var stored envelope[json.RawMessage]
	if json.Unmarshal(content, &stored) == nil && stored.Version > f.Version {
		return fmt.Errorf("%w: %s has version %d, and this release reads up to version %d; "+
			"upgrade again, or delete the file to discard it", ErrNewerVersion, f.Path, stored.Version, f.Version)
	}
	return nil
}

func (f File[T]) decode(content []byte) (value T, err error) {
	var stored envelope[json.RawMessage]
	if err := json.Unmarshal(content, &stored); err != nil {
		return value, err
	}
	for version := stored.Version; version < f.Version; version++ {
		migrate, ok := f.Migrations[version]
		if !ok {
			return value, fmt.Errorf("unknown version %d", version)
		}
		if stored.Data, err = migrate(stored.Data); err != nil {
			return value, fmt.Errorf("migrate from version %d: %w", version, err)
		}
	}
	if err := json.Unmarshal(stored.Data, &value); err != nil || f.Validate == nil {
		return value, err
	}
	return value, f.Validate(value)
}

// Save replaces the stored value, unless a newer release wrote it.
func (f File[T]) Save(value T) error {
	old, _ := os.ReadFile(f.Path) // A file that is missing or unreadable may be replaced.
	if err := f.checkNotNewer(old); err != nil {
		return err
	}
	content, err := json.MarshalIndent(envelope[T]{Version: f.Version, Data: value}, "", "  ")
	if err != nil {
		return err
	}
	directory := filepath.Dir(f.Path)
	if err := renameio.WriteFile(f.Path, append(content, '\n'), 0o600, renameio.WithTempDir(directory)); err != nil {
		return err
	}
	// The rename is durable only once the directory is synced.
	dir, err := os.Open(directory)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}
