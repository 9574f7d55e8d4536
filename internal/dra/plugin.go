package dra

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/klog/v2"
	drapb "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/gpupack/gpupack/internal/dra/prepare"
)

// How Unprepare waits for the last process of a claim's pods.
const (
	exitInterval = 100 * time.Millisecond
	exitPatience = 3 * time.Second
)

// PrepareResourceClaims implements [kubeletplugin.DRAPlugin]. A claim that
// fails does not affect the others.
func (s *session) PrepareResourceClaims(ctx context.Context, claims []*resourceapi.ResourceClaim) (map[types.UID]kubeletplugin.PrepareResult, error) {
	defer s.env.Wake()
	results := make(map[types.UID]kubeletplugin.PrepareResult, len(claims))
	for _, claim := range claims {
		devices, err := s.ledger.Prepare(ctx, claim)
		results[claim.UID] = kubeletplugin.PrepareResult{Devices: devices, Err: err}
	}
	return results, nil
}

// UnprepareResourceClaims implements [kubeletplugin.DRAPlugin].
func (s *session) UnprepareResourceClaims(ctx context.Context, claims []kubeletplugin.NamespacedObject) (map[types.UID]error, error) {
	defer s.env.Wake()
	results := make(map[types.UID]error, len(claims))
	for _, claim := range claims {
		ref := prepare.Ref{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
		// A runtime's helper may outlive its pod by a moment, and a refusal would
		// cost the pod the kubelet's back-off.
		timeout := wait.PollUntilContextTimeout(ctx, exitInterval, exitPatience, true, func(context.Context) (bool, error) {
			results[claim.UID] = s.ledger.Unprepare(ctx, ref)
			return !errors.Is(results[claim.UID], prepare.ErrInUse), nil
		})
		if timeout != nil {
			s.env.Events.Eventf(s.env.Node, corev1.EventTypeWarning, "UnprepareDelayed", "Claim %s keeps its devices: %v", ref, prepare.ErrInUse)
		}
	}
	return results, nil
}

// measure counts a call as failed if one of its claims did, which is no error
// to gRPC.
func (s *session) measure(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (response any, err error) {
	_, _ = s.env.Measure(ctx, request, info, func(ctx context.Context, request any) (any, error) {
		response, err = handler(ctx, request)
		switch response := response.(type) {
		case *drapb.NodePrepareResourcesResponse:
			return response, errors.Join(err, claimError(response.GetClaims()))
		case *drapb.NodeUnprepareResourcesResponse:
			return response, errors.Join(err, claimError(response.GetClaims()))
		}
		return response, err
	})
	return response, err
}

func claimError[T interface{ GetError() string }](results map[string]T) error {
	for _, result := range results {
		if message := result.GetError(); message != "" {
			return errors.New(message)
		}
	}
	return nil
}

// HandleError implements [kubeletplugin.DRAPlugin]. After a fatal error the
// next Sync starts a new session, so the process need not exit.
func (s *session) HandleError(ctx context.Context, err error, message string) {
	klog.FromContext(ctx).Error(err, message)
	if errors.Is(err, kubeletplugin.ErrRecoverable) {
		s.publisher.failed(err)
		return
	}
	s.failure.Store(&err)
	s.env.Wake()
}

// WatchHealthStatus implements [kubeletplugin.DRAPlugin].
func (s *session) WatchHealthStatus(ctx context.Context, reports chan<- kubeletplugin.DeviceHealthReport) error {
	s.health.watch(ctx, reports)
	return nil
}
