package app

import (
	"context"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	schedulerconfig "k8s.io/kubernetes/cmd/kube-scheduler/app/config"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/defragmenter"
	"github.com/gpupack/gpupack/internal/informer"
	"github.com/gpupack/gpupack/internal/recovery"
	"github.com/gpupack/gpupack/internal/scorer"
	"github.com/gpupack/gpupack/internal/shares"
)

// controllerOptions has the options of the controllers that run in the scheduler's leader.
type controllerOptions struct {
	recovery     *recovery.Options
	defragmenter *defragmenter.Options
}

// build makes the controllers. The function that it returns starts them when it is first called.
func (o controllerOptions) build(
	ctx context.Context, config *schedulerconfig.CompletedConfig, plugins *scorer.Plugins, gpuNodes *informer.Optional,
	metrics prometheus.Registerer,
) (start func(), err error) {
	recoverer, err := recovery.NewController(o.recovery, config.KubeConfig, config.InformerFactory, gpuNodes, metrics)
	if err != nil {
		return nil, err
	}
	// A client of its own lets a new template through while the scheduler uses up its rate limit.
	client, err := kubernetes.NewForConfig(rest.AddUserAgent(rest.CopyConfig(config.KubeConfig), shares.Component))
	if err != nil {
		return nil, err
	}
	templateMaker, err := shares.NewController(client, config.InformerFactory, clock.RealClock{})
	if err != nil {
		return nil, err
	}
	controllers := []func(context.Context){recoverer.Run, templateMaker.Run}
	// Without the GPUPack plugin nothing honours holds.
	if view := plugins.View(); view != nil {
		roomMaker, err := defragmenter.NewController(o.defragmenter, config.KubeConfig, config.InformerFactory, view, metrics)
		if err != nil {
			return nil, err
		}
		controllers = append(controllers, roomMaker.Run)
	}
	return sync.OnceFunc(func() {
		for _, run := range controllers {
			go run(ctx)
		}
	}), nil
}
