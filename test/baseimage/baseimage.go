// Package baseimage stands in for the release image's base, so that tests need no
// network. The stand-in has the layout of Debian 13, in which /lib is a link, and
// the glibc of this machine's C compilers. A registry on loopback serves it.
package baseimage

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"runtime"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// Architecture is one that gpupack is released for.
type Architecture struct {
	// Name is Go's, and Machine that of `uname -m`.
	Name, Machine string
	// Loader is where programs expect the dynamic loader.
	Loader string
}

// Architectures are those of the release.
var Architectures = []Architecture{
	{Name: "amd64", Machine: "x86_64", Loader: "/lib64/ld-linux-x86-64.so.2"},
	{Name: "arm64", Machine: "aarch64", Loader: "/lib/ld-linux-aarch64.so.1"},
}

// Compiler returns the name of the architecture's C compiler on this machine.
func (a Architecture) Compiler() string {
	if a.Name == runtime.GOARCH {
		return "cc"
	}
	return a.Machine + "-linux-gnu-gcc"
}

// File is a folder if its name ends in a slash, else a link if it has a target.
type File struct {
	Name, Target string
	Content      []byte
}

// Files returns the stand-in's files.
func (a Architecture) Files(ctx context.Context) ([]File, error) {
	dir, loader := "usr/lib/"+a.Machine+"-linux-gnu/", path.Base(a.Loader)
	files := []File{
		{Name: "etc/"}, {Name: "tmp/"}, {Name: "usr/"}, {Name: "usr/bin/"},
		{Name: "usr/lib/"}, {Name: "usr/lib64/"}, {Name: dir},
		{Name: "bin", Target: "usr/bin"}, {Name: "lib", Target: "usr/lib"}, {Name: "lib64", Target: "usr/lib64"},
		{Name: "usr" + a.Loader, Target: "../../" + dir + loader},
	}
	for _, library := range []string{
		loader, "libc.so.6", "libm.so.6", "libdl.so.2", "libpthread.so.0", "libresolv.so.2", "librt.so.1",
	} {
		source, err := exec.CommandContext(ctx, a.Compiler(), "-print-file-name="+library).Output()
		if err != nil {
			return nil, fmt.Errorf("ask %s for %s: %w", a.Compiler(), library, err)
		}
		content, err := os.ReadFile(strings.TrimSpace(string(source)))
		if err != nil {
			return nil, err
		}
		files = append(files, File{Name: dir + library, Content: content})
	}
	return files, nil
}

// Image returns an OCI image of the files. The same files give the same image.
func (a Architecture) Image(files []File) (v1.Image, error) {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, file := range files {
		header := &tar.Header{
			Name: "./" + file.Name, Linkname: file.Target, Mode: 0o755, Size: int64(len(file.Content)),
		}
		if file.Target != "" {
			header.Typeflag = tar.TypeSymlink
		}
		if file.Name == "tmp/" {
			header.Mode = 0o1777
		}
		if err := w.WriteHeader(header); err != nil {
			return nil, err
		}
		if _, err := w.Write(file.Content); err != nil {
			return nil, err
		}
	}
	if err := w.Close(); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(archive.Bytes())), nil }
	layer, layerErr := tarball.LayerFromOpener(open,
		tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching)
	image, configErr := mutate.ConfigFile(empty.Image, &v1.ConfigFile{
		OS: "linux", Architecture: a.Name, RootFS: v1.RootFS{Type: "layers"},
		Config: v1.Config{User: "0", WorkingDir: "/", Env: []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin"}},
	})
	if err := errors.Join(layerErr, configErr); err != nil {
		return nil, err
	}
	return mutate.AppendLayers(
		mutate.ConfigMediaType(mutate.MediaType(image, types.OCIManifestSchema1), types.OCIConfigJSON), layer)
}

// StandIn returns the image of Files.
func (a Architecture) StandIn(ctx context.Context) (v1.Image, error) {
	files, err := a.Files(ctx)
	if err != nil {
		return nil, err
	}
	return a.Image(files)
}

// Registry is an image registry on loopback.
type Registry struct{ *httptest.Server }

// NewRegistry starts an empty registry, which the caller closes.
func NewRegistry() Registry {
	return Registry{httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))}
}

// Repository returns the full name of one of the registry's repositories.
func (r Registry) Repository(repository string) string {
	return r.Listener.Addr().String() + "/" + repository
}

// Serve stores the images as one multi-platform index, and returns its name.
func (r Registry) Serve(ctx context.Context, images ...v1.Image) (name.Digest, error) {
	var index v1.ImageIndex = empty.Index
	for _, image := range images {
		config, err := image.ConfigFile()
		if err != nil {
			return name.Digest{}, err
		}
		index = mutate.AppendManifests(index,
			mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: config.Platform()}})
	}
	digest, err := index.Digest()
	if err != nil {
		return name.Digest{}, err
	}
	reference, err := name.NewDigest(r.Repository("base") + "@" + digest.String())
	if err != nil {
		return name.Digest{}, err
	}
	return reference, remote.WriteIndex(reference, index, remote.WithContext(ctx))
}
