package deviceplugin

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/klog/v2"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/schema"
)

const (
	registerTimeout = 5 * time.Second
	// watchTimeout is how long the kubelet may take to call ListAndWatch before the registration counts as lost.
	watchTimeout = 10 * time.Second
)

// endpoint is the socket of one resource, and its registration. One that is
// broken in any way is replaced whole.
type endpoint struct {
	server *server
	grpc   *grpc.Server
	socket string
	// file tells our socket from another of the same name.
	file fs.FileInfo
	// ended is closed when the gRPC server has stopped accepting.
	ended chan struct{}

	registeredAt time.Time
	// kubelet and kubeletFile identify the socket that we registered on. A restarted kubelet makes a new file.
	kubelet     string
	kubeletFile fs.FileInfo
}

// socketPrefix differs from NVIDIA's, because the agents detect NVIDIA's plugin by the names of its sockets.
const socketPrefix = "gpupack-"

// socketPath returns a new name each time. The kubelet tells two endpoints of one
// resource apart by their names, and refuses one that it thinks is connected.
func socketPath(dir, resource string) string {
	unique := rand.String(7) + ".sock"
	path := filepath.Join(dir, socketPrefix+strings.TrimPrefix(resource, schema.ResourcePrefix)+"-"+unique)
	if len(path) >= len(syscall.RawSockaddrUnix{}.Path) {
		return filepath.Join(dir, unique) // This name is no longer than kubelet.sock, so it fits.
	}
	return path
}

// removeDeadSockets clears away what killed processes of the plugin have left.
func removeDeadSockets(ctx context.Context, dir string) {
	entries, _ := os.ReadDir(dir) // A missing directory has no sockets.
	dialer := net.Dialer{Timeout: time.Second}
	for _, entry := range entries {
		if entry.Type() != fs.ModeSocket || !strings.HasPrefix(entry.Name(), socketPrefix) {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		if conn, err := dialer.DialContext(ctx, "unix", path); err == nil {
			_ = conn.Close()
		} else if errors.Is(err, syscall.ECONNREFUSED) {
			_ = os.Remove(path) // The next kubelet removes it if this does not.
		}
	}
}

func listen(ctx context.Context, dir string, s *server, measure grpc.UnaryServerInterceptor) (*endpoint, error) {
	e := &endpoint{server: s, socket: socketPath(dir, string(s.resource)), ended: make(chan struct{})}
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: e.socket, Net: "unix"})
	if err != nil {
		return nil, err
	}
	if e.file, err = os.Stat(e.socket); err != nil {
		return nil, errors.Join(err, listener.Close())
	}

	e.grpc = grpc.NewServer(grpc.UnaryInterceptor(measure))
	pluginapi.RegisterDevicePluginServer(e.grpc, s)
	go func() {
		defer close(e.ended)
		if err := e.grpc.Serve(listener); err != nil && !errors.Is(err, grpc.ErrServerStopped) {
			klog.FromContext(ctx).Error(err, "Socket failed", "resource", s.resource)
		}
	}()
	return e, nil
}

// register registers the endpoint with the kubelet, once.
func (e *endpoint) register(ctx context.Context, kubeletSocket string) error {
	if !e.registeredAt.IsZero() {
		return nil
	}
	kubeletFile, err := os.Stat(kubeletSocket)
	if err != nil {
		return fmt.Errorf("the kubelet is not listening: %w", err)
	}
	conn, err := node.Dial(kubeletSocket)
	if err != nil {
		return err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, registerTimeout)
	defer cancel()
	if _, err := pluginapi.NewRegistrationClient(conn).Register(ctx, &pluginapi.RegisterRequest{
		Version:      pluginapi.Version,
		Endpoint:     filepath.Base(e.socket),
		ResourceName: string(e.server.resource),
		Options:      e.server.options(),
	}); err != nil {
		return fmt.Errorf("register with the kubelet: %w", err)
	}
	e.registeredAt, e.kubelet, e.kubeletFile = e.server.clock.Now(), kubeletSocket, kubeletFile
	klog.FromContext(ctx).Info("Registered with the kubelet", "resource", e.server.resource)
	return nil
}

// broken reports whether the kubelet has lost the endpoint.
func (e *endpoint) broken() bool {
	select {
	case <-e.ended:
		return true
	default:
	}
	if !sameFile(e.socket, e.file) {
		return true
	}
	if e.registeredAt.IsZero() {
		return false
	}
	watched, watching := e.server.list.watchers()
	streamLost := !watching && (watched || e.server.clock.Since(e.registeredAt) > watchTimeout)
	return streamLost || !sameFile(e.kubelet, e.kubeletFile)
}

func (e *endpoint) stop() {
	e.grpc.Stop()
	<-e.ended // Closing the listener has removed the socket.
}

// sameFile compares times too, since file systems reuse inode numbers.
func sameFile(path string, known fs.FileInfo) bool {
	current, err := os.Stat(path)
	return err == nil && os.SameFile(current, known) && current.ModTime().Equal(known.ModTime())
}
