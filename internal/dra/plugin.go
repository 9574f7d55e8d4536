package dra

import (
	"context"
	"errors"
	"sync"
	"time"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/klog/v2"
	drapb "k8s.io/kubelet/pkg/apis/dra/v1"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/dra/prepare"
)

// A runtime's helper process may outlive its pod by a moment, and a refused Unprepare
// costs the pod the kubelet's back-off. So Unprepare waits briefly for the last process.
const (
	exitPollInterval = 100 * time.Millisecond
	exitTimeout      = 3 * time.Second
)

// PrepareResourceClaims implements [kubeletplugin.DRAPlugin].
func (s *session) PrepareResourceClaims(
	ctx context.Context, claims []*resourceapi.ResourceClaim,
) (map[types.UID]kubeletplugin.PrepareResult, error) {
	defer s.env.Wake()
	return forEachClaim(claims, func(claim *resourceapi.ResourceClaim) (types.UID, kubeletplugin.PrepareResult) {
		devices, err := s.ledger.Prepare(ctx, claim)
		return claim.UID, kubeletplugin.PrepareResult{Devices: devices, Err: err}
	}), nil
}

// UnprepareResourceClaims implements [kubeletplugin.DRAPlugin].
func (s *session) UnprepareResourceClaims(
	ctx context.Context, claims []kubeletplugin.NamespacedObject,
) (map[types.UID]error, error) {
	defer s.env.Wake()
	return forEachClaim(claims, func(claim kubeletplugin.NamespacedObject) (types.UID, error) {
		ref := prepare.Ref{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
		err := retryWhileInUse(ctx, s.env.Clock, func() error { return s.ledger.Unprepare(ctx, ref) })
		if errors.Is(err, prepare.ErrInUse) {
			s.env.Events.Eventf(s.env.Node, corev1.EventTypeWarning, "UnprepareDelayed",
				"Claim %s keeps its devices: %v", ref, err)
		}
		return claim.UID, err
	}), nil
}

// forEachClaim handles the claims of one call concurrently, so that one which is slow
// or fails does not use up the time that the kubelet allows for the others.
func forEachClaim[Claim, Result any](claims []Claim, handle func(Claim) (types.UID, Result)) map[types.UID]Result {
	var (
		mutex    sync.Mutex
		handlers sync.WaitGroup
	)
	results := make(map[types.UID]Result, len(claims))
	for _, claim := range claims {
		handlers.Go(func() {
			uid, result := handle(claim)
			mutex.Lock()
			defer mutex.Unlock()
			results[uid] = result
		})
	}
	handlers.Wait()
	return results
}

func retryWhileInUse(ctx context.Context, clock clock.WithTicker, unprepare func() error) (err error) {
	start := clock.Now()
	pollUntil(ctx, clock, exitPollInterval, func() bool {
		err = unprepare()
		return !errors.Is(err, prepare.ErrInUse) || clock.Since(start) >= exitTimeout
	})
	return err
}

// measure records a call in the metrics, as failed if one of its claims failed.
// To gRPC itself such a call is a success.
func (s *session) measure(
	ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (response any, err error) {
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
		s.publisher.handleError(err)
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
