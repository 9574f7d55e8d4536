// Package memorycap has the NVIDIA driver hold a container to its share of a GPU's memory.
//
// The driver caps a cgroup, and a container's exists only once the runtime has created the
// container. So the cap is set by an OCI hook: a copy of this program on the node, which the
// claim's CDI spec names. The amount is among the hook's arguments, where no pod can change it.
package memorycap

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	oci "github.com/opencontainers/runtime-spec/specs-go"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	"tags.cncf.io/container-device-interface/specs-go"
)

const (
	// hookTimeoutSeconds is how long a GPU may give no answer before it counts as lost.
	hookTimeoutSeconds = 30
	// nvidiaHook is the command of NVIDIA's own hook, which takes the cap from the container's variables.
	nvidiaHook = "apply-cuda-memory-limits"
)

// Hook says where the hook and what it needs lie on the node.
type Hook struct {
	Program    string
	DriverRoot string
	CgroupRoot string
}

// args returns a command line. CDI specs that earlier releases wrote run today's program
// until they are renewed, so it must go on accepting theirs.
func (h Hook) args(command string, operands ...string) []string {
	return append([]string{
		filepath.Base(h.Program), commandGroup, command,
		"--" + flagDriverRoot + "=" + h.DriverRoot, "--" + flagCgroupRoot + "=" + h.CgroupRoot,
	}, operands...)
}

// AddTo changes a GPU's edits so that a container starts only once it is capped.
func (h Hook) AddTo(edits *specs.ContainerEdits, uuid string, bytes int64) {
	edits.Hooks = slices.DeleteFunc(edits.Hooks, func(other *specs.Hook) bool {
		return slices.Contains(other.Args, nvidiaHook)
	})
	edits.Hooks = append(edits.Hooks, &specs.Hook{
		HookName: cdi.CreateRuntimeHook, Path: h.Program, Timeout: new(hookTimeoutSeconds),
		Args: h.args(commandSet, uuid, strconv.FormatInt(bytes, 10)),
	})
}

// container is what the runtime tells a hook.
type container struct {
	pid   int
	hooks []oci.Hook
}

func readContainer(input io.Reader) (*container, error) {
	var state oci.State
	if err := json.NewDecoder(input).Decode(&state); err != nil {
		return nil, fmt.Errorf("read the container's state: %w", err)
	}
	content, err := os.ReadFile(filepath.Join(state.Bundle, "config.json"))
	if err != nil {
		return nil, err
	}
	var spec struct{ Hooks oci.Hooks }
	if err := json.Unmarshal(content, &spec); err != nil {
		return nil, fmt.Errorf("read the container's config: %w", err)
	}
	return &container{pid: state.Pid, hooks: spec.Hooks.CreateRuntime}, nil
}

// share adds up the container's shares of a GPU. Each has a hook, and they all set the same cap.
func (c *container) share(uuid string) (int64, error) {
	var sum int64
	for _, hook := range c.hooks {
		last := len(hook.Args) - 1
		if last < 4 || hook.Args[1] != commandGroup || hook.Args[last-1] != uuid {
			continue
		}
		bytes, err := strconv.ParseInt(hook.Args[last], 10, 64)
		if err != nil {
			return 0, err
		}
		sum += bytes
	}
	if sum <= 0 {
		return 0, errors.New("the container's config has no share of the GPU")
	}
	return sum, nil
}

// cgroup returns the folder of the container's own version 2 cgroup.
func (c *container) cgroup(cgroupRoot string) (string, error) {
	membership, err := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", c.pid))
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(string(membership)) {
		// A cap on the root would hold the whole node to one share.
		if path, found := strings.CutPrefix(strings.TrimSpace(line), "0::/"); found && filepath.IsLocal(path) {
			return filepath.Join(cgroupRoot, path), nil
		}
	}
	return "", errors.New("the container has no version 2 cgroup of its own")
}
