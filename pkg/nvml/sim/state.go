package sim

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"
)

const (
	stateVersion  = 1
	stateFileName = "simulated-gpus.json"
)

// state is what real GPUs would remember: it outlives a process, and every
// process on the node sees the same.
type state struct {
	Version int    `json:"version"`
	BootID  string `json:"bootID"`
	// Serial counts the instances made through NVML, to give each a new UUID.
	Serial int                  `json:"serial,omitempty"`
	GPUs   map[string]*gpuState `json:"gpus"`
}

type gpuState struct {
	Model string `json:"model"`
	// Layout is the mig list that was last applied, and "" if there was none.
	Layout    string        `json:"layout,omitempty"`
	Enabled   bool          `json:"enabled,omitempty"`
	Pending   bool          `json:"pending,omitempty"`
	Instances []gpuInstance `json:"instances,omitempty"`

	// ComputeMode and TimeSlice last until the GPU is reset. TimeSlice is nvidia-smi's number.
	ComputeMode gonvml.ComputeMode `json:"computeMode,omitempty"`
	TimeSlice   int                `json:"timeSlice,omitempty"`

	// Faulted is set while the file lists XIDs, and Raised holds those that a
	// process has been told of.
	Faulted bool  `json:"faulted,omitempty"`
	Raised  []xid `json:"raised,omitempty"`
	Resets  int   `json:"resets,omitempty"`

	// Restarts counts the times that the driver started the GPU for lack of
	// persistence mode, and ForgottenECC is the file's count at the last of them.
	Restarts     int `json:"restarts,omitempty"`
	ForgottenECC int `json:"forgottenECC,omitempty"`
}

// reconcile brings the state in line with the machine file.
func (s *state) reconcile(m *machine, bootID string) {
	rebooted := s.BootID != bootID
	gpus := map[string]*gpuState{}
	for slot := range m.cards {
		c := &m.cards[slot]
		g := s.GPUs[c.uuid]
		if g == nil {
			g = &gpuState{}
		} else if rebooted {
			// Only Ampere keeps its mode through a reboot.
			g.Pending = g.Pending && c.model.modeChangeNeedsReset() || m.layouts[slot] != nil
			g.reset(m.layouts[slot])
		}
		g.reconcile(c, m.conditions[slot], m.layouts[slot])
		gpus[c.uuid] = g
	}
	s.Version, s.BootID, s.GPUs = stateVersion, bootID, gpus
}

func (g *gpuState) reconcile(c *card, cond condition, l *layout) {
	list := ""
	if l != nil {
		list = l.list
	}
	unknown := func(i gpuInstance) bool {
		_, ok := c.model.profile(i.Profile)
		return !ok
	}
	if g.Model != c.model.Name || g.Layout != list ||
		slices.ContainsFunc(g.Instances, unknown) || g.Enabled && !c.migCapable() {
		g.Model, g.Layout, g.Pending = c.model.Name, list, l != nil
		g.restore(l)
	}
	if g.Faulted && len(cond.XIDs) == 0 {
		g.reset(l)
	}
	g.Faulted = len(cond.XIDs) > 0
	g.Raised = common(g.Raised, cond.XIDs)
	g.ForgottenECC = min(g.ForgottenECC, int(cond.UncorrectableECC))
}

func (g *gpuState) reset(l *layout) {
	g.Resets++
	g.ComputeMode, g.TimeSlice = gonvml.COMPUTEMODE_DEFAULT, 0
	g.restore(l)
}

// restore leaves only the instances that the file lists, as a MIG manager would
// after a reset.
func (g *gpuState) restore(l *layout) {
	g.Enabled, g.Instances = g.Pending, nil
	if l != nil && g.Enabled {
		for _, instance := range l.instances {
			instance.Compute = slices.Clone(instance.Compute)
			g.Instances = append(g.Instances, instance)
		}
	}
}

// common and without treat lists of XIDs as bags, in which repeats count.
func common(a, b []xid) []xid { return without(a, without(a, b)) }

func without(a, b []xid) []xid {
	rest := slices.Clone(a)
	for _, x := range b {
		if i := slices.Index(rest, x); i >= 0 {
			rest = slices.Delete(rest, i, i+1)
		}
	}
	return rest
}

// store keeps the state in a directory, or in memory if it has none.
type store struct {
	dir    string
	memory []byte
}

func (s *store) path() string { return filepath.Join(s.dir, stateFileName) }

func (s *store) read() ([]byte, error) {
	if s.dir == "" {
		return s.memory, nil
	}
	data, err := os.ReadFile(s.path())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return data, err
}

// update changes the state under a lock, and returns it with its stored form.
func (s *store) update(change func(*state)) (*state, []byte, error) {
	if s.dir != "" {
		if err := os.MkdirAll(s.dir, 0o700); err != nil {
			return nil, nil, err
		}
		lock := flock.New(s.path() + ".lock")
		if err := lock.Lock(); err != nil {
			return nil, nil, err
		}
		defer func() { _ = lock.Close() }()
	}
	before, err := s.read()
	if err != nil {
		return nil, nil, err
	}
	var current state
	if json.Unmarshal(before, &current) != nil {
		current = state{} // A missing or damaged file counts as GPUs that were just powered on.
	}
	if current.Version > stateVersion {
		return nil, nil, fmt.Errorf("%s has version %d, and this program knows only %d",
			s.path(), current.Version, stateVersion)
	}
	change(&current)
	after, err := json.Marshal(&current)
	if err == nil && !bytes.Equal(before, after) {
		err = s.write(after)
	}
	return &current, after, err
}

func (s *store) write(data []byte) error {
	if s.dir == "" {
		s.memory = data
		return nil
	}
	return renameio.WriteFile(s.path(), data, 0o600, renameio.WithTempDir(s.dir))
}
