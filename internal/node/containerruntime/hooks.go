package containerruntime

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

const hookTimeout = 10 * time.Second

// HookChecker tries CDI hooks where the runtime will run them: on the node, with
// its C library and its mount options. Its zero value is ready for use.
type HookChecker struct {
	// tried has, for each command, the program file with which it last worked.
	tried map[string]fs.FileInfo
}

// Check returns a problem if one of the hooks would fail every container. It
// runs a hook again only after a failure, or if its program has changed.
func (p *HookChecker) Check(ctx context.Context, r *Runtime, hooks []*specs.Hook) *Problem {
	for _, hook := range hooks {
		if r.Lacks(hook.Path) {
			return problemf(v1alpha1.ReasonCDIHookMissing,
				"the node has no %s. Correct the chart's cdi.nvidiaHookPath, "+
					"or leave it empty for gpupack's own hook", hook.Path)
		}
		if err := p.try(ctx, r, hook); err != nil {
			return problemf(v1alpha1.ReasonCDIHookFailed,
				"no GPU container could start, as the CDI hook %s does not run on this node: %v. "+
					"Set the chart's cdi.nvidiaHookPath to an nvidia-cdi-hook that does, "+
					"of NVIDIA Container Toolkit 1.18 or later", hook.Path, err)
		}
	}
	return nil
}

func (p *HookChecker) try(ctx context.Context, r *Runtime, hook *specs.Hook) error {
	path, program, err := r.stat(hook.Path)
	if err != nil {
		return nil //nolint:nilerr // The runtime may see a file that this process cannot.
	}
	// A failure to execute may come from SELinux and apply to this process only. So
	// noexec and the file's mode, which apply to the runtime too, are checked directly.
	var mount unix.Statfs_t
	if unix.Statfs(path, &mount) == nil && mount.Flags&unix.ST_NOEXEC != 0 {
		return errors.New("its file system is mounted noexec")
	}
	if !program.Mode().IsRegular() || program.Mode()&0o111 == 0 {
		return errors.New("it is not an executable file")
	}

	command := commandOf(hook)
	key := hook.Path + " " + strings.Join(command, " ")
	if isUnchanged(p.tried[key], program) {
		return nil
	}
	if err := r.runWithHelp(ctx, hook, command); err != nil {
		return err
	}
	if p.tried == nil {
		p.tried = map[string]fs.FileInfo{}
	}
	p.tried[key] = program
	return nil
}

// commandOf returns the words between a hook's program and its flags.
func commandOf(hook *specs.Hook) []string {
	words := hook.Args[min(1, len(hook.Args)):]
	if i := slices.IndexFunc(words, func(word string) bool { return strings.HasPrefix(word, "-") }); i >= 0 {
		return words[:i]
	}
	return words
}

// Command prepares one of the node's programs to be run as the runtime runs a hook: in
// its root, and with no environment.
func (r *Runtime) Command(ctx context.Context, path string, args ...string) (*exec.Cmd, error) {
	if r.root == "" {
		return nil, r.unknown
	}
	cmd := exec.CommandContext(ctx, path, args...)
	// A nil environment would pass ours on.
	cmd.Env, cmd.Dir, cmd.WaitDelay = []string{}, "/", time.Second
	cmd.SysProcAttr = &syscall.SysProcAttr{Chroot: r.root}
	return cmd, nil
}

// runWithHelp runs a hook's command with --help, which changes nothing. That fails
// if the program cannot be loaded, or if it is too old to know the command or to
// pass over it.
func (r *Runtime) runWithHelp(ctx context.Context, hook *specs.Hook, command []string) error {
	ctx, cancel := context.WithTimeout(ctx, hookTimeout)
	defer cancel()
	cmd, err := r.Command(ctx, hook.Path, slices.Concat(command, []string{"--help"})...)
	if err != nil {
		return err
	}
	cmd.Env = append(cmd.Env, hook.Env...)
	output, err := cmd.CombinedOutput()

	// SELinux may keep the hook from its libraries only because we started it.
	denied := bytes.Contains(bytes.ToLower(output), []byte(unix.EACCES.Error()))
	var exit *exec.ExitError
	switch {
	case errors.As(err, &exit) && exit.Exited() && !denied:
		line, _, _ := bytes.Cut(bytes.TrimSpace(output), []byte("\n"))
		return fmt.Errorf("%s exits with status %d: %.300q", strings.Join(command, " "), exit.ExitCode(), line)
	case errors.Is(err, unix.ENOENT):
		return errors.New("the node lacks its dynamic loader or interpreter")
	case errors.Is(err, unix.ENOEXEC):
		return errors.New("it is no program for this kind of machine")
	case err != nil:
		klog.FromContext(ctx).Info("Cannot try the CDI hook; assuming that it works", "hook", hook.Path, "err", err)
	}
	return nil
}
