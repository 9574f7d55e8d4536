package scorer

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/lru"

	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/workload"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// rememberedPods bounds the UIDs that keep a pod from being counted twice.
const rememberedPods = 1 << 16

// podMix counts the shapes of pods, for which lookahead keeps room, and the demand for GPU
// models, by which best-fit spares the scarce ones. It observes each pod to schedule and each
// pod on a GPU node, so after a restart the first cycle recovers both from the running pods.
type podMix struct {
	resolver *placement.Resolver

	seen   *lru.Cache
	demand placement.ModelDemand
	shapes allocator.Mix
	// latest is the last forecast, and stale is set if the shapes have changed since.
	latest *allocator.Forecast
	stale  bool
}

func newPodMix(resolver *placement.Resolver) *podMix {
	return &podMix{resolver: resolver, seen: lru.New(rememberedPods)}
}

func (m *podMix) observe(ctx context.Context, pods ...*corev1.Pod) {
	for _, pod := range pods {
		if _, seen := m.seen.Get(pod.UID); seen {
			continue
		}
		m.seen.Add(pod.UID, nil)
		if workload.IsTiedToNode(pod) {
			continue
		}
		if shape, ok := m.resolver.Shape(ctx, m.resolver.Request(ctx, pod)); ok {
			m.demand.Observe(pod, shape)
			changed := m.shapes.Observe(shape)
			m.stale = m.stale || changed
		}
	}
}

func (m *podMix) forecast(nodes []*nodeState) *allocator.Forecast {
	if m.stale {
		m.stale = false
		m.latest = m.shapes.Forecast(func(yield func(*allocator.Node) bool) {
			for _, n := range nodes {
				if !yield(n.Free()) {
					return
				}
			}
		})
	}
	return m.latest
}

func (m *podMix) scarcity(nodes []*nodeState) *allocator.Scarcity {
	return m.demand.Scarcity(func(yield func(*clusterstate.Node) bool) {
		for _, n := range nodes {
			if !yield(n.Node) {
				return
			}
		}
	})
}
