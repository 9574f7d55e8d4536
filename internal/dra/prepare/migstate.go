package prepare

import (
	"reflect"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// migState is the MIG layout of each GPU, and which parts of it the driver made. One
// mutex covers both, because an instance seen without its marker would be published as fixed.
type migState struct {
	mutex   sync.Mutex
	markers *markers
	// observed is the agent's last reading of the machine, and nil until there is one.
	observed *gpu.Machine
	// readings has the driver's own readings by GPU UUID. Each replaces the agent's,
	// which may be from before a change that the driver made, until the two agree.
	readings map[string]gpu.MIG
}

func loadMIGState(dir, bootID string) (*migState, error) {
	markers, err := loadMarkers(dir, bootID)
	return &migState{markers: markers, readings: map[string]gpu.MIG{}}, err
}

// observe takes the agent's reading. It returns the GPUs on which the driver's own
// reading differs. Either may be the older, so those must be read again.
func (s *migState) observe(machine *gpu.Machine) sets.Set[string] {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.observed = machine
	differing := sets.New[string]()
	for uuid, reading := range s.readings {
		switch g, present := findGPU(machine, uuid); {
		case g.Lost || g.Stale: // The agent has no current reading to compare.
		case !present || reflect.DeepEqual(g.MIG, reading):
			delete(s.readings, uuid)
		default:
			differing.Insert(uuid)
		}
	}
	return differing
}

// record takes a reading that was made under the GPU's lock. It returns the markers whose UUIDs it lacks.
func (s *migState) record(gpuUUID string, reading gpu.MIG) (missing []marker) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.readings[gpuUUID] = reading
	for key, uuid := range s.markers.uuids {
		isMarked := func(instance gpu.MIGInstance) bool { return instance.UUID == uuid }
		if key.gpu == gpuUUID && uuid != "" && !slices.ContainsFunc(reading.Instances, isMarked) {
			missing = append(missing, key)
		}
	}
	return missing
}

// machine returns nil while the hardware is unknown. The caller must not change the result.
func (s *migState) machine() *gpu.Machine {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.machineLocked()
}

func (s *migState) machineLocked() *gpu.Machine {
	if s.observed == nil {
		return nil
	}
	machine := *s.observed
	machine.GPUs = slices.Clone(machine.GPUs)
	for i := range machine.GPUs {
		if reading, ok := s.readings[machine.GPUs[i].UUID]; ok {
			machine.GPUs[i].MIG = reading
		}
	}
	return &machine
}

// machineWithoutOwnInstances has only the fixed instances, as a [catalog.Inventory] must.
func (s *migState) machineWithoutOwnInstances() *gpu.Machine {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	machine := s.machineLocked()
	if machine == nil {
		return nil
	}
	for i := range machine.GPUs {
		g := &machine.GPUs[i]
		var fixed []gpu.MIGInstance
		for _, instance := range g.MIG.Instances {
			if !s.markers.owns(g.UUID, &instance) {
				fixed = append(fixed, instance)
			}
		}
		g.MIG.Instances = fixed
	}
	return machine
}

// unneeded lists the markers that the filter does not select. Those of MIG mode come
// last, because a GPU can leave that mode only when its instances are gone.
func (s *migState) unneeded(needed markerFilter) []marker {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	var instances, modes []marker
	for key := range s.markers.uuids {
		switch {
		case needed(key):
		case key.isMode():
			modes = append(modes, key)
		default:
			instances = append(instances, key)
		}
	}
	return append(instances, modes...)
}

func (s *migState) anyMarker(match markerFilter) bool {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	for key := range s.markers.uuids {
		if match(key) {
			return true
		}
	}
	return false
}

func (s *migState) mark(key marker, instanceUUID string) error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.markers.write(key, instanceUUID)
}

func (s *migState) unmark(key marker) error {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	return s.markers.remove(key)
}

// findGPU accepts a nil machine.
func findGPU(machine *gpu.Machine, uuid string) (gpu.GPU, bool) {
	if machine == nil {
		return gpu.GPU{}, false
	}
	return machine.Find(uuid)
}

// responsive reports whether a GPU answered the agent's last poll in time.
func responsive(machine *gpu.Machine, uuid string) bool {
	g, present := findGPU(machine, uuid)
	return present && !g.Lost && !g.Stale
}
