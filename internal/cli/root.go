// Package cli is the `kubectl gpu` command line.
package cli

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // Kubeconfigs may name any of these.

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/version"
)

// completerPrefix starts the name of the program that kubectl runs to complete
// a plugin's arguments.
const completerPrefix = "kubectl_complete-"

// NewCommand returns the root command, for tests and the reference of flags.
func NewCommand() *cobra.Command { return newRootCommand(&clientGoFlags{}) }

func newRootCommand(kube KubeFlags) *cobra.Command {
	root := &cobra.Command{
		Use:           "kubectl-gpu",
		Short:         "See how pods are packed onto GPUs, make room, and take GPUs out of service",
		Version:       version.String(),
		SilenceUsage:  true,
		SilenceErrors: true,
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl gpu"},
	}
	root.SetFlagErrorFunc(explainFlagError)
	root.AddCommand(newTopCommand(kube), newWhyCommand(kube), newTopoCommand(kube), newReplayCommand(kube),
		newMakeRoomCommand(kube), newCompactCommand(kube),
		newCordonCommand(kube), newUncordonCommand(kube), newDrainCommand(kube),
		newClearCommand(kube), newReleaseDriverCommand(kube))
	return root
}

// Run runs a command line, which starts with the program's name, and returns
// the exit status.
func Run(ctx context.Context, commandLine []string, kube KubeFlags, stdout, stderr io.Writer) int {
	args := commandLine[1:]
	if strings.HasPrefix(filepath.Base(commandLine[0]), completerPrefix) {
		args = append([]string{cobra.ShellCompRequestCmd}, args...)
	}
	root := newRootCommand(kube)
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	err := root.ExecuteContext(ctx)
	if err == nil {
		return 0
	}
	// An error can quote the cluster.
	for line := range strings.SplitSeq("Error: "+strings.TrimSpace(err.Error()), "\n") {
		fmt.Fprintln(stderr, screen.Escape(strings.ReplaceAll(line, "\t", "  ")))
	}
	return 1
}
