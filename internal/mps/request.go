// Package mps runs the control daemons of NVIDIA's Multi-Process Service.
//
// A daemon's clients fail when it ends, so it is not a child of the agent. The agent writes
// a [Request] for each daemon that it needs through [Requests]. A [Supervisor], in a pod of its
// own, runs the daemons and writes each one's [Status]. The two share nothing but these files.
package mps

import (
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// The variables that CUDA reads in a client.
const (
	EnvPipeDirectory = "CUDA_MPS_PIPE_DIRECTORY"
	// EnvThreadPercentage and EnvMemoryLimit can only lower the daemon's limits.
	EnvThreadPercentage = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
	EnvMemoryLimit      = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
)

// SharedMemoryPath is where a daemon and its clients must see the same folder.
const SharedMemoryPath = "/dev/shm"

// ClaimPipePath is where a container with a claim has its daemon's pipe folder.
const ClaimPipePath = "/tmp/nvidia-mps"

// Mebibyte is the unit of memory limits.
const Mebibyte = 1 << 20

// AllThreads is the thread percentage that limits nothing.
const AllThreads = 100

// word keeps a UUID to one item of a list, and a name to a plain path.
var word = regexp.MustCompile(`^[A-Za-z0-9][-A-Za-z0-9_./]*$`)

// Request asks for one control daemon. It is a stored format.
type Request struct {
	// ID is new whenever a request is made or changed, so that an earlier daemon's Status is not taken for its own.
	ID string `json:"id"`
	// Name is the daemon's folder under Host.Root.
	Name string `json:"name"`
	// Owner is the agent that made the request. Its containers get the paths that NVIDIA's counterpart gives them.
	Owner v1alpha1.Mode `json:"owner"`
	Host  Host          `json:"host"`

	Devices []Device `json:"devices"`
	// ThreadPercent is the part of a device's threads that each client may use.
	ThreadPercent int `json:"threadPercent"`
	// MultiUser lets processes of different users be clients at once. Otherwise they take turns.
	MultiUser bool `json:"multiUser,omitempty"`
}

// Host says where things are on the node.
type Host struct {
	// Root holds the daemons' folders. The supervisor's container has it at the same path as the host.
	Root string `json:"root"`
	// DriverRoot and DevRoot hold the driver's files and its dev folder, as the agent's and the supervisor's
	// containers see them.
	DriverRoot string `json:"driverRoot,omitempty"`
	DevRoot    string `json:"devRoot,omitempty"`
}

// Device is a GPU or a MIG device that a daemon serves.
type Device struct {
	UUID string `json:"uuid"`
	// MemoryMiB is what each client may allocate on it. Zero is no limit.
	MemoryMiB int64 `json:"memoryMiB,omitempty"`
}

func (r Request) validate() error {
	badDevice := func(d Device) bool { return !word.MatchString(d.UUID) || d.MemoryMiB < 0 }
	switch {
	case r.ID == "":
		return errors.New("it has no ID")
	case !word.MatchString(r.Name) || path.Clean(r.Name) != r.Name:
		return fmt.Errorf("%q cannot name a daemon", r.Name)
	case !filepath.IsAbs(r.Host.Root):
		return fmt.Errorf("the MPS root %q is not an absolute path", r.Host.Root)
	case len(r.Devices) == 0 || slices.ContainsFunc(r.Devices, badDevice):
		return fmt.Errorf("%v is no list of devices", r.Devices)
	case r.ThreadPercent < 1 || r.ThreadPercent > AllThreads:
		return fmt.Errorf("%d is no thread percentage", r.ThreadPercent)
	}
	return nil
}

// sameDaemon reports whether a daemon that runs for one request serves the other too.
func (r *Request) sameDaemon(other *Request) bool {
	return r.Name == other.Name && r.Owner == other.Owner && r.Host.Root == other.Host.Root &&
		slices.Equal(r.Devices, other.Devices) && r.ThreadPercent == other.ThreadPercent && r.MultiUser == other.MultiUser
}

// Device returns nil if the daemon does not serve the device.
func (r *Request) Device(uuid string) *Device {
	if i := slices.IndexFunc(r.Devices, func(d Device) bool { return d.UUID == uuid }); i >= 0 {
		return &r.Devices[i]
	}
	return nil
}

func (r *Request) folder() string { return filepath.Join(r.Host.Root, r.Name) }

func (r *Request) logDir() string { return filepath.Join(r.folder(), "log") }

// PipeDir returns the host's folder of the daemon's sockets.
func (r *Request) PipeDir() string { return filepath.Join(r.folder(), "pipe") }

// ContainerPipeDir returns where the daemon's clients have PipeDir mounted.
func (r *Request) ContainerPipeDir() string {
	if r.Owner == v1alpha1.ModeDevicePlugin {
		return path.Join("/mps", r.Name, "pipe")
	}
	return ClaimPipePath
}

// SharedMemoryDir returns the host's folder that the daemon and its clients have at [SharedMemoryPath].
func (r *Request) SharedMemoryDir() string {
	if r.Owner == v1alpha1.ModeDevicePlugin {
		return filepath.Join(r.Host.Root, "shm")
	}
	return filepath.Join(r.folder(), "shm")
}

// Status is what a supervisor says of a daemon. It is a stored format.
type Status struct {
	// Request is the one that the daemon runs for.
	Request Request `json:"request"`
	// PID is the control daemon's, and 0 while there is none.
	PID int `json:"pid,omitempty"`
	// Ready is set while the daemon answers with the request's limits. Otherwise Message says why not.
	Ready   bool   `json:"ready,omitempty"`
	Message string `json:"message,omitempty"`
	// Incidents counts the times that the daemon ended, failed to start or had its limits changed.
	Incidents    int    `json:"incidents,omitempty"`
	LastIncident string `json:"lastIncident,omitempty"`
}
