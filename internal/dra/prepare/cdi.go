package prepare

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/pkg/nvml"
)

const (
	cdiKind    = "gpupack.io/claim"
	specPrefix = "gpupack.io-claim_"
	specSuffix = ".json"
	// Runtimes read only *.json and *.yaml.
	pendingSuffix = ".pending"

	// annotationClaim is "<namespace>/<name>". It leads from a spec back to the
	// API if the checkpoint is lost.
	annotationClaim = "gpupack.io/claim"
	// annotationDriver is the version of the driver whose files the spec names.
	annotationDriver = "gpupack.io/driver-version"
)

// What a container is told of its share. Each is also set with "_<N>" appended,
// for the share of /dev/nvidia<N>.
const (
	envMemoryBytes    = "GPUPACK_MEMORY_BYTES"
	envMemoryFraction = "GPUPACK_MEMORY_FRACTION"
)

// cdiName has the claim's UID in it, so that a runtime's cache is never stale.
func cdiName(uid types.UID, grant int) string { return fmt.Sprintf("%s-%d", uid, grant) }

// specDir is the CDI directory, which other programs write to as well.
type specDir string

func (dir specDir) path(uid types.UID) string {
	return filepath.Join(string(dir), specPrefix+string(uid)+specSuffix)
}

// write is atomic but not synced, because a spec is of no use after a reboot.
// Unlike the CDI library's, its temporary file can be told from other programs'.
func (dir specDir) write(uid types.UID, spec *specs.Spec) (err error) {
	if spec.Version, err = specs.MinimumRequiredVersion(spec); err != nil {
		return err
	}
	content, err := json.Marshal(spec)
	if err != nil {
		return err
	}
	pending := dir.path(uid) + pendingSuffix
	if err := os.WriteFile(pending, content, 0o600); err != nil {
		return errors.Join(err, removeFile(pending))
	}
	return os.Rename(pending, dir.path(uid))
}

func (dir specDir) remove(uid types.UID) error { return removeFile(dir.path(uid)) }

// annotation returns "" if the spec is missing or damaged.
func (dir specDir) annotation(uid types.UID, key string) string {
	var spec specs.Spec
	if content, err := os.ReadFile(dir.path(uid)); err != nil || json.Unmarshal(content, &spec) != nil {
		return ""
	}
	return spec.Annotations[key]
}

// list returns the claims that have a spec, and removes interrupted writes.
func (dir specDir) list() ([]types.UID, error) {
	entries, err := os.ReadDir(string(dir))
	var uids []types.UID
	for _, entry := range entries {
		rest, ours := strings.CutPrefix(entry.Name(), specPrefix)
		if uid, whole := strings.CutSuffix(rest, specSuffix); ours && whole {
			uids = append(uids, types.UID(uid))
		} else if ours {
			err = errors.Join(err, removeFile(filepath.Join(string(dir), entry.Name())))
		}
	}
	return uids, err
}

func (l *Ledger) writeSpec(ctx context.Context, claim *Claim) error {
	common, err := l.conditions.Hardware.CommonEdits(ctx)
	if err != nil {
		return err
	}
	spec := &specs.Spec{
		Kind:           cdiKind,
		Annotations:    map[string]string{annotationClaim: claim.String(), annotationDriver: l.machine.Driver.Version},
		ContainerEdits: common,
	}
	for i := range claim.Grants {
		edits, err := l.editsOf(ctx, &claim.Grants[i])
		if err != nil {
			return fmt.Errorf("device %s: %w", claim.Grants[i].Device, err)
		}
		spec.Devices = append(spec.Devices, specs.Device{Name: cdiName(claim.UID, i), ContainerEdits: edits})
	}
	if err := l.specs.write(claim.UID, spec); err != nil {
		return fmt.Errorf("write the CDI spec: %w", err)
	}
	if l.specSources == nil {
		l.specSources = map[types.UID]specSource{}
	}
	l.specSources[claim.UID] = specSource{common: l.digestOf(common), devices: spec.Devices}
	step(ctx, "Wrote CDI spec")
	return nil
}

func (l *Ledger) editsOf(ctx context.Context, grant *Grant) (specs.ContainerEdits, error) {
	parent, ok := l.machine.Find(grant.GPU)
	if !ok {
		return specs.ContainerEdits{}, errors.New("the GPU is missing")
	}
	if grant.Kind != catalog.WholeGPU {
		instance, exists := grant.Instance(&parent)
		if !exists {
			return specs.ContainerEdits{}, errors.New("the MIG instance does not exist")
		}
		return l.conditions.Hardware.DeviceEdits(ctx, nvml.Device{GPU: parent, MIG: &instance})
	}
	edits, err := l.conditions.Hardware.DeviceEdits(ctx, nvml.Device{GPU: parent})
	if !grant.Admin && parent.MemoryBytes > 0 {
		bytes, fraction := strconv.FormatInt(grant.MemoryBytes, 10), fraction(grant.MemoryBytes, parent.MemoryBytes)
		for _, suffix := range []string{"", "_" + strconv.Itoa(parent.Minor)} {
			edits.Env = append(edits.Env, envMemoryBytes+suffix+"="+bytes, envMemoryFraction+suffix+"="+fraction)
		}
	}
	return edits, err
}

// fraction rounds down, so that a GPU's fractions never add up to more than 1.
func fraction(share, total int64) string {
	const digits, scale = 6, 1_000_000
	steps := max(total/catalog.ShareStep, 1)
	return strconv.FormatFloat(float64(share/catalog.ShareStep*scale/steps)/scale, 'f', digits, 64)
}

// renewSpecs writes again the specs that are missing or no longer match the
// driver's files. The runtime reads them whenever a container restarts.
func (l *Ledger) renewSpecs(ctx context.Context) {
	var common specs.ContainerEdits
	if common, l.specsErr = l.conditions.Hardware.CommonEdits(ctx); l.specsErr != nil {
		return
	}
	maps.DeleteFunc(l.specSources, func(uid types.UID, _ specSource) bool { return l.claims[uid] == nil })
	digest := l.digestOf(common)
	for uid, claim := range l.claims {
		if !l.holds(claim) || l.specIsCurrent(uid, digest) || !l.answers(claim) {
			continue
		}
		if err := l.writeSpec(ctx, claim); err != nil {
			klog.FromContext(ctx).V(2).Info("Cannot renew a CDI spec yet", "claim", claim.String(), "err", err)
		}
	}
}

// specSource is enough of a written spec to tell whether it still holds.
type specSource struct {
	common  [sha256.Size]byte
	devices []specs.Device
}

// digestOf stands for the part that all specs share, which lists a hundred files.
func (l *Ledger) digestOf(common specs.ContainerEdits) [sha256.Size]byte {
	content, _ := json.Marshal(common) // Plain data cannot fail.
	return sha256.Sum256(append(content, l.machine.Driver.Version...))
}

func (l *Ledger) specIsCurrent(uid types.UID, common [sha256.Size]byte) bool {
	source, written := l.specSources[uid]
	if _, err := os.Stat(l.specs.path(uid)); err != nil || !written || source.common != common {
		return false
	}
	return !slices.ContainsFunc(source.devices, func(d specs.Device) bool {
		return l.conditions.Hardware.CheckEdits(d.ContainerEdits) != nil
	})
}

// answers reports whether a claim's GPUs can be asked without a long wait.
func (l *Ledger) answers(claim *Claim) bool {
	return !slices.ContainsFunc(claim.Grants, func(grant Grant) bool {
		parent, ok := l.reachable(grant.GPU)
		return !ok || parent.Stale
	})
}
