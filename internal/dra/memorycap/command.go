package memorycap

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/gpupack/gpupack/pkg/nvml"
)

const (
	commandGroup = "memory-cap"
	commandSet   = "set"
	commandProbe = "probe"

	flagDriverRoot = "nvml-root"
	flagCgroupRoot = "cgroup-root"

	// probeCgroup has a fixed name, so that the next probe removes one that a killed probe left.
	probeCgroup = "gpupack-probe"
	probeBytes  = 1 << 30
)

// NewCommand returns the commands that run on the node, outside the agent's container.
func NewCommand() *cobra.Command {
	var h Hook
	cmd := &cobra.Command{
		Use: commandGroup, Short: "Cap the GPU memory of a container, as an OCI hook", Hidden: true,
		// This replaces the parent's, which would read an agent's config.
		PersistentPreRun: func(cmd *cobra.Command, _ []string) { cmd.SilenceUsage = true },
	}
	cmd.PersistentFlags().StringVar(&h.DriverRoot, flagDriverRoot, "/", "The root of the NVIDIA driver's files.")
	cmd.PersistentFlags().StringVar(&h.CgroupRoot, flagCgroupRoot, DefaultCgroupRoot, "Where cgroup v2 is mounted.")
	cmd.AddCommand(&cobra.Command{
		Use: commandSet + " UUID BYTES", Short: "Cap the container whose state is on standard input",
		Args: cobra.ExactArgs(2),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := h.set(cmd.InOrStdin(), args[0]); err != nil {
				return fmt.Errorf("cap the container's memory on %s: %w", args[0], err)
			}
			return nil
		},
	}, &cobra.Command{
		Use: commandProbe + " UUID...", Short: "Try the cap on an empty cgroup, and print each GPU's answer",
		Args: cobra.MinimumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error { return h.probe(cmd.OutOrStdout(), args) },
	})
	return cmd
}

// DefaultCgroupRoot is where a node that has only cgroup v2 mounts it.
const DefaultCgroupRoot = "/sys/fs/cgroup"

func (h Hook) open() (*nvml.MemoryCaps, error) {
	var mount unix.Statfs_t
	if err := unix.Statfs(h.CgroupRoot, &mount); err != nil || mount.Type != unix.CGROUP2_SUPER_MAGIC {
		return nil, fmt.Errorf("%s is not cgroup v2", h.CgroupRoot)
	}
	return nvml.OpenMemoryCaps(nvml.NewHost(nvml.HostOptions{DriverRoot: h.DriverRoot}))
}

func (h Hook) set(state io.Reader, uuid string) error {
	c, err := readContainer(state)
	if err != nil {
		return err
	}
	bytes, err := c.share(uuid)
	if err != nil {
		return err
	}
	cgroup, err := c.cgroup(h.CgroupRoot)
	if err != nil {
		return err
	}
	caps, err := h.open()
	if err != nil {
		return err
	}
	return errors.Join(caps.Set(uuid, cgroup, bytes), caps.Close())
}

// answer is a line of a probe's output.
type answer struct {
	GPU string `json:"gpu"`
	// Refusal is empty if the GPU took the cap.
	Refusal string `json:"refusal,omitempty"`
}

// probe prints each answer as it comes, so that a GPU that hangs does not cost the earlier ones.
func (h Hook) probe(output io.Writer, uuids []string) (err error) {
	caps, err := h.open()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, caps.Close()) }()
	cgroup := filepath.Join(h.CgroupRoot, probeCgroup)
	if err := os.MkdirAll(cgroup, 0o755); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.Remove(cgroup)) }()
	for _, uuid := range uuids {
		a := answer{GPU: uuid}
		if err := caps.Set(uuid, cgroup, probeBytes); err != nil {
			a.Refusal = err.Error()
		}
		if err := json.NewEncoder(output).Encode(a); err != nil {
			return err
		}
	}
	return nil
}
