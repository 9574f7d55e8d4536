package prepare

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/gpupack/gpupack/internal/node/record"
)

// A checkpoint is either read so that it can be written again, or set aside whole.
func FuzzCheckpoint(f *testing.F) {
	const uid = "uid-old"
	fixture, err := os.ReadFile(checkpoints("testdata/v1/claims").file(uid).Path)
	if err != nil {
		f.Fatal(err)
	}
	f.Add(fixture)
	f.Add(fixture[:len(fixture)/2])
	f.Add(bytes.Replace(fixture, []byte(uid), []byte("../other"), 1))
	f.Add(bytes.Replace(fixture, []byte("on-demand-mig"), []byte("on-demand-mih"), 1))
	f.Add([]byte(`{"version": 1, "data": {"uid": "uid-old", "bootID": "a",
		"grants": [{"kind": "gpu", "gpu": "a", "memoryBytes": -1}]}}`))
	f.Fuzz(func(t *testing.T, content []byte) {
		dir := checkpoints(t.TempDir())
		path := dir.file(uid).Path
		if err := os.WriteFile(path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		claim, err := dir.file(uid).Load()
		if errors.Is(err, record.ErrNewerVersion) {
			return
		}
		if err != nil {
			if aside, _ := os.ReadFile(path + ".damaged"); !bytes.Equal(aside, content) {
				t.Errorf("after %v, %q was set aside", err, aside)
			}
			return
		}
		for _, grant := range claim.Grants {
			if grant.MemoryBytes < 0 || grant.GPU == "" {
				t.Errorf("accepted %+v, which would not count against later claims", grant)
			}
		}
		if err := dir.save(&claim); err != nil {
			t.Fatal(err)
		}
		again, err := dir.file(uid).Load()
		if diff := cmp.Diff(claim, again, cmpopts.EquateEmpty()); err != nil || diff != "" {
			t.Errorf("written and read again: %v (-first +second):\n%s", err, diff)
		}
	})
}

// A marker is removed by its file name, so a file counts as one only if its name is exactly that.
func FuzzMarker(f *testing.F) {
	for _, name := range []string{
		"v1_GPU-a_19_6_1", "v1_GPU-a_0_0_0", "v1_GPU-a_19_06_1", "v1_GPU-a_19_6_1_",
		"v1_GPU a_19_6_1", "v2_GPU-a_19_6_1",
	} {
		f.Add(name, "MIG-a\n")
	}
	f.Add("v1_GPU-a_19_6_1", "MIG-")
	f.Fuzz(func(t *testing.T, name, content string) {
		root := t.TempDir()
		dir := filepath.Join(root, "boot")
		if err := os.Mkdir(dir, 0o700); err != nil {
			t.Fatal(err)
		}
		if filepath.Base(name) != name || os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600) != nil {
			return // No file can have that name.
		}
		loaded, err := loadMarkers(root, "boot")
		if err != nil {
			t.Fatal(err)
		}
		for key, uuid := range loaded.uuids {
			if uuid != "" && (!strings.HasPrefix(uuid, "MIG-") || uuid+"\n" != content) {
				t.Errorf("read the UUID %q from %q", uuid, content)
			}
			err := loaded.remove(key)
			if left, _ := os.ReadDir(dir); err != nil || len(left) > 0 {
				t.Errorf("removing %+v left %v: %v", key, left, err)
			}
		}
	})
}
