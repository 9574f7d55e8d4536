// Package cuda launches a small kernel, or holds memory, with the libraries that a CDI spec mounts.
// It needs no CUDA toolkit, no container runtime and no root.
//
// The kernel runs in a child process, whose loader finds the spec's libraries
// first. The loader's own log then shows that it took none of NVIDIA's from
// anywhere else.
package cuda

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"

	"tags.cncf.io/container-device-interface/specs-go"
)

// ErrReserved means that no kernel was run, because a CUDA context of ours could lock another job out of the GPU.
var ErrReserved = errors.New("the GPU's compute mode is exclusive or prohibited")

const (
	// childVariable holds the device's UUID, in the child only.
	childVariable  = "GPUPACK_TEST_CUDA_DEVICE"
	reservedStatus = 3
)

// nvidiaLibrary matches the line that glibc logs for a library of the driver that it has loaded.
var nvidiaLibrary = regexp.MustCompile(`(?m)calling init: (.*/lib(?:cuda|nv)[^/\n]*)$`)

// RunIfChild does the child's work and exits, or else returns. Call it first in TestMain.
func RunIfChild() {
	device := os.Getenv(childVariable)
	if device == "" {
		return
	}
	work := runKernel
	if size := os.Getenv(holdVariable); size != "" {
		work = func() error { return hold(size) }
	}
	switch err := withContext(device, work); {
	case errors.Is(err, ErrReserved):
		os.Exit(reservedStatus)
	case err != nil:
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Launch runs the kernel on the GPU or MIG instance with the given UUID, and checks
// its result. It returns the driver's libraries that were used. dir is an empty folder.
func Launch(ctx context.Context, dir, deviceUUID string, edits specs.ContainerEdits) (libraries []string, err error) {
	child, err := newChild(ctx, dir, deviceUUID, edits)
	if err != nil {
		return nil, err
	}
	loaderLog := filepath.Join(dir, "loader")
	child.Env = append(child.Env, "LD_DEBUG=libs", "LD_DEBUG_OUTPUT="+loaderLog)
	if output, err := child.CombinedOutput(); child.ProcessState.ExitCode() == reservedStatus {
		return nil, ErrReserved
	} else if err != nil {
		return nil, fmt.Errorf("launch the kernel: %w: %s", err, output)
	}
	log, err := os.ReadFile(fmt.Sprintf("%s.%d", loaderLog, child.Process.Pid))
	if err != nil {
		return nil, err
	}
	return mountedLibraries(log, edits.Mounts)
}

func newChild(ctx context.Context, dir, deviceUUID string, edits specs.ContainerEdits) (*exec.Cmd, error) {
	if err := linkLibraries(dir, edits.Mounts); err != nil {
		return nil, err
	}
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	child := exec.CommandContext(ctx, self)
	// Without the cache the driver has to compile the kernel, and writes nothing to the home folder.
	child.Env = append(slices.Clone(edits.Env), childVariable+"="+deviceUUID, "CUDA_VISIBLE_DEVICES="+deviceUUID,
		"CUDA_CACHE_DISABLE=1", "LD_LIBRARY_PATH="+dir)
	return child, nil
}

// linkLibraries gives each mounted library the names that it has in a container:
// its own, and the soname that the spec's hook has ldconfig link to it.
func linkLibraries(dir string, mounts []*specs.Mount) error {
	for _, mount := range mounts {
		for _, soname := range sonames(mount.HostPath) {
			for _, name := range []string{filepath.Base(mount.ContainerPath), soname} {
				err := os.Symlink(mount.HostPath, filepath.Join(dir, name))
				if err != nil && !errors.Is(err, fs.ErrExist) {
					return err
				}
			}
		}
	}
	return nil
}

// sonames returns the soname of a 64-bit library. It returns none for the programs, sockets and firmware
// that a spec also mounts.
func sonames(path string) []string {
	file, err := elf.Open(path)
	if err != nil {
		return nil
	}
	defer file.Close()
	names, err := file.DynString(elf.DT_SONAME)
	if err != nil || file.Class != elf.ELFCLASS64 {
		return nil
	}
	return names
}

// mountedLibraries returns the driver's libraries in the loader's log, which must all be mounted.
func mountedLibraries(log []byte, mounts []*specs.Mount) (libraries []string, err error) {
	for _, match := range nvidiaLibrary.FindAllSubmatch(log, -1) {
		path := string(match[1])
		loaded, err := os.Stat(path)
		if err != nil {
			return nil, err
		}
		i := slices.IndexFunc(mounts, func(mount *specs.Mount) bool {
			mounted, err := os.Stat(mount.HostPath)
			return err == nil && os.SameFile(loaded, mounted)
		})
		if i < 0 {
			return nil, fmt.Errorf("CUDA loaded %s, which the CDI spec does not mount", path)
		}
		libraries = append(libraries, filepath.Base(mounts[i].ContainerPath))
	}
	if len(libraries) == 0 {
		return nil, fmt.Errorf("the loader's log does not show libcuda:\n%s", log)
	}
	slices.Sort(libraries)
	return slices.Compact(libraries), nil
}
