// Package prepare makes the devices of allocated ResourceClaims ready for
// containers, undoes that, and keeps a record of what it did.
//
// # Crashes
//
// A claim is prepared in this order, and every step can be repeated:
//
//  1. its checkpoint is written, so that it counts against later claims;
//  2. for each MIG change, a marker is written and then the change is made;
//  3. for each setting of a GPU, what it was is written down and then it is changed;
//  4. its MPS daemons are asked for, and waited for;
//  5. its CDI spec is written.
//
// It is unprepared in the reverse order. A marker, a changed setting or a daemon
// that has no claim is undone as soon as the hardware allows. So the process can die
// between any two steps: the kubelet either asks again or unprepares. A spec without
// a checkpoint means that the checkpoint was lost.
//
// # Locks
//
// A GPU can take half a minute to answer, and must then delay only its own claims.
// Locks are taken in this order:
//
//  1. the claim's lock, for the whole of a Prepare or Unprepare;
//  2. a GPU's lock, while that GPU is changed. Nobody holds two, so a claim that
//     waits for one of its GPUs leaves its other GPUs usable. Or, likewise, an MPS
//     daemon's lock, while its request is changed;
//  3. the Ledger's mutex, which is never held during a call to a GPU. A claim is
//     checked for conflicts and recorded in one hold of it.
package prepare

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/gofrs/flock"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cdispec"
	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/internal/node/gpusettings"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// Options configures a Ledger.
type Options struct {
	// Dir holds the checkpoints and markers, and CDIRoot the specs.
	Dir, CDIRoot string
	// SharedDir is the state folder of both agents, which has the GPUs' earlier settings and the MPS requests.
	SharedDir string
	// MPS lets claims run under MPS.
	MPS bool
	// Pool is the node's name.
	Pool   string
	BootID string
	// GetClaim reads a claim from the API server.
	GetClaim func(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error)
	// InUse reports whether the node still has a process of one of a claim's pods.
	InUse func(claim types.NamespacedName, reservedFor []types.UID) bool
	// Events records Events about claims, and about Node.
	Events record.EventRecorder
	Node   *corev1.ObjectReference
	Clock  clock.Clock
}

// Ledger is the record of a node's prepared claims. It is safe for concurrent
// use, and only one process at a time can have it open.
type Ledger struct {
	opts        Options
	fileLock    *flock.Flock
	checkpoints checkpoints

	// preparers are applied in this order, and undone in the reverse order.
	preparers []preparer
	mig       *migPreparer
	settings  *settingsPreparer
	mps       *mpsPreparer
	cdi       *cdiPreparer

	claimLocks keyedMutex[types.UID]
	// gpuLocks is keyed by UUID.
	gpuLocks keyedMutex[string]
	// goneSince is when ReleaseOrphans first found each claim gone from the API.
	goneSince map[types.UID]time.Time

	mutex      sync.Mutex
	closed     bool
	conditions Conditions
	// calls tracks the work that uses the Hardware of the conditions.
	calls *callGroup
	// specsErr is why no CDI spec can be written at present.
	specsErr error
	claims   map[types.UID]entry
	// lost lists claims that may be in use but have no checkpoint. Their UID is
	// empty if they are known only from the kubelet.
	lost []Ref
}

// entry is a claim in the Ledger. The Claim is replaced, never changed. In every
// phase its devices count against other claims.
type entry struct {
	*Claim

	phase phase
}

type phase int

const (
	prepared phase = iota
	preparing
	unpreparing
)

// Open reads what earlier processes left. inUse lists the claims for which the
// kubelet has devices, so that those without a checkpoint are rebuilt.
func Open(ctx context.Context, opts Options, inUse []Ref) (*Ledger, error) {
	if err := errors.Join(os.MkdirAll(opts.Dir, 0o700), os.MkdirAll(opts.CDIRoot, 0o755)); err != nil {
		return nil, err
	}
	l := &Ledger{
		opts:        opts,
		fileLock:    flock.New(filepath.Join(opts.Dir, "lock")),
		checkpoints: checkpoints(filepath.Join(opts.Dir, "claims")),
		calls:       newCallGroup(),
		claims:      map[types.UID]entry{},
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

func (l *Ledger) load(ctx context.Context, inUse []Ref) error {
	claims, err := l.checkpoints.load(func(err error) {
		klog.FromContext(ctx).Error(err, "Cannot read a checkpoint")
		l.opts.Events.Eventf(l.opts.Node, corev1.EventTypeWarning, "CheckpointDamaged",
			"A claim's checkpoint will be rebuilt from the API and the hardware: %v", err)
	})
	if err != nil {
		return err
	}
	for _, claim := range claims {
		l.claims[claim.UID] = entry{claim, prepared}
	}
	state, err := loadMIGState(filepath.Join(l.opts.Dir, "mig"), l.opts.BootID)
	if err != nil {
		return err
	}
	l.mig = &migPreparer{
		state: state, gpuLocks: &l.gpuLocks, needed: l.neededMarkers, events: l.opts.Events, node: l.opts.Node,
	}
	l.cdi = &cdiPreparer{
		dir: cdispec.Dir(l.opts.CDIRoot), machine: state.machine, written: map[types.UID]writtenSpec{},
	}
	l.settings = &settingsPreparer{
		keeper:   gpusettings.NewKeeper(l.opts.SharedDir, l.opts.BootID),
		gpuLocks: &l.gpuLocks, holders: l.holders, events: l.opts.Events, node: l.opts.Node,
	}
	l.mps = &mpsPreparer{
		requests: mps.NewRequests(l.opts.SharedDir, v1alpha1.ModeDRA), machine: state.machine, holders: l.holders,
	}
	l.preparers = []preparer{l.mig, l.settings, l.mps, l.cdi}
	l.cdi.editors = l.preparers
	return l.findLost(inUse)
}

// Close ends the calls in progress, and lets another process open the ledger.
func (l *Ledger) Close() error {
	l.mutex.Lock()
	l.closed = true
	calls := l.calls
	l.mutex.Unlock()
	calls.drain(l.opts.Clock)
	return l.fileLock.Close()
}

// Snapshot is a read-only view of a Ledger.
type Snapshot struct {
	// Inventory is what may be published.
	Inventory catalog.Inventory
	// Machine includes the driver's own MIG instances.
	Machine *gpu.Machine
	// Claims leaves out those that are being prepared or unprepared, whose devices may not exist.
	Claims []*Claim
	// Busy names what must end before the other agent can have the GPUs.
	Busy []string
	// SpecsErr is why no container could be given a GPU. The inventory is then empty.
	SpecsErr error
}

// Snapshot returns the present state. It does not wait for any GPU.
func (l *Ledger) Snapshot() Snapshot {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	snapshot := Snapshot{Machine: l.mig.state.machine(), Claims: l.preparedClaimsLocked(), SpecsErr: l.specsErr}
	if l.specsErr == nil {
		snapshot.Inventory = l.inventoryLocked()
	}
	for _, e := range l.claims {
		snapshot.Busy = append(snapshot.Busy, "claim "+e.String())
	}
	for _, ref := range l.lost {
		snapshot.Busy = append(snapshot.Busy, "claim "+ref.String())
	}
	for _, key := range l.mig.state.unneeded(l.neededMarkersLocked()) {
		if responsive(snapshot.Machine, key.gpu) {
			snapshot.Busy = append(snapshot.Busy, "the removal of MIG changes from "+key.gpu)
		}
	}
	for _, uuid := range l.settings.keeper.Changed() {
		if len(l.claims) == 0 && responsive(snapshot.Machine, uuid) {
			snapshot.Busy = append(snapshot.Busy, "the settings of "+uuid+" to be restored")
		}
	}
	slices.Sort(snapshot.Busy)
	snapshot.Busy = slices.Compact(snapshot.Busy)
	return snapshot
}

func (l *Ledger) inventoryLocked() catalog.Inventory {
	inventory := l.conditions.Inventory
	inventory.Machine = l.mig.state.machineWithoutOwnInstances()
	return inventory
}

func (l *Ledger) preparedClaimsLocked() (claims []*Claim) {
	for _, e := range l.claims {
		if e.phase == prepared {
			claims = append(claims, e.Claim)
		}
	}
	return claims
}

// lookUp returns nil for an unknown claim.
func (l *Ledger) lookUp(uid types.UID) *Claim {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.claims[uid].Claim
}

// holders returns the claims whose settings and daemons must stay. They are not all while a checkpoint is lost.
func (l *Ledger) holders() (claims []*Claim, complete bool) {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	for _, e := range l.claims {
		if l.ofThisBoot(e.Claim) && e.phase != unpreparing {
			claims = append(claims, e.Claim)
		}
	}
	return claims, len(l.lost) == 0
}

func (l *Ledger) neededMarkers() markerFilter {
	l.mutex.Lock()
	defer l.mutex.Unlock()
	return l.neededMarkersLocked()
}

// neededMarkersLocked selects the MIG changes that must not be undone.
func (l *Ledger) neededMarkersLocked() markerFilter {
	if len(l.lost) > 0 {
		return func(marker) bool { return true } // Any of them may be a lost claim's.
	}
	needed := sets.New[marker]()
	for _, e := range l.claims {
		if l.ofThisBoot(e.Claim) && e.phase != unpreparing {
			needed.Insert(e.markers()...)
		}
	}
	return needed.Has
}

// ofThisBoot reports whether containers may be using a claim's devices. No
// container outlives a reboot.
func (l *Ledger) ofThisBoot(claim *Claim) bool {
	return claim != nil && claim.BootID == l.opts.BootID
}

// step logs that something durable has changed. The crash tests kill the process
// at each of these lines in turn, and select them by this file's name.
func step(ctx context.Context, what string, keysAndValues ...any) {
	klog.FromContext(ctx).V(4).Info(what, keysAndValues...)
}
