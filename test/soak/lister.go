package soak

import (
	"context"
	"time"

	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	agent "github.com/gpupack/gpupack/internal/node"
)

// listInterval is far shorter than an exporter's, to meet more admissions.
const listInterval = 50 * time.Millisecond

// listPodResources does what dcgm-exporter does. During an admission, that can make
// the kubelet give a device twice. It passes over a node or a kubelet that is off.
func (n *node) listPodResources(ctx context.Context) {
	root, err := n.Path(ctx, "/var/lib/kubelet")
	if err != nil {
		return
	}
	conn, err := agent.DialPodResources(root)
	if err != nil {
		return
	}
	defer conn.Close()
	client := podresourcesapi.NewPodResourcesListerClient(conn)
	for ; ; time.Sleep(listInterval) {
		if _, err := client.List(ctx, &podresourcesapi.ListPodResourcesRequest{}); err != nil {
			return
		}
		n.lists.Add(1)
	}
}

func (s *soak) lists() (total int64) {
	for _, n := range s.nodes {
		total += n.lists.Load()
	}
	return total
}
