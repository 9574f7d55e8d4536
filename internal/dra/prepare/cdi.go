package prepare

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"

	"k8s.io/apimachinery/pkg/types"
	"tags.cncf.io/container-device-interface/pkg/cdi"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/cdispec"
	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

const (
	cdiKind    = "gpupack.io/claim"
	specPrefix = "gpupack.io-claim_"

	// annotationClaim is "<namespace>/<name>". It leads from a spec back to the
	// API if the checkpoint is lost.
	annotationClaim = "gpupack.io/claim"
	// annotationDriver is the version of the NVIDIA driver whose files the spec names.
	annotationDriver = "gpupack.io/driver-version"
)

var errGPUMissing = errors.New("the GPU is missing")

// cdiName has the claim's UID in it, so that a runtime's cache is never stale.
func cdiName(uid types.UID, grant int) string { return fmt.Sprintf("%s-%d", uid, grant) }

func specName(uid types.UID) string { return specPrefix + string(uid) }

// cdiPreparer writes a claim's CDI spec from the edits of all preparers, so it is
// applied last. Its own edits are those of a whole or shared GPU.
type cdiPreparer struct {
	dir     cdispec.Dir
	machine func() *gpu.Machine
	editors []preparer

	mutex   sync.Mutex
	written map[types.UID]writtenSpec
}

// writtenSpec is enough of a spec to tell whether it is still valid.
type writtenSpec struct {
	common  [sha256.Size]byte
	devices []specs.Device
}

func (p *cdiPreparer) apply(ctx context.Context, c *call, claim *Claim) error {
	common, err := c.Hardware.CommonEdits(ctx)
	if err != nil {
		return err
	}
	return p.write(ctx, c, claim, common)
}

func (p *cdiPreparer) write(ctx context.Context, c *call, claim *Claim, common specs.ContainerEdits) error {
	driver := c.Inventory.Machine.Driver
	spec := specs.Spec{
		Kind:           cdiKind,
		Annotations:    map[string]string{annotationClaim: claim.String(), annotationDriver: driver.Version},
		ContainerEdits: common,
	}
	for i := range claim.Grants {
		all := cdi.ContainerEdits{ContainerEdits: &specs.ContainerEdits{}}
		for _, editor := range p.editors {
			edits, err := editor.edits(ctx, c, &claim.Grants[i])
			if err != nil {
				return fmt.Errorf("device %s: %w", claim.Grants[i].Device, err)
			}
			all.Append(&cdi.ContainerEdits{ContainerEdits: &edits})
		}
		device := specs.Device{Name: cdiName(claim.UID, i), ContainerEdits: *all.ContainerEdits}
		spec.Devices = append(spec.Devices, device)
	}
	if err := p.dir.Write(specName(claim.UID), spec); err != nil {
		return err
	}
	step(ctx, "Wrote CDI spec")
	written := writtenSpec{common: digest(common, driver), devices: spec.Devices}
	p.mutex.Lock()
	defer p.mutex.Unlock()
	p.written[claim.UID] = written
	return nil
}

func (p *cdiPreparer) edits(ctx context.Context, c *call, grant *Grant) (specs.ContainerEdits, error) {
	if grant.Kind != catalog.WholeGPU {
		return specs.ContainerEdits{}, nil
	}
	parent, present := findGPU(p.machine(), grant.GPU)
	if !present {
		return specs.ContainerEdits{}, errGPUMissing
	}
	edits, err := c.Hardware.DeviceEdits(ctx, nvml.Device{GPU: parent})
	grant.addMemoryEdits(&edits, c.Caps, &parent)
	return edits, err
}

func (p *cdiPreparer) undo(ctx context.Context, _ *call, claim *Claim) error {
	if err := p.remove(claim.UID); err != nil {
		return err
	}
	step(ctx, "Removed CDI spec")
	return nil
}

func (p *cdiPreparer) remove(uid types.UID) error {
	p.mutex.Lock()
	delete(p.written, uid)
	p.mutex.Unlock()
	return p.dir.Remove(specName(uid))
}

// list returns the claims that have a spec. Their name is empty if the spec is damaged.
func (p *cdiPreparer) list() ([]Ref, error) {
	names, err := p.dir.Recover(specPrefix)
	refs := make([]Ref, len(names))
	for i, name := range names {
		refs[i].UID = types.UID(strings.TrimPrefix(name, specPrefix))
		if spec, err := p.dir.Read(name); err == nil {
			refs[i].Namespace, refs[i].Name, _ = strings.Cut(spec.Annotations[annotationClaim], "/")
		}
	}
	return refs, err
}

// outdated returns the claims whose spec should be written again. It leaves out those
// with a slow GPU, since waiting for that would delay the claim's Unprepare.
func (p *cdiPreparer) outdated(hardware Hardware, common specs.ContainerEdits, claims []*Claim) []*Claim {
	machine := p.machine()
	current := digest(common, machine.Driver)
	isSlow := func(grant Grant) bool { return !responsive(machine, grant.GPU) }
	lacksFiles := func(d specs.Device) bool { return hardware.CheckEdits(withoutMPSMounts(d.ContainerEdits)) != nil }
	var outdated []*Claim
	for _, claim := range claims {
		p.mutex.Lock()
		written := p.written[claim.UID]
		p.mutex.Unlock()
		_, err := os.Stat(p.dir.Path(specName(claim.UID)))
		valid := err == nil && written.common == current && !slices.ContainsFunc(written.devices, lacksFiles)
		if !valid && !slices.ContainsFunc(claim.Grants, isSlow) {
			outdated = append(outdated, claim)
		}
	}
	return outdated
}

// digest stands for the part that all specs share, which lists a hundred files.
func digest(common specs.ContainerEdits, driver gpu.Driver) [sha256.Size]byte {
	content, _ := json.Marshal(common) // Marshaling plain data cannot fail.
	return sha256.Sum256(append(content, driver.Version...))
}
