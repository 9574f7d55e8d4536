package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/node/leader"
	"github.com/gpupack/gpupack/internal/node/monitor"
	"github.com/gpupack/gpupack/internal/node/owner"
	"github.com/gpupack/gpupack/internal/node/publish"
	"github.com/gpupack/gpupack/internal/node/sampler"
)

// cacheSyncTimeout is how long a starting agent waits for the node's labels and pods before it serves without them.
const cacheSyncTimeout = 5 * time.Second

// run puts an agent together and runs it until shortly after the context ends.
func run(
	untilSignal context.Context, program *Program, opts *options, clock clock.WithTickerAndDelayedExecution,
) error {
	ctx, stop := context.WithCancel(context.WithoutCancel(untilSignal))
	defer stop()
	// The default burst of 25 Events for each object would drop Events in an hour with several faults.
	broadcaster := record.NewBroadcaster(record.WithCorrelatorOptions(record.CorrelatorOptions{
		BurstSize: 500, QPS: 0.1, MaxEvents: 100,
	}))
	defer broadcaster.Shutdown()
	recorder := broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{
		Component: "gpupack-" + program.Name, Host: opts.nodeName,
	})

	a, err := newAgent(program, opts, clock, recorder)
	if err != nil {
		return err
	}
	defer a.close()
	if err := a.connect(ctx, program); err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	if opts.httpEndpoint != "" {
		group.Go(func() error { return a.monitor.Serve(ctx, opts.httpEndpoint, opts.profiling) })
	}
	if a.cluster != nil {
		group.Go(func() error { a.cluster.Run(ctx, broadcaster); return nil })
	} else {
		group.Go(func() error { superviseInProcess(ctx, opts); return nil })
	}
	group.Go(func() error { a.sampler.Run(ctx); return nil })
	group.Go(func() error {
		if a.cluster != nil {
			a.events.warn(ctx, "ProcessesHidden", a.holders.CheckProcesses())
			a.cluster.WaitForCacheSync(ctx, cacheSyncTimeout)
		}
		return a.loop(ctx)
	})
	defer context.AfterFunc(untilSignal, func() { a.announceShutdown(ctx); stop() })()
	err = group.Wait()
	return errors.Join(err, a.leader.Release())
}

// newAgent returns an agent that has no cluster and no service yet. The caller must close it.
func newAgent(
	program *Program, opts *options, clock clock.WithTickerAndDelayedExecution, recorder record.EventRecorder,
) (*agent, error) {
	if err := os.MkdirAll(opts.stateDir(), 0o750); err != nil {
		return nil, fmt.Errorf("create the state folder: %w", err)
	}
	ownership, err := owner.New(opts.stateDir(), program.Mode)
	if err != nil {
		return nil, fmt.Errorf("open the owner record: %w", err)
	}
	podResources, err := DialPodResources(opts.kubeletRoot)
	if err != nil {
		return nil, errors.Join(err, ownership.Close())
	}
	// The kubelet too uses the Node's name as its UID in Events, and kubectl describe looks for that.
	nodeRef := &corev1.ObjectReference{
		APIVersion: "v1", Kind: "Node", Name: opts.nodeName, UID: types.UID(opts.nodeName),
	}
	a := &agent{
		program:      program.Name,
		mode:         program.Mode,
		opts:         opts,
		clock:        clock,
		podResources: podResources,
		leader:       leader.New(opts.stateDir(), program.Mode),
		ownership:    ownership,
		configs:      newConfigStore(opts.configs, opts.stateDir()),
		inventory:    newInventory(opts, clock),
		instructions: newInstructionStore(opts.stateDir()),
		conflicts:    &conflictDetector{kubeletRoot: opts.kubeletRoot, mode: program.Mode},
		events:       newEventReporter(recorder, nodeRef),
		monitor:      monitor.New(program.Mode, clock),
		wakeups:      make(chan struct{}, 1),
	}
	a.holders = holders.NewTracker(holders.Options{
		Mode: program.Mode, StateDir: opts.stateDir(), KubeletRoot: opts.kubeletRoot, ProcRoot: opts.procRoot,
		APIPods: a.apiPods, PodResources: podresourcesapi.NewPodResourcesListerClient(podResources), Clock: clock,
	})
	a.holders.SetReadOnly(true) // Until this process is the leader.
	a.sampler = sampler.New(opts.usage, opts.nodeName, a.holders.Proc(), clock)
	a.monitor.AddUsage(a.sampler)
	return a, nil
}

// close ignores errors, since the process is about to end.
func (a *agent) close() {
	_ = a.podResources.Close()
	_ = a.ownership.Close()
}

// connect gives the agent its cluster, if there is one, and its service.
func (a *agent) connect(ctx context.Context, program *Program) error {
	restConfig, err := a.opts.restConfig(program.Name)
	if err != nil {
		return err
	}
	if restConfig == nil {
		klog.FromContext(ctx).Info("No cluster is configured; serving the kubelet alone")
	} else {
		cluster, err := publish.NewCluster(ctx, restConfig, a.opts.nodeName, a.clock, a.wake)
		if err != nil {
			return err
		}
		a.cluster = cluster
	}
	if a.opts.simulate != "" {
		// A bad machine file should stop the start, whoever owns the node.
		if err := a.inventory.configure(ctx, a.opts.configs.Defaults); err != nil {
			return err
		}
	}
	a.service, err = program.NewService(Environment{
		NodeName:    a.opts.nodeName,
		Pod:         a.opts.pod(),
		KubeletRoot: a.opts.kubeletRoot,
		CDIRoot:     a.opts.cdiRoot,
		StateDir:    a.opts.stateDir(),
		RESTConfig:  restConfig,
		Events:      a.events.recorder,
		Node:        a.events.node,
		Clock:       a.clock,
		Wake:        a.wake,
		BootID:      a.inventory.bootID,
		Measure:     a.monitor.Measure,
		Metrics:     a.monitor.Registerer(),
		Holders:     a.holders,
		APIPods:     a.apiPods,
	})
	return err
}
