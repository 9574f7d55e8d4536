package lab

import (
	"context"
	"slices"
	"strings"

	"github.com/gpupack/gpupack/test/lab/internal/machine"
)

// ReplaceAPIServer restarts the API server with its release's default feature
// gates and APIs, and the given flags. Nothing restores it, so it is for a lab
// that a test has started for itself.
func (l *Lab) ReplaceAPIServer(ctx context.Context, flags ...string) error {
	const name = "kube-apiserver"
	if err := l.StopAPIServer(ctx); err != nil {
		return err
	}
	usual := slices.DeleteFunc(l.apiServerArgs(), func(arg string) bool {
		return strings.HasPrefix(arg, "--runtime-config=")
	})
	args := slices.Concat([]string{l.options.kubernetes(name)}, usual, flags)
	err := l.control().Start(ctx, machine.Service{Name: name, Args: args, Log: l.path("logs", name+".log")})
	if err != nil {
		return err
	}
	// The server is already running, so this only waits until it is ready.
	return l.StartAPIServer(ctx)
}
