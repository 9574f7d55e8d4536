// Package standin builds a driver root around a small libnvidia-ml.so.1, so that
// tests reach what the simulator bypasses: cgo, the dynamic loader, NVIDIA's CDI
// generator and its hooks. It needs a C compiler and the go command.
package standin

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// What the library reports. GPU 0 is /dev/nvidia1, and GPU 1 is /dev/nvidia0.
const (
	Version = "470.256.02"
	GPU0    = "GPU-00000000-0000-4000-8000-00000000000a"
	GPU1    = "GPU-00000000-0000-4000-8000-00000000000b"
	MIG     = "MIG-00000000-0000-4000-8000-00000000000c"
)

// Minor returns N of a GPU's /dev/nvidiaN.
func Minor(uuid string) int {
	if uuid == GPU0 {
		return 1
	}
	return 0
}

// LibraryDir is where a driver root has its libraries.
const LibraryDir = "/usr/lib64"

// Other files of a driver root.
const (
	PersistencedSocket = "/run/nvidia-persistenced/socket"
	SandboxUtilsMark   = "/sandboxutils-started"
)

var (
	//go:embed driver/nvml.c
	librarySource string
	//go:embed driver/processes.c
	processesSource string
	//go:embed driver/nvidia-smi
	nvidiaSMI string
)

// Root is a directory that holds a driver.
type Root string

// Options varies the driver.
type Options struct {
	// Version defaults to Version.
	Version string
	// MIG puts GPU 1 in MIG mode, with one 3g.20gb instance.
	MIG bool
	// MemoryCaps adds the calls that cap a cgroup's GPU memory.
	MemoryCaps bool
}

// Build installs and loads the driver, and makes its device nodes. It needs root.
func (r Root) Build(ctx context.Context) error {
	if err := r.Install(ctx, Options{}); err != nil {
		return err
	}
	return errors.Join(r.LoadModule(Version), r.MakeNodes("nvidia0", "nvidia1", "nvidiactl", "nvidia-uvm"))
}

// Path returns the path of a file in the root.
func (r Root) Path(elements ...string) string {
	return filepath.Join(append([]string{string(r)}, elements...)...)
}

// Install writes the driver's files, and makes its libraries the current ones.
func (r Root) Install(ctx context.Context, options Options) error {
	version := cmp.Or(options.Version, Version)
	for _, dir := range []string{LibraryDir, "usr/bin", "dev"} {
		if err := os.MkdirAll(r.Path(dir), 0o755); err != nil {
			return err
		}
	}
	headers, err := exec.CommandContext(ctx, "go", "list",
		"-f", "{{.Dir}}", "github.com/NVIDIA/go-nvml/pkg/nvml").Output()
	if err != nil {
		return fmt.Errorf("find go-nvml's header: %w", err)
	}
	flags := []string{"-I" + strings.TrimSpace(string(headers)), fmt.Sprintf("-DDRIVER_VERSION=%q", version)}
	if options.MIG {
		flags = append(flags, "-DWITH_MIG")
	}
	source := librarySource + processesSource
	if options.MemoryCaps {
		source += capsSource
	}
	return errors.Join(
		r.compile(ctx, "libnvidia-ml", version, source, flags...),
		r.compile(ctx, "libcuda", version, "int cuInit(unsigned int flags) { return 100; }"),
		os.WriteFile(r.Path("usr/bin/nvidia-smi"), []byte(strings.ReplaceAll(nvidiaSMI, "@VERSION@", version)), 0o755),
	)
}

func (r Root) compile(ctx context.Context, name, version, source string, flags ...string) error {
	file, link := name+".so."+version, name+".so.1"
	flags = append(flags, "-Wall", "-Werror", "-Wno-deprecated-declarations", "-shared", "-fPIC",
		"-Wl,-soname,"+link, "-o", r.Path(LibraryDir, file), "-x", "c", "-", "-ldl")
	compiler := exec.CommandContext(ctx, "cc", flags...)
	compiler.Stdin = strings.NewReader(source)
	if output, err := compiler.CombinedOutput(); err != nil {
		return fmt.Errorf("compile %s: %w\n%s", file, err, output)
	}
	if err := os.Remove(r.Path(LibraryDir, link)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return os.Symlink(file, r.Path(LibraryDir, link))
}

// Upgrade replaces the driver's files as a package manager does: the old version's
// are removed, and the kernel module stays as it is.
func (r Root) Upgrade(ctx context.Context, version string) error {
	old, _ := filepath.Glob(r.Path(LibraryDir, "*.so.*.*")) // Only a malformed pattern fails.
	err := r.Install(ctx, Options{Version: version})
	for _, file := range old {
		err = errors.Join(err, os.Remove(file))
	}
	return err
}

// InstallSandboxUtils adds the library that newer drivers have. Starting
// it makes the file SandboxUtilsMark, and fails.
func (r Root) InstallSandboxUtils(ctx context.Context) error {
	source := fmt.Sprintf("#include <stdio.h>\n"+
		"int nvSandboxUtilsInit(void *input) { fclose(fopen(%q, \"w\")); return 2; }\n", r.Path(SandboxUtilsMark))
	return r.compile(ctx, "libnvidia-sandboxutils", Version, source)
}

// StartPersistenced leaves the socket that nvidia-persistenced has while it runs.
func (r Root) StartPersistenced() error {
	return errors.Join(os.MkdirAll(filepath.Dir(r.Path(PersistencedSocket)), 0o755),
		unix.Mknod(r.Path(PersistencedSocket), unix.S_IFSOCK|0o666, 0))
}

// StopPersistenced removes the socket, as the daemon does.
func (r Root) StopPersistenced() error { return os.Remove(r.Path(PersistencedSocket)) }

// LoadModule makes the library find a kernel module of the given version.
func (r Root) LoadModule(version string) error {
	return os.WriteFile(r.Path("module-version"), []byte(version), 0o644)
}

// RaiseXID makes GPU 1 report an XID.
func (r Root) RaiseXID(xid int) error {
	return os.WriteFile(r.Path("xid"), fmt.Append(nil, xid), 0o644)
}

// MakeNodes makes device nodes under dev that are /dev/null. It needs root.
func (r Root) MakeNodes(names ...string) error {
	for _, name := range names {
		path := r.Path("dev", name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		if err := unix.Mknod(path, unix.S_IFCHR, int(unix.Mkdev(1, 3))); err != nil {
			return fmt.Errorf("make %s: %w", path, err)
		}
		if err := os.Chmod(path, 0o666); err != nil {
			return err
		}
	}
	return nil
}
