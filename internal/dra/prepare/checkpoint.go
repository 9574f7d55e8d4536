package prepare

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/node/gpusettings"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/internal/node/record"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// Version 2 adds a grant's Settings and MPS. A release that ignored those would restart containers
// without MPS, and give the settings to the next claim. Any other claim is still written
// as version 1, so that only these stand in the way of a rollback.
const (
	plainCheckpointVersion = 1
	checkpointVersion      = 2
)

// Ref names a ResourceClaim or a pod.
type Ref struct {
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	UID       types.UID `json:"uid"`
}

func (r Ref) String() string { return r.Namespace + "/" + r.Name }

// withoutUID returns the claim as the kubelet's PodResources API names it.
func (r Ref) withoutUID() Ref { return Ref{Namespace: r.Namespace, Name: r.Name} }

// Claim is the checkpoint of a claim that is prepared, or is being prepared.
type Claim struct {
	Ref

	// BootID is the boot in which the claim was last prepared.
	BootID string  `json:"bootID"`
	Grants []Grant `json:"grants"`
	// Pods had reserved the claim when it was prepared.
	Pods []Ref `json:"pods,omitempty"`
}

// Grant is one device of a claim.
type Grant struct {
	Request string       `json:"request"`
	Device  string       `json:"device"`
	Kind    catalog.Kind `json:"kind"`
	// GPU is the UUID of the physical GPU.
	GPU string `json:"gpu"`
	// Admin is set for admin access, which uses a device without holding it.
	Admin bool `json:"admin,omitempty"`
	// Config is nil if no opaque config applies, and in the checkpoints of 0.1.0.
	Config *Config `json:"config,omitempty"`
	// Settings is what the grant needs of its GPU, which it then holds whole.
	Settings gpusettings.Settings `json:"settings,omitzero"`
	// MPS is nil if the grant's containers are no MPS clients.
	MPS *MPSClient `json:"mps,omitempty"`

	// ShareID is empty for an exclusive grant.
	ShareID types.UID `json:"shareID,omitempty"`
	// MemoryBytes is the share, or all of the device's memory.
	MemoryBytes int64 `json:"memoryBytes"`
	// Whole is set for a grant that has a ShareID and all of the memory because it named no amount. MemoryBytes
	// alone cannot tell: another NVIDIA driver, or MIG mode, may reserve less than when it was allocated.
	Whole bool `json:"whole,omitempty"`
	// Capped is set if the NVIDIA driver holds the share's containers to MemoryBytes.
	Capped bool `json:"capped,omitempty"`
	// EqualShares is how many the grant has of a GPU that is divided into those. Its MemoryBytes may then be 0.
	EqualShares int `json:"equalShares,omitempty"`
	// ComputePercent is the share's part of the GPU's compute, and 0 if it named none.
	ComputePercent int `json:"computePercent,omitempty"`

	// ProfileID, Start and Size identify a MIG device's GPU instance.
	ProfileID int `json:"profileID,omitempty"`
	Start     int `json:"start,omitempty"`
	Size      int `json:"size,omitempty"`
	// FixedUUID is set for a MIG device that the driver did not make.
	FixedUUID string `json:"fixedUUID,omitempty"`
}

func (g *Grant) placement() gpu.Placement { return gpu.Placement{Start: g.Start, Size: g.Size} }

// malformed reports damage that is still JSON. Such a grant would not count
// against later claims as it should.
func (g *Grant) malformed() bool {
	known := g.Kind == catalog.WholeGPU || g.Kind == catalog.FixedMIG || g.Kind == catalog.OnDemandMIG && g.Size > 0
	return !known || g.GPU == "" || g.Device == "" || g.MemoryBytes < 0 || g.MPS != nil && g.MPS.Daemon == ""
}

// Fault returns why the granted device is unhealthy, or nil.
func (g *Grant) Fault(faults health.Faults) *health.Fault {
	if g.Kind == catalog.WholeGPU {
		return faults.OfGPU(g.GPU)
	}
	return faults.OfSlices(g.GPU, g.placement())
}

// Instance finds the granted MIG device on its GPU.
func (g *Grant) Instance(parent *gpu.GPU) (gpu.MIGInstance, bool) {
	for _, instance := range parent.MIG.Instances {
		if instance.ProfileID == g.ProfileID && instance.Placement == g.placement() &&
			(g.Kind == catalog.OnDemandMIG || instance.UUID == g.FixedUUID) {
			return instance, true
		}
	}
	return gpu.MIGInstance{}, false
}

// checkpoints is a directory with a file for each claim. So Prepare costs the
// same however many are prepared, and damage to one file loses one claim.
type checkpoints string

func (dir checkpoints) file(uid types.UID) record.File[Claim] {
	return record.File[Claim]{
		Path: filepath.Join(string(dir), string(uid)+".json"), Version: checkpointVersion,
		Migrations: map[int]record.Migration{
			plainCheckpointVersion: func(data json.RawMessage) (json.RawMessage, error) { return data, nil },
		},
		Validate: func(claim Claim) error {
			malformed := slices.ContainsFunc(claim.Grants, func(g Grant) bool { return g.malformed() })
			if claim.UID != uid || claim.BootID == "" || len(claim.Grants) == 0 || malformed {
				return fmt.Errorf("it does not describe the devices of claim %s", uid)
			}
			return nil
		},
	}
}

func (dir checkpoints) save(claim *Claim) error {
	file, plain := dir.file(claim.UID), dir.file(claim.UID)
	plain.Version = plainCheckpointVersion
	err := record.ErrNewerVersion
	if !slices.ContainsFunc(claim.Grants, func(g Grant) bool { return g.MPS != nil || g.Settings != gpusettings.Settings{} }) {
		err = plain.Save(*claim)
	}
	// A plain claim too may have a file of version 2, from before a reboot.
	if errors.Is(err, record.ErrNewerVersion) {
		err = file.Save(*claim)
	}
	if err != nil {
		return fmt.Errorf("write the checkpoint: %w", err)
	}
	return nil
}

func (dir checkpoints) remove(uid types.UID) error {
	return removeFile(dir.file(uid).Path)
}

// load reads every checkpoint, and reports each that is damaged. A newer release's
// checkpoint is an error: this release cannot tell which devices it holds or how to undo it.
func (dir checkpoints) load(damaged func(error)) ([]*Claim, error) {
	if err := os.MkdirAll(string(dir), 0o700); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(string(dir))
	if err != nil {
		return nil, err
	}
	var claims []*Claim
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), ".") { // A crash interrupted this write.
			if err := removeFile(filepath.Join(string(dir), entry.Name())); err != nil {
				return nil, err
			}
			continue
		}
		uid, isCheckpoint := strings.CutSuffix(entry.Name(), ".json")
		if !isCheckpoint {
			continue
		}
		claim, err := dir.file(types.UID(uid)).Load()
		switch {
		case errors.Is(err, record.ErrNewerVersion):
			return nil, err
		case err != nil:
			damaged(err)
		case claim.UID != "": // Load gives the zero value for a file that is gone.
			claims = append(claims, &claim)
		}
	}
	return claims, nil
}

func removeFile(path string) error {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}
