package containerruntime

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

const (
	queryTimeout = 5 * time.Second
	runcShim     = "io.containerd.runc.v2"
)

// containerdConfig is part of what `crictl info` prints. That is the config in
// force, with its defaults and imports applied, whatever the files now say.
type containerdConfig struct {
	// EnableCDI is absent before 1.7, which has no CDI, and from 2.4 on, which
	// always has.
	EnableCDI   *bool     `json:"enableCDI"`
	CDISpecDirs *[]string `json:"cdiSpecDirs"`
	Containerd  struct {
		DefaultRuntimeName string             `json:"defaultRuntimeName"`
		Runtimes           map[string]handler `json:"runtimes"`
	} `json:"containerd"`

	version string
}

// handler is one of the ways in which containerd can run a pod. A RuntimeClass
// picks one by name.
type handler struct {
	Type            string   `json:"runtimeType"`
	PodAnnotations  []string `json:"PodAnnotations"`
	BaseRuntimeSpec string   `json:"baseRuntimeSpec"`
	Options         struct {
		BinaryName string `json:"BinaryName"`
	} `json:"options"`
}

func (h *handler) isNVIDIAs() bool {
	return strings.HasPrefix(filepath.Base(h.Options.BinaryName), "nvidia-")
}

// isPlain is true of a handler that is known to add no GPU by itself. Another
// program, or a base spec with hooks, may wrap NVIDIA's.
func (h *handler) isPlain() bool {
	program := filepath.Base(h.Options.BinaryName)
	return h.Type == runcShim && h.BaseRuntimeSpec == "" &&
		(h.Options.BinaryName == "" || program == "runc" || program == "crun")
}

func queryContainerd(ctx context.Context, socket string) (*containerdConfig, error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	conn, err := grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	client := runtimeapi.NewRuntimeServiceClient(conn)
	version, err := client.Version(ctx, &runtimeapi.VersionRequest{})
	if err != nil {
		return nil, err
	}
	status, err := client.Status(ctx, &runtimeapi.StatusRequest{Verbose: true})
	if err != nil {
		return nil, err
	}
	config := &containerdConfig{version: version.GetRuntimeVersion()}
	if err := json.Unmarshal([]byte(status.GetInfo()["config"]), config); err != nil {
		return nil, fmt.Errorf("decode the config: %w", err)
	}
	// containerd does not promise this format, and a new one must not be mistaken for CDI being off.
	if len(config.Containerd.Runtimes) == 0 {
		return nil, fmt.Errorf("the config of version %s has an unknown format", config.version)
	}
	return config, nil
}

// checkCDIEnabled returns a problem if containerd would drop CDI devices, which it does silently.
func (c *containerdConfig) checkCDIEnabled() *Problem {
	var state, fix string
	switch {
	case c.EnableCDI != nil && !*c.EnableCDI:
		table := "io.containerd.cri.v1.runtime"
		if c.isVersion1() {
			table = "io.containerd.grpc.v1.cri"
		}
		state = "has CDI off"
		fix = fmt.Sprintf("Set enable_cdi = true under [plugins.%q] in its config, "+
			"usually /etc/containerd/config.toml, and restart it", table)
	case c.EnableCDI == nil && c.isVersion1():
		state, fix = "has no CDI", "Upgrade it to 2.0, or to 1.7 with enable_cdi = true"
	default:
		return nil
	}
	return problemf(v1alpha1.ReasonCDIDisabled,
		"containerd %s %s, so pods would start without their GPUs. %s", c.version, state, fix)
}

func (c *containerdConfig) isVersion1() bool {
	return strings.HasPrefix(strings.TrimPrefix(c.version, "v"), "1.")
}

// checkSpecDir returns a problem if the runtime does not read the CDI specs in
// dir, which is a path of this process.
func (r *Runtime) checkSpecDir(dir string) *Problem {
	ours, err := os.Stat(dir)
	if err != nil || r.containerd.CDISpecDirs == nil {
		return nil // The first spec makes the folder.
	}
	dirs := *r.containerd.CDISpecDirs
	if slices.ContainsFunc(dirs, func(name string) bool {
		_, theirs, err := r.stat(name)
		return !r.Lacks(name) && (err != nil || os.SameFile(ours, theirs))
	}) {
		return nil
	}
	return problemf(v1alpha1.ReasonCDISpecsNotRead,
		"containerd reads CDI specs only in %q, so no GPU container could start. "+
			"Set the chart's cdi.root to one of those, or add it to containerd's cdi_spec_dirs", dirs)
}
