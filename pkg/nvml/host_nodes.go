package nvml

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/NVIDIA/nvidia-container-toolkit/pkg/system/nvdevices"
	"golang.org/x/sys/unix"
)

// CUDA cannot start without the required nodes. The driver makes those of UVM
// only when a program on the host first uses it.
var (
	requiredControlNodes = []string{"/dev/nvidiactl", "/dev/nvidia-uvm"}
	optionalControlNodes = []string{"/dev/nvidia-uvm-tools", "/dev/nvidia-modeset"}
)

// devRoot is where this process sees the driver's dev directory.
func (h *host) devRoot() string {
	if h.DevRoot != "" {
		return h.DevRoot
	}
	if h.HostDevRoot == h.HostDriverRoot {
		if info, err := os.Stat(filepath.Join(h.DriverRoot, "dev")); err == nil && info.IsDir() {
			return h.DriverRoot
		}
	}
	return "/"
}

func (h *host) hasNode(path string) bool {
	info, err := os.Stat(filepath.Join(h.devRoot(), path))
	return err == nil && info.Mode()&fs.ModeCharDevice != 0
}

func (h *host) missingNode(path string) error {
	return fmt.Errorf("the device node %s is missing", filepath.Join(h.HostDevRoot, path))
}

func (h *host) nodes(paths []string) []DeviceNode {
	var nodes []DeviceNode
	for _, path := range paths {
		if h.hasNode(path) {
			nodes = append(nodes, DeviceNode{Path: path, HostPath: filepath.Join(h.HostDevRoot, path)})
		}
	}
	return nodes
}

func (h *host) ControlNodes() []DeviceNode {
	_ = h.ensureControlNodes() // Without CDI, the runtime's own hook can still make them.
	return h.nodes(slices.Concat(requiredControlNodes, optionalControlNodes))
}

func (h *host) DeviceNodes(device Device) ([]DeviceNode, error) {
	paths, err := h.ensureDeviceNodes(device)
	return h.nodes(paths), err
}

func (h *host) ensureControlNodes() error {
	for _, path := range requiredControlNodes {
		if h.hasNode(path) {
			continue
		}
		if err := h.createControlNodes(); !h.hasNode(path) {
			return errors.Join(h.missingNode(path), err)
		}
	}
	return nil
}

func (h *host) createControlNodes() error {
	options := []nvdevices.Option{nvdevices.WithDevRoot(h.devRoot()), nvdevices.WithLogger(toolkitLog{})}
	devices, err := nvdevices.New(options...)
	if err != nil {
		return err
	}
	if _, err := devices.Major("nvidiactl"); err != nil {
		return ErrNoDriver
	}
	if _, err := devices.Major("nvidia-uvm"); err != nil {
		if err := h.loadUVM(); err != nil {
			return err
		}
		if devices, err = nvdevices.New(options...); err != nil {
			return err
		}
	}
	return devices.CreateNVIDIAControlDevices()
}

// loadUVM runs the driver root's modprobe. The toolkit's helper for this needs a
// chroot program, which the image does not have.
func (h *host) loadUVM() error {
	ctx, cancel := context.WithTimeout(context.Background(), changeLimit)
	defer cancel()
	modprobe := exec.CommandContext(ctx, "/sbin/modprobe", "nvidia-uvm")
	modprobe.Dir, modprobe.SysProcAttr = "/", &syscall.SysProcAttr{Chroot: h.DriverRoot}
	if output, err := modprobe.CombinedOutput(); err != nil {
		return fmt.Errorf("load the kernel module nvidia-uvm: %w: %s", err, bytes.TrimSpace(output))
	}
	return nil
}

func (h *host) IMEXChannel(id int) (DeviceNode, bool) {
	if nodes := h.nodes([]string{IMEXChannelPath(id)}); len(nodes) > 0 {
		return nodes[0], true
	}
	return DeviceNode{}, false
}

// ensureDeviceNodes returns the paths of a device's nodes, and makes those that
// are missing. The driver leaves that to the first program that uses the GPU,
// which makes them in its own /dev: in our case, the container's.
func (h *host) ensureDeviceNodes(device Device) ([]string, error) {
	paths := []string{fmt.Sprintf("/dev/nvidia%d", device.GPU.Minor)}
	if !h.hasNode(paths[0]) {
		if err := h.createGPUNode(paths[0], device.GPU.Minor); err != nil {
			return nil, fmt.Errorf("%w, and cannot be made: %w", h.missingNode(paths[0]), err)
		}
	}
	if device.MIG == nil {
		return paths, nil
	}
	gpuInstance := fmt.Sprintf("gpu%d/gi%d", device.GPU.Minor, device.MIG.GPUInstanceID)
	computeInstance := fmt.Sprintf("%s/ci%d", gpuInstance, device.MIG.ComputeInstanceID)
	for _, capability := range []string{gpuInstance, computeInstance} {
		path, err := h.ensureCapabilityNode(capability + "/access")
		if err != nil {
			return nil, err
		}
		paths = append(paths, path)
	}
	return paths, nil
}

// createGPUNode follows the kernel module's parameters, as nvidia-modprobe does.
// Some distributions use them to keep the GPUs to one group.
func (h *host) createGPUNode(path string, minor int) error {
	devices, err := nvdevices.New(nvdevices.WithLogger(toolkitLog{}))
	if err != nil {
		return err
	}
	major, err := devices.Major("nvidiactl") // The GPUs share it.
	if err != nil {
		return ErrNoDriver
	}
	if h.moduleParameter("ModifyDeviceFiles", 1) == 0 {
		return errors.New("the kernel module was loaded with NVreg_ModifyDeviceFiles=0")
	}
	mode := fs.FileMode(h.moduleParameter("DeviceFileMode", 0o666))
	if err := h.makeNode(path, uint32(major), uint32(minor), mode); err != nil {
		return err
	}
	owner, group := h.moduleParameter("DeviceFileUID", 0), h.moduleParameter("DeviceFileGID", 0)
	return os.Chown(filepath.Join(h.devRoot(), path), int(owner), int(group))
}

func (h *host) ensureCapabilityNode(capability string) (string, error) {
	minor, err := h.capabilityMinor(capability)
	if err != nil {
		return "", err
	}
	path := fmt.Sprintf("/dev/nvidia-caps/nvidia-cap%d", minor)
	if h.hasNode(path) {
		return path, nil
	}
	major, err := lookUpNumber(filepath.Join(h.proc, "devices"), "nvidia-caps")
	if err != nil {
		return "", err
	}
	return path, h.makeNode(path, major, minor, 0o444)
}

func (h *host) capabilityMinor(capability string) (uint32, error) {
	known := &h.capabilityMinors
	known.Lock()
	defer known.Unlock()
	if minor, ok := known.byName[capability]; ok {
		return minor, nil
	}
	minor, err := lookUpNumber(filepath.Join(h.proc, "driver/nvidia-caps/mig-minors"), capability)
	if err != nil {
		return 0, err
	}
	if known.byName == nil {
		known.byName = map[string]uint32{}
	}
	known.byName[capability] = minor
	return minor, nil
}

// makeNode succeeds if another program has just made the node too.
func (h *host) makeNode(path string, major, minor uint32, mode fs.FileMode) error {
	file := filepath.Join(h.devRoot(), path)
	if err := os.MkdirAll(filepath.Dir(file), 0o755); err != nil {
		return err
	}
	if err := unix.Mknod(file, unix.S_IFCHR, int(unix.Mkdev(major, minor))); err != nil && !h.hasNode(path) {
		return fmt.Errorf("create %s: %w", file, err)
	}
	return os.Chmod(file, mode.Perm())
}

// lookUpNumber reads a table whose rows are a name and a number, in either order.
func lookUpNumber(file, name string) (uint32, error) {
	table, err := os.ReadFile(file)
	if err != nil {
		return 0, err
	}
	for row := range strings.Lines(string(table)) {
		cells := strings.Fields(row)
		if i := slices.Index(cells, name); i >= 0 && len(cells) == 2 {
			number, err := strconv.ParseUint(cells[1-i], 10, 32)
			if err != nil {
				return 0, fmt.Errorf("%s: %w", file, err)
			}
			return uint32(number), nil
		}
	}
	return 0, fmt.Errorf("%s does not list %s", file, name)
}
