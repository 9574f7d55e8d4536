package nvml

import (
	"fmt"
	"path/filepath"
	"slices"
	"sync"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/nvidia-container-toolkit/pkg/lookup"
)

const libraryName = "libnvidia-ml.so.1"

// otherLibraryDirs are the patterns of folders, under the driver root, that the
// toolkit finds neither in its own list nor in /etc/ld.so.cache.
var otherLibraryDirs = []string{
	// Talos
	"/usr/local/glibc/usr/lib", "/usr/local/lib",
	// Bottlerocket, whose /usr is a link into its sys-root
	"/*-bottlerocket-linux-gnu/sys-root/usr/lib", "/*-bottlerocket-linux-gnu/sys-root/usr/lib/nvidia/tesla",
	// WSL, so that the agent can say that it is unsupported
	"/usr/lib/wsl/lib",
}

// loaded is the process's library. There can be only one: the dynamic loader
// binds the program's calls to the first for good, whatever is opened later.
var loaded struct {
	sync.Mutex
	lib  gonvml.Interface
	path string
}

func loadedPath() string {
	loaded.Lock()
	defer loaded.Unlock()
	return loaded.path
}

func (h *host) Open() (gonvml.Interface, error) {
	path := h.findLibrary()
	if path != libraryName && h.hasNode("/dev/dxg") && !h.hasNode("/dev/nvidiactl") {
		return nil, fmt.Errorf("%w: under WSL all GPUs share /dev/dxg, so no container could be held to its own",
			ErrUnsupported)
	}
	loaded.Lock()
	defer loaded.Unlock()
	lib := loaded.lib
	if lib == nil {
		lib = gonvml.New(gonvml.WithLibraryPath(path))
	}
	code := lib.Init()
	if loaded.lib == nil && code != gonvml.ERROR_LIBRARY_NOT_FOUND {
		loaded.lib, loaded.path = lib, path
	}
	replaced := loaded.lib != nil && path != loaded.path && path != libraryName
	switch {
	case code == gonvml.SUCCESS:
		return lib, nil
	case replaced && (code == gonvml.ERROR_LIB_RM_VERSION_MISMATCH || code == gonvml.ERROR_LIBRARY_NOT_FOUND):
		return nil, fmt.Errorf("%w: %s is now %s: %w",
			ErrRestartRequired, loaded.path, path, gonvml.ERROR_LIB_RM_VERSION_MISMATCH)
	case code == gonvml.ERROR_LIBRARY_NOT_FOUND && path == libraryName:
		return nil, fmt.Errorf("%s is neither under %s nor on the loader's path: %w", libraryName, h.DriverRoot, code)
	}
	return nil, fmt.Errorf("%s: %w", path, code)
}

// findLibrary follows links, so that the path tells the version. It returns the
// bare name if only the dynamic loader is left to try.
func (h *host) findLibrary() string {
	if h.Library != "" {
		if path, err := filepath.EvalSymlinks(h.Library); err == nil {
			return path
		}
		return h.Library
	}
	usual := lookup.NewLibraryLocator(lookup.WithRoot(h.DriverRoot), lookup.WithLogger(toolkitLog{}))
	if paths, err := lookup.First(usual, h.otherLibraries()).Locate(libraryName); err == nil && len(paths) > 0 {
		return paths[0]
	}
	return libraryName
}

func (h *host) otherLibraries() lookup.Locator {
	return lookup.NewSymlinkLocator(
		lookup.WithRoot(h.DriverRoot), lookup.WithSearchPaths(otherLibraryDirs...), lookup.WithLogger(toolkitLog{}))
}

// librarySearchPaths is empty unless the driver is in one of otherLibraryDirs,
// because any path replaces all of the toolkit's own.
func (h *host) librarySearchPaths() []string {
	path := loadedPath()
	if others, _ := h.otherLibraries().Locate(filepath.Base(path)); slices.Contains(others, path) {
		return []string{filepath.Dir(path)}
	}
	return nil
}

func (h *host) CheckLibrary() error {
	path := loadedPath()
	if !filepath.IsAbs(path) {
		return nil // The dynamic loader found it, and did not say where.
	}
	// The link beside the library spares a whole search while nothing has changed.
	if current, _ := filepath.EvalSymlinks(filepath.Join(filepath.Dir(path), libraryName)); current == path {
		return nil
	}
	switch current := filepath.Base(h.findLibrary()); current {
	case filepath.Base(path):
		return nil
	case libraryName:
		return fmt.Errorf("%w: %s is no longer under %s", ErrNoDriver, filepath.Base(path), h.HostDriverRoot)
	default:
		return fmt.Errorf("%w: %s was replaced by %s; reboot, or reload the kernel module",
			ErrDriverMismatch, filepath.Base(path), current)
	}
}
