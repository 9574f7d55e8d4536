package soak

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

// Every node has the same hardware, so that it can serve in either mode: some
// whole GPUs, and a last one with fixed MIG instances.
const (
	wholeGPUs      = 5
	fixedInstances = 4
	machine        = `model: H100-80GB
count: 6
gpus:
- index: 5
  mig: [3g.40gb, 2g.20gb, 1g.10gb, 1g.10gb]
`
)

const stateDir = "/var/lib/kubelet/gpupack"

// profiles names the H100's GPU instance profiles by ID.
var profiles = map[int]string{19: "1g.10gb", 14: "2g.20gb", 9: "3g.40gb"}

// node is a lab node that the soak observes.
type node struct {
	*lab.Node

	namespace string
	checker   *check.Checker
	// gpus has the identity and size of each GPU.
	gpus []v1alpha1.GPUStatus
	// watching is held from taking a snapshot until it has been checked, so that snapshots stay in order.
	watching sync.Mutex
	// lists counts the calls of PodResources List that were answered.
	lists atomic.Int64
}

func newNode(ctx context.Context, n *lab.Node, namespace string, checker *check.Checker) (*node, error) {
	gpuNode, err := n.GPUNode(ctx)
	watched := &node{Node: n, namespace: namespace, checker: checker, gpus: gpuNode.Status.GPUs}
	return watched, errors.Join(err, os.MkdirAll(watched.keptLogs(), 0o755))
}

// watch gives the checker a snapshot of the node, unless the node is off. Errors can be ignored: if no
// snapshot ever succeeded, no pod would count as having run, and the soak would fail.
func (n *node) watch(ctx context.Context, load *load) {
	n.watching.Lock()
	defer n.watching.Unlock()
	snapshot, err := n.snapshot(ctx)
	// A container can end sooner than the load would next hear of its pod's eviction.
	if err == nil && n.checker.Misses(snapshot) {
		err = load.catchUp(ctx)
	}
	if err == nil {
		n.checker.Observe(snapshot)
	}
	n.keepLogs()
}

func (n *node) snapshot(ctx context.Context) (*check.Snapshot, error) {
	containers, err := n.Containers(ctx)
	if err != nil {
		return nil, err
	}
	gpus, err := n.hardware()
	daemons := daemonsOf(containers)
	// Listing is not atomic. The containers that still run now were all running while the hardware was read,
	// so only they are kept.
	containers = slices.DeleteFunc(containers, func(c lab.Container) bool {
		return c.Namespace != n.namespace || !c.Running()
	})
	return &check.Snapshot{Node: n.Name, Containers: containers, GPUs: gpus, Daemons: daemons}, err
}

// daemonsOf identifies the MPS daemon of each container by its socket, which a new daemon makes anew.
func daemonsOf(containers []lab.Container) map[string]string {
	daemons := map[string]string{}
	for _, c := range containers {
		if pipes := c.Env["CUDA_MPS_PIPE_DIRECTORY"]; pipes != "" {
			if socket, err := os.Stat(filepath.Join(c.Proc, "root", pipes, "control")); err == nil {
				daemons[c.ID] = socket.ModTime().String()
			}
		}
	}
	return daemons
}

// hardware reads the simulator's state from its file. Going through NVML would
// take events that are meant for the agents.
func (n *node) hardware() ([]check.GPU, error) {
	var state struct {
		GPUs map[string]struct {
			Enabled   bool
			Instances []struct {
				ID, Profile int
				Compute     []struct{ UUID string }
			}
		}
	}
	content, err := os.ReadFile(n.DiskPath(stateDir + "/simulated-gpus.json"))
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(content, &state); err != nil {
		return nil, err
	}
	var gpus []check.GPU
	for _, known := range n.gpus {
		stored := state.GPUs[known.UUID]
		gpu := check.GPU{
			MemoryBytes: known.Memory.Value() - known.ReservedMemory.Value(),
			MIGEnabled:  stored.Enabled, Instances: map[int]check.Instance{},
		}
		for _, instance := range stored.Instances {
			for _, compute := range instance.Compute {
				gpu.Instances[instance.ID] = check.Instance{Profile: profiles[instance.Profile], UUID: compute.UUID}
			}
		}
		gpus = append(gpus, gpu)
	}
	return gpus, nil
}

func (n *node) powerOff(ctx context.Context) error {
	n.watching.Lock()
	defer n.watching.Unlock()
	n.checker.PoweredOff(n.Name)
	return n.PowerOff(ctx)
}

// signal sends a signal to an agent, which an upgrade may be replacing.
func (n *node) signal(ctx context.Context, program, signal string) error {
	return lab.Poll(ctx, fmt.Sprintf("%s on %s to take SIG%s", program, n.Name, signal), func(ctx context.Context) error {
		agent, err := n.Agent(ctx, program)
		if err != nil {
			return err
		}
		return n.Signal(ctx, agent, signal)
	})
}

// files returns the host paths of the node's files that match the patterns.
func (n *node) files(ctx context.Context, patterns ...string) ([]string, error) {
	var all []string
	for _, pattern := range patterns {
		pattern, err := n.Path(ctx, pattern)
		if err != nil {
			return nil, err
		}
		all = append(all, glob(pattern)...)
	}
	return all, nil
}

func (n *node) keptLogs() string { return filepath.Join(n.LogDir(), "kept") }

// keepLogs saves the logs of gpupack's containers, which the kubelet deletes
// soon after they end.
func (n *node) keepLogs() {
	for _, log := range glob(filepath.Join(n.LogDir(), "pods", lab.SystemNamespace+"_*", "*", "*.log")) {
		pod := filepath.Base(filepath.Dir(filepath.Dir(log)))
		_ = os.Link(log, filepath.Join(n.keptLogs(), pod+"_"+filepath.Base(log))) // Most are kept already.
	}
}

// panics finds the crashes that a restart would hide among the faults.
func (n *node) panics() error {
	var errs []error
	for _, log := range glob(filepath.Join(n.keptLogs(), "*")) {
		text, err := os.ReadFile(log)
		errs = append(errs, err)
		for _, sign := range []string{" panic: ", " fatal error: ", "Observed a panic"} {
			if bytes.Contains(text, []byte(sign)) {
				errs = append(errs, check.NoCrash.Violated("%s has %q", log, sign))
			}
		}
	}
	return errors.Join(errs...)
}

func glob(pattern string) []string {
	paths, _ := filepath.Glob(pattern) // Only a malformed pattern fails.
	return paths
}
