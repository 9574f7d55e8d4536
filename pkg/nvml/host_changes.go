package nvml

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
	"tags.cncf.io/container-device-interface/specs-go"
)

// daemonFiles are the files of NVIDIA's daemons that the toolkit mounts, under
// the driver root. They exist only while those daemons run.
var daemonFiles = []string{
	"/run/nvidia-persistenced/socket", "/var/run/nvidia-persistenced/socket",
	"/run/nvidia-fabricmanager/socket", "/var/run/nvidia-fabricmanager/socket",
	"/tmp/nvidia-mps",
}

func (h *host) DriverChanged() bool { return h.searched != h.driverStamp() }

// driverStamp returns a value that changes when a search could find files that the last
// one did not. It takes a few calls of stat, where a search reads the whole linker cache.
func (h *host) driverStamp() string {
	var stamp strings.Builder
	for _, dir := range []string{filepath.Dir(loadedPath()), filepath.Join(h.DriverRoot, "usr/bin")} {
		if info, err := os.Stat(dir); err == nil {
			fmt.Fprintln(&stamp, dir, info.ModTime().UnixNano())
		}
	}
	for _, file := range daemonFiles {
		if _, err := os.Stat(filepath.Join(h.DriverRoot, file)); err == nil {
			fmt.Fprintln(&stamp, file)
		}
	}
	fmt.Fprintln(&stamp, h.nodes(optionalControlNodes))
	return stamp.String()
}

func (h *host) CheckEdits(edits specs.ContainerEdits) error {
	for _, mount := range edits.Mounts {
		if mount.HostPath == os.DevNull {
			continue // The toolkit's marker is not under the driver root.
		}
		local := filepath.Join(h.DriverRoot, strings.TrimPrefix(mount.HostPath, h.HostDriverRoot))
		if _, err := os.Stat(local); err != nil {
			return fmt.Errorf("the file %s is missing", mount.HostPath)
		}
	}
	for _, node := range edits.DeviceNodes {
		var stat unix.Stat_t
		if unix.Stat(filepath.Join(h.devRoot(), node.Path), &stat) != nil {
			return h.missingNode(node.Path)
		}
		// A kernel module may get another major number when it is loaded again.
		if node.Major != 0 && stat.Rdev != unix.Mkdev(uint32(node.Major), uint32(node.Minor)) {
			return fmt.Errorf("the device node %s has other numbers now", node.HostPath)
		}
	}
	return nil
}
