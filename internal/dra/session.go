package dra

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	"k8s.io/klog/v2"
	registerapi "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"github.com/gpupack/gpupack/internal/dra/prepare"
	"github.com/gpupack/gpupack/internal/dra/watchdog"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/schema"
)

const (
	// These names differ from those of NVIDIA's driver, which the agent detects by its sockets.
	pluginDirName      = "gpupack.io"
	pluginSocket       = "dra.sock"
	registrationSocket = "gpupack.io-dra-reg.sock"

	apiTimeout      = 10 * time.Second
	rebuildInterval = 2 * time.Second
	orphanInterval  = time.Minute
)

// session is one period of serving the kubelet. It opens the ledger before the sockets,
// so the ledger's file lock keeps a second instance of the driver from taking them.
type session struct {
	env    node.Environment
	client kubernetes.Interface

	bootID    string
	ledger    *prepare.Ledger
	publisher *publisher
	health    *healthFeed
	watchdog  *watchdog.Watchdog

	// helper is nil until the sockets are open.
	helper  *kubeletplugin.Helper
	cancel  context.CancelFunc
	workers sync.WaitGroup

	nodeUID    types.UID
	registered atomic.Bool
	failure    atomic.Pointer[error]
	inUse      atomic.Pointer[[]prepare.Ref]
}

func (s *service) open(ctx context.Context, state *node.State) (*session, error) {
	bootID, err := s.env.BootID()
	if err != nil {
		return nil, err
	}
	ledger, err := prepare.Open(ctx, prepare.Options{
		Dir:       s.stateDir(),
		CDIRoot:   s.env.CDIRoot,
		SharedDir: s.env.StateDir,
		MPS:       s.opts.mps,
		Pool:      s.env.NodeName,
		BootID:    bootID,
		GetClaim: func(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error) {
			ctx, cancel := context.WithTimeout(ctx, apiTimeout)
			defer cancel()
			return s.client.ResourceV1().ResourceClaims(namespace).Get(ctx, name, metav1.GetOptions{})
		},
		InUse:  s.env.Holders.ClaimInUse,
		Events: s.env.Events,
		Node:   s.env.Node,
		Clock:  s.env.Clock,
	}, claimsInUse(state.Pods))
	if err != nil {
		return nil, err
	}
	return &session{
		env:       s.env,
		client:    s.client,
		watchdog:  s.watchdog,
		bootID:    bootID,
		ledger:    ledger,
		publisher: newPublisher(s.client, s.env.NodeName, s.opts.memoryShares, s.env.Clock, s.env.Wake),
		health:    newHealthFeed(s.env.Clock),
	}, nil
}

func (s *session) pluginDir() string {
	return filepath.Join(s.env.KubeletRoot, "plugins", pluginDirName)
}

func (s *session) registryDir() string { return filepath.Join(s.env.KubeletRoot, "plugins_registry") }

// serve updates the devices' health and the slices, and opens the sockets if they are not open.
func (s *session) serve(ctx context.Context, state *node.State, snapshot prepare.Snapshot) error {
	s.inUse.Store(new(claimsInUse(state.Pods)))
	s.health.set(deviceHealth(s.env.NodeName, snapshot, state.Faults))
	switch {
	case state.Role != node.Serving:
		s.publisher.set(desiredState{withdrawn: true})
	case state.Node != nil: // The Node's labels decide what is published.
		s.nodeUID = state.Node.UID
		snapshot.Inventory.LastResort, snapshot.Inventory.Closed = state.UsedOutsideByIndex(), snapshot.ClosedGPUs()
		s.publisher.set(desiredState{inventory: snapshot.Inventory, faults: state.Faults})
	}
	if s.helper != nil {
		return nil
	}
	return s.listen(ctx)
}

func (s *session) listen(ctx context.Context) error {
	if err := errors.Join(os.MkdirAll(s.pluginDir(), 0o750), os.MkdirAll(s.registryDir(), 0o750)); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	helper, err := kubeletplugin.Start(ctx, s,
		kubeletplugin.DriverName(schema.DriverName),
		kubeletplugin.KubeClient(s.client),
		kubeletplugin.NodeName(s.env.NodeName),
		kubeletplugin.PluginDataDirectoryPath(s.pluginDir()),
		kubeletplugin.PluginSocket(pluginSocket),
		kubeletplugin.RegistrarDirectoryPath(s.registryDir()),
		kubeletplugin.RegistrarSocketFilename(registrationSocket),
		kubeletplugin.GRPCInterceptor(s.noteRegistration),
		kubeletplugin.GRPCInterceptor(s.measure),
		// The helper would run one call at a time, and a slow GPU would delay the claims
		// of all others. The ledger locks by claim and by GPU instead.
		kubeletplugin.Serialize(false),
	)
	if err != nil {
		cancel()
		return err
	}
	s.helper, s.cancel = helper, cancel
	s.workers.Go(func() { s.publisher.run(ctx, helper) })
	s.workers.Go(func() { s.recoverClaims(ctx) })
	s.workers.Go(func() { s.watchdog.Run(ctx) })
	return nil
}

func (s *session) noteRegistration(
	ctx context.Context, request any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler,
) (any, error) {
	if status, ok := request.(*registerapi.RegistrationStatus); ok {
		klog.FromContext(ctx).V(2).Info("The kubelet answered the registration",
			"registered", status.GetPluginRegistered(), "error", status.GetError())
		s.registered.Store(status.GetPluginRegistered())
		// A kubelet deletes its node's slices when it starts.
		s.publisher.resync()
		s.env.Wake()
	}
	return handler(ctx, request)
}

// recoverClaims rebuilds the lost checkpoints, and then releases orphans until the context ends.
func (s *session) recoverClaims(ctx context.Context) {
	logger := klog.FromContext(ctx)
	pollUntil(ctx, s.env.Clock, rebuildInterval, func() bool {
		err := s.ledger.Rebuild(ctx)
		if err != nil {
			logger.V(2).Info("Cannot rebuild checkpoints yet", "err", err)
		}
		return err == nil
	})
	if ctx.Err() != nil {
		return
	}
	pollUntil(ctx, s.env.Clock, orphanInterval, func() bool {
		if err := s.ledger.ReleaseOrphans(ctx, *s.inUse.Load()); err != nil {
			logger.V(2).Info("Cannot release orphans", "err", err)
		}
		s.env.Wake()
		return false
	})
}

// restartReason returns why the session must be replaced, or nil.
func (s *session) restartReason(state *node.State) error {
	// The ledger is opened for one boot ID. On a simulated machine that can change under a running process.
	if bootID, err := s.env.BootID(); err == nil && bootID != s.bootID {
		return errors.New("the boot ID has changed")
	}
	if s.helper == nil {
		return nil
	}
	if err := s.failure.Load(); err != nil {
		return *err
	}
	if state.Node != nil && s.nodeUID != "" && state.Node.UID != s.nodeUID {
		return errors.New("the Node that owns the slices was replaced")
	}
	sockets := []string{filepath.Join(s.pluginDir(), pluginSocket), filepath.Join(s.registryDir(), registrationSocket)}
	for _, socket := range sockets {
		if _, err := os.Stat(socket); err != nil {
			return fmt.Errorf("a socket is gone: %w", err)
		}
	}
	return nil
}

func (s *session) close() {
	s.publisher.stop()
	if s.helper != nil {
		s.cancel()
		s.helper.Stop()
		s.workers.Wait()
	}
	if err := s.ledger.Close(); err != nil {
		klog.Background().Error(err, "Cannot unlock the checkpoints")
	}
}
