// Package sim simulates a machine's GPUs behind go-nvml's interfaces, so that
// package nvml runs on it unchanged.
//
// A machine file describes the GPUs, and editing it changes or breaks them. The
// format is in docs/simulation.md.
package sim

import (
	"bytes"
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/yamlfile"
)

// Options configures a simulator.
type Options struct {
	// File is the machine file.
	File string
	// StateDir holds what NVML calls have changed. Simulators of one node share
	// it. If it is empty, that state is kept in memory.
	StateDir string
	// NodeName makes the GPUs' UUIDs those of one node.
	NodeName string
	// ProcRoot is the node's /proc, whose PIDs the machine file names. The default is /proc.
	ProcRoot string
	// OnError is called once for each error that appears after New, such as an edit
	// that makes the file invalid. It must not call the simulator or its client.
	OnError func(error) `json:"-"`
}

// simulator has no goroutine. It looks at its files when a caller begins
// something: counts the GPUs, asks for a handle, or waits.
type simulator struct {
	options    Options
	hostBootID string

	// linkLock is the driver's lock on all GPUs, which a link call holds. It is
	// taken before mu. linkLockHeld is how long that has been, in all.
	linkLock     sync.RWMutex
	linkLockHeld time.Duration

	mu sync.Mutex
	// content is the file as last read, and contentErr what is wrong with it.
	content    []byte
	contentErr error
	machine    *machine
	// generation counts the reloads of the driver.
	generation int

	store  store
	state  *state
	stored []byte
	// reconciled is the machine that the state was last brought in line with.
	reconciled *machine

	fileFault, stateFault string
	eventSets             map[*eventSet]bool
}

// New returns a backend that simulates the machine in a file. It fails if the
// file is invalid. If the file becomes so later, its last valid content stays.
func New(options Options) (nvml.Backend, error) {
	s, err := newSimulator(options)
	if err != nil {
		return nil, err
	}
	return s, nil
}

func newSimulator(options Options) (*simulator, error) {
	s := &simulator{options: options, store: store{dir: options.StateDir}, eventSets: map[*eventSet]bool{}}
	var err error
	if s.hostBootID, err = nvml.NewHost(nvml.HostOptions{}).BootID(); err != nil {
		return nil, err
	}
	if err := s.readFile(); err != nil {
		return nil, err
	}
	return s, nil
}

// readFile reloads the machine file if its content has changed. A quick edit can keep a file's size and time.
func (s *simulator) readFile() error {
	content, err := yamlfile.Read(s.options.File, maxFileBytes)
	if err != nil {
		return fmt.Errorf("machine file %s: %w", s.options.File, err)
	}
	if s.machine != nil && bytes.Equal(content, s.content) {
		return s.contentErr
	}
	m, err := parseMachine(content, s.options.NodeName)
	if err != nil {
		s.content, s.contentErr = content, fmt.Errorf("machine file %s: %w", s.options.File, err)
		return s.contentErr
	}
	if s.machine != nil && !reflect.DeepEqual(m.hardware, s.machine.hardware) {
		s.generation++
	}
	s.content, s.contentErr, s.machine = content, nil, m
	return nil
}

// report passes an error to OnError, unless it is the same as the last one.
func (s *simulator) report(last *string, err error) {
	if err == nil {
		*last = ""
		return
	}
	if err.Error() != *last && s.options.OnError != nil {
		s.options.OnError(err)
	}
	*last = err.Error()
}

func (s *simulator) refreshFile() { s.report(&s.fileFault, s.readFile()) }

// refresh catches up with the machine file and with other processes.
func (s *simulator) refresh() error {
	s.refreshFile()
	if stored, err := s.store.read(); err == nil && s.reconciled == s.machine && bytes.Equal(stored, s.stored) {
		return nil
	}
	return s.change(func(*state) {})
}

// change applies fn to the shared state.
func (s *simulator) change(fn func(*state)) error {
	next, stored, err := s.store.update(func(st *state) {
		// The file is read under the lock, so that a process with an older view of it
		// cannot undo what one with a newer view has done.
		s.refreshFile()
		st.reconcile(s.machine, s.bootID())
		fn(st)
	})
	if err != nil {
		err = fmt.Errorf("state of the simulated GPUs: %w", err)
	}
	s.report(&s.stateFault, err)
	if err != nil {
		// A full disk must not stop the file from being followed.
		if s.state != nil {
			s.state.reconcile(s.machine, s.bootID())
		}
		return err
	}
	for set := range s.eventSets {
		set.forgetRemovedXIDs(next)
	}
	s.state, s.stored, s.reconciled = next, stored, s.machine
	return nil
}

func (s *simulator) bootID() string {
	return cmp.Or(s.machine.bootID, s.hostBootID)
}

func (s *simulator) Open() (gonvml.Interface, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.refresh(); err != nil && s.state == nil {
		return nil, err
	}
	switch s.machine.driver {
	case driverAbsent:
		return nil, gonvml.ERROR_DRIVER_NOT_LOADED
	case driverMismatch:
		return nil, gonvml.ERROR_LIB_RM_VERSION_MISMATCH
	}
	return &library{sim: s, generation: s.generation, old: s.machine.driver == driverOld, detach: s.attach()}, nil
}

// current returns the machine as the file now describes it.
func (s *simulator) current() *machine {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.refreshFile()
	return s.machine
}

func (s *simulator) BootID() (string, error) {
	return cmp.Or(s.current().bootID, s.hostBootID), nil
}

func (s *simulator) MachineType() string { return s.current().machineType }

func (s *simulator) HasGPUs() bool { return len(s.current().cards) > 0 }

func (s *simulator) NeedsFabricManager() bool {
	return slices.ContainsFunc(s.current().cards, func(c card) bool { return slices.Contains(c.links, toSwitch) })
}
