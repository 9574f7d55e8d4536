package node

import (
	"errors"
	"os"
	"path/filepath"
	"testing"
)

func TestCopyProgramLeavesARunningOneWhole(t *testing.T) {
	dir := t.TempDir()
	from, to := filepath.Join(dir, "source"), filepath.Join(dir, "host", "bin", "hook")
	running := filepath.Join(dir, "running")
	if err := errors.Join(
		os.WriteFile(from, []byte("old"), 0o600), CopyProgram(from, to),
		os.Link(to, running),
		os.WriteFile(from, []byte("new"), 0o600), CopyProgram(from, to),
	); err != nil {
		t.Fatal(err)
	}
	if err := CopyProgram(dir, to); err == nil {
		t.Error("installed a directory")
	}

	for file, want := range map[string]string{running: "old", to: "new"} {
		if content, err := os.ReadFile(file); string(content) != want {
			t.Errorf("%s has %q (%v), want %q", file, content, err, want)
		}
	}
	info, statErr := os.Stat(to)
	entries, listErr := os.ReadDir(filepath.Dir(to))
	if err := errors.Join(statErr, listErr); err != nil {
		t.Fatal(err)
	}
	if info.Mode() != 0o755 || len(entries) != 1 {
		t.Errorf("the mode is %v and the folder has %v, want the program alone, executable", info.Mode(), entries)
	}
}
