package main

import (
	"bytes"
	"debug/elf"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
)

// architecture holds the names that ELF files and Debian's library folders use for one GOARCH.
type architecture struct {
	machine   elf.Machine
	multiarch string
}

var architectures = map[string]architecture{
	"amd64": {elf.EM_X86_64, "x86_64-linux-gnu"},
	"arm64": {elf.EM_AARCH64, "aarch64-linux-gnu"},
}

// base is an image to build on.
type base struct {
	architecture

	image v1.Image
	root  rootFS
}

// buildOnBase returns the base with a layer for each program.
func buildOnBase(reference name.Digest, arch string, programs []string) (v1.Image, error) {
	b, err := pullBase(reference, arch)
	if err != nil {
		return nil, fmt.Errorf("pull the base %s for linux/%s (BASE_REPOSITORY can name a mirror): %w",
			reference, arch, err)
	}
	for _, library := range driverNeeds {
		if _, err := b.library(library); err != nil {
			return nil, fmt.Errorf("libnvidia-ml would not load on %s: %w", reference, err)
		}
	}
	for _, program := range programs {
		if err := b.canRun(program); err != nil {
			return nil, fmt.Errorf("%s would not start on %s: %w", program, reference, err)
		}
	}
	layers := make([]v1.Layer, len(programs))
	for i, program := range programs {
		if layers[i], err = compressedLayer(programFile(program)); err != nil {
			return nil, err
		}
	}
	return mutate.AppendLayers(b.image, layers...)
}

func pullBase(reference name.Digest, arch string) (*base, error) {
	known, ok := architectures[arch]
	if !ok {
		return nil, fmt.Errorf("the architecture %q is not supported", arch)
	}
	image, err := remote.Image(reference,
		remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch}),
		remote.WithAuthFromKeychain(authn.DefaultKeychain))
	if err != nil {
		return nil, err
	}
	config, err := image.ConfigFile()
	if err != nil {
		return nil, err
	}
	// WithPlatform only selects from an index, so a single image may still be for another architecture.
	if config.Architecture != arch {
		return nil, fmt.Errorf("it is an image for %s, and not a multi-platform index", config.Architecture)
	}
	root, err := readRootFS(image)
	return &base{architecture: known, image: image, root: root}, err
}

// canRun checks a program as the base's dynamic loader will, so that a mismatch fails the build and not the pod.
func (b *base) canRun(program string) error {
	needs, err := needsOf(program)
	if err != nil {
		return err
	}
	if needs.machine != b.machine {
		return fmt.Errorf("it is built for %s, and the base for %s", needs.machine, b.machine)
	}
	if _, ok := b.root.read(needs.loader); !ok && needs.loader != "" {
		return fmt.Errorf("the base lacks the loader %s", needs.loader)
	}
	for _, library := range needs.libraries {
		if _, err := b.library(library); err != nil {
			return err
		}
	}
	for _, need := range needs.versions {
		if err := b.hasVersions(need); err != nil {
			return err
		}
	}
	return nil
}

func (b *base) hasVersions(need elf.DynamicVersionNeed) error {
	library, err := b.library(need.Name)
	if err != nil {
		return err
	}
	defined, err := library.DynamicVersions()
	if err != nil {
		return fmt.Errorf("read the versions of the base's %s: %w", need.Name, err)
	}
	var missing []string
	for _, wanted := range need.Needs {
		found := slices.ContainsFunc(defined, func(v elf.DynamicVersion) bool { return v.Name == wanted.Dep })
		if !found && wanted.Flags&elf.VER_FLG_WEAK == 0 {
			missing = append(missing, wanted.Dep)
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("it needs %s of %s, which is newer than the base's: "+
			"build on a system with an older glibc, or with deployments/Dockerfile",
			strings.Join(missing, " and "), need.Name)
	}
	return nil
}

// library finds a library in the folders that glibc's loader searches without a cache, on Debian and on Fedora.
func (b *base) library(soname string) (*elf.File, error) {
	for _, dir := range []string{
		"/lib/" + b.multiarch, "/usr/lib/" + b.multiarch, "/lib64", "/usr/lib64", "/lib", "/usr/lib",
	} {
		if content, ok := b.root.read(dir + "/" + soname); ok {
			library, err := elf.NewFile(bytes.NewReader(content))
			if err != nil {
				return nil, fmt.Errorf("read the base's %s/%s: %w", dir, soname, err)
			}
			return library, nil
		}
	}
	return nil, fmt.Errorf("the base lacks %s", soname)
}

// compressedLayer returns a gzipped layer. The base's layers are gzipped, and tools that read an image
// archive assume that all layers have the format of the first.
func compressedLayer(content files) (v1.Layer, error) {
	archive, err := content.archive()
	if err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive)), nil }
	return tarball.LayerFromOpener(open, tarball.WithCompressedCaching)
}
