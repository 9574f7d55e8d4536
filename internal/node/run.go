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

	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/node/monitor"
	"github.com/gpupack/gpupack/internal/node/owner"
	"github.com/gpupack/gpupack/internal/node/publish"
	"github.com/gpupack/gpupack/internal/node/seat"
)

// firstContact is how long a starting agent waits to learn the node's labels and
// pods before it serves without them.
const firstContact = 5 * time.Second

// run puts an agent together and runs it until shortly after the context ends.
func run(untilSignal context.Context, program *Program, opts *options) error {
	ctx, stop := context.WithCancel(context.WithoutCancel(untilSignal))
	defer stop()
	if err := os.MkdirAll(opts.stateDir(), 0o750); err != nil {
		return fmt.Errorf("create the state folder: %w", err)
	}
	claimant, err := owner.New(opts.stateDir(), program.Mode)
	if err != nil {
		return fmt.Errorf("open the owner record: %w", err)
	}
	defer claimant.Close()
	podResources, err := DialPodResources(opts.kubeletRoot)
	if err != nil {
		return err
	}
	defer podResources.Close()

	// The default budget of 25 Events an object is less than one bad hour needs.
	broadcaster := record.NewBroadcaster(record.WithCorrelatorOptions(record.CorrelatorOptions{BurstSize: 500, QPS: 0.1, MaxEvents: 100}))
	defer broadcaster.Shutdown()
	recorder := broadcaster.NewRecorder(scheme.Scheme, corev1.EventSource{Component: "gpupack-" + program.Name, Host: opts.nodeName})

	a := &agent{
		program:      program.Name,
		mode:         program.Mode,
		opts:         opts,
		clock:        clock.RealClock{},
		seat:         seat.New(opts.stateDir(), program.Mode),
		claimant:     claimant,
		configs:      newConfigStore(opts.configs, opts.stateDir()),
		inventory:    &inventory{opts: opts, tracker: health.NewTracker(opts.stateDir())},
		instructions: newInstructionStore(opts.stateDir()),
		rivals:       &rivalWatch{kubeletRoot: opts.kubeletRoot, mode: program.Mode},
		// Like the kubelet's, the reference has the name for a UID, which kubectl describe knows.
		notices: newNotices(recorder, &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: opts.nodeName, UID: types.UID(opts.nodeName)}),
		monitor: monitor.New(program.Mode),
		wakeups: make(chan struct{}, 1),
	}
	a.holders = holders.NewTracker(holders.Options{
		Mode: program.Mode, StateDir: opts.stateDir(), KubeletRoot: opts.kubeletRoot, ProcRoot: opts.procRoot,
		APIPods: a.apiPods, PodResources: podresourcesapi.NewPodResourcesListerClient(podResources), Clock: a.clock,
	})
	a.holders.SetReadOnly(true) // Until this process has the seat.
	if err := a.connect(ctx, program); err != nil {
		return err
	}

	group, ctx := errgroup.WithContext(ctx)
	if opts.httpEndpoint != "" {
		group.Go(func() error { return a.monitor.Serve(ctx, opts.httpEndpoint, opts.profiling) })
	}
	if a.cluster != nil {
		group.Go(func() error { a.cluster.Run(ctx, broadcaster); return nil })
	}
	group.Go(func() error {
		if a.cluster != nil {
			a.notices.warn(ctx, "ProcessesHidden", a.holders.CheckProcesses())
			a.cluster.Await(ctx, firstContact)
		}
		return a.loop(ctx)
	})
	defer context.AfterFunc(untilSignal, func() { a.giveNotice(ctx); stop() })()
	err = group.Wait()
	return errors.Join(err, a.seat.Leave())
}

// connect gives the agent its cluster, if there is one, and its service.
func (a *agent) connect(ctx context.Context, program *Program) error {
	restConfig, err := a.opts.restConfig(program.Name)
	if err != nil {
		return err
	}
	if restConfig == nil {
		klog.FromContext(ctx).Info("No cluster is configured; serving the kubelet alone")
	} else if a.cluster, err = publish.NewCluster(ctx, restConfig, a.opts.nodeName, a.wake); err != nil {
		return err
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
		Events:      a.notices.recorder,
		Node:        a.notices.node,
		Clock:       a.clock,
		Wake:        a.wake,
		BootID:      a.inventory.bootID,
		Measure:     a.monitor.Measure,
		Holders:     a.holders,
		APIPods:     a.apiPods,
	})
	return err
}
