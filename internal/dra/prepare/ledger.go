// Package prepare turns allocated ResourceClaims into MIG instances and CDI
// specs, undoes that, and remembers what it did.
//
// A claim is prepared in this order, and every step can be repeated:
//
//  1. its checkpoint is written, so that it counts against later claims;
//  2. for each MIG change, a marker is written and then the change is made;
//  3. its CDI spec is written.
//
// It is unprepared by removing the spec and then the checkpoint. Whatever has a
// marker but no claim is undone then, or as soon as the hardware allows. So the
// process can die between any two steps: the kubelet either asks again or
// unprepares. And a spec with no checkpoint means that the checkpoint was lost.
package prepare

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/gofrs/flock"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// Hardware is the part of [nvml.Client] that a Ledger uses.
type Hardware interface {
	Discover(ctx context.Context) (*gpu.Machine, error)
	ReadMIG(ctx context.Context, uuid string) (gpu.MIG, error)
	SetMIGMode(ctx context.Context, uuid string, enabled bool) error
	HasMIG(ctx context.Context, uuid string, profileID int, at gpu.Placement) (bool, error)
	CreateMIG(ctx context.Context, uuid string, profileID int, at gpu.Placement) (gpu.MIGInstance, error)
	DestroyMIG(ctx context.Context, uuid string, profileID int, at gpu.Placement) error
	CommonEdits(ctx context.Context) (specs.ContainerEdits, error)
	DeviceEdits(ctx context.Context, device nvml.Device) (specs.ContainerEdits, error)
	CheckEdits(edits specs.ContainerEdits) error
}

// Options says where a Ledger lives.
type Options struct {
	// Dir holds the checkpoints and markers, and CDIRoot the specs.
	Dir, CDIRoot string
	// Pool is the node's name.
	Pool   string
	BootID string
	// GetClaim reads a claim from the API server.
	GetClaim func(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error)
	// InUse reports whether the node still has a process of one of a claim's pods.
	InUse func(claim types.NamespacedName, reservedFor []types.UID) bool
	// Events gets Events about claims, and about Node.
	Events record.EventRecorder
	Node   *corev1.ObjectReference
	Clock  clock.PassiveClock
}

// Conditions are the circumstances under which claims are prepared.
type Conditions struct {
	// Hardware is nil while NVML must be left alone.
	Hardware Hardware
	// Inventory has the machine with all its MIG instances.
	Inventory catalog.Inventory
	Faults    health.Faults
	// Standby refuses the claims that were never prepared.
	Standby bool
}

// Ledger is the record of a node's prepared claims. It is safe for concurrent
// use, and only one process at a time can have it open.
type Ledger struct {
	opts        Options
	fileLock    *flock.Flock
	checkpoints checkpoints
	specs       specDir

	mutex      sync.Mutex
	closed     bool
	conditions Conditions
	// machine is that of the conditions, with the driver's later MIG changes.
	machine *gpu.Machine
	// specSources is what each claim's spec was made of, and specsErr why none
	// can be written at present.
	specSources map[types.UID]specSource
	specsErr    error
	markers     *markers
	// claims holds values that are replaced, never changed.
	claims map[types.UID]*Claim
	// lost lists claims that may be in use but have no checkpoint. Their UID is
	// empty if only the kubelet told of them.
	lost      []Ref
	goneSince map[types.UID]time.Time
}

// Open reads what earlier processes left. The kubelet has devices for the
// claims in use, so those without a checkpoint are rebuilt.
func Open(ctx context.Context, opts Options, inUse []Ref) (*Ledger, error) {
	if err := errors.Join(os.MkdirAll(opts.Dir, 0o700), os.MkdirAll(opts.CDIRoot, 0o755)); err != nil {
		return nil, err
	}
	l := &Ledger{
		opts:        opts,
		fileLock:    flock.New(filepath.Join(opts.Dir, "lock")),
		checkpoints: checkpoints(filepath.Join(opts.Dir, "claims")),
		specs:       specDir(opts.CDIRoot),
	}
	if locked, err := l.fileLock.TryLock(); err != nil {
		return nil, err
	} else if !locked {
		return nil, fmt.Errorf("an earlier instance of the driver still has %s", l.fileLock.Path())
	}
	if err := l.load(ctx, inUse); err != nil {
		return nil, errors.Join(err, l.fileLock.Close())
	}
	return l, nil
}

func (l *Ledger) load(ctx context.Context, inUse []Ref) (err error) {
	l.claims, err = l.checkpoints.load(func(err error) {
		klog.FromContext(ctx).Error(err, "Cannot read a checkpoint")
		l.opts.Events.Eventf(l.opts.Node, corev1.EventTypeWarning, "CheckpointDamaged",
			"A claim's checkpoint will be rebuilt from the API and the hardware: %v", err)
	})
	if err != nil {
		return err
	}
	if l.markers, err = loadMarkers(filepath.Join(l.opts.Dir, "mig"), l.opts.BootID); err != nil {
		return err
	}
	return l.findLost(inUse)
}

// Close waits for the call in progress, and lets another process open the ledger.
func (l *Ledger) Close() error {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	l.closed, l.conditions.Hardware = true, nil
	return l.fileLock.Close()
}

var errClosed = errors.New("the driver is stopping")

// Observe takes new conditions, and finishes the clean-up that earlier ones did
// not allow. When it returns, the earlier Hardware is no longer in use.
func (l *Ledger) Observe(ctx context.Context, conditions Conditions) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	// Either of two machines that differ may be the older, so read it again.
	differs := !reflect.DeepEqual(conditions.Inventory.Machine, l.machine)
	l.conditions, l.machine = conditions, conditions.Inventory.Machine
	if l.usable() != nil {
		return
	}
	if differs || len(l.leftovers()) > 0 {
		if err := l.tidy(ctx); err != nil {
			klog.FromContext(ctx).V(2).Info("Cannot undo MIG changes yet", "err", err)
		}
	}
	l.renewSpecs(ctx)
}

func (l *Ledger) usable() error {
	if l.conditions.Hardware == nil || l.machine == nil {
		return errors.New("the NVIDIA driver is not available; see the node's GPUNode")
	}
	return nil
}

// Snapshot is a read-only view of a Ledger.
type Snapshot struct {
	// Inventory is what may be offered.
	Inventory catalog.Inventory
	// Machine has the driver's own MIG instances too.
	Machine *gpu.Machine
	Claims  []*Claim
	// Busy names what keeps the GPUs from another agent.
	Busy []string
	// SpecsErr is why no container could be given a GPU. The inventory is then
	// empty.
	SpecsErr error
}

// Snapshot returns the present state.
func (l *Ledger) Snapshot() Snapshot {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	snapshot := Snapshot{Inventory: l.inventory(), Machine: l.machine, Claims: slices.Collect(maps.Values(l.claims))}
	if l.specsErr != nil {
		snapshot.Inventory, snapshot.SpecsErr = catalog.Inventory{}, l.specsErr
	}
	for _, claim := range snapshot.Claims {
		snapshot.Busy = append(snapshot.Busy, "claim "+claim.String())
	}
	for _, ref := range l.lost {
		snapshot.Busy = append(snapshot.Busy, "claim "+ref.String())
	}
	for _, key := range l.leftovers() {
		snapshot.Busy = append(snapshot.Busy, "the removal of MIG changes from "+key.gpu)
	}
	slices.Sort(snapshot.Busy)
	snapshot.Busy = slices.Compact(snapshot.Busy)
	return snapshot
}

// inventory leaves out the driver's own instances, which are not fixed devices.
func (l *Ledger) inventory() catalog.Inventory {
	inventory := l.conditions.Inventory
	if l.machine == nil {
		return inventory
	}
	inventory.Machine = withGPUs(l.machine, func(g *gpu.GPU) {
		var fixed []gpu.MIGInstance
		for _, instance := range g.MIG.Instances {
			if !l.markers.owns(g.UUID, &instance) {
				fixed = append(fixed, instance)
			}
		}
		g.MIG.Instances = fixed
	})
	return inventory
}

// holds reports whether containers may be using a claim's devices. None of an
// earlier boot is.
func (l *Ledger) holds(claim *Claim) bool {
	return claim != nil && claim.BootID == l.opts.BootID
}

// step logs that something durable has changed. The crash test kills the
// process at each of these lines in turn.
func step(ctx context.Context, what string, keysAndValues ...any) {
	klog.FromContext(ctx).V(4).Info(what, keysAndValues...)
}
