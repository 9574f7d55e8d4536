package sim

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// gpuInstance and computeInstance are stored in the state file.
type gpuInstance struct {
	ID      int               `json:"id"`
	Profile int               `json:"profile"`
	Start   int               `json:"start"`
	Compute []computeInstance `json:"compute,omitempty"`
}

type computeInstance struct {
	ID     int `json:"id"`
	Slices int `json:"slices"`
	// Index is that of the MIG device within its GPU.
	Index int    `json:"index"`
	UUID  string `json:"uuid"`
}

func (i *gpuInstance) usedSlices() int {
	used := 0
	for _, c := range i.Compute {
		used += c.Slices
	}
	return used
}

// fits reports whether a GPU has room for one more instance, by the hardware's
// rules: memory slices, count, and the engines that +me takes.
func (m *model) fits(instances []gpuInstance, p profile, start int) bool {
	if !slices.Contains(p.Starts, whole(start)) {
		return false
	}
	place := gpu.Placement{Start: start, Size: int(p.Size)}
	same, compute, ofa := whole(1), p.computeSlices(), p.Engines.OFA
	for _, instance := range instances {
		other, _ := m.profile(instance.Profile)
		if place.Overlaps(gpu.Placement{Start: instance.Start, Size: int(other.Size)}) {
			return false
		}
		if other.ID == p.ID {
			same++
		}
		compute += other.computeSlices()
		ofa += other.Engines.OFA
	}
	all := m.largest()
	return same <= p.Max && compute <= all.computeSlices() && ofa <= max(all.Engines.OFA, p.Engines.OFA)
}

// newInstance numbers an instance by its place in the tree of halves, much as
// the hardware does.
func (m *model) newInstance(instances []gpuInstance, p profile, start int) gpuInstance {
	id := max(0, int(m.largest().Size/p.Size)-1) + start/int(p.Size)
	for slices.ContainsFunc(instances, func(i gpuInstance) bool { return i.ID == id }) {
		id++
	}
	return gpuInstance{ID: id, Profile: int(p.ID), Start: start}
}

// computeFits follows the hardware, which offers all of an instance or at most
// the larger half.
func computeFits(size, of int) bool {
	return size == of || size >= 1 && size <= 4 && 2*size <= of+1
}

// layout is a GPU's mig list and the instances that it stands for.
type layout struct {
	list      string
	instances []gpuInstance
}

// wanted is a GPU instance of a mig list that has yet to be placed.
type wanted struct {
	profile profile
	// start is anywhere unless the list gives one.
	start    int
	instance gpuInstance
}

const anywhere = -1

var layoutEntry = regexp.MustCompile(`^(?:(\d)c\.)?([^@]+)(?:@(\d))?$`)

func planLayout(c *card, entries []string) (*layout, error) {
	if len(entries) > maxSlices {
		return nil, fmt.Errorf("has %d instances, which is more than fit any GPU", len(entries))
	}
	var all []*wanted
	for index, entry := range entries {
		w, size, err := parseLayoutEntry(c.model, entry)
		if err != nil {
			return nil, err
		}
		// Parts of an instance, such as 1c.3g.40gb, share one while it has room.
		if i := slices.IndexFunc(all, func(other *wanted) bool {
			return other.profile.ID == w.profile.ID && other.start == w.start &&
				other.instance.usedSlices()+size <= w.profile.computeSlices()
		}); i >= 0 {
			w = all[i]
		} else {
			all = append(all, w)
		}
		w.instance.Compute = append(w.instance.Compute, computeInstance{
			ID: len(w.instance.Compute), Slices: size, Index: index,
		})
	}
	// The largest have the fewest places to go.
	slices.SortStableFunc(all, func(a, b *wanted) int { return int(b.profile.Size - a.profile.Size) })
	instances, ok := c.model.place(nil, all)
	if !ok {
		return nil, fmt.Errorf("these instances do not fit one %s together", c.model.Name)
	}
	for _, instance := range instances {
		for i, compute := range instance.Compute {
			id := stableID(c.uuid, instance.Profile, instance.Start, compute.ID, compute.Slices)
			instance.Compute[i].UUID = "MIG-" + id.String()
		}
	}
	return &layout{list: fmt.Sprint(entries), instances: instances}, nil
}

func parseLayoutEntry(m *model, entry string) (w *wanted, computeSlices int, err error) {
	match := layoutEntry.FindStringSubmatch(strings.ToLower(strings.TrimSpace(entry)))
	var names []string
	for _, p := range m.MIGProfiles {
		names = append(names, p.Name)
		if match == nil || match[2] != p.Name {
			continue
		}
		w, computeSlices = &wanted{profile: p, start: anywhere}, p.computeSlices()
		if n, err := strconv.Atoi(match[1]); err == nil {
			computeSlices = n
		}
		if n, err := strconv.Atoi(match[3]); err == nil {
			w.start = n
		}
		if w.start != anywhere && !slices.Contains(p.Starts, whole(w.start)) {
			return nil, 0, fmt.Errorf("%s can start only at %v", p.Name, p.Starts)
		}
		if !computeFits(computeSlices, p.computeSlices()) {
			return nil, 0, errors.New(p.Name + " cannot be split into " + match[1] + "c")
		}
		return w, computeSlices, nil
	}
	return nil, 0, fmt.Errorf("%s has no profile %.40q: want one of %s", m.Name, entry, strings.Join(names, ", "))
}

// place places the instances by backtracking, which is cheap with a GPU's eight slices.
func (m *model) place(placed []gpuInstance, rest []*wanted) ([]gpuInstance, bool) {
	if len(rest) == 0 {
		return placed, true
	}
	w := rest[0]
	for start := range maxSlices {
		if w.start != anywhere && w.start != start || !m.fits(placed, w.profile, start) {
			continue
		}
		instance := m.newInstance(placed, w.profile, start)
		instance.Compute = w.instance.Compute
		if all, ok := m.place(append(slices.Clip(placed), instance), rest[1:]); ok {
			return all, true
		}
	}
	return nil, false
}
