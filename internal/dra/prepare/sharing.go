package prepare

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

var sharingPath = field.NewPath("sharing")

// MPSClient says how the containers of a grant use MPS.
type MPSClient struct {
	// Daemon names the daemon. It is the claim's own, with the limits below, unless OfGPU is set.
	Daemon string `json:"daemon"`
	// OfGPU is set for the daemon that all of a GPU's shares use. The limits are then the containers' variables.
	OfGPU bool `json:"ofGPU,omitempty"`

	ThreadPercent int `json:"threadPercent"`
	// MemoryMiB of 0 is no limit.
	MemoryMiB int64 `json:"memoryMiB,omitempty"`
	MultiUser bool  `json:"multiUser,omitempty"`
}

// sharing returns the zero value if no config says how the grant is shared, or if it is only looked at.
func (g *Grant) sharing() Sharing {
	if g.Admin || g.Config == nil || g.Config.Sharing == nil {
		return Sharing{}
	}
	return *g.Config.Sharing
}

// planSharing decides the settings and MPS daemons of a claim's grants. The checkpoint keeps the
// result, so a claim stays as it was prepared if MPS is turned on or off. After an error, which
// refuses a new claim, as much is planned as can be, for a claim that already runs.
func (c *Claim) planSharing(machine *gpu.Machine, mpsEnabled bool) (err error) {
	for i := range c.Grants {
		grant := &c.Grants[i]
		parent, _ := findGPU(machine, grant.GPU)
		if grantErr := cmp.Or(grant.planTimeSlice(&parent), grant.planMPS(&parent, mpsEnabled)); grantErr != nil {
			err = cmp.Or(err, fmt.Errorf("request %q: %w", grant.Request, grantErr))
		}
	}
	err = cmp.Or(err, c.planMemoryLimits())
	for i, group := range c.daemonGroups() {
		parent, _ := findGPU(machine, group[0].GPU)
		for _, grant := range group {
			grant.MPS.Daemon = fmt.Sprintf("claim-%s-%d", c.UID, i)
		}
		// A process has one daemon, so shares of several GPUs cannot use those of their GPUs.
		if grant := group[0]; len(group) == 1 && grant.IsShare(&parent) {
			grant.MPS.Daemon, grant.MPS.OfGPU = "shares-"+grant.GPU, true
		}
	}
	return err
}

func (g *Grant) planTimeSlice(parent *gpu.GPU) error {
	switch slice := g.sharing().TimeSlicing.interval(); {
	case slice == nvml.TimeSliceDefault:
	case g.HoldsWhole(parent):
		g.Settings.TimeSlice = slice
	default:
		return field.Invalid(sharingPath.Child("timeSlicingConfig", "interval"), slice,
			"it holds for a whole GPU, so a share or a MIG device can have only Default")
	}
	return nil
}

func (g *Grant) planMPS(parent *gpu.GPU, enabled bool) error {
	sharing, beforeVolta := g.sharing(), parent.BeforeVolta()
	forCompute := enabled && sharing.Strategy == "" && g.ComputePercent > 0 && !g.Admin && !beforeVolta
	if sharing.Strategy != strategyMPS && !forCompute {
		return nil
	}
	config := cmp.Or(sharing.MPS, &MPSConfig{})
	g.MPS = &MPSClient{
		ThreadPercent: min(cmp.Or(config.ThreadPercent, mps.AllThreads), cmp.Or(g.ComputePercent, mps.AllThreads)),
		MultiUser:     config.MultiUser || g.IsShare(parent),
	}
	if g.HoldsWhole(parent) {
		// This keeps a process that cannot reach the server from running beside it, without limits.
		g.Settings.ComputeMode = nvml.ComputeExclusiveProcess
	} else if g.Kind == catalog.WholeGPU {
		g.MPS.MemoryMiB = g.MemoryBytes / mps.Mebibyte
	}
	switch {
	case !enabled:
		return field.Invalid(sharingPath.Child("strategy"), strategyMPS,
			"MPS is off in this cluster; the chart value draDriver.mps turns it on")
	case beforeVolta && (g.MPS.MultiUser || !reflect.ValueOf(*config).IsZero()):
		return errors.New("MPS on a GPU older than Volta takes no mpsConfig, and no share")
	}
	return nil
}

// planMemoryLimits applies the configs' limits, which can only lower a share's.
func (c *Claim) planMemoryLimits() (err error) {
	for i := range c.Grants {
		config := c.Grants[i].sharing().MPS
		if config == nil || c.Grants[i].MPS == nil {
			continue
		}
		var (
			uuids    []string
			position int
		)
		for j := range c.Grants {
			if other := &c.Grants[j]; j == i || reflect.DeepEqual(other.sharing().MPS, config) {
				if j == i {
					position = len(uuids)
				}
				uuids = append(uuids, other.lastingUUID())
			}
		}
		limits, limitsErr := config.memoryLimits(uuids)
		err = cmp.Or(err, limitsErr)
		if grant, limit := &c.Grants[i], limits[position]; limit > 0 {
			grant.MPS.MemoryMiB = min(limit, cmp.Or(grant.MemoryBytes/mps.Mebibyte, limit))
		}
	}
	return err
}

// lastingUUID returns "" for a MIG device that is made on demand, whose UUID no config can know.
func (g *Grant) lastingUUID() string {
	if g.Kind == catalog.WholeGPU {
		return g.GPU
	}
	return g.FixedUUID
}

// daemonGroups gathers the grants that one daemon can serve, so that a container can use them together.
// A request's devices stay together, and a daemon has one limit for each device.
func (c *Claim) daemonGroups() (groups [][]*Grant) {
	var requests [][]*Grant
	for i := range c.Grants {
		if grant := &c.Grants[i]; grant.MPS != nil {
			requests = addToGroup(requests, []*Grant{grant}, func(a, b *Grant) bool { return a.Request == b.Request })
		}
	}
	for _, request := range requests {
		groups = addToGroup(groups, request, func(a, b *Grant) bool {
			return a.MPS.ThreadPercent == b.MPS.ThreadPercent && a.MPS.MultiUser == b.MPS.MultiUser &&
				(a.Kind == catalog.WholeGPU) == (b.Kind == catalog.WholeGPU) && reflect.DeepEqual(a.sharing(), b.sharing())
		})
	}
	return groups
}

// addToGroup adds grants to the first group that has none of their devices and whose members all fit them.
func addToGroup(groups [][]*Grant, grants []*Grant, fit func(a, b *Grant) bool) [][]*Grant {
	conflicts := func(member *Grant) bool {
		return slices.ContainsFunc(grants, func(g *Grant) bool { return g.Device == member.Device || !fit(g, member) })
	}
	for i, group := range groups {
		if !slices.ContainsFunc(group, conflicts) {
			groups[i] = append(group, grants...)
			return groups
		}
	}
	return append(groups, grants)
}
