package nvml

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/NVIDIA/nvidia-container-toolkit/pkg/lookup"
	securejoin "github.com/cyphar/filepath-securejoin"
	"github.com/google/renameio/v2"
)

// Command runs a program of the driver root with this process's C library, and so needs no chroot.
func (h *host) Command(ctx context.Context, program Program, args ...string) (*exec.Cmd, error) {
	paths, err := lookup.NewExecutableLocator(toolkitLog{}, h.DriverRoot).Locate(string(program))
	if err != nil || len(paths) == 0 {
		return nil, fmt.Errorf("it is not under the driver root %s", h.HostDriverRoot)
	}
	path, err := h.resolve(paths[0])
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, path, args...)
	// The control daemon starts nvidia-cuda-mps-server, which lies beside it, by name.
	cmd.Env = []string{"PATH=" + filepath.Dir(paths[0])}
	switch library := h.findLibrary(); {
	case !filepath.IsAbs(library): // The dynamic loader finds the driver by itself.
	case program == ProgramSMI:
		cmd.Env = append(cmd.Env, "LD_PRELOAD="+library)
	case h.LibraryLinks != "":
		if err := h.linkLibraries(filepath.Dir(library)); err != nil {
			return nil, fmt.Errorf("link the driver's libraries: %w", err)
		}
		cmd.Env = append(cmd.Env, "LD_LIBRARY_PATH="+h.LibraryLinks)
	}
	return cmd, nil
}

// resolve follows the links in a path under the driver root as the host would.
func (h *host) resolve(path string) (string, error) {
	return securejoin.SecureJoin(h.DriverRoot, strings.TrimPrefix(path, h.DriverRoot))
}

// linkLibraries fills LibraryLinks with the driver's libraries. Their own folder cannot be
// on the library path: it may have the host's C library, which would not fit our loader.
func (h *host) linkLibraries(dir string) error {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	// An MPS server runs as its client's user.
	if err := os.MkdirAll(h.LibraryLinks, 0o755); err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); !strings.HasPrefix(name, "libcuda.so") && !strings.HasPrefix(name, "libnvidia-") {
			continue
		}
		target, err := h.resolve(filepath.Join(dir, entry.Name()))
		if err != nil {
			return err
		}
		link := filepath.Join(h.LibraryLinks, entry.Name())
		if current, _ := os.Readlink(link); current != target {
			if err := renameio.Symlink(target, link); err != nil {
				return err
			}
		}
	}
	return nil
}
