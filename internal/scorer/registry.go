package scorer

import (
	"context"
	"errors"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"
	"k8s.io/kubernetes/pkg/scheduler"
	"k8s.io/kubernetes/pkg/scheduler/framework"
	frameworkruntime "k8s.io/kubernetes/pkg/scheduler/framework/runtime"
	"k8s.io/utils/clock"
)

// The names of our plugins in a KubeSchedulerConfiguration.
const (
	packName    = "GPUPack"
	jobsName    = "GPUPackJobs"
	devicesName = "GPUPackDynamicResources"
)

// plugins makes our plugins. Profiles take turns to schedule, so they share what
// is known of the cluster.
type plugins struct {
	metrics prometheus.Registerer
	view    *view
	jobs    *jobs

	allocations *allocationIndex
}

func (p *plugins) register(registry frameworkruntime.Registry) error {
	return errors.Join(registry.Register(packName, p.newPack), registry.Register(jobsName, p.newJobs), registry.Register(devicesName, p.newDevices))
}

func (p *plugins) newPack(ctx context.Context, args runtime.Object, handle fwk.Handle) (fwk.Plugin, error) {
	settings, err := parseArgs(args)
	if err != nil {
		return nil, err
	}
	if p.view == nil {
		reports, err := watchReports(ctx, handle)
		if err != nil {
			return nil, err
		}
		rejections := newRejections(clock.RealClock{})
		if _, err := handle.SharedInformerFactory().Core().V1().Pods().Informer().AddEventHandler(rejections.handler()); err != nil {
			return nil, err
		}
		p.view = newView(handle, reports, rejections, newDRAState(handle, p.allocations))
		registerMetrics(p.metrics, newCensus(klog.FromContext(ctx), handle, reports, newDRAState(handle, p.allocations)))
	}
	budgets := handle.SharedInformerFactory().Policy().V1().PodDisruptionBudgets().Lister()
	return &packPlugin{settings: settings, handle: handle, view: p.view, budgets: budgets}, nil
}

func (p *plugins) newJobs(ctx context.Context, _ runtime.Object, handle fwk.Handle) (fwk.Plugin, error) {
	if p.jobs == nil {
		var err error
		if p.jobs, err = watchJobs(ctx, handle); err != nil {
			return nil, err
		}
	}
	return &jobsPlugin{handle: handle, jobs: p.jobs}, nil
}

// followLeadership calls elected when this replica has become the leader, which
// is the only one to ask its queue for pods.
func (p *plugins) followLeadership(sched *scheduler.Scheduler, elected func()) {
	next, once := sched.NextEntity, sync.OnceFunc(elected)
	sched.NextEntity = func(logger klog.Logger) (framework.QueuedEntityInfo, error) {
		once()
		if p.view != nil {
			p.view.reports.leading.Store(true)
			p.view.preemption = nil
		}
		return next(logger)
	}
}
