package cdispec

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/google/renameio/v2"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	"tags.cncf.io/container-device-interface/specs-go"
)

func write(t *testing.T, dir Dir, name, env string) fs.FileInfo {
	t.Helper()
	device := specs.Device{Name: "a", ContainerEdits: specs.ContainerEdits{Env: []string{env}}}
	if err := dir.Write(name, specs.Spec{Kind: "example.com/gpu", Devices: []specs.Device{device}}); err != nil {
		t.Fatal(err)
	}
	info, err := os.Stat(dir.Path(name))
	if err != nil {
		t.Fatal(err)
	}
	return info
}

func TestSpecIsReplacedOnlyIfItChanged(t *testing.T) {
	dir := Dir(filepath.Join(t.TempDir(), "cdi"))
	first := write(t, dir, "gpus", "A=1")
	if !os.SameFile(first, write(t, dir, "gpus", "A=1")) {
		t.Error("an unchanged spec was written again")
	}
	write(t, dir, "gpus", "A=2")
	spec, err := cdi.ReadSpec(dir.Path("gpus"), 0)
	if err != nil || spec.Version != "0.3.0" || spec.Devices[0].ContainerEdits.Env[0] != "A=2" {
		t.Errorf("the CDI library read %+v and %v, want the new spec in the oldest version", spec, err)
	}
	if err := errors.Join(dir.Remove("gpus"), dir.Remove("gpus")); err != nil {
		t.Error(err)
	}
	if _, err := dir.Read("gpus"); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("reading a removed spec returned %v", err)
	}
}

func TestRecoverTouchesOnlyItsPrefix(t *testing.T) {
	dir := Dir(t.TempDir())
	interrupted := map[string]string{}
	for _, name := range []string{"ours-1", "theirs-1"} {
		write(t, dir, name, "A=1")
		pending, err := renameio.TempFile(string(dir), dir.Path(name))
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = pending.Cleanup() })
		interrupted[name] = pending.Name()
	}
	if names, err := dir.Recover("ours-"); err != nil || !slices.Equal(names, []string{"ours-1"}) {
		t.Errorf("got %v and %v, want only ours-1", names, err)
	}
	for name, path := range interrupted {
		if _, err := os.Stat(path); (err == nil) != (name == "theirs-1") {
			t.Errorf("the temporary file of %s: %v; only ours must be removed", name, err)
		}
	}
}
