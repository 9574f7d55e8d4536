package deviceplugin

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/node/record"
)

const (
	// restartWait is how long a Sync waits for a daemon that has just been asked for, or has
	// just failed, so that a quick start takes no replica from a pod that is being bound.
	restartWait = 3 * time.Second
	// mpsStartInterval is how often a container that waits for MPS is looked at.
	mpsStartInterval = 50 * time.Millisecond
)

// mpsGPUs has, by UUID, the resource whose replicas of a GPU are MPS clients. The kubelet's IDs
// do not tell those from time-sliced ones, so this is stored before any is offered.
type mpsGPUs map[string]corev1.ResourceName

// mpsSharing keeps a daemon for each resource that is shared by MPS, as NVIDIA's plugin does.
type mpsSharing struct {
	env      node.Environment
	requests *mps.Requests
	record   record.File[mpsGPUs]
	modes    *computeModes
}

func newMPSSharing(env node.Environment) *mpsSharing {
	return &mpsSharing{
		env:      env,
		requests: mps.NewRequests(env.StateDir, v1alpha1.ModeDevicePlugin),
		record:   record.File[mpsGPUs]{Path: filepath.Join(env.StateDir, "mps-replicas.json"), Version: 1},
		modes:    newComputeModes(env),
	}
}

// mpsState is an immutable snapshot of the daemons. The zero value has none.
type mpsState struct {
	gpus mpsGPUs
	// clients and others have, by UUID, a pod that holds the GPU through MPS, and one that holds it in another way.
	clients, others map[string]heldDevice
	daemons         map[corev1.ResourceName]mpsDaemon
	// unrestored has, by UUID, why a GPU that has no client does not have its own settings back.
	unrestored map[string]error
	// recordErr is why gpus could not be stored.
	recordErr error
}

type mpsDaemon struct {
	// request is nil if it could not be made.
	request *mps.Request
	// err is why the daemon takes no client.
	err error
}

// sync brings the daemons and compute modes in line with the pods, and with the config if its devices are being offered.
func (m *mpsSharing) sync(ctx context.Context, state *node.State, offering bool, previous *mpsState) mpsState {
	stored, err := m.record.Load()
	if err != nil {
		// The holders then count as time-sliced, so their GPUs are withheld until they have ended.
		klog.FromContext(ctx).Error(err, "Cannot tell which replicas are MPS clients")
	}
	s := mpsState{gpus: mpsGPUs{}, clients: map[string]heldDevice{}, others: map[string]heldDevice{}}
	for _, held := range heldDevices(state.Pods) {
		if uuid, replica := splitID(held.id); replica && stored[uuid] == held.resource {
			s.gpus[uuid], s.clients[uuid] = held.resource, held
		} else {
			s.others[uuid] = held
		}
	}
	var offers []config.Offer
	if offering && state.Config.Sharing.MPS != nil {
		offers = slices.DeleteFunc(state.Config.Offers(state.Machine), func(offer config.Offer) bool {
			// A server opens all of its daemon's GPUs. So a sick one could stop it, and could not be reset.
			return !offer.MPS || offer.GPU.MIG.Enabled || offer.GPU.Lost || hasFault(state, &offer)
		})
	}
	inUse := sets.New(slices.Collect(maps.Values(s.gpus))...)
	s.daemons = m.syncDaemons(ctx, wantedDaemons(offers, state.MPSHost), inUse, previous)
	for i := range offers {
		if offer := &offers[i]; s.heldOtherwise(offer) == nil && s.daemons[offer.Resource].serves(offer) {
			s.gpus[offer.UUID()] = offer.Resource
		}
	}
	if !maps.Equal(s.gpus, stored) {
		s.recordErr = m.record.Save(s.gpus)
	}
	s.unrestored = m.modes.sync(ctx, state, sets.KeySet(s.clients))
	for name, incident := range m.requests.NewIncidents() {
		m.env.Events.Eventf(m.env.Node, corev1.EventTypeWarning, mps.ReasonIncident, "The MPS daemon of %s: %s", name, incident)
	}
	return s
}

func wantedDaemons(offers []config.Offer, host mps.Host) map[corev1.ResourceName]mps.Request {
	wanted := map[corev1.ResourceName]mps.Request{}
	for i := range offers {
		offer := &offers[i]
		wanted[offer.Resource] = mps.Request{
			Name: string(offer.Resource), Host: host, ThreadPercent: threadPercent(offer),
			Devices: append(wanted[offer.Resource].Devices, mpsDevice(offer)),
		}
	}
	return wanted
}

func threadPercent(offer *config.Offer) int { return mps.AllThreads / offer.Replicas }

func mpsDevice(offer *config.Offer) mps.Device {
	return mps.Device{UUID: offer.UUID(), MemoryMiB: offer.GPU.UsableBytes() / int64(offer.Replicas) / mps.Mebibyte}
}

// syncDaemons leaves the daemons of the resources in use as they are, since a change would end their clients.
func (m *mpsSharing) syncDaemons(
	ctx context.Context, wanted map[corev1.ResourceName]mps.Request, inUse sets.Set[corev1.ResourceName], previous *mpsState,
) map[corev1.ResourceName]mpsDaemon {
	for name := range inUse {
		if standing := m.requests.Get(string(name)); standing != nil {
			wanted[name] = *standing
		} else if status, err := m.requests.Status(string(name)); err == nil && status.Request.ID != "" {
			wanted[name] = status.Request
		}
	}
	for _, request := range m.requests.List() {
		if _, needed := wanted[corev1.ResourceName(request.Name)]; !needed {
			if err := m.requests.Withdraw(ctx, request.Name); err != nil {
				klog.FromContext(ctx).Error(err, "Cannot end an MPS daemon", "daemon", request.Name)
			}
		}
	}
	daemons := map[corev1.ResourceName]mpsDaemon{}
	for name, want := range wanted {
		request, err := m.requests.Ask(ctx, want)
		if before := previous.daemons[name]; err == nil {
			if before.err == nil || before.request == nil || before.request.ID != request.ID {
				err = m.requests.Await(ctx, request, restartWait)
			} else {
				err = m.requests.Check(request)
			}
		}
		daemons[name] = mpsDaemon{request, err}
	}
	return daemons
}

// serves reports whether the daemon was asked for an offer's GPU, with its limits.
func (d mpsDaemon) serves(offer *config.Offer) bool {
	return d.request != nil && d.request.ThreadPercent == threadPercent(offer) &&
		slices.Contains(d.request.Devices, mpsDevice(offer))
}

// heldOtherwise returns a pod that holds an offer's GPU with MPS where the offer has none, or the reverse.
func (s *mpsState) heldOtherwise(offer *config.Offer) *heldDevice {
	if held, ok := s.clients[offer.GPU.UUID]; ok && (!offer.MPS || held.resource != offer.Resource) {
		return &held
	}
	if held, ok := s.others[offer.GPU.UUID]; ok && offer.MPS {
		return &held
	}
	return nil
}

// withhold says why MPS keeps a healthy device from being handed out, or returns nil.
func (s *mpsState) withhold(offer *config.Offer) *node.Problem {
	if held := s.heldOtherwise(offer); held != nil {
		return heldUnderOldConfig(held)
	}
	if !offer.MPS {
		if err := s.unrestored[offer.GPU.UUID]; err != nil {
			return &node.Problem{Reason: v1alpha1.FaultSettingsNotRestored, Message: err.Error()}
		}
		return nil
	}
	daemon := s.daemons[offer.Resource]
	err := errors.Join(daemon.err, s.recordErr)
	if err == nil && !daemon.serves(offer) {
		err = fmt.Errorf("the MPS daemon was started without this GPU or with other limits; "+
			"it returns when all of the node's pods with replicas of %s have ended", offer.Resource)
	}
	if err != nil {
		return &node.Problem{Reason: v1alpha1.FaultMPSUnavailable, Message: err.Error()}
	}
	return nil
}

// busy names what the next agent must wait for.
func (s *mpsState) busy() (names []string) {
	for uuid := range s.unrestored {
		names = append(names, "the settings of "+uuid+" to be restored")
	}
	return names
}

// connect makes a container with MPS replicas a client of their daemon.
func (s *mpsState) connect(response *pluginapi.ContainerAllocateResponse, offers []*config.Offer) error {
	isMPS := func(offer *config.Offer) bool { return offer.MPS }
	switch {
	case !slices.ContainsFunc(offers, isMPS):
		return nil
	case slices.ContainsFunc(offers, func(offer *config.Offer) bool { return !isMPS(offer) }):
		return errors.New("an MPS client cannot use a GPU that is not shared by MPS; give those another resource name")
	}
	request := s.daemons[offers[0].Resource].request
	response.Envs[mps.EnvPipeDirectory] = request.ContainerPipeDir()
	response.Mounts = append(response.Mounts,
		&pluginapi.Mount{HostPath: request.PipeDir(), ContainerPath: request.ContainerPipeDir()},
		&pluginapi.Mount{HostPath: request.SharedMemoryDir(), ContainerPath: mps.SharedMemoryPath})
	return nil
}

// awaitStart returns nil as soon as a container with these devices could not run without MPS, if they are MPS replicas.
func (m *mpsSharing) awaitStart(ctx context.Context, s *mpsState, resource corev1.ResourceName, ids []string) (err error) {
	var uuids []string
	for _, id := range ids {
		if uuid, replica := splitID(id); replica && s.gpus[uuid] == resource {
			uuids = append(uuids, uuid)
		}
	}
	if len(uuids) == 0 {
		return nil
	}
	defer m.modes.demand(uuids)()
	_ = wait.PollUntilContextCancel(ctx, mpsStartInterval, true, func(context.Context) (bool, error) {
		err = errors.New("its MPS daemon is no longer configured")
		if request := m.requests.Get(string(resource)); request != nil {
			err = errors.Join(m.requests.Check(request), m.modes.checkExclusive(uuids))
		}
		return err == nil, nil
	})
	return err
}
