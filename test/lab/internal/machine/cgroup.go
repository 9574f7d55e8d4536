package machine

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const (
	cgroupRoot   = "/sys/fs/cgroup"
	cgroupPrefix = "gpupack-lab-"
	// cgroupRecord lists the lab's cgroups, for the run after a killed one.
	cgroupRecord = "cgroups"
	// At the default weight, the whole lab would count as one thread of a build
	// that runs beside it. These are 32 times the defaults of version 2 and 1.
	cpuWeight, cpuShares = 3200, 32768
	// cgroupTimeout ends a wait for the kernel or systemd.
	cgroupTimeout = 30 * time.Second
)

// kubeletControllers are those with which a kubelet limits its pods.
var kubeletControllers = []string{"cpu", "cpuset", "memory", "pids"}

// hierarchy is one mounted tree of cgroups. Version 2 has only one.
type hierarchy struct {
	mountPoint string
	// controllers are the mount options of a version 1 hierarchy.
	controllers string
	// origin is the cgroup in which the process was started.
	origin string
}

func (h hierarchy) unified() bool { return h.controllers == "" }

// only is true on a host that has no version 1 hierarchy.
func (h hierarchy) only() bool { return h.mountPoint == cgroupRoot }

// has reports whether the hierarchy has a controller. Version 2 has all of them, unless version 1 does.
func (h hierarchy) has(controller string) bool {
	return h.only() || slices.Contains(strings.Split(h.controllers, ","), controller)
}

// hierarchies lists the mounted cgroup hierarchies. On a host with both versions, version 2 comes last.
func hierarchies() ([]hierarchy, error) {
	membership, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(cgroupRoot))
	if err != nil {
		return nil, err
	}
	found := matchHierarchies(string(membership), mounts)
	if len(found) == 0 {
		return nil, errors.New("no cgroups are mounted at " + cgroupRoot)
	}
	return found, nil
}

func matchHierarchies(membership string, mounts []*mountinfo.Info) []hierarchy {
	var found []hierarchy
	for line := range strings.Lines(membership) {
		_, rest, _ := strings.Cut(strings.TrimSpace(line), ":")
		controllers, path, _ := strings.Cut(rest, ":")
		first, _, _ := strings.Cut(controllers, ",")
		i := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool {
			if controllers == "" {
				return m.FSType == "cgroup2"
			}
			return m.FSType == "cgroup" && slices.Contains(strings.Split(m.VFSOptions, ","), first)
		})
		if i >= 0 {
			origin := filepath.Join(mounts[i].Mountpoint, strings.TrimPrefix(path, mounts[i].Root))
			found = append(found, hierarchy{mountPoint: mounts[i].Mountpoint, controllers: controllers, origin: origin})
		}
	}
	return found
}

// cgroups is the lab's own cgroup in each hierarchy.
type cgroups struct {
	name        string
	hierarchies []hierarchy
}

func cgroupsOf(dir string) (cgroups, error) {
	found, err := hierarchies()
	if err != nil {
		return cgroups{}, err
	}
	sum := sha256.Sum256([]byte(dir))
	c := cgroups{name: fmt.Sprintf("%s%x", cgroupPrefix, sum[:4]), hierarchies: found}
	if found[0].only() && bootedWithSystemd() {
		c.name += scopeSuffix
	}
	return c, nil
}

// Join gives the process that has launched a lab a part of the lab's CPU weight,
// without which a busy lab starves it. It must leave before the lab ends.
func Join(dir string) (leave func() error, err error) {
	c, err := cgroupsOf(dir)
	if err != nil {
		return nil, err
	}
	c.hierarchies = slices.DeleteFunc(c.hierarchies, func(h hierarchy) bool {
		// A process that launches a second lab stays with its first.
		return strings.Contains(h.origin, cgroupPrefix) || !h.has("cpu")
	})
	return c.leave, c.add("launcher", os.Getpid())
}

// newCgroups makes the lab's cgroups, and moves this process to the control machine's.
func newCgroups(dir string) (cgroups, error) {
	if err := RemoveCgroups(dir); err != nil {
		return cgroups{}, err
	}
	c, err := cgroupsOf(dir)
	if err != nil {
		return cgroups{}, err
	}
	var record strings.Builder
	for _, h := range c.hierarchies {
		record.WriteString(c.path(h) + "\n")
	}
	if err := os.WriteFile(filepath.Join(dir, cgroupRecord), []byte(record.String()), 0o600); err != nil {
		return cgroups{}, err
	}
	for _, h := range c.hierarchies {
		if err := c.create(h); err != nil {
			return cgroups{}, err
		}
	}
	if err := c.add(ControlName, os.Getpid()); err != nil {
		return cgroups{}, err
	}
	// A scope starts with this process in it, so this has to come last.
	if h := c.hierarchies[0]; h.only() {
		return c, delegateControllers(c.path(h))
	}
	return c, nil
}

// release undoes newCgroups, once this process is the last in the lab.
func (c cgroups) release(dir string) error {
	// A systemd scope is not stopped, as that would signal this process. systemd removes it when the process exits.
	if isScope(c.name) {
		return nil
	}
	return errors.Join(c.leave(), RemoveCgroups(dir))
}

// path returns the lab's cgroup in a hierarchy. In version 1 it is below the caller's, whose limits then
// apply. In version 2 it is below the root, because a cgroup with processes cannot delegate controllers.
func (c cgroups) path(h hierarchy) string {
	if h.only() {
		return filepath.Join(h.mountPoint, c.name)
	}
	return filepath.Join(h.origin, c.name)
}

func (c cgroups) create(h hierarchy) error {
	if isScope(c.name) {
		return startScope(c.name)
	}
	path := c.path(h)
	if err := makeCgroup(h, path); err != nil {
		return err
	}
	for file, weight := range map[string]int{"cpu.shares": cpuShares, "cpu.weight": cpuWeight} {
		if _, err := os.Stat(filepath.Join(path, file)); err == nil {
			return writeCgroup(path, file, strconv.Itoa(weight))
		}
	}
	return nil
}

// add moves a process to the named machine's cgroups.
func (c cgroups) add(machine string, pid int) error {
	for _, h := range c.hierarchies {
		path := filepath.Join(c.path(h), machine)
		// An earlier boot leaves the cgroups of its containers.
		if err := removeCgroup(path); err != nil {
			return err
		}
		if err := makeCgroup(h, path); err != nil {
			return err
		}
		if err := writeCgroup(path, "cgroup.procs", strconv.Itoa(pid)); err != nil {
			return err
		}
	}
	return nil
}

// leave moves the calling process back to where it was started.
func (c cgroups) leave() error {
	var errs []error
	for _, h := range c.hierarchies {
		errs = append(errs, writeCgroup(h.origin, "cgroup.procs", strconv.Itoa(os.Getpid())))
	}
	return errors.Join(errs...)
}

func makeCgroup(h hierarchy, path string) error {
	if err := os.MkdirAll(path, 0o755); err != nil {
		return err
	}
	if h.unified() || !h.has("cpuset") {
		return nil
	}
	// A version 1 cpuset starts empty and takes no process.
	for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
		value, err := os.ReadFile(filepath.Join(filepath.Dir(path), file))
		if err != nil {
			return err
		}
		if err := writeCgroup(path, file, string(value)); err != nil {
			return err
		}
	}
	return nil
}

// delegateControllers passes a version 2 cgroup's controllers to its children.
func delegateControllers(path string) error {
	available, err := os.ReadFile(filepath.Join(path, "cgroup.controllers"))
	if err != nil {
		return err
	}
	controllers := strings.Fields(string(available))
	for _, needed := range kubeletControllers {
		if !slices.Contains(controllers, needed) {
			return fmt.Errorf("%s lacks the %s controller: add it to its parent's cgroup.subtree_control", path, needed)
		}
	}
	for _, controller := range controllers {
		if err := writeCgroup(path, "cgroup.subtree_control", "+"+controller); err != nil {
			return err
		}
	}
	return nil
}

func writeCgroup(path, file, value string) error {
	return os.WriteFile(filepath.Join(path, file), []byte(value), 0)
}

// RemoveCgroups removes the cgroups of a lab that is no longer running.
func RemoveCgroups(dir string) error {
	recordPath := filepath.Join(dir, cgroupRecord)
	record, err := os.ReadFile(recordPath)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	for line := range strings.Lines(string(record)) {
		path := filepath.Clean(strings.TrimSpace(line))
		if !strings.HasPrefix(path, cgroupRoot+"/") || !strings.HasPrefix(filepath.Base(path), cgroupPrefix) {
			return fmt.Errorf("%s: %q is not a cgroup of the lab", recordPath, path)
		}
		if isScope(path) {
			err = stopScope(filepath.Base(path))
		} else {
			err = removeCgroup(path)
		}
		if err != nil {
			return err
		}
	}
	return os.Remove(recordPath)
}

func removeCgroup(path string) error {
	entries, err := os.ReadDir(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	for _, entry := range entries {
		if entry.IsDir() {
			if err := removeCgroup(filepath.Join(path, entry.Name())); err != nil {
				return err
			}
		}
	}
	// A cgroup is busy until the kernel has finished with its killed processes.
	for deadline := time.Now().Add(cgroupTimeout); ; time.Sleep(10 * time.Millisecond) {
		if err := os.Remove(path); !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			return err
		}
	}
}
