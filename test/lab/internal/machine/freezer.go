package machine

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// frozenCgroup is made below a container's cgroup. The container's own would not
// do: runc thaws that one when it kills.
const frozenCgroup = "frozen"

// freezerFiles is how one version of cgroups is told to freeze, and reports it.
type freezerFiles struct {
	control, freeze, thaw string
	report, frozen        string
}

var (
	freezerV1 = freezerFiles{
		control: "freezer.state", freeze: "FROZEN", thaw: "THAWED", report: "freezer.state", frozen: "FROZEN",
	}
	freezerV2 = freezerFiles{
		control: "cgroup.freeze", freeze: "1", thaw: "0", report: "cgroup.events", frozen: "frozen 1",
	}
)

// Freezer stops and resumes the processes of one container.
type Freezer struct {
	container string
	files     freezerFiles
}

// FreezerOf takes the folder in /proc of a container's first process.
func FreezerOf(proc string) (Freezer, error) {
	found, err := hierarchies(proc)
	if err != nil {
		return Freezer{}, err
	}
	i := slices.IndexFunc(found, func(h hierarchy) bool { return h.has("freezer") })
	if i < 0 {
		return Freezer{}, errors.New("the cgroup freezer is not mounted")
	}
	f := Freezer{container: strings.TrimSuffix(found[i].origin, "/"+frozenCgroup), files: freezerV1}
	if !strings.Contains(f.container, cgroupPrefix) {
		return Freezer{}, fmt.Errorf("%s is not a cgroup of the lab", f.container)
	}
	if found[i].unified() {
		f.files = freezerV2
	}
	return f, nil
}

// DefersKill reports whether a frozen process outlives SIGKILL, as in version 1.
func (f Freezer) DefersKill() bool { return f.files == freezerV1 }

func (f Freezer) path() string { return filepath.Join(f.container, frozenCgroup) }

// Freeze returns nil once every process has stopped. Call it until it does.
func (f Freezer) Freeze() error {
	if err := os.MkdirAll(f.path(), 0o755); err != nil {
		return err
	}
	running, err := os.ReadFile(filepath.Join(f.container, "cgroup.procs"))
	if err != nil {
		return err
	}
	for pid := range strings.FieldsSeq(string(running)) {
		if err := writeCgroup(f.path(), "cgroup.procs", pid); err != nil {
			return err
		}
	}
	if err := writeCgroup(f.path(), f.files.control, f.files.freeze); err != nil {
		return err
	}
	report, err := os.ReadFile(filepath.Join(f.path(), f.files.report))
	if err != nil {
		return err
	}
	// A process that ran a moment ago may have left a child behind.
	if len(running) > 0 || !strings.Contains(string(report), f.files.frozen) {
		return errors.New("some processes still run")
	}
	return nil
}

// Thaw does nothing to a container that is not frozen, or is gone.
func (f Freezer) Thaw() error {
	return ignoreGone(writeCgroup(f.path(), f.files.control, f.files.thaw))
}

// thaw thaws every container of the named machine.
func (c cgroups) thaw(machine string) error {
	var errs []error
	for _, h := range c.hierarchies {
		if h.has("freezer") {
			errs = append(errs, thawAll(filepath.Join(c.path(h), machine)))
		}
	}
	return errors.Join(errs...)
}

// thawAll lets the killed processes below a cgroup end. Only version 1 needs it.
func thawAll(root string) error {
	return filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Name() == freezerV1.control {
			err = writeCgroup(filepath.Dir(path), freezerV1.control, freezerV1.thaw)
		}
		return ignoreGone(err)
	})
}

// ignoreGone drops the errors that the files of a removed cgroup give.
func ignoreGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}
