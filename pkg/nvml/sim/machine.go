package sim

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/google/uuid"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/yamlfile"
)

// The values of the driver key.
const (
	driverLoaded        = "loaded"
	driverAbsent        = "absent"
	driverMismatch      = "mismatch"
	driverFabricPending = "fabric-pending"
	driverFabricFailed  = "fabric-failed"
	driverOld           = "old"
)

// The values of the unsupported key.
const (
	noMemory   = "memory"
	noNVLink   = "nvlink"
	noEvents   = "events"
	noECC      = "ecc"
	noMIG      = "mig"
	noRecovery = "recovery"
	// noProfiles is a GPU that tells its MIG mode, and nothing more about MIG.
	noProfiles  = "mig-profiles"
	noProcesses = "processes"
)

var recoveryActions = map[string]gonvml.DeviceGpuRecoveryAction{
	"none":                gonvml.GPU_RECOVERY_ACTION_NONE,
	"reset":               gonvml.GPU_RECOVERY_ACTION_GPU_RESET,
	"reboot":              gonvml.GPU_RECOVERY_ACTION_NODE_REBOOT,
	"drain-p2p":           gonvml.GPU_RECOVERY_ACTION_DRAIN_P2P,
	"drain-and-reset":     gonvml.GPU_RECOVERY_ACTION_DRAIN_AND_RESET,
	"recover-imex-domain": gonvml.GPU_RECOVERY_ACTION_RECOVER_IMEX_DOMAIN,
}

// machine is a machine file that has been checked, with its defaults filled in.
// Its slices are by slot: the index in the file, which removed GPUs keep.
type machine struct {
	hardware
	machineType string
	// fabric is driverFabricPending, driverFabricFailed or empty.
	fabric          string
	persistenceMode bool
	latency         latency
	conditions      []condition
	// layouts is nil for a GPU that has no mig key.
	layouts []*layout
}

// hardware is what cannot change while a real driver is loaded. Changing it
// reloads the simulated one.
type hardware struct {
	driver        string
	driverVersion string
	cuda          gpu.Version
	bootID        string
	cluster       uuid.UUID
	clique        uint32
	cards         []card
}

type card struct {
	uuid        string
	minor       int
	model       *model
	pci         gpu.PCI
	numaNode    int
	unsupported []string
	removed     bool
	virtual     bool
	// pcie is the level towards each slot.
	pcie []gpu.PCIeLevel
	// links is the slot that each NVLink leads to, or toSwitch.
	links []int
}

func (c *card) lacks(call string) bool { return slices.Contains(c.unsupported, call) }

func (c *card) migCapable() bool {
	return (len(c.model.MIGProfiles) > 0 || c.lacks(noProfiles)) && !c.lacks(noMIG)
}

// maxErrors keeps the message for a very wrong file readable.
const maxErrors = 10

// fieldErrors collects what is wrong with a file, by field.
type fieldErrors []error

func (f *fieldErrors) require(ok bool, field, format string, args ...any) bool {
	if !ok && len(*f) < maxErrors {
		*f = append(*f, errors.New(field+": "+fmt.Sprintf(format, args...)))
	}
	return ok
}

// choose checks an optional value, and corrects its letter case.
func (f *fieldErrors) choose(field string, value *string, choices []string) {
	given := strings.TrimSpace(*value)
	if i := slices.IndexFunc(choices, func(c string) bool { return strings.EqualFold(c, given) }); i >= 0 {
		*value = choices[i]
		return
	}
	f.require(*value == "", field, "unknown value %.40q: want one of %s", *value, strings.Join(choices, ", "))
}

func (f *fieldErrors) err() error {
	return yamlfile.Join(*f)
}

// stableID is the same for the same parts, in every process.
func stableID(parts ...any) uuid.UUID {
	return uuid.NewSHA1(uuid.NameSpaceOID, fmt.Appendln(nil, parts...))
}

// builder turns a file into a machine. Each step may rely on those before it.
type builder struct {
	fieldErrors
	file     *machineFile
	nodeName string

	models map[string]*model
	matrix *matrix
	specs  []gpuSpec
	// paths names each slot's entry in messages.
	paths   []string
	machine machine
}

func parseMachine(data []byte, nodeName string) (*machine, error) {
	file, err := decodeMachineFile(data)
	if err != nil {
		return nil, err
	}
	b := builder{file: file, nodeName: nodeName}
	steps := []func(){b.driver, b.defineModels, b.count, b.slots, b.cards, b.wire, b.identities, b.conditions}
	for _, step := range steps {
		step()
		if err := b.err(); err != nil {
			return nil, err
		}
	}
	return &b.machine, nil
}

var driverVersion = regexp.MustCompile(`^\d{1,5}(\.\d{1,5}){1,2}$`)

func (b *builder) driver() {
	f, m := b.file, &b.machine
	b.choose("driver", &f.Driver,
		[]string{driverLoaded, driverAbsent, driverMismatch, driverFabricPending, driverFabricFailed, driverOld})
	m.driver = cmp.Or(f.Driver, driverLoaded)
	if m.driver == driverFabricPending || m.driver == driverFabricFailed {
		m.driver, m.fabric = driverLoaded, m.driver
	}
	m.persistenceMode, m.latency = f.PersistenceMode == nil || *f.PersistenceMode, f.Latency.withDefaults()
	version, cuda := "580.126.20", "13.0"
	if m.driver == driverOld {
		version, cuda = "470.256.02", "11.4"
	}
	m.driverVersion = cmp.Or(f.DriverVersion, version)
	b.require(driverVersion.MatchString(m.driverVersion), "driverVersion", "must be a version such as %s", version)
	var ok bool
	m.cuda, ok = parseVersion(cmp.Or(f.CUDAVersion, cuda))
	b.require(ok, "cudaVersion", "must be a version such as %s", cuda)
	m.bootID, m.machineType = f.BootID, cmp.Or(f.MachineType, "Simulated")

	if f.Clique != "" {
		clusterText, idText, _ := strings.Cut(f.Clique, ".")
		cluster, clusterErr := uuid.Parse(clusterText)
		id, idErr := strconv.ParseUint(idText, 10, 32)
		if clusterErr != nil || idErr != nil {
			cluster, id = stableID("clique", f.Clique), 1
		}
		m.cluster, m.clique = cluster, uint32(id)
	}
}

func (b *builder) defineModels() {
	b.models = map[string]*model{}
	for _, m := range catalog() {
		b.models[m.Name] = &m
	}
	defined := map[string]bool{}
	for i, m := range b.file.Models {
		path := fmt.Sprintf("models[%d]", i)
		m.validate(path, &b.fieldErrors)
		b.require(!defined[m.Name], path+".name", "%.40q is defined twice", m.Name)
		b.models[m.Name], defined[m.Name] = &m, true
	}
}

func (b *builder) count() {
	f := b.file
	if strings.TrimSpace(f.Topology) != "" {
		var err error
		b.matrix, err = parseMatrix(f.Topology)
		if !b.require(err == nil, "topology", "%v", err) {
			return
		}
		rows := whole(len(b.matrix.links))
		f.Count = cmp.Or(f.Count, &rows)
		b.require(*f.Count == rows, "count", "is %d, but the topology has %d GPUs", *f.Count, rows)
	}
	if b.require(f.Count != nil, "count", "is required when there is no topology") {
		b.require(*f.Count >= 0 && *f.Count <= gpu.MaxGPUs, "count", "must be from 0 to %d", gpu.MaxGPUs)
	}
}

func (b *builder) slots() {
	count := *b.file.Count
	b.specs, b.paths = make([]gpuSpec, count), make([]string, count)
	for slot := range b.paths {
		b.paths[slot] = fmt.Sprintf("GPU %d", slot)
	}
	for i, spec := range b.file.GPUs {
		path := fmt.Sprintf("gpus[%d]", i)
		if b.require(spec.Index != nil, path+".index", "is required") &&
			b.require(*spec.Index >= 0 && *spec.Index < count, path+".index",
				"is %d, but the machine has %d GPUs, counted from 0", *spec.Index, count) &&
			b.require(b.specs[*spec.Index].Index == nil, path+".index", "GPU %d is listed twice", *spec.Index) {
			b.specs[*spec.Index], b.paths[*spec.Index] = spec, path
		}
	}
}

func (b *builder) cards() {
	names := slices.Sorted(maps.Keys(b.models))
	b.choose("model", &b.file.Model, names)
	b.machine.cards = make([]card, len(b.specs))
	for slot, spec := range b.specs {
		path := b.paths[slot]
		b.choose(path+".model", &spec.Model, names)
		name := cmp.Or(spec.Model, b.file.Model)
		if !b.require(name != "", "model", "is required: want one of %s", strings.Join(names, ", ")) {
			return
		}
		for i := range spec.Unsupported {
			b.choose(path+".unsupported", &spec.Unsupported[i], []string{
				noMemory, noNVLink, noEvents, noECC, noMIG, noProfiles, noProcesses, noRecovery,
				noUtilization, noProcessUtilization, noPower,
			})
		}
		b.machine.cards[slot] = card{
			model: b.models[name], unsupported: append([]string(nil), spec.Unsupported...),
			removed: spec.Removed, virtual: spec.VGPU,
		}
	}
}

var (
	gpuUUID    = regexp.MustCompile(`^GPU-[0-9a-zA-Z][-0-9a-zA-Z]{0,58}$`)
	pciAddress = regexp.MustCompile(`^([0-9a-f]{4}|[1-9a-f][0-9a-f]{4}):[0-9a-f]{2}:[0-9a-f]{2}\.0$`)
	pcieRoot   = regexp.MustCompile(`^(pci[0-9a-f]{4,5}:[0-9a-f]{2})?$`)
)

// maxMinor leaves out those of nvidiactl and nvidia-modeset.
const maxMinor = 253

func defaultBus(slot int) int { return 0x10 + 3*slot }

func (b *builder) identities() {
	taken := map[string]int{}
	unique := func(slot int, field string, value any) {
		key := fmt.Sprint(field, value)
		other, clash := taken[key]
		b.require(!clash, b.paths[slot]+"."+field, "%v is also that of GPU %d", value, other)
		taken[key] = slot
	}
	for slot, spec := range b.specs {
		c, path := &b.machine.cards[slot], b.paths[slot]
		c.uuid = cmp.Or(spec.UUID, "GPU-"+stableID("gpu", b.nodeName, slot).String())
		c.minor = int(*cmp.Or(spec.Minor, new(whole(slot))))
		// GPUs that meet at or below a host bridge share their root.
		first := slices.IndexFunc(c.pcie, func(level gpu.PCIeLevel) bool { return level >= gpu.PCIeHostBridge })
		c.pci = gpu.PCI{
			Address: cmp.Or(strings.ToLower(spec.PCIAddress), fmt.Sprintf("0000:%02x:00.0", defaultBus(slot))),
			Root:    *cmp.Or(spec.PCIeRoot, new(fmt.Sprintf("pci0000:%02x", defaultBus(first)-1))),
			Class:   pciClasses[c.model.PCIClass],
		}
		b.require(gpuUUID.MatchString(c.uuid), path+".uuid", "must be GPU- and then letters, digits and dashes")
		b.require(c.minor >= 0 && c.minor <= maxMinor, path+".minor", "must be from 0 to %d", maxMinor)
		b.require(pciAddress.MatchString(c.pci.Address), path+".pciAddress", "must be like 0000:65:00.0")
		b.require(pcieRoot.MatchString(c.pci.Root), path+".pcieRoot", "must be like pci0000:64")
		unique(slot, "uuid", c.uuid)
		unique(slot, "minor", c.minor)
		unique(slot, "pciAddress", c.pci.Address)
	}
}

// maxXIDs keeps the comparing of lists cheap.
const maxXIDs = 100

func (b *builder) conditions() {
	for slot, spec := range b.specs {
		c, path, condition := &b.machine.cards[slot], b.paths[slot], spec.Condition
		b.choose(path+".recovery", &condition.Recovery, slices.Sorted(maps.Keys(recoveryActions)))
		b.require(condition.UncorrectableECC >= 0, path+".uncorrectableECC", "must not be negative")
		b.require(len(condition.XIDs) <= maxXIDs, path+".xids", "has more than %d entries", maxXIDs)
		for _, x := range condition.XIDs {
			b.require(x.Code > 0, path+".xids", "%d is no XID", x.Code)
		}
		for _, link := range condition.DeadLinks {
			b.require(link >= 0 && int(link) < len(c.links), path+".deadLinks",
				"has link %d, but the GPU has %d NVLinks, counted from 0", link, len(c.links))
		}
		b.checkProcesses(path, condition.Processes)
		condition.Load.validate(path, &b.fieldErrors)
		var instances *layout
		if spec.MIG != nil && b.require(c.migCapable(), path+".mig", "this %s does not support MIG", c.model.Name) {
			var err error
			instances, err = planLayout(c, *spec.MIG)
			b.require(err == nil, path+".mig", "%v", err)
		}
		b.machine.conditions = append(b.machine.conditions, condition)
		b.machine.layouts = append(b.machine.layouts, instances)
	}
}
