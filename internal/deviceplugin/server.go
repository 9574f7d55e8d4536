package deviceplugin

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"k8s.io/utils/clock"
)

// allocateResyncDelay is about how long the kubelet takes to checkpoint an allocation.
// A reconcile after it publishes the new holder without waiting for the next poll.
const allocateResyncDelay = 100 * time.Millisecond

// server answers the kubelet's calls about one resource.
type server struct {
	pluginapi.UnimplementedDevicePluginServer

	resource corev1.ResourceName
	catalog  *atomic.Pointer[catalog]
	guard    *guard
	mps      *mpsSharing
	clock    clock.WithDelayedExecution
	apiPods  func(context.Context) (pods []corev1.Pod, known bool)
	// guarded makes the kubelet call PreStartContainer. The kubelet reads this once, when it connects.
	guarded bool
	list    deviceList
	// wake asks for a reconcile, and disconnected reports that the kubelet has closed its stream.
	wake, disconnected func()
}

func (s *server) options() *pluginapi.DevicePluginOptions {
	return &pluginapi.DevicePluginOptions{GetPreferredAllocationAvailable: true, PreStartRequired: s.guarded}
}

func (s *server) GetDevicePluginOptions(context.Context, *pluginapi.Empty) (*pluginapi.DevicePluginOptions, error) {
	return s.options(), nil
}

// PreStartContainer runs the guard. The kubelet retries after an error here, whereas
// an error from Allocate fails the pod, and a wait there stalls the whole kubelet.
func (s *server) PreStartContainer(
	ctx context.Context, request *pluginapi.PreStartContainerRequest,
) (*pluginapi.PreStartContainerResponse, error) {
	current := s.catalog.Load()
	if problem := current.undeliverable; problem != nil {
		return nil, status.Errorf(codes.FailedPrecondition,
			"the container would not get its GPUs (%s); the node's GPUNode says why", problem.Reason)
	}
	ctx, cancel := context.WithTimeout(ctx, guardTimeout)
	defer cancel()
	if err := s.mps.awaitStart(ctx, &current.mps, s.resource, request.GetDevicesIds()); err != nil {
		return nil, status.Errorf(codes.FailedPrecondition, "the container would run without MPS: %v", err)
	}
	if err := s.guard.await(ctx, current.machine, s.resource, request.GetDevicesIds()); err != nil {
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	}
	return &pluginapi.PreStartContainerResponse{}, nil
}

func (s *server) ListAndWatch(
	_ *pluginapi.Empty, stream grpc.ServerStreamingServer[pluginapi.ListAndWatchResponse],
) error {
	s.list.addWatcher(1)
	// The kubelet never reopens a stream, so the plugin must register again when this one ends.
	defer s.disconnected()
	defer s.list.addWatcher(-1)
	for {
		devices, changed := s.list.get()
		if err := stream.Send(&pluginapi.ListAndWatchResponse{Devices: devices}); err != nil {
			return err
		}
		select {
		case <-stream.Context().Done():
			return nil
		case <-changed:
		}
	}
}

// GetPreferredAllocation never fails, since that would fail the pod.
func (s *server) GetPreferredAllocation(
	ctx context.Context, request *pluginapi.PreferredAllocationRequest,
) (*pluginapi.PreferredAllocationResponse, error) {
	current := s.catalog.Load()
	pods, _ := s.guard.holders.Current(ctx) // With an error, these are the last known.
	avoid := s.gpusOfReplicas(ctx, current.resources[s.resource], pods)
	last := s.lastResort(ctx, current, pods)
	response := &pluginapi.PreferredAllocationResponse{}
	for _, container := range request.GetContainerRequests() {
		response.ContainerResponses = append(response.ContainerResponses,
			&pluginapi.ContainerPreferredAllocationResponse{
				DeviceIDs: current.prefer(s.resource, container, pods, avoid, last),
			})
	}
	return response, nil
}

func (s *server) Allocate(_ context.Context, request *pluginapi.AllocateRequest) (*pluginapi.AllocateResponse, error) {
	current := s.catalog.Load()
	response := &pluginapi.AllocateResponse{}
	for _, container := range request.GetContainerRequests() {
		granted, err := current.allocate(s.resource, container.GetDevicesIds())
		if err != nil {
			return nil, status.Errorf(codes.InvalidArgument, "allocate %s: %v", s.resource, err)
		}
		response.ContainerResponses = append(response.ContainerResponses, granted)
	}
	s.clock.AfterFunc(allocateResyncDelay, s.wake)
	return response, nil
}

// deviceList is what ListAndWatch sends.
type deviceList struct {
	mu      sync.Mutex
	devices []*pluginapi.Device
	changed chan struct{}
	// watching counts the open streams, and watched is set by the first.
	watching int
	watched  bool
}

func (l *deviceList) set(devices []*pluginapi.Device) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if slices.EqualFunc(devices, l.devices, func(a, b *pluginapi.Device) bool { return a == b || proto.Equal(a, b) }) {
		return
	}
	l.devices = devices
	if l.changed != nil {
		close(l.changed)
		l.changed = nil
	}
}

// get returns the devices, and a channel that is closed when they next change.
func (l *deviceList) get() ([]*pluginapi.Device, <-chan struct{}) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.changed == nil {
		l.changed = make(chan struct{})
	}
	return l.devices, l.changed
}

func (l *deviceList) addWatcher(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.watching, l.watched = l.watching+n, true
}

func (l *deviceList) watchers() (watched, watching bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.watched, l.watching > 0
}
