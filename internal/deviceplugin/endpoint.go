package deviceplugin

import (
	"context"
	"crypto/sha256"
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
	"k8s.io/klog/v2"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/schema"
)

const (
	registerTimeout = 5 * time.Second
	// watchTimeout is how long the kubelet may take to call back after a
	// registration, before that counts as lost.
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
	// kubelet is the socket that we registered on. A restart makes a new one.
	kubelet     string
	kubeletFile fs.FileInfo
}

// socketPath avoids NVIDIA's names, by which the agents know NVIDIA's plugin.
func socketPath(dir, resource string) string {
	path := filepath.Join(dir, "gpupack-"+strings.TrimPrefix(resource, schema.ResourcePrefix)+".sock")
	if len(path) >= len(syscall.RawSockaddrUnix{}.Path) {
		sum := sha256.Sum256([]byte(resource))
		return filepath.Join(dir, fmt.Sprintf("%x.sock", sum[:3]))
	}
	return path
}

func listen(ctx context.Context, dir string, s *server, measure grpc.UnaryServerInterceptor) (*endpoint, error) {
	e := &endpoint{server: s, socket: socketPath(dir, string(s.resource)), ended: make(chan struct{})}
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return nil, err
	}
	if err := os.Remove(e.socket); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: e.socket, Net: "unix"})
	if err != nil {
		return nil, err
	}
	if e.file, err = os.Stat(e.socket); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	listener.SetUnlinkOnClose(false) // By then the name may be a successor's.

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

// register does nothing if that has been done.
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
	e.registeredAt, e.kubelet, e.kubeletFile = time.Now(), kubeletSocket, kubeletFile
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
	return !sameFile(e.kubelet, e.kubeletFile) || !watching && (watched || time.Since(e.registeredAt) > watchTimeout)
}

func (e *endpoint) stop() {
	e.grpc.Stop()
	<-e.ended
	if sameFile(e.socket, e.file) {
		_ = os.Remove(e.socket) // The next listen removes it if this does not.
	}
}

// sameFile compares times too, since file systems reuse inode numbers.
func sameFile(path string, known fs.FileInfo) bool {
	current, err := os.Stat(path)
	return err == nil && os.SameFile(current, known) && current.ModTime().Equal(known.ModTime())
}
