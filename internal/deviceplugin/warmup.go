package deviceplugin

import (
	"context"
	"os"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node"
)

// maxWarmUp bounds the wait for a kubelet that cannot be asked about its pods.
const maxWarmUp = time.Minute

// kubeletWarmUp returns a problem until a restarted kubelet has read its pods from the API server. Until then it
// counts the devices of ended pods in its checkpoint as taken, and so can fail a pod that is bound meanwhile.
func (p *plugin) kubeletWarmUp(ctx context.Context) *node.Problem {
	socket, err := os.Stat(p.endpoints.kubeletSocket)
	if err != nil || p.env.Pod.Name == "" {
		return nil
	}
	started := socket.ModTime()
	if started.Equal(p.warmKubeletStart) || p.env.Clock.Since(started) > maxWarmUp {
		return nil
	}
	if !p.env.Holders.KubeletKnows(ctx, p.env.Pod) {
		return &node.Problem{
			Reason: v1alpha1.ReasonKubeletStarting, Message: "the kubelet has started, and has not read its pods yet",
		}
	}
	p.warmKubeletStart = started
	return nil
}
