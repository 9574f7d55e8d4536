package scorer

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/klog/v2"
	configv1 "k8s.io/kube-scheduler/config/v1"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/utils/clock"
)

// The names of the plugins in a KubeSchedulerConfiguration.
const (
	PackName             = "GPUPack"
	JobsName             = "GPUPackJobs"
	DynamicResourcesName = "GPUPackDynamicResources"
)

// Plugins makes gpupack's plugins for the profiles of one scheduler. Profiles take turns
// to schedule, so their plugins share what is known of the cluster.
type Plugins struct {
	upstream Upstream
	clock    clock.WithTicker
	metrics  prometheus.Registerer
	view     *view
	jobs     *jobs

	allocations *allocationIndex
}

// New must be called after the feature gates have been set.
func New(upstream Upstream, clock clock.WithTicker, metrics prometheus.Registerer) *Plugins {
	return &Plugins{upstream: upstream, clock: clock, metrics: metrics, allocations: newAllocationIndex(upstream.Features().ConsumableCapacity)}
}

// DRAObserver returns what must be told of claims and slices.
func (p *Plugins) DRAObserver() DRAObserver { return p.allocations }

// NewPack makes the GPUPack plugin.
func (p *Plugins) NewPack(ctx context.Context, args runtime.Object, handle fwk.Handle) (fwk.Plugin, error) {
	settings, err := parseArgs(args)
	if err != nil {
		return nil, err
	}
	if p.view == nil {
		reports, err := watchReports(ctx, handle)
		if err != nil {
			return nil, err
		}
		rejections := newRejections(p.clock)
		if _, err := handle.SharedInformerFactory().Core().V1().Pods().Informer().AddEventHandler(rejections.handler()); err != nil {
			return nil, err
		}
		p.view = newView(handle, reports, rejections, newDRAState(handle, p.upstream, p.allocations))
		registerMetrics(p.metrics, newCensus(klog.FromContext(ctx), handle, reports, newDRAState(handle, p.upstream, p.allocations)))
	}
	budgets := handle.SharedInformerFactory().Policy().V1().PodDisruptionBudgets().Lister()
	return &packPlugin{settings: settings, handle: handle, upstream: p.upstream, view: p.view, budgets: budgets}, nil
}

// NewJobs makes the GPUPackJobs plugin.
func (p *Plugins) NewJobs(ctx context.Context, _ runtime.Object, handle fwk.Handle) (fwk.Plugin, error) {
	if p.jobs == nil {
		var err error
		if p.jobs, err = watchJobs(ctx, handle); err != nil {
			return nil, err
		}
	}
	return &jobsPlugin{handle: handle, jobs: p.jobs}, nil
}

// NewDynamicResources makes the GPUPackDynamicResources plugin, which takes the arguments of upstream's.
func (p *Plugins) NewDynamicResources(ctx context.Context, object runtime.Object, handle fwk.Handle) (fwk.Plugin, error) {
	var args configv1.DynamicResourcesArgs
	if object != nil {
		if err := decodeArgs(object, &args); err != nil {
			return nil, err
		}
	}
	upstream, err := p.upstream.NewDRAPlugin(ctx, &args, handle)
	if err != nil {
		return nil, err
	}
	return &devicesPlugin{DRAPlugin: upstream, manager: handle.SharedDRAManager(), features: p.upstream.Features()}, nil
}

// BeforeNextPod must be called in the scheduling goroutine before each pod or pod group
// is taken from the queue. That ends a gang's preemption, and shows that this replica leads.
func (p *Plugins) BeforeNextPod() {
	if p.view != nil {
		p.view.reports.leading.Store(true)
		p.view.preemption = nil
	}
}
