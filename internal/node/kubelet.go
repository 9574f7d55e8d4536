package node

import (
	"context"
	"net"
	"path/filepath"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
)

// Dial returns a connection to a gRPC server on a Unix socket. It connects at
// the first call.
func Dial(socket string) (*grpc.ClientConn, error) {
	// A local socket is cheap to try, and a restarted kubelet should be found soon.
	retry := backoff.DefaultConfig
	retry.MaxDelay = time.Second
	// The path goes to a custom dialer, because gRPC would parse it as a URL in the target.
	return grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: retry, MinConnectTimeout: 20 * time.Second}),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", socket)
		}))
}

// DialPodResources returns a connection to the kubelet's PodResources service.
func DialPodResources(kubeletRoot string) (*grpc.ClientConn, error) {
	return Dial(filepath.Join(kubeletRoot, "pod-resources", "kubelet.sock"))
}
