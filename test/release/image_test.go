package release

import (
	"archive/tar"
	"debug/elf"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/validate"
	utilversion "k8s.io/apimachinery/pkg/util/version"

	"github.com/gpupack/gpupack/test/baseimage"
)

func imageArchive(arch string) string {
	return built + "/dist/gpupack-image-" + version + "-linux-" + arch + ".tar"
}

func releasedImage(t *testing.T, arch string) v1.Image {
	t.Helper()
	download(t)
	image, err := tarball.ImageFromPath(imageArchive(arch), nil)
	must(t, err)
	return image
}

// unpack returns a folder with the files of the released image.
func unpack(t *testing.T, arch string) string {
	t.Helper()
	root, files := t.TempDir(), mutate.Extract(releasedImage(t, arch))
	defer files.Close()
	extract := exec.CommandContext(t.Context(), "tar", "--extract", "--directory", root)
	extract.Stdin = files
	if out, err := extract.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return root
}

func configOf(t *testing.T, image v1.Image) *v1.ConfigFile {
	t.Helper()
	config, err := image.ConfigFile()
	must(t, err)
	return config
}

func filesOf(t *testing.T, layer v1.Layer) (names []string) {
	t.Helper()
	content, err := layer.Uncompressed()
	must(t, err)
	defer content.Close()
	for archive := tar.NewReader(content); ; {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return names
		}
		must(t, err)
		names = append(names, header.Name)
	}
}

func TestImageAddsOnlyProgramsToItsBase(t *testing.T) {
	for _, arch := range baseimage.Architectures {
		image := releasedImage(t, arch.Name)
		base, err := arch.StandIn(t.Context())
		must(t, err)
		got, want := configOf(t, image), configOf(t, base)
		inherited := len(want.RootFS.DiffIDs)
		if !slices.Equal(got.RootFS.DiffIDs[:inherited], want.RootFS.DiffIDs) ||
			got.Architecture != arch.Name || !cmp.Equal(got.Config, want.Config) {
			t.Fatalf("the image for %s is %+v, which is not built on %+v", arch.Name, got, want)
		}
		layers, err := image.Layers()
		must(t, err)
		var added []string
		for _, layer := range layers[inherited:] {
			added = append(added, filesOf(t, layer)...)
		}
		programs := []string{
			"usr/bin/device-plugin", "usr/bin/dra-driver", "usr/bin/topo-scorer", "usr/bin/nvidia-cdi-hook",
		}
		if diff := cmp.Diff(programs, added); diff != "" {
			t.Errorf("files added for %s (-want +got):\n%s", arch.Name, diff)
		}
	}
}

// The hook runs on the node, where the base's glibc does not help.
func TestHookRunsOnDocumentedGlibc(t *testing.T) {
	promise := regexp.MustCompile(`glibc (\d+\.\d+) or later on GPU nodes`).
		FindStringSubmatch(read(t, checkout+"/docs/install.md"))
	if promise == nil {
		t.Fatal("docs/install.md does not say which glibc the nodes need")
	}
	for _, arch := range baseimage.Architectures {
		hook, err := elf.Open(unpack(t, arch.Name) + "/usr/bin/nvidia-cdi-hook")
		must(t, err)
		symbols, err := hook.ImportedSymbols()
		must(t, errors.Join(err, hook.Close()))
		for _, symbol := range symbols {
			needed, ok := strings.CutPrefix(symbol.Version, "GLIBC_")
			if ok && utilversion.MustParseGeneric(promise[1]).LessThan(utilversion.MustParseGeneric(needed)) {
				t.Errorf("on %s the hook needs glibc %s for %s, but the page says %s",
					arch.Name, needed, symbol.Name, promise[1])
			}
		}
	}
}

// noLogin keeps the user's credentials out of a test.
func noLogin(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	write(t, dir+"/config.json", "{}")
	return "DOCKER_CONFIG=" + dir
}

func TestPush(t *testing.T) {
	download(t)
	registry := baseimage.NewRegistry()
	defer registry.Close()
	repository := registry.Repository("gpupack")
	dist, err := filepath.Abs(built + "/dist")
	must(t, err)

	// The release is built already.
	script := replace(t, documented(t, "Build and push the image")[0],
		"make dist ", "make DIST="+dist+" VERSION="+version+" ")
	out := shell(t, checkout, replace(t, script, "registry.example.com/gpupack", repository), noLogin(t))

	tag, err := name.NewTag(repository + ":" + version)
	must(t, err)
	index, err := remote.Index(tag, remote.WithContext(t.Context()))
	must(t, err)
	must(t, validate.Index(index))
	digest, err := index.Digest()
	must(t, err)
	wantIn(t, out, digest.String())
	for _, arch := range baseimage.Architectures {
		pushed, err := remote.Image(tag, remote.WithContext(t.Context()),
			remote.WithPlatform(v1.Platform{OS: "linux", Architecture: arch.Name}))
		must(t, err)
		if diff := cmp.Diff(configOf(t, releasedImage(t, arch.Name)), configOf(t, pushed)); diff != "" {
			t.Errorf("the image for %s (-archive +registry):\n%s", arch.Name, diff)
		}
	}
}

// failingMake returns the output of a script that must fail. It builds where `make test-dist` has.
func failingMake(t *testing.T, script string, env ...string) string {
	t.Helper()
	dist := t.TempDir()
	env = append(env, noLogin(t), "VERSION="+version, "BIN=.lab/build/release/bin", "DIST="+dist)
	out := shell(t, checkout, "if "+strings.TrimSpace(script)+"; then exit 1; fi", env...)
	if files, _ := os.ReadDir(dist); len(files) > 0 {
		t.Errorf("%s failed, and still wrote %v", script, files)
	}
	return out
}

// The mirror is empty, so the error shows what was asked of it.
func TestMirrorIsAskedForTheDockerfilesBase(t *testing.T) {
	download(t)
	mirror := baseimage.NewRegistry()
	defer mirror.Close()
	repository := mirror.Repository("base")
	dockerfile := read(t, checkout+"/deployments/Dockerfile")
	wantIn(t, dockerfile, "\nFROM $BASE_REPOSITORY@$BASE_DIGEST\n")
	pinned := regexp.MustCompile(`(?m)^ARG BASE_DIGEST=(sha256:[0-9a-f]{64})$`).FindStringSubmatch(dockerfile)
	if pinned == nil {
		t.Fatal("the Dockerfile pins no digest")
	}
	script := replace(t, documented(t, "The base image")[0],
		"mirror.example.com/distroless/base-nossl-debian13", repository)
	wantIn(t, failingMake(t, script), "pull the base "+repository+"@"+pinned[1])
}

func TestMissingCrossCompilerIsNamed(t *testing.T) {
	download(t)
	mirror := baseimage.NewRegistry()
	defer mirror.Close()
	foreign := foreignArchitecture()
	out := failingMake(t, "make dist CC_"+foreign.Name+"=no-such-gcc", "BASE_REPOSITORY="+mirror.Repository("base"))
	wantIn(t, out, "needs the C compiler no-such-gcc")
	wantIn(t, out, "libc6-dev-"+foreign.Name+"-cross")
}
