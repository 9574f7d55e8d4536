package lab

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/gpupack/gpupack/test/lab/internal/machine"
)

const recordFile = "run/lab.json"

// The files in a lab's folder. runningFiles are removed when the lab ends, and lastingFiles stay.
var (
	runningFiles = []string{"run", "pki", "etcd", "disks", "nodes", "bin", "helm", "kubeconfig"}
	lastingFiles = []string{"logs"}
)

var errRunning = errors.New("a lab is running")

// acquire waits for the lock that a lab's first process holds for as long as it
// lives. With attach set, it returns errRunning if that is a detached lab.
func (l *Lab) acquire(ctx context.Context, attach bool) (*os.File, error) {
	if err := os.MkdirAll(l.options.Dir, 0o755); err != nil {
		return nil, err
	}
	lock, err := os.OpenFile(l.path("lock"), os.O_RDONLY|os.O_CREATE, 0o644)
	if err != nil {
		return nil, err
	}
	err = Poll(ctx, "the other user of "+l.options.Dir+" to finish", func(context.Context) error {
		err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err != nil && attach && exists(l.path(recordFile)) {
			return Abort(errRunning)
		}
		return err
	})
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

// launch starts the control machine in a clean folder, and gives it the lock.
func (l *Lab) launch(ctx context.Context, lock *os.File) (*authority, error) {
	defer lock.Close()
	if err := errors.Join(l.clearUp(), l.remove(lastingFiles)); err != nil {
		return nil, err
	}
	// Only root may read the sockets, keys and disks.
	for name, mode := range map[string]fs.FileMode{
		"run": 0o700, "pki": 0o700, "disks": 0o700, "bin": 0o755, "logs": 0o755,
	} {
		if err := os.Mkdir(l.path(name), mode); err != nil {
			return nil, err
		}
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	if err := l.startControlMachine(lock, listener); err != nil {
		return nil, err
	}
	ca, err := newAuthority()
	if err != nil {
		return nil, err
	}
	err = errors.Join(
		ca.writeKubeconfig(l.Kubeconfig(), listener.Addr().String(), "admin", "system:masters"),
		os.Symlink(l.options.tool("kubectl"), l.path("bin", "kubectl")),
		os.Symlink(l.options.tool("helm"), l.path("bin", "helm")),
		os.Symlink(l.options.built("bin/kubectl-gpu"), l.path("bin", "kubectl-gpu")),
		l.connect(),
		l.findVersion(ctx),
	)
	if err != nil {
		return nil, err
	}
	if err := waitMachine(ctx, l.control(), l.path("logs", "labd.log")); err != nil || l.options.Detach {
		return ca, err
	}
	l.leaveCgroup, err = machine.Join(l.path("run"))
	return ca, err
}

func (l *Lab) startControlMachine(lock *os.File, listener *net.TCPListener) error {
	launch := machine.Launch{Labd: l.options.built("labd"), Dir: l.path("run"), Lock: lock}
	var err error
	if launch.Listener, err = listener.File(); err != nil {
		return err
	}
	defer launch.Listener.Close()
	if launch.Log, err = os.Create(l.path("logs", "labd.log")); err != nil {
		return err
	}
	defer launch.Log.Close()
	if !l.options.Detach {
		if launch.Lifeline, l.lifeline, err = os.Pipe(); err != nil {
			return err
		}
		defer launch.Lifeline.Close()
	}
	return launch.Start()
}

// waitMachine waits until a machine answers. Anything that it logs before then is the reason why it
// failed to start.
func waitMachine(ctx context.Context, m machine.Client, log string) error {
	return Poll(ctx, "machine "+m.Name, func(ctx context.Context) error {
		text, _ := os.ReadFile(log) // No log is no complaint.
		_, err := m.PID(ctx)
		if err != nil && len(text) > 0 {
			return Abort(fmt.Errorf("%s: %s", log, text))
		}
		return err
	})
}

func (l *Lab) shutDown(ctx context.Context) error {
	if leave := l.leaveCgroup; leave != nil {
		l.leaveCgroup = nil
		if err := leave(); err != nil {
			return err
		}
	}
	if l.lifeline != nil {
		defer func() { l.lifeline = nil }()
		if err := l.lifeline.Close(); err != nil {
			return err
		}
	} else if pid, err := l.control().PID(ctx); err == nil && pid > 0 {
		if err := unix.Kill(pid, unix.SIGTERM); err != nil {
			return fmt.Errorf("stop the lab: %w", err)
		}
	}
	lock, err := l.acquire(ctx, false)
	if err != nil {
		return err
	}
	defer lock.Close()
	return errors.Join(l.clearUp(), l.handOver())
}

// clearUp removes what an ended lab left. Its mounts and links went with its
// namespaces.
func (l *Lab) clearUp() error {
	if err := machine.RemoveCgroups(l.path("run")); err != nil {
		return err
	}
	return l.remove(runningFiles)
}

func (l *Lab) remove(names []string) error {
	var errs []error
	for _, name := range names {
		errs = append(errs, os.RemoveAll(l.path(name)))
	}
	return errors.Join(errs...)
}

// handOver gives the files that people use to whoever ran sudo.
func (l *Lab) handOver() error {
	user := os.Getenv("SUDO_UID")
	if user == "" {
		return nil
	}
	uid, err := strconv.Atoi(user)
	if err != nil {
		return fmt.Errorf("SUDO_UID: %w", err)
	}
	errs := []error{os.Lchown(l.options.Dir, uid, -1)}
	for _, name := range []string{"kubeconfig", "nodes", "logs"} {
		errs = append(errs, filepath.WalkDir(l.path(name), func(path string, _ fs.DirEntry, err error) error {
			if err == nil {
				err = os.Lchown(path, uid, -1)
			}
			if errors.Is(err, fs.ErrNotExist) {
				return nil
			}
			return err
		}))
	}
	return errors.Join(errs...)
}
