package machine

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/rpc"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"
)

// NodeBin is the folder in which a node looks for programs first.
const NodeBin = "/usr/local/bin"

// enterNode waits until the control machine has placed the process in its
// cgroups, and makes those its root. Only exec carries a thread's new namespace
// over to a whole Go program.
func enterNode(args []string) error {
	if _, err := io.Copy(io.Discard, os.Stdin); err != nil {
		return err
	}
	runtime.LockOSThread()
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("unshare the cgroup namespace: %w", err)
	}
	env := []string{"PATH=" + NodeBin + ":/usr/sbin:/usr/bin:/sbin:/bin"}
	return unix.Exec("/proc/self/exe", append([]string{"labd", roleNode}, args...), env)
}

func runNode(dir string, node Node) error {
	unix.Umask(0o022)
	if err := errors.Join(unix.Sethostname([]byte(node.Name)), setUpNodeNetwork(node.Number)); err != nil {
		return err
	}
	root := rootFS(node.Root)
	if err := root.assemble(node.Binds); err != nil {
		return err
	}
	socket, err := listen(dir, node.Name)
	if err != nil {
		return err
	}
	if err := root.pivot(); err != nil {
		return err
	}
	server := rpc.NewServer()
	if err := server.RegisterName("Machine", newSupervisor()); err != nil {
		return err
	}
	server.Accept(socket)
	return errors.New("the control socket closed")
}

type mount struct {
	source, target, fsType string
	flags                  uintptr
	data                   string
}

// privateMounts keeps the mounts that follow it from reaching the host.
var privateMounts = mount{target: "/", flags: unix.MS_REC | unix.MS_PRIVATE}

func mountAll(mounts ...mount) error {
	for _, m := range mounts {
		if err := unix.Mount(m.source, m.target, m.fsType, m.flags, m.data); err != nil {
			return fmt.Errorf("mount %s on %s: %w", m.source, m.target, err)
		}
	}
	return nil
}

// rootFS is a node's root folder. Of the host it shows only programs and
// libraries, read-only, so no hostPath volume can change the host.
type rootFS string

func (r rootFS) path(name string) string { return filepath.Join(string(r), name) }

func (r rootFS) assemble(binds []Bind) error {
	if err := mountAll(privateMounts, mount{source: string(r), target: string(r), flags: unix.MS_BIND}); err != nil {
		return err
	}
	for _, step := range []func() error{r.borrowPrograms, r.mountKernel, r.mountCgroups, r.makeDevices, r.maskSysctls} {
		if err := step(); err != nil {
			return err
		}
	}
	for _, b := range binds {
		if err := r.bind(b); err != nil {
			return err
		}
	}
	return nil
}

func (r rootFS) borrowPrograms() error {
	for _, name := range []string{"/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"} {
		info, err := os.Lstat(name)
		switch {
		case errors.Is(err, fs.ErrNotExist):
			continue
		case err != nil:
			return err
		case info.Mode()&fs.ModeSymlink != 0:
			var target string
			target, err = os.Readlink(name)
			if err == nil {
				err = r.symlink(target, name)
			}
		default:
			err = r.bind(Bind{Source: name, Target: name})
		}
		if err != nil {
			return err
		}
	}
	local := r.path("/var/usrlocal")
	if err := os.MkdirAll(local, 0o755); err != nil {
		return err
	}
	return r.bind(Bind{Source: local, Target: "/usr/local", Writable: true})
}

func (r rootFS) mountKernel() error {
	return errors.Join(
		r.mount("proc", "/proc", 0, ""),
		r.mount("sysfs", "/sys", unix.MS_RDONLY, ""),
		r.mount("tmpfs", "/run", 0, "mode=755"),
		r.mount("tmpfs", "/tmp", 0, ""),
		r.mount("tmpfs", "/dev", 0, "mode=755"),
		r.mount("tmpfs", "/dev/shm", 0, ""),
		r.mount("devpts", "/dev/pts", 0, "newinstance,ptmxmode=0666"),
		// The link is relative, so that it also resolves correctly when followed from the host.
		r.symlink("../run", "/var/run"),
	)
}

func (r rootFS) mountCgroups() error {
	// The control machine's /proc is still in place, and lists this process too.
	found, err := hierarchies()
	if err != nil {
		return err
	}
	if found[0].only() {
		// A cgroup that has processes cannot pass controllers on.
		root, leaf := r.path(cgroupRoot), r.path(cgroupRoot+"/init")
		if err := r.mount("cgroup2", cgroupRoot, 0, ""); err != nil {
			return err
		}
		return errors.Join(os.Mkdir(leaf, 0o755), writeCgroup(leaf, "cgroup.procs", "1"), delegateControllers(root))
	}
	if err := r.mount("tmpfs", cgroupRoot, 0, "mode=755"); err != nil {
		return err
	}
	for _, h := range found {
		kind := "cgroup"
		if h.unified() {
			kind = "cgroup2"
		}
		if err := r.mount(kind, h.mountPoint, 0, h.controllers); err != nil {
			return err
		}
		if name := filepath.Base(h.mountPoint); strings.Contains(name, ",") {
			for controller := range strings.SplitSeq(name, ",") {
				err = errors.Join(err, r.symlink(name, filepath.Join(cgroupRoot, controller)))
			}
		}
	}
	return err
}

func (r rootFS) makeDevices() error {
	null := unix.Mkdev(1, 3)
	devices := map[string]uint64{
		"null": null, "zero": unix.Mkdev(1, 5), "full": unix.Mkdev(1, 7),
		"random": unix.Mkdev(1, 8), "urandom": unix.Mkdev(1, 9), "tty": unix.Mkdev(5, 0),
		"kmsg": null, // The kubelet insists on one, but has no use for the host's log.
	}
	for name, number := range devices {
		path := r.path("/dev/" + name)
		if err := errors.Join(unix.Mknod(path, unix.S_IFCHR, int(number)), unix.Chmod(path, 0o666)); err != nil {
			return fmt.Errorf("make %s: %w", path, err)
		}
	}
	return errors.Join(r.symlink("pts/ptmx", "/dev/ptmx"), r.symlink("/proc/self/fd", "/dev/fd"))
}

// maskSysctls covers the host-wide settings that the kubelet would write with
// files that already hold its values, and gives the boot an ID of its own.
func (r rootFS) maskSysctls() error {
	bootID, err := os.ReadFile("/proc/sys/kernel/random/uuid")
	if err != nil {
		return err
	}
	for name, value := range map[string]string{
		"vm/overcommit_memory":      "1",
		"vm/panic_on_oom":           "0",
		"kernel/panic":              "10",
		"kernel/panic_on_oops":      "1",
		"kernel/keys/root_maxkeys":  "1000000",
		"kernel/keys/root_maxbytes": "25000000",
		"kernel/random/boot_id":     string(bootID),
	} {
		file := r.path("/run/sysctl." + filepath.Base(name))
		if err := os.WriteFile(file, []byte(value), 0o644); err != nil {
			return err
		}
		if err := r.bind(Bind{Source: file, Target: "/proc/sys/" + name}); err != nil {
			return err
		}
	}
	return nil
}

func (r rootFS) pivot() error {
	if err := errors.Join(os.Chdir(string(r)), unix.PivotRoot(".", ".")); err != nil {
		return fmt.Errorf("pivot to %s: %w", r, err)
	}
	if err := errors.Join(unix.Unmount(".", unix.MNT_DETACH), os.Chdir("/")); err != nil {
		return fmt.Errorf("detach the host's root: %w", err)
	}
	// Volumes with mount propagation need a shared root.
	return mountAll(mount{target: "/", flags: unix.MS_REC | unix.MS_SHARED})
}

func (r rootFS) mount(fsType, target string, flags uintptr, data string) error {
	if err := os.MkdirAll(r.path(target), 0o755); err != nil {
		return err
	}
	return mountAll(mount{fsType, r.path(target), fsType, flags, data})
}

func (r rootFS) bind(b Bind) error {
	source, err := os.Stat(b.Source)
	if err != nil {
		return err
	}
	target := r.path(b.Target)
	if _, err := os.Stat(target); err != nil {
		if source.IsDir() {
			err = os.MkdirAll(target, 0o755)
		} else {
			err = errors.Join(os.MkdirAll(filepath.Dir(target), 0o755), os.WriteFile(target, nil, 0o644))
		}
		if err != nil {
			return err
		}
	}
	if err := mountAll(mount{source: b.Source, target: target, flags: unix.MS_BIND}); err != nil || b.Writable {
		return err
	}
	return mountAll(mount{target: target, flags: unix.MS_BIND | unix.MS_REMOUNT | unix.MS_RDONLY})
}

// symlink leaves a link from an earlier boot as it is.
func (r rootFS) symlink(target, name string) error {
	if err := os.MkdirAll(filepath.Dir(r.path(name)), 0o755); err != nil {
		return err
	}
	if err := os.Symlink(target, r.path(name)); !errors.Is(err, fs.ErrExist) {
		return err
	}
	return nil
}
