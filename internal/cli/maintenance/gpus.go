package maintenance

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
)

// noIndex is that of a UUID which is in the spec, and is no GPU of the node.
const noIndex = -1

// GPU is a GPU that the user has named. It is followed by its UUID, since
// indexes shift when a GPU goes missing.
type GPU struct {
	index int
	uuid  string
}

func (g GPU) String() string {
	if g.index == noIndex {
		return g.uuid
	}
	return fmt.Sprintf("GPU %d (%s)", g.index, g.uuid)
}

func (g GPU) hasEntry(entry v1alpha1.GPUSpec) bool { return strings.EqualFold(entry.UUID, g.uuid) }

// entryIn returns an empty entry if the spec has none.
func (g GPU) entryIn(spec *v1alpha1.GPUNodeSpec) v1alpha1.GPUSpec {
	if i := slices.IndexFunc(spec.GPUs, g.hasEntry); i >= 0 {
		return spec.GPUs[i]
	}
	return v1alpha1.GPUSpec{UUID: g.uuid}
}

// devicesIn returns the GPU and then its MIG devices, or nil if the node no longer has it.
func (g GPU) devicesIn(object *v1alpha1.GPUNode) []*v1alpha1.DeviceStatus {
	for i := range object.Status.GPUs {
		if status := &object.Status.GPUs[i]; strings.EqualFold(status.UUID, g.uuid) {
			return schema.Devices(status)
		}
	}
	return nil
}

// faultsIn returns the faults of the GPU and of its MIG devices.
func (g GPU) faultsIn(object *v1alpha1.GPUNode) []*v1alpha1.Fault {
	var faults []*v1alpha1.Fault
	for _, device := range g.devicesIn(object) {
		if device.Fault != nil {
			faults = append(faults, device.Fault)
		}
	}
	return faults
}

// Selection is the GPUs as the user has named them.
type Selection struct {
	// Names has indexes, ranges of them and UUIDs.
	Names []string
	All   bool
}

// indexRange matches "3", and "0-3" as the other commands print it.
var indexRange = regexp.MustCompile(`^([0-9]{1,9})(?:-([0-9]{1,9}))?$`)

// choose finds the selected GPUs, in order of index. With stale, it also takes the
// UUIDs that only the spec has.
func (n *Node) choose(selection Selection, stale bool) ([]GPU, error) {
	var known []GPU
	for i, g := range n.object.Status.GPUs {
		known = append(known, GPU{i, g.UUID})
	}
	for _, entry := range n.object.Spec.GPUs {
		if stale && !slices.ContainsFunc(known, func(g GPU) bool { return g.hasEntry(entry) }) {
			known = append(known, GPU{noIndex, entry.UUID})
		}
	}
	if selection.All {
		return n.chooseAll(known)
	}
	var named []GPU
	for _, name := range selection.Names {
		found, err := n.find(name, known)
		if err != nil {
			return nil, err
		}
		named = append(named, found...)
	}
	if i := slices.IndexFunc(named, GPU.isAnonymous); i >= 0 {
		return nil, errors.New(n.describeAnonymous(named[i]))
	}
	return slices.DeleteFunc(known, func(g GPU) bool { return !slices.Contains(named, g) }), nil
}

func (n *Node) chooseAll(known []GPU) ([]GPU, error) {
	if len(known) == 0 {
		return nil, errors.New(n.describeGPUs(known))
	}
	for _, g := range known {
		if g.isAnonymous() {
			n.warn("%s", n.describeAnonymous(g))
		}
	}
	return slices.DeleteFunc(known, GPU.isAnonymous), nil
}

func (g GPU) isAnonymous() bool { return g.uuid == "" }

func (n *Node) describeAnonymous(g GPU) string {
	return fmt.Sprintf("GPU %d of %s has never answered, so it has no UUID for the spec to name; "+
		"it is not handed out", g.index, n.name)
}

func (n *Node) find(name string, known []GPU) ([]GPU, error) {
	if i := slices.IndexFunc(known, func(g GPU) bool { return strings.EqualFold(g.uuid, name) }); i >= 0 {
		return known[i : i+1], nil
	}
	if bounds := indexRange.FindStringSubmatch(name); bounds != nil {
		// The pattern lets only numbers through.
		first, _ := strconv.Atoi(bounds[1])
		last, _ := strconv.Atoi(cmp.Or(bounds[2], bounds[1]))
		if first <= last && last < len(n.object.Status.GPUs) {
			return known[first : last+1], nil
		}
	}
	for i, g := range n.object.Status.GPUs {
		if slices.ContainsFunc(g.MIGDevices,
			func(d v1alpha1.MIGDeviceStatus) bool { return strings.EqualFold(d.UUID, name) }) {
			return nil, fmt.Errorf("%q is a MIG device of %s; name that GPU, which covers all of its MIG devices",
				name, known[i])
		}
	}
	return nil, fmt.Errorf("there is no GPU %q; %s", name, n.describeGPUs(known))
}

func (n *Node) describeGPUs(known []GPU) string {
	if len(known) == 0 {
		return fmt.Sprintf("GPUNode %s lists no GPUs, and %s", n.name, n.describeReadiness())
	}
	lines := []string{n.name + " has:"}
	for _, g := range known {
		switch {
		case g.index == noIndex:
			lines = append(lines, "  "+g.uuid+", only in its spec")
		case g.isAnonymous():
			lines = append(lines, fmt.Sprintf("  GPU %d, which has never answered", g.index))
		default:
			lines = append(lines, "  "+g.String())
		}
	}
	return strings.Join(lines, "\n")
}
