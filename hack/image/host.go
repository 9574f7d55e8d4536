package main

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// buildOnHostGlibc returns an image with a layer of this machine's libraries and
// a layer for each program.
func buildOnHostGlibc(programs []string) (v1.Image, error) {
	contents := []files{{}}
	for _, program := range programs {
		if err := contents[0].addLibrariesOf(program); err != nil {
			return nil, fmt.Errorf("%s: %w", program, err)
		}
		contents = append(contents, programFile(program))
	}
	image, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: runtime.GOARCH, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{Env: []string{"PATH=/usr/bin"}},
	})
	if err != nil {
		return nil, err
	}
	layers := make([]v1.Layer, len(contents))
	for i, content := range contents {
		archive, err := content.archive(tmpDir)
		if err != nil {
			return nil, err
		}
		// The layer stays uncompressed, because compressing it would take most of the build time.
		layers[i] = static.NewLayer(archive, types.DockerUncompressedLayer)
	}
	return mutate.AppendLayers(image, layers...)
}

// addLibrariesOf adds the loader and libraries that a program needs.
func (f files) addLibrariesOf(program string) error {
	needs, err := needsOf(program)
	if err != nil || needs.loader == "" {
		return err
	}
	f[needs.loader] = needs.loader
	for _, library := range slices.Concat(needs.libraries, driverNeeds) {
		path, err := findLibrary(library)
		if err != nil {
			return err
		}
		f[path] = path
	}
	return nil
}

// findLibrary asks the C compiler, which linked the program, where a library is.
func findLibrary(name string) (string, error) {
	compiler := cmp.Or(os.Getenv("CC"), "cc")
	out, err := exec.CommandContext(context.Background(), compiler, "-print-file-name="+name).Output()
	if err != nil {
		return "", fmt.Errorf("ask %s for %s: %w", compiler, name, err)
	}
	path := strings.TrimSpace(string(out))
	if !filepath.IsAbs(path) {
		return "", fmt.Errorf("%s does not know %s: the image needs a glibc system", compiler, name)
	}
	dir, _ := filepath.Split(path)
	dir, err = filepath.EvalSymlinks(dir)
	return filepath.Join(dir, name), err
}
