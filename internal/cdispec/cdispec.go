// Package cdispec stores the CDI specs of both node agents, in the directory
// from which the container runtime reads them.
package cdispec

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
	"tags.cncf.io/container-device-interface/specs-go"
)

const extension = ".json"

// Dir is a CDI directory, which other programs write to as well. A spec's name
// is its file name without the extension.
type Dir string

// Path returns the file of the named spec.
func (d Dir) Path(name string) string { return filepath.Join(string(d), name+extension) }

// Write replaces a spec atomically. It gives the spec the lowest CDI version that
// can express it, because the most runtimes can read that one.
//
// The CDI library's writer is not used: it rewrites an unchanged file, which fails
// on a full disk, and its temporary files cannot be told from other programs'.
func (d Dir) Write(name string, spec specs.Spec) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("write CDI spec %s: %w", d.Path(name), err)
		}
	}()
	if spec.Version, err = specs.MinimumRequiredVersion(&spec); err != nil {
		return err
	}
	content, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	if old, _ := os.ReadFile(d.Path(name)); bytes.Equal(old, content) {
		return nil
	}
	if err := os.MkdirAll(string(d), 0o755); err != nil {
		return err
	}
	return renameio.WriteFile(d.Path(name), content, 0o644, renameio.WithTempDir(string(d)))
}

// Read returns the named spec.
func (d Dir) Read(name string) (specs.Spec, error) {
	var spec specs.Spec
	content, err := os.ReadFile(d.Path(name))
	if err == nil {
		err = json.Unmarshal(content, &spec)
	}
	return spec, err
}

// Remove succeeds if there is no such spec.
func (d Dir) Remove(name string) error {
	if err := os.Remove(d.Path(name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// Recover returns the names of the specs that begin with a prefix, and removes what a
// crash left of writing such specs. None of them may be being written.
func (d Dir) Recover(prefix string) (names []string, err error) {
	entries, err := os.ReadDir(string(d))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		name, isSpec := strings.CutSuffix(entry.Name(), extension)
		switch {
		case strings.HasPrefix(name, "."+prefix): // This is how renameio names its temporary files.
			err = errors.Join(err, os.Remove(filepath.Join(string(d), entry.Name())))
		case isSpec && strings.HasPrefix(name, prefix):
			names = append(names, name)
		}
	}
	return names, err
}
