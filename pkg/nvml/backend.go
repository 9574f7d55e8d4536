// Package nvml reads and changes a machine's GPUs through NVIDIA's management
// library, and says what a container needs in order to use them.
//
// A [Client] does the work on a [Backend]: the host's driver ([NewHost]) or the
// simulator in package sim. The same code runs on both. It never waits long for
// the driver, and a fault of one GPU costs only that GPU.
package nvml

import (
	"context"
	"errors"
	"fmt"
	"os/exec"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// Errors that callers can test for with errors.Is.
var (
	// ErrNoDriver means that the library or the kernel module is absent.
	ErrNoDriver = errors.New("the NVIDIA driver is not loaded")
	// ErrDriverMismatch means that the library and the kernel module are of
	// different versions, as they are in the middle of an upgrade.
	ErrDriverMismatch = errors.New("the NVIDIA library does not match the kernel module")
	// ErrRestartRequired accompanies ErrDriverMismatch when the library was
	// replaced after this process loaded it. A process cannot unload NVML, so it
	// should exit and be started again.
	ErrRestartRequired = errors.New("the NVIDIA library was replaced, and only a new process can load it")
	// ErrUnsupported means that the machine has GPUs of a kind that cannot be
	// served.
	ErrUnsupported = errors.New("this platform is not supported")
	// ErrResetRequired means that a change takes effect at the GPU's next reset.
	ErrResetRequired = errors.New("the GPU must be reset")
	// ErrInUse means that a process is using what was to be changed.
	ErrInUse = errors.New("the GPU is in use")
)

// Backend is what differs between hardware and simulation: the library, and the
// facts that NVML does not give. Callers only hand it to [New].
type Backend interface {
	// Open returns the initialised library, which the caller shuts down.
	Open() (gonvml.Interface, error)

	// BootID returns a value that changes at each boot.
	BootID() (string, error)
	// MachineType returns the machine's product name, or "".
	MachineType() string
	// HasGPUs is false only if the machine is known to have no NVIDIA GPU.
	HasGPUs() bool
	// NeedsFabricManager reports whether the driver drives NVSwitches of this
	// machine, and so keeps CUDA from starting until their manager has.
	NeedsFabricManager() bool
	// Locate returns what is known of a PCI address, and its NUMA node.
	Locate(address string) (pci gpu.PCI, numaNode int)

	// CommonEdits returns what every GPU container needs.
	CommonEdits(lib gonvml.Interface) (specs.ContainerEdits, error)
	// DeviceEdits returns what a container needs for one device.
	DeviceEdits(lib gonvml.Interface, device Device) (specs.ContainerEdits, error)
	// FeatureEdits returns what a container needs for an optional feature.
	FeatureEdits(lib gonvml.Interface, feature Feature) (specs.ContainerEdits, error)
	// DeviceNodes returns the nodes of one device.
	DeviceNodes(device Device) ([]DeviceNode, error)
	// ControlNodes returns the nodes that all devices share.
	ControlNodes() []DeviceNode
	// IMEXChannel returns the node of an IMEX channel, if the machine has it.
	IMEXChannel(id int) (node DeviceNode, exists bool)

	// Command returns a command that runs one of the driver's programs, with an environment of its own.
	Command(ctx context.Context, program Program, args ...string) (*exec.Cmd, error)

	// DriverChanged reports whether the driver may have gained or lost files
	// since the last call of CommonEdits.
	DriverChanged() bool
	// CheckEdits fails if a file or node that the edits name is gone.
	CheckEdits(edits specs.ContainerEdits) error
	// CheckLibrary fails if the installed library is no longer the loaded one.
	CheckLibrary() error
}

// Device is what a container can be given: a GPU, or a MIG instance of it.
type Device struct {
	GPU gpu.GPU
	// MIG is nil for the whole GPU.
	MIG *gpu.MIGInstance
}

// UUID returns the UUID of the MIG instance, or else of the GPU.
func (d Device) UUID() string {
	if d.MIG != nil {
		return d.MIG.UUID
	}
	return d.GPU.UUID
}

// DeviceNode is a character device to give to a container.
type DeviceNode struct {
	// Path is where the container sees it.
	Path     string
	HostPath string
}

// IMEXChannelPath returns where a container sees an IMEX channel.
func IMEXChannelPath(id int) string {
	return fmt.Sprintf("/dev/nvidia-caps-imex-channels/channel%d", id)
}

// Feature is an optional part of NVIDIA's stack that has devices of its own.
type Feature string

// The features, by the names of their CDI classes.
const (
	FeatureGDRCopy Feature = "gdrcopy"
	FeatureGDS     Feature = "gds"
	FeatureMOFED   Feature = "mofed"
)

// explain adds this package's error to the NVML codes that have one.
func explain(err error) error {
	var code gonvml.Return
	if !errors.As(err, &code) {
		return err
	}
	meaning, ok := map[gonvml.Return]error{
		gonvml.ERROR_LIBRARY_NOT_FOUND:       ErrNoDriver,
		gonvml.ERROR_DRIVER_NOT_LOADED:       ErrNoDriver,
		gonvml.ERROR_LIB_RM_VERSION_MISMATCH: ErrDriverMismatch,
		gonvml.ERROR_RESET_REQUIRED:          ErrResetRequired,
		gonvml.ERROR_IN_USE:                  ErrInUse,
	}[code]
	if !ok || errors.Is(err, meaning) {
		return err
	}
	return fmt.Errorf("%w: %w", meaning, err)
}

// check turns the result of a call into an error that says what was being done.
func check(doing string, code gonvml.Return) error {
	if code == gonvml.SUCCESS {
		return nil
	}
	return fmt.Errorf("%s: %w", doing, code)
}

// driverGone reports whether err means that NVML has to be opened again.
func driverGone(err error) bool {
	return errors.Is(err, gonvml.ERROR_UNINITIALIZED) ||
		errors.Is(err, gonvml.ERROR_DRIVER_NOT_LOADED) ||
		errors.Is(err, gonvml.ERROR_LIB_RM_VERSION_MISMATCH)
}
