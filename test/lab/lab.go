// Package lab runs a real Kubernetes cluster on one Linux machine, with
// simulated GPUs and gpupack installed from its chart. docs/lab.md describes it.
//
// A [Lab] is the cluster and a [Node] one of its machines; their methods return
// errors. An [Env] is one test's share of the cluster, a namespace and some
// nodes; its methods fail the test.
package lab

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"
	"sigs.k8s.io/controller-runtime/pkg/client"
	ctrllog "sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/lab/internal/machine"
)

// Lab is a running cluster.
type Lab struct {
	// Config, Kube and Client act as the cluster's administrator, with no rate
	// limit. Client also knows GPUNode, and reads without a cache.
	Config *rest.Config
	Kube   kubernetes.Interface
	Client client.WithWatch

	options Options
	record  record
	nodes   []*Node
	leases  *leases
	// lifeline is nil unless the lab ends with this process.
	lifeline *os.File
	// leaveCgroup is set while this process is in the lab's cgroup.
	leaveCgroup func() error
}

// record is what a later process needs to know of a lab.
type record struct {
	// Minor is the Kubernetes version, without "1.".
	Minor int `json:"minor"`
	// Images identifies the images that the nodes hold.
	Images string `json:"images"`
}

// Start starts a lab, or attaches to the one that `make lab-up` left in the same
// folder. It returns once the chart is installed; [Lab.Env] and [Lab.WaitReady]
// wait for gpupack itself. If this machine cannot run a lab, the error is
// [ErrUnavailable].
func Start(ctx context.Context, options Options) (*Lab, error) {
	l, err := newLab(options)
	if err != nil {
		return nil, err
	}
	if err := l.options.check(); err != nil {
		return nil, err
	}
	lock, err := l.acquire(ctx, true)
	if errors.Is(err, errRunning) {
		if err := l.attach(ctx); err != nil {
			return nil, fmt.Errorf("attach to the running lab: %w", err)
		}
		return l, nil
	} else if err != nil {
		return nil, err
	}
	if err := l.boot(ctx, lock); err != nil {
		err = fmt.Errorf("start the lab (logs are in %s): %w", l.path("logs"), err)
		return nil, errors.Join(err, l.shutDown(context.WithoutCancel(ctx)))
	}
	return l, nil
}

// Stop ends a lab that Start started for this process; its logs stay. Any other
// lab keeps running, with the default hardware.
func (l *Lab) Stop(ctx context.Context) error {
	if l.lifeline != nil {
		return l.shutDown(ctx)
	}
	return l.eachNode(ctx, func(n *Node, ctx context.Context) error { return n.ReplaceMachine(ctx, DefaultMachine) })
}

// Down ends the lab in the options' folder, or clears up after a killed one.
func Down(ctx context.Context, options Options) error {
	l, err := newLab(options)
	if err != nil {
		return err
	}
	return l.shutDown(ctx)
}

// Minor returns the cluster's Kubernetes version without its "1.", such as 37.
func (l *Lab) Minor() int { return l.record.Minor }

// Kubeconfig returns the path of the administrator's kubeconfig.
func (l *Lab) Kubeconfig() string { return l.path("kubeconfig") }

// Repo returns the path of a file of the checkout.
func (l *Lab) Repo(name ...string) string {
	return filepath.Join(append([]string{l.options.repo}, name...)...)
}

// Nodes returns plugin-1, plugin-2, dra-1 and dra-2, leased or not.
func (l *Lab) Nodes() []*Node { return l.nodes }

// Node returns the named node, or nil.
func (l *Lab) Node(name string) *Node {
	for _, n := range l.nodes {
		if n.Name == name {
			return n
		}
	}
	return nil
}

func newLab(options Options) (*Lab, error) {
	if err := options.complete(); err != nil {
		return nil, err
	}
	l := &Lab{options: options}
	if !options.ControlPlaneOnly {
		l.nodes = []*Node{
			{lab: l, number: 1, Name: "plugin-1", Mode: v1alpha1.ModeDevicePlugin},
			{lab: l, number: 2, Name: "plugin-2", Mode: v1alpha1.ModeDevicePlugin, runsScheduler: true},
			{lab: l, number: 3, Name: "dra-1", Mode: v1alpha1.ModeDRA},
			{lab: l, number: 4, Name: "dra-2", Mode: v1alpha1.ModeDRA},
		}
	}
	l.leases = newLeases(l.nodes)
	return l, nil
}

func (l *Lab) path(name ...string) string {
	return filepath.Join(append([]string{l.options.Dir}, name...)...)
}

func (l *Lab) control() machine.Client {
	return machine.Client{Dir: l.path("run"), Name: machine.ControlName}
}

func (l *Lab) boot(ctx context.Context, lock *os.File) error {
	ca, err := l.launch(ctx, lock)
	if err != nil {
		return err
	}
	if l.options.ControlPlaneOnly {
		if err := errors.Join(l.startControlPlane(ctx, ca), l.writeRecord()); err != nil {
			return err
		}
		return l.installCRDs(ctx)
	}

	l.options.Logf("Starting the control plane and %d nodes", len(l.nodes))
	group, groupCtx := errgroup.WithContext(ctx)
	group.Go(func() error { return l.startControlPlane(groupCtx, ca) })
	group.Go(func() error { return l.prepareNodes(groupCtx, ca) })
	if err := group.Wait(); err != nil {
		return err
	}
	if err := l.eachNode(ctx, (*Node).PowerOn); err != nil {
		return err
	}
	if err := l.install(ctx); err != nil {
		return err
	}
	return errors.Join(l.writeRecord(), l.handOver())
}

// attach brings a running lab up to date with the checkout.
func (l *Lab) attach(ctx context.Context) error {
	l.options.Logf("Using the running lab in %s", l.options.Dir)
	data, err := os.ReadFile(l.path(recordFile))
	if err != nil {
		return err
	}
	if err := errors.Join(json.Unmarshal(data, &l.record), l.connect()); err != nil || l.options.ControlPlaneOnly {
		return err
	}
	if err := errors.Join(l.StartAPIServer(ctx), l.eachNode(ctx, (*Node).PowerOn)); err != nil {
		return err
	}
	if err := errors.Join(l.reloadImages(ctx), l.writeRecord(), l.install(ctx)); err != nil {
		return err
	}
	// Without this wait, a test could start while the old pods are still being replaced.
	return l.WaitRollout(ctx, SystemNamespace)
}

// writeRecord writes the record that lets other processes attach to a detached lab.
func (l *Lab) writeRecord() error {
	if l.lifeline != nil {
		return nil
	}
	data, err := json.Marshal(l.record)
	if err != nil {
		return err
	}
	return os.WriteFile(l.path(recordFile), data, 0o644)
}

var setLogger = sync.OnceFunc(func() { ctrllog.SetLogger(klog.Background()) })

func (l *Lab) connect() error {
	setLogger()
	config, err := clientcmd.BuildConfigFromFlags("", l.Kubeconfig())
	if err != nil {
		return err
	}
	config.QPS = -1
	config.WarningHandler = rest.NoWarnings{}
	types := runtime.NewScheme()
	if err := errors.Join(scheme.AddToScheme(types), v1alpha1.AddToScheme(types)); err != nil {
		return err
	}
	l.Config = config
	if l.Kube, err = kubernetes.NewForConfig(config); err != nil {
		return err
	}
	l.Client, err = client.NewWithWatch(config, client.Options{Scheme: types})
	return err
}

func (l *Lab) eachNode(ctx context.Context, do func(*Node, context.Context) error) error {
	return each(ctx, l.nodes, do)
}

func each(ctx context.Context, nodes []*Node, do func(*Node, context.Context) error) error {
	group, ctx := errgroup.WithContext(ctx)
	for _, n := range nodes {
		group.Go(func() error {
			if err := do(n, ctx); err != nil {
				return fmt.Errorf("node %s: %w", n.Name, err)
			}
			return nil
		})
	}
	return group.Wait()
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return !errors.Is(err, fs.ErrNotExist)
}
