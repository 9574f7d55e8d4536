// Package containerruntime finds out what the node's container runtime will do
// with the devices that an agent names.
//
// The runtime in question is the one that started this process. Its shim is our
// parent, and shows where the runtime listens and which files it sees, on any
// distribution and however many runtimes the node has.
//
// A check reports a problem only on evidence. What cannot be read, as under a
// strict SELinux policy, is assumed to be in order.
package containerruntime

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
)

// Problem is why containers would not get their GPUs, in the form of a condition.
type Problem struct {
	Reason  string
	Message string
}

func problemf(reason, format string, args ...any) *Problem {
	return &Problem{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// Runtime is what is known of the container runtime at one moment.
type Runtime struct {
	// root leads to the file system as the runtime sees it. It is empty if that
	// is out of reach.
	root string
	// containerd is nil if the runtime is not containerd or has not answered. unknown then says why.
	containerd *containerdConfig
	unknown    error
}

// Inspector inspects the runtime, and caches containerd's config. Its zero value is ready for use.
type Inspector struct {
	// config is containerd's last answer, and socket the one that it came from.
	config *containerdConfig
	socket fs.FileInfo
}

// Inspect looks at the runtime through the node's /proc, which is mounted at
// procRoot. It is cheap unless containerd has restarted.
func (i *Inspector) Inspect(ctx context.Context, procRoot string) *Runtime {
	parent, args, err := parentProcess(procRoot)
	if err != nil {
		return &Runtime{unknown: err}
	}
	program := filepath.Base(args[0])
	isShim := strings.HasPrefix(program, "containerd-shim")
	if !isShim && !strings.HasPrefix(program, "conmon") {
		return &Runtime{unknown: fmt.Errorf("the agent was started by %q, and not by containerd or CRI-O", program)}
	}
	r := &Runtime{root: filepath.Join(parent, "root")}
	if _, err := os.Stat(r.root); err != nil {
		return &Runtime{unknown: fmt.Errorf("the runtime's files are out of reach: %w", errors.Unwrap(err))}
	}
	// Docker's containers have such a shim too, in another namespace.
	if !isShim || flagValue(args, "-namespace") != "k8s.io" {
		r.unknown = errors.New("only containerd tells its config")
		return r
	}
	err = i.refresh(ctx, r, flagValue(args, "-address"))
	// An error alone keeps the cached config: a containerd that is restarting most likely comes back as it was.
	if i.config == nil {
		r.unknown = fmt.Errorf("containerd does not tell its config: %w", err)
	}
	r.containerd = i.config
	return r
}

// refresh queries containerd only when its socket is new: it reads its config
// only at start, and makes a new socket then.
func (i *Inspector) refresh(ctx context.Context, r *Runtime, address string) error {
	path, socket, err := r.stat(address)
	if err != nil || isUnchanged(i.socket, socket) {
		return err
	}
	config, err := queryContainerd(ctx, path)
	if err == nil {
		i.config, i.socket = config, socket
	}
	return err
}

// parentProcess returns the parent's folder under procRoot, and its command line.
func parentProcess(procRoot string) (dir string, args []string, err error) {
	status, err := os.ReadFile(filepath.Join(procRoot, "self", "status"))
	if err != nil {
		return "", nil, err
	}
	_, rest, _ := strings.Cut(string(status), "\nPPid:")
	pid, _, _ := strings.Cut(rest, "\n")
	dir = filepath.Join(procRoot, strings.TrimSpace(pid))
	command, err := os.ReadFile(filepath.Join(dir, "cmdline"))
	if err != nil {
		return "", nil, fmt.Errorf("%s does not show the agent's parent process", procRoot)
	}
	return dir, strings.Split(string(command), "\x00"), nil
}

func flagValue(args []string, name string) string {
	if i := slices.Index(args, name); i >= 0 && i+1 < len(args) {
		return args[i+1]
	}
	return ""
}

// stat finds one of the runtime's files, and returns our path to it. Links are
// followed within the runtime's root: /var/run usually is an absolute one.
func (r *Runtime) stat(name string) (path string, info fs.FileInfo, err error) {
	if r.root == "" {
		return "", nil, r.unknown
	}
	if path, err = securejoin.SecureJoin(r.root, name); err != nil {
		return "", nil, err
	}
	info, err = os.Stat(path)
	return path, info, err
}

// Lacks reports whether the runtime is known not to find a file.
func (r *Runtime) Lacks(name string) bool {
	_, _, err := r.stat(name)
	return r.root != "" && errors.Is(err, fs.ErrNotExist)
}

// isUnchanged compares times too, because inode numbers are soon used again.
func isUnchanged(before, now fs.FileInfo) bool {
	return before != nil && os.SameFile(before, now) && before.ModTime().Equal(now.ModTime())
}
