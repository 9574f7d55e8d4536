// Package registrar listens where a device plugin registers, so that tests and
// benchmarks can call a plugin's sockets without a cluster. What a kubelet makes
// of the answers is tested on the lab.
package registrar

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/internal/node"
)

// Registrar accepts registrations and watches each plugin's devices.
type Registrar struct {
	pluginapi.UnimplementedRegistrationServer

	tb     testing.TB
	dir    string
	server *grpc.Server

	mu      sync.Mutex
	plugins map[string]*Plugin
}

// Plugin is one registration.
type Plugin struct {
	pluginapi.DevicePluginClient

	Socket string
	// HangUp ends the ListAndWatch stream.
	HangUp context.CancelFunc

	mu      sync.Mutex
	devices []*pluginapi.Device
}

// Root returns an empty kubelet root that is short enough for sockets.
func Root(tb testing.TB) string {
	tb.Helper()
	root, err := os.MkdirTemp("", "kubelet") //nolint:usetesting // TempDir's paths hold the test's name.
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = os.RemoveAll(root) })
	return root
}

// Start listens under a kubelet root until Stop or the end of the test.
func Start(tb testing.TB, kubeletRoot string) *Registrar {
	tb.Helper()
	r := &Registrar{
		tb: tb, dir: filepath.Join(kubeletRoot, "device-plugins"),
		server: grpc.NewServer(), plugins: map[string]*Plugin{},
	}
	if err := os.MkdirAll(r.dir, 0o750); err != nil {
		tb.Fatal(err)
	}
	listener, err := net.Listen("unix", filepath.Join(r.dir, "kubelet.sock"))
	if err != nil {
		tb.Fatal(err)
	}
	pluginapi.RegisterRegistrationServer(r.server, r)
	go func() { _ = r.server.Serve(listener) }()
	tb.Cleanup(r.Stop)
	return r
}

// Stop closes the socket. Streams stay open until the test ends.
func (r *Registrar) Stop() { r.server.Stop() }

// Register implements the kubelet's service.
func (r *Registrar) Register(_ context.Context, request *pluginapi.RegisterRequest) (*pluginapi.Empty, error) {
	p := &Plugin{Socket: filepath.Join(r.dir, request.GetEndpoint())}
	conn, err := node.Dial(p.Socket)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(r.tb.Context())
	context.AfterFunc(ctx, func() { _ = conn.Close() })
	p.DevicePluginClient, p.HangUp = pluginapi.NewDevicePluginClient(conn), cancel
	stream, err := p.ListAndWatch(ctx, &pluginapi.Empty{})
	if err != nil {
		return nil, err
	}
	go p.watch(stream)

	r.mu.Lock()
	defer r.mu.Unlock()
	r.plugins[request.GetResourceName()] = p
	return &pluginapi.Empty{}, nil
}

// Plugin returns a resource's latest registration, or nil.
func (r *Registrar) Plugin(resource string) *Plugin {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.plugins[resource]
}

func (p *Plugin) watch(stream grpc.ServerStreamingClient[pluginapi.ListAndWatchResponse]) {
	for {
		response, err := stream.Recv()
		p.mu.Lock()
		p.devices = response.GetDevices()
		p.mu.Unlock()
		if err != nil {
			return
		}
	}
}

// Devices returns the latest list. It is empty once the stream has ended, and
// for a nil Plugin.
func (p *Plugin) Devices() []*pluginapi.Device {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.devices
}

// IDs returns the IDs of the devices with the given health.
func (p *Plugin) IDs(health string) []string {
	var ids []string
	for _, device := range p.Devices() {
		if device.GetHealth() == health {
			ids = append(ids, device.GetID())
		}
	}
	return ids
}
