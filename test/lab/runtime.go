package lab

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/gpupack/gpupack/test/lab/internal/machine"
)

// Runtime is how a node's containerd differs from the lab's usual one.
type Runtime struct {
	// CDIOff sets enable_cdi = false, on a release that still has the setting.
	CDIOff bool
	// Handler adds a handler of this name, which runs Program in place of runc.
	Handler, Program string
	// Default makes that handler the one of pods without a RuntimeClass.
	Default bool
}

// ToolPath returns where a node sees one of the lab's tools.
func ToolPath(name string) string { return nodeTools + "/" + name }

// SetRuntime restarts the node's containerd as described. Containers keep running.
// The zero value brings back the usual one, which a test must do when it ends.
func (n *Node) SetRuntime(ctx context.Context, runtime Runtime) error {
	program := "containerd"
	if runtime.CDIOff {
		program = "old-containerd"
	}
	err := errors.Join(
		os.WriteFile(n.DiskPath("/etc/containerd/config.toml"), []byte(runtime.config()), 0o644),
		n.machine().Terminate(ctx, "containerd"),
		n.machine().Start(ctx,
			machine.Service{Name: "containerd", Log: "/var/log/containerd.log", Args: []string{ToolPath(program)}}),
	)
	if err != nil {
		return err
	}
	return Poll(ctx, "containerd on "+n.Name, func(ctx context.Context) error {
		_, err := n.Exec(ctx, "ctr", "version")
		return err
	})
}

func (r Runtime) config() string {
	const table = "plugins.'io.containerd.cri.v1.runtime'"
	config := containerdConfig
	if r.CDIOff {
		config = strings.Replace(config, "["+table+"]\n", "["+table+"]\nenable_cdi = false\n", 1)
	}
	if r.Default {
		config += fmt.Sprintf("\n[%s.containerd]\ndefault_runtime_name = %q\n", table, r.Handler)
	}
	if r.Handler != "" {
		config += fmt.Sprintf(
			"\n[%s.containerd.runtimes.%s]\nruntime_type = \"io.containerd.runc.v2\"\noptions.BinaryName = %q\n",
			table, r.Handler, r.Program)
	}
	return config
}
