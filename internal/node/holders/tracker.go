package holders

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"reflect"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/client-go/util/flowcontrol"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/owner"
	"github.com/gpupack/gpupack/internal/node/record"
)

// Options says where a Tracker finds its evidence.
type Options struct {
	// Mode is the agent's. Each agent has a record of its own in StateDir.
	Mode                            v1alpha1.Mode
	StateDir, KubeletRoot, ProcRoot string
	// APIPods returns the node's pods from a cache, and whether that is filled.
	APIPods      func(context.Context) (pods []corev1.Pod, known bool)
	PodResources podresourcesapi.PodResourcesListerClient
	Clock        clock.PassiveClock
}

// stored is the record. It keeps, across a restart of the agent, the pods that
// the kubelet and the API server have forgotten.
type stored struct {
	Pods []Pod `json:"pods"`
}

// Tracker follows the holders of one node. It is safe for concurrent use.
type Tracker struct {
	opts    Options
	limiter flowcontrol.RateLimiter
	// queriedVersions has the resource version at which the kubelet last answered for each
	// pod with claims. It and lastPurge belong to the goroutine that calls Refresh.
	queriedVersions map[types.UID]string
	lastPurge       time.Time

	mutex        sync.Mutex
	checkpoint   checkpoint
	pods         map[types.UID]Pod
	knownCgroups map[types.UID]cgroup
	// ended has the pods that are gone but still in the checkpoint, so that they
	// do not cost a scan of /proc at every update.
	ended sets.Set[types.UID]
	// saved is what the record holds, and nil if there is none.
	saved *stored
	// initialized is set once a record has been found or the API server has answered.
	initialized bool
	// recordErr is a failure to read or write a record that Refresh has yet to report.
	recordErr error
	readOnly  bool
}

// NewTracker reads the records of both agents, so that one can stand in for the other.
func NewTracker(opts Options) *Tracker {
	t := &Tracker{
		opts:            opts,
		limiter:         flowcontrol.NewTokenBucketRateLimiter(kubeletQPS, kubeletBurst),
		queriedVersions: map[types.UID]string{},
		checkpoint:      checkpoint{path: filepath.Join(opts.KubeletRoot, CheckpointFile)},
		pods:            map[types.UID]Pod{},
		knownCgroups:    map[types.UID]cgroup{},
		ended:           sets.New[types.UID](),
	}
	t.load(owner.Other(opts.Mode))
	t.load(opts.Mode)
	return t
}

func (t *Tracker) load(mode v1alpha1.Mode) {
	found, err := t.file(mode).Load()
	t.saved, t.recordErr = found, errors.Join(t.recordErr, err)
	if found != nil {
		t.initialized = true
		for _, pod := range found.Pods {
			t.pods[pod.UID] = pod
		}
	}
}

// SetReadOnly stops the tracker from writing its record, while another process of
// the agent leads. Making it writable again loads what that process has stored.
func (t *Tracker) SetReadOnly(readOnly bool) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	t.readOnly = readOnly
	if !readOnly {
		t.load(t.opts.Mode)
	}
}

func (t *Tracker) file(mode v1alpha1.Mode) record.File[*stored] {
	return record.File[*stored]{Path: filepath.Join(t.opts.StateDir, "holders-"+string(mode)+".json"), Version: 1}
}

// Proc returns the host's /proc.
func (t *Tracker) Proc() ProcFS { return ProcFS(t.opts.ProcRoot) }

// CheckProcesses says why a force-deleted pod's containers would go unnoticed.
func (t *Tracker) CheckProcesses() error {
	if err := t.Proc().check(); err != nil {
		return fmt.Errorf("cannot see which pods still run; "+
			"mount the host's /proc and name it with --proc-root: %w", err)
	}
	return nil
}

// Snapshot is the holders at one moment.
type Snapshot struct {
	Pods []Pod
	// DevicesErr is why Pods may lack a holder of a device plugin's GPUs, and
	// ClaimsErr why it may lack one of a claim.
	DevicesErr, ClaimsErr error
	// RecordErr is why the holders may not outlast a restart.
	RecordErr error
}

// Refresh reads the checkpoint, /proc and PodResources. Calls must not overlap.
func (t *Tracker) Refresh(ctx context.Context) Snapshot {
	snapshot := Snapshot{ClaimsErr: t.refreshClaims(ctx)}
	t.mutex.Lock()
	defer t.mutex.Unlock()
	snapshot.Pods, snapshot.DevicesErr = t.update(ctx)
	if !t.readOnly {
		snapshot.RecordErr, t.recordErr = t.recordErr, nil
	}
	if !t.initialized {
		snapshot.ClaimsErr = errors.New("the API server has not answered")
	}
	return snapshot
}

// Current returns the holders as of now. It asks nothing of the kubelet, and so
// can be called while the kubelet waits for an answer.
func (t *Tracker) Current(ctx context.Context) ([]Pod, error) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	return t.update(ctx)
}

// Verified is like Current, but checks again the pods that seemed to have ended. A pod that the
// API server had not reported yet, and that had no process, may only have been about to start.
func (t *Tracker) Verified(ctx context.Context) ([]Pod, error) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	t.ended.Clear()
	return t.update(ctx)
}

// GivenTwice reports whether the kubelet's checkpoint, as last read, has devices
// that match for more than one pod, whether or not those are holders.
func (t *Tracker) GivenTwice(match func(Device) bool) bool {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	pods := 0
	for _, devices := range t.checkpoint.devices {
		if slices.ContainsFunc(devices, match) {
			pods++
		}
	}
	return pods > 1
}

// update recomputes and stores the holders. The caller holds the mutex.
func (t *Tracker) update(ctx context.Context) ([]Pod, error) {
	err := t.checkpoint.read()
	objects, known := t.opts.APIPods(ctx)
	active := activePods(objects)
	t.initialized = t.initialized || known

	maps.DeleteFunc(t.ended, func(uid types.UID, _ sets.Empty) bool {
		return t.checkpoint.devices[uid] == nil || active[uid] != nil
	})
	for uid, devices := range t.checkpoint.devices {
		if !t.ended.Has(uid) {
			pod := t.pods[uid]
			pod.UID, pod.Devices = uid, devices
			t.pods[uid] = pod
		}
	}
	running := t.processes()
	for uid, pod := range t.pods {
		object := active[uid]
		pod.Allocated, pod.Active = t.checkpoint.devices[uid] != nil, object != nil
		if pod.Active {
			pod.Namespace, pod.Name, pod.ObjectUID = object.Namespace, object.Name, object.UID
		}
		if pod.Active && (pod.Allocated || len(pod.Claims) > 0) || running.podRuns(uid) {
			t.pods[uid] = pod
			continue
		}
		delete(t.pods, uid)
		if known {
			t.ended.Insert(uid)
		}
	}
	pods := slices.SortedFunc(maps.Values(t.pods), comparePods)
	t.save(pods)
	return pods, err
}

func (t *Tracker) save(pods []Pod) {
	current := &stored{Pods: pods}
	// An empty record would tell the next process that no pod holds a GPU, which is unknown until initialized.
	if t.readOnly || reflect.DeepEqual(current, t.saved) || len(pods) == 0 && !t.initialized {
		return
	}
	if err := t.file(t.opts.Mode).Save(current); err != nil {
		t.recordErr = fmt.Errorf("store the holders of the GPUs: %w", err)
		return
	}
	t.saved = current
}

func (t *Tracker) processes() *processes {
	return &processes{root: t.Proc(), knownCgroups: t.knownCgroups}
}

// AnyRuns reports whether the node has a process of a container that was given
// a device which matches.
func (t *Tracker) AnyRuns(pods []Pod, match func(Device) bool) bool {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	running := t.processes()
	return slices.ContainsFunc(pods, func(pod Pod) bool {
		return slices.ContainsFunc(pod.Devices, func(d Device) bool {
			return match(d) && running.containerRuns(pod.UID, d.Container)
		})
	})
}

// ClaimInUse reports whether the node has a process of a pod that was given the
// claim: one of those that reserved it, or one that joined them later.
func (t *Tracker) ClaimInUse(claim types.NamespacedName, reservedFor []types.UID) bool {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	users := slices.Clone(reservedFor)
	for uid, pod := range t.pods {
		if pod.Namespace == claim.Namespace && slices.Contains(pod.Claims, claim.Name) {
			users = append(users, uid)
		}
	}
	return slices.ContainsFunc(users, t.processes().podRuns)
}
