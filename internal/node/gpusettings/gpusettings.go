// Package gpusettings changes the settings that hold for a whole GPU, and puts them back.
//
// What a setting was is written down before it is changed, and the record is removed after it
// is restored. So the process may die at any point, and a record needs nothing else to be undone.
package gpusettings

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/node/record"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// Hardware is the part of [nvml.Client] that a Keeper uses.
type Hardware interface {
	ComputeMode(ctx context.Context, uuid string) (nvml.ComputeMode, error)
	SetComputeMode(ctx context.Context, uuid string, mode nvml.ComputeMode) error
	TimeSlice(ctx context.Context, uuid string) (nvml.TimeSlice, error)
	SetTimeSlice(ctx context.Context, uuid string, slice nvml.TimeSlice) error
}

// Settings is what a GPU's holders need. An empty field stands for what the GPU had before any of them.
type Settings struct {
	ComputeMode nvml.ComputeMode `json:"computeMode,omitempty"`
	TimeSlice   nvml.TimeSlice   `json:"timeSlice,omitempty"`
}

// original has the earlier value of each setting that may have been changed. It is a stored format.
type original struct {
	Settings

	// BootID is the boot in which they were changed. A reboot undoes the changes by itself.
	BootID string `json:"bootID"`
}

func (o original) validate() error {
	if o.BootID == "" || o.ComputeMode != "" && !o.ComputeMode.Known() ||
		o.TimeSlice != "" && !slices.Contains(nvml.TimeSlices, o.TimeSlice) {
		return errors.New("it does not describe a GPU's settings")
	}
	return nil
}

// Keeper has a record for each GPU whose settings are changed. It is safe for
// concurrent use, but calls of Set for one GPU must not overlap.
type Keeper struct {
	dir, bootID string

	mutex sync.Mutex
	// applied has, by UUID, the settings that this Keeper has read back from a GPU.
	applied map[string]Settings
}

// NewKeeper returns the Keeper of a node's agents, given the state folder that they share.
func NewKeeper(stateDir, bootID string) *Keeper {
	return &Keeper{dir: filepath.Join(stateDir, "settings"), bootID: bootID, applied: map[string]Settings{}}
}

func (k *Keeper) file(uuid string) record.File[original] {
	return record.File[original]{Path: filepath.Join(k.dir, uuid+".json"), Version: 1, Validate: original.validate}
}

// Changed lists the GPUs that may have a setting to restore.
func (k *Keeper) Changed() (uuids []string) {
	entries, _ := os.ReadDir(k.dir) // It does not exist before the first change.
	for _, entry := range entries {
		name := strings.TrimSuffix(entry.Name(), record.DamagedSuffix)
		if uuid, ok := strings.CutSuffix(name, ".json"); ok && !strings.HasPrefix(uuid, ".") {
			uuids = append(uuids, uuid)
		}
	}
	return slices.Compact(uuids)
}

// Has reports whether a GPU is known to have the settings. It does not ask the GPU.
func (k *Keeper) Has(uuid string, want Settings) bool {
	if want == (Settings{}) {
		return !slices.Contains(k.Changed(), uuid)
	}
	k.mutex.Lock()
	defer k.mutex.Unlock()
	return k.applied[uuid] == want
}

// Forget is for when NVML has been closed. A GPU loses its settings if the driver stops it meanwhile.
func (k *Keeper) Forget() {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	clear(k.applied)
}

func (k *Keeper) setApplied(uuid string, settings Settings) {
	k.mutex.Lock()
	defer k.mutex.Unlock()
	k.applied[uuid] = settings
}

// Set gives a GPU the settings, and restores those that are left empty. It does not touch a GPU that
// needs neither.
func (k *Keeper) Set(ctx context.Context, hardware Hardware, uuid string, want Settings) error {
	if want == (Settings{}) && k.Has(uuid, want) {
		return nil
	}
	k.setApplied(uuid, Settings{})
	was, err := k.load(uuid)
	if err != nil {
		return err
	}
	save := func() error { return k.save(ctx, uuid, was) }
	mode := setting[nvml.ComputeMode]{uuid, hardware.ComputeMode, hardware.SetComputeMode, &was.ComputeMode, save}
	slice := setting[nvml.TimeSlice]{uuid, hardware.TimeSlice, hardware.SetTimeSlice, &was.TimeSlice, save}
	if err := errors.Join(mode.set(ctx, want.ComputeMode), slice.set(ctx, want.TimeSlice)); err != nil {
		return err
	}
	if want != (Settings{}) {
		k.setApplied(uuid, want)
		return nil
	}
	return k.remove(ctx, uuid)
}

// AssumeChanged is for a GPU that is known to have been given the settings. If their record is lost,
// it writes one of the defaults, so that they are not taken for what the GPU had before.
func (k *Keeper) AssumeChanged(ctx context.Context, uuid string, given Settings) error {
	if given == (Settings{}) {
		return nil
	}
	was, err := k.load(uuid)
	if err != nil || was.Settings != (Settings{}) {
		return err
	}
	if given.ComputeMode != "" {
		was.ComputeMode = nvml.ComputeDefault
	}
	if given.TimeSlice != "" {
		was.TimeSlice = nvml.TimeSliceDefault
	}
	return k.save(ctx, uuid, was)
}

func (k *Keeper) load(uuid string) (original, error) {
	file := k.file(uuid)
	was, err := file.Load()
	if err != nil && !errors.Is(err, record.ErrDamaged) {
		return was, err
	}
	if _, err := os.Stat(file.Path + record.DamagedSuffix); err == nil && was.BootID == "" {
		// What the GPU had is lost. Its defaults are the best guess, and better than a tenant's settings.
		return original{Settings{nvml.ComputeDefault, nvml.TimeSliceDefault}, k.bootID}, nil
	}
	if was.BootID != k.bootID {
		return original{BootID: k.bootID}, nil
	}
	return was, nil
}

func (k *Keeper) save(ctx context.Context, uuid string, was original) error {
	if err := os.MkdirAll(k.dir, 0o700); err != nil {
		return err
	}
	if err := k.file(uuid).Save(was); err != nil {
		return fmt.Errorf("write down the settings of %s: %w", uuid, err)
	}
	klog.FromContext(ctx).V(4).Info("Wrote down GPU settings", "gpu", uuid)
	return nil
}

func (k *Keeper) remove(ctx context.Context, uuid string) error {
	for _, path := range []string{k.file(uuid).Path + record.DamagedSuffix, k.file(uuid).Path} {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	klog.FromContext(ctx).V(4).Info("Removed the record of GPU settings", "gpu", uuid)
	return nil
}

// setting is one setting of one GPU.
type setting[T ~string] struct {
	uuid  string
	read  func(ctx context.Context, uuid string) (T, error)
	write func(ctx context.Context, uuid string, value T) error
	// original is its field in the record, which save stores.
	original *T
	save     func() error
}

// set restores the setting if want is empty.
func (s setting[T]) set(ctx context.Context, want T) error {
	if want = cmp.Or(want, *s.original); want == "" {
		return nil
	}
	current, err := s.read(ctx, s.uuid)
	if err != nil {
		return err
	}
	if *s.original == "" {
		*s.original = current
		if err := s.save(); err != nil {
			return err
		}
	}
	if current != want {
		if err := s.write(ctx, s.uuid, want); err != nil {
			return err
		}
		klog.FromContext(ctx).V(2).Info("Changed a GPU setting", "gpu", s.uuid, "from", current, "to", want)
		if current, err = s.read(ctx, s.uuid); err != nil {
			return err
		} else if current != want {
			return fmt.Errorf("%s was set to %s, and reports %s", s.uuid, want, current)
		}
	}
	return nil
}
