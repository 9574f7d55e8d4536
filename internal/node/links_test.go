package node

import (
	"errors"
	"os"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/gpupack/gpupack/internal/node/record"
	"github.com/gpupack/gpupack/pkg/nvml"
)

func TestLinkRecord(t *testing.T) {
	fixture, err := os.ReadFile("testdata/links-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	store := newLinkStore(t.TempDir())
	want := nvml.Links{"GPU-a": {"switch", "", "switch"}, "GPU-b": {"0000:01:00.0"}, "GPU-c": {}}
	load := func(content []byte) nvml.Links {
		if err := os.WriteFile(store.file.Path, content, 0o600); err != nil {
			t.Fatal(err)
		}
		return store.load()
	}
	if diff := cmp.Diff(want, load(fixture)); diff != "" {
		t.Errorf("the fixture (-want +got):\n%s", diff)
	}

	if links := load([]byte("{")); len(links) > 0 {
		t.Errorf("a damaged record has the links %v", links)
	}
	if first, second := store.save(want), store.save(want); !errors.Is(first, record.ErrDamaged) || second != nil {
		t.Errorf("saving gave %v and then %v, want the damage reported once", first, second)
	}
	if saved, err := os.ReadFile(store.file.Path); err != nil || string(saved) != string(fixture) {
		t.Errorf("saved %s and %v, want the fixture", saved, err)
	}
}
