package main

import (
	"archive/tar"
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"slices"
)

var tmpDir = tar.Header{Typeflag: tar.TypeDir, Name: "tmp/", Mode: 0o1777}

// files maps paths in the image to paths on this machine.
type files map[string]string

func programFile(program string) files { return files{"/usr/bin/" + filepath.Base(program): program} }

// archive returns the files as a tar archive. It omits times and owners, so the same files give the same digest.
func (f files) archive(dirs ...tar.Header) ([]byte, error) {
	var buf bytes.Buffer
	w := tar.NewWriter(&buf)
	for _, dir := range dirs {
		if err := w.WriteHeader(&dir); err != nil {
			return nil, err
		}
	}
	for _, path := range slices.Sorted(maps.Keys(f)) {
		data, err := os.ReadFile(f[path])
		if err != nil {
			return nil, err
		}
		buf.Grow(len(data) + 4096)
		if err := w.WriteHeader(&tar.Header{Name: path[1:], Mode: 0o755, Size: int64(len(data))}); err != nil {
			return nil, err
		}
		if _, err := w.Write(data); err != nil {
			return nil, err
		}
	}
	err := w.Close()
	return buf.Bytes(), err
}
