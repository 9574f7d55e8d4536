package main

import (
	"bytes"
	"debug/elf"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/validate"

	"github.com/gpupack/gpupack/test/baseimage"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func compile(t *testing.T, output, source string, flags ...string) string {
	t.Helper()
	compiler := exec.CommandContext(t.Context(), "cc",
		append([]string{"-o", output, "-x", "c", "-", "-x", "none"}, flags...)...)
	compiler.Stdin = strings.NewReader(source)
	if out, err := compiler.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return output
}

// linkedToNewerGlibc returns a program that needs a libm from the future.
func linkedToNewerGlibc(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	must(t, os.WriteFile(dir+"/versions", []byte("GLIBC_2.99 { global: newer; };"), 0o644))
	libm := compile(t, dir+"/libm.so.6", "int newer(void) { return 0; }",
		"-shared", "-fPIC", "-Wl,-soname,libm.so.6,--version-script="+dir+"/versions")
	return compile(t, dir+"/program", "int newer(void); int main(void) { return newer(); }", libm)
}

// forAnotherMachine returns a copy of a program whose header says s390x.
func forAnotherMachine(t *testing.T, program string) string {
	t.Helper()
	const machineOffset = 18
	content, err := os.ReadFile(program)
	must(t, err)
	content[machineOffset] = byte(elf.EM_S390)
	must(t, os.WriteFile(program+"-s390x", content, 0o755))
	return program + "-s390x"
}

// hostBase returns this machine's architecture, and the stand-in base's files for it.
func hostBase(t *testing.T) (baseimage.Architecture, []baseimage.File) {
	t.Helper()
	i := slices.IndexFunc(baseimage.Architectures, func(a baseimage.Architecture) bool {
		return a.Name == runtime.GOARCH
	})
	if i < 0 {
		t.Skipf("gpupack is not released for %s", runtime.GOARCH)
	}
	files, err := baseimage.Architectures[i].Files(t.Context())
	must(t, err)
	return baseimage.Architectures[i], files
}

func serve(t *testing.T, arch baseimage.Architecture, files []baseimage.File) name.Digest {
	t.Helper()
	t.Setenv("DOCKER_CONFIG", t.TempDir())
	registry := baseimage.NewRegistry()
	t.Cleanup(registry.Close)
	image, err := arch.Image(files)
	must(t, err)
	base, err := registry.Serve(t.Context(), image)
	must(t, err)
	return base
}

func TestImageIsTheBaseAndThePrograms(t *testing.T) {
	arch, files := hostBase(t)
	base := serve(t, arch, files)
	program := compile(t, t.TempDir()+"/program", "int main(void) { return 0; }")
	o := options{
		tag: "localhost/test:1", out: program + ".tar", arch: arch.Name, base: &base, programs: []string{program},
	}
	must(t, o.run())

	image, err := tarball.ImageFromPath(o.out, nil)
	must(t, err)
	must(t, validate.Image(image))
	root, err := readRootFS(image)
	must(t, err)
	content, err := os.ReadFile(program)
	must(t, err)
	for _, file := range append(files, baseimage.File{Name: "usr/bin/program", Content: content}) {
		if !bytes.Equal(root.content["/"+file.Name], file.Content) {
			t.Errorf("the image has another %s", file.Name)
		}
		delete(root.content, "/"+file.Name)
	}
	for extra := range root.content {
		t.Errorf("%s is neither the base's nor a program", extra)
	}
}

func TestBaseMustRunThePrograms(t *testing.T) {
	arch, files := hostBase(t)
	without := func(unwanted string) []baseimage.File {
		return slices.DeleteFunc(slices.Clone(files), func(f baseimage.File) bool {
			return path.Base(f.Name) == unwanted
		})
	}
	// Debian 12's base has a real /lib, and an absolute link to the loader.
	unmerged := []baseimage.File{
		{Name: arch.Loader[1:], Target: "/lib/" + arch.Machine + "-linux-gnu/" + path.Base(arch.Loader)},
	}
	for _, file := range files {
		if file.Content != nil {
			unmerged = append(unmerged, baseimage.File{Name: strings.TrimPrefix(file.Name, "usr/"), Content: file.Content})
		}
	}
	const source = "int main(void) { return 0; }"
	plain := compile(t, t.TempDir()+"/program", source)
	loader := path.Base(arch.Loader)
	looped := append(without(loader), baseimage.File{Name: "usr" + arch.Loader, Target: arch.Loader})
	resolving := compile(t, plain+"-dns", source, "-Wl,--no-as-needed", "-lresolv")

	for name, test := range map[string]struct {
		files         []baseimage.File
		program, want string
	}{
		"Debian 13's layout": {files, plain, ""},
		"Debian 12's layout": {unmerged, plain, ""},
		"a newer glibc": {files, linkedToNewerGlibc(t),
			"needs GLIBC_2.99 of libm.so.6, which is newer than the base's"},
		"another machine":             {files, forAnotherMachine(t, plain), "it is built for EM_S390"},
		"no loader":                   {without(loader), plain, "the base lacks the loader " + arch.Loader},
		"a loop of links":             {looped, plain, "the base lacks the loader"},
		"no library for the driver":   {without("librt.so.1"), plain, "the base lacks librt.so.1"},
		"no library for the programs": {without("libresolv.so.2"), resolving, "the base lacks libresolv.so.2"},
	} {
		t.Run(name, func(t *testing.T) {
			base := serve(t, arch, test.files)
			o := options{
				tag: "localhost/test:1", out: filepath.Join(t.TempDir(), "image.tar"),
				arch: arch.Name, base: &base, programs: []string{test.program},
			}
			err := o.run()
			if (err == nil) != (test.want == "") || err != nil && !strings.Contains(err.Error(), test.want) {
				t.Errorf("got %v, want %q", err, test.want)
			}
			if _, missing := os.Stat(o.out); err != nil && missing == nil {
				t.Error("an archive was written all the same")
			}
		})
	}
}

func TestBaseMustHaveTheArchitecture(t *testing.T) {
	arch, files := hostBase(t)
	index := serve(t, arch, files)
	image, err := arch.Image(files)
	must(t, err)
	digest, err := image.Digest()
	must(t, err)
	other := map[string]string{"amd64": "arm64", "arm64": "amd64"}[arch.Name]
	for base, want := range map[name.Digest]string{
		index:                                   "no child with platform linux/" + other,
		index.Context().Digest(digest.String()): "not a multi-platform index",
	} {
		if _, err := buildOnBase(base, other, nil); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestBaseMustBePinned(t *testing.T) {
	for _, base := range []string{
		"", "@", "localhost:5000/base:latest", "localhost:5000/base@", "base@sha256:" + strings.Repeat("0", 64),
	} {
		if err := new(options).setBase(base); err == nil {
			t.Errorf("%q is taken for a base", base)
		}
	}
}
