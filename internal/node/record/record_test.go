package record

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

// gpus is version 3 of the tests' record. Version 1 was {"gpu": UUID}, and version 2 the bare UUID.
type gpus []string

func newFile(t *testing.T, content []byte) File[gpus] {
	t.Helper()
	file := File[gpus]{
		Path: filepath.Join(t.TempDir(), "record.json"), Version: 3,
		Migrations: map[int]Migration{
			1: func(data json.RawMessage) (json.RawMessage, error) {
				var v1 struct{ GPU json.RawMessage }
				err := json.Unmarshal(data, &v1)
				return v1.GPU, err
			},
			2: func(data json.RawMessage) (json.RawMessage, error) { return json.Marshal([]json.RawMessage{data}) },
		},
		Validate: func(value gpus) error {
			if len(value) == 0 {
				return errors.New("no GPU")
			}
			return nil
		},
	}
	if err := os.WriteFile(file.Path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return file
}

func wantContent(t *testing.T, path string, want []byte) {
	t.Helper()
	if got, err := os.ReadFile(path); err != nil || !bytes.Equal(got, want) {
		t.Errorf("%s has %q (%v), want %q", path, got, err, want)
	}
}

func TestOlderVersionsAreMigrated(t *testing.T) {
	v1, err := os.ReadFile("testdata/v1.json")
	if err != nil {
		t.Fatal(err)
	}
	want := gpus{"GPU-a"}
	for _, content := range [][]byte{v1, []byte(`{"version": 2, "data": "GPU-a"}`)} {
		file := newFile(t, content)
		got, err := file.Load()
		if err != nil || !slices.Equal(got, want) {
			t.Fatalf("loaded %v and %v from %s, want %v", got, err, content, want)
		}
		wantContent(t, file.Path, content) // A rollback can still read it.

		if err := file.Save(got); err != nil {
			t.Fatal(err)
		}
		file.Migrations = nil
		if got, err := file.Load(); err != nil || !slices.Equal(got, want) {
			t.Errorf("loaded %v and %v after a Save, want %v without a migration", got, err, want)
		}
	}
}

func TestNewerVersionIsLeftAlone(t *testing.T) {
	content := []byte(`{"version": 4, "data": {"of": "another shape"}}`)
	file := newFile(t, content)
	if got, err := file.Load(); !errors.Is(err, ErrNewerVersion) || errors.Is(err, ErrDamaged) || got != nil {
		t.Errorf("Load returned %v and %v, want only ErrNewerVersion", got, err)
	}
	if err := file.Save(gpus{"GPU-a"}); !errors.Is(err, ErrNewerVersion) {
		t.Errorf("Save returned %v, want ErrNewerVersion", err)
	}
	wantContent(t, file.Path, content)
}

func TestDamagedFileIsSetAside(t *testing.T) {
	for name, content := range map[string]string{
		"empty":                  "",
		"truncated":              `{"version": 4, "da`,
		"no version":             `{"data": ["GPU-a"]}`,
		"data of the wrong type": `{"version": 3, "data": 7}`,
		"fails its migration":    `{"version": 1, "data": 7}`,
		"fails validation":       `{"version": 3, "data": []}`,
	} {
		t.Run(name, func(t *testing.T) {
			file := newFile(t, []byte(content))
			if got, err := file.Load(); !errors.Is(err, ErrDamaged) || got != nil {
				t.Errorf("Load returned %v and %v, want only ErrDamaged", got, err)
			}
			wantContent(t, file.Path+".damaged", []byte(content))
			if _, err := file.Load(); err != nil {
				t.Errorf("the damage was reported twice: %v", err)
			}
		})
	}
}
