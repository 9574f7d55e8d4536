// Package deviceplugin speaks the kubelet's device plugin protocol, with the
// resource names, device IDs and responses of NVIDIA's plugin.
package deviceplugin

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// NewCommand returns the device plugin's command line.
func NewCommand() *cobra.Command {
	var socketFlag *pflag.Flag
	return node.NewCommand(node.Program{
		Name:  "device-plugin",
		Short: "Offer this node's NVIDIA GPUs to the kubelet as extended resources",
		Mode:  v1alpha1.ModeDevicePlugin,
		AddFlags: func(fs *pflag.FlagSet) {
			fs.String("kubelet-socket", "", "Where to register. "+
				"The default is device-plugins/kubelet.sock under the kubelet's root; empty is not to register.")
			config.BindEnv(fs, "kubelet-socket", "KUBELET_SOCKET")
			socketFlag = fs.Lookup("kubelet-socket")
		},
		NewService: func(env node.Environment) (node.Service, error) {
			p := newPlugin(env)
			if socketFlag.Changed {
				p.endpoints.kubeletSocket = socketFlag.Value.String()
			}
			return p, nil
		},
	})
}

// plugin keeps one endpoint for each resource that the node offers or a pod holds.
type plugin struct {
	env node.Environment

	guard    *guard
	delivery *delivery
	mps      *mpsSharing
	// catalog is all that the endpoints read, so no call of the kubelet ever
	// waits for NVML.
	catalog   atomic.Pointer[catalog]
	endpoints *endpointSet

	// warmKubeletStart is the start time of the last kubelet that is known to have read its pods.
	warmKubeletStart   time.Time
	warnedOfDuplicates sets.Set[types.UID]
}

func newPlugin(env node.Environment) *plugin {
	socketDir := filepath.Join(env.KubeletRoot, "device-plugins")
	p := &plugin{env: env, guard: newGuard(env.Holders, env.Clock), mps: newMPSSharing(env)}
	p.guard.suspend() // An earlier process may be serving until the first Sync.
	p.endpoints = &endpointSet{
		dir:           socketDir,
		kubeletSocket: filepath.Join(socketDir, filepath.Base(pluginapi.KubeletSocket)),
		clock:         env.Clock,
		measure:       env.Measure,
		wake:          env.Wake,
		disconnects:   make(chan struct{}, 1),
		endpoints:     map[corev1.ResourceName]*endpoint{},
		retiring:      map[*endpoint]time.Time{},
		newServer: func(name corev1.ResourceName, guarded bool) *server {
			return &server{
				resource: name, catalog: &p.catalog, guard: p.guard, mps: p.mps, guarded: guarded,
				clock: env.Clock, apiPods: env.APIPods, wake: env.Wake, disconnected: p.endpoints.disconnected,
			}
		},
	}
	p.catalog.Store(&catalog{})
	return p
}

// Sync implements [node.Service].
func (p *plugin) Sync(ctx context.Context, state *node.State) node.Report {
	if state.NameConflict {
		p.Stop()
		p.delivery = nil
		return node.Report{}
	}
	if state.Machine == nil {
		p.delivery = nil
	} else {
		// CDI specs are written before devices are offered, and kept up while
		// draining, because the kubelet may restart a container at any time.
		p.delivery = prepareDelivery(ctx, p.delivery, state, p.env.CDIRoot)
	}
	var unfit *node.Problem
	offering := state.Role == node.Serving && state.Machine != nil
	if offering {
		// The config is checked again: the agent's first one was loaded before the
		// hardware was known, and a new MIG layout can add devices.
		unfit = checkConfig(state.Config, state.Machine)
	}
	if state.Preflight && offering {
		if problem := cmp.Or(unfit, p.delivery.problem()); problem != nil {
			return node.Report{Problem: problem}
		}
	}
	previous := p.catalog.Load()
	current := &catalog{machine: state.Machine, mps: p.mps.sync(ctx, state, offering && unfit == nil, &previous.mps)}
	if offering && unfit == nil {
		current = newCatalog(previous, state, p.delivery, current.mps)
	}
	current.undeliverable = state.Undeliverable
	p.catalog.Store(current)
	p.guard.resume()
	unregistered := p.endpoints.serve(ctx, p.wanted(current, state))

	p.warnOfDuplicates(state.Pods)
	report := node.Report{Devices: current.uses(state.Pods), NeedsMPS: len(current.mps.daemons) > 0}
	if !offering {
		report.Busy = current.mps.busy()
		if unregistered != nil {
			report.Busy = append(report.Busy, "the kubelet to hear that no device is offered")
		}
		return report
	}
	report.Problem = cmp.Or(unfit, p.delivery.problem(), unregistered)
	if report.Problem == nil {
		report.Problem = p.kubeletWarmUp(ctx)
	}
	if len(current.resources) == 0 {
		report.Note = "there is no device to offer"
	}
	return report
}

// CheckConfig implements [node.Service].
func (*plugin) CheckConfig(cfg *config.Config, machine *gpu.Machine) error {
	if problem := checkConfig(cfg, machine); problem != nil {
		return errors.New(problem.Message)
	}
	return nil
}

func checkConfig(cfg *config.Config, machine *gpu.Machine) *node.Problem {
	if err := cfg.CheckMPS(machine); err != nil {
		return &node.Problem{Reason: v1alpha1.ReasonInvalidConfig, Message: err.Error()}
	}
	if err := checkSize(cfg, machine); err != nil {
		return &node.Problem{Reason: v1alpha1.ReasonTooManyDevices, Message: err.Error()}
	}
	return nil
}

// wanted returns the resources that need an endpoint.
func (p *plugin) wanted(current *catalog, state *node.State) map[corev1.ResourceName]listing {
	wanted := map[corev1.ResourceName]listing{}
	// A draining plugin registers its resources without PreStartRequired. The kubelet keeps a plugin's last
	// options for five minutes after it has left, and would otherwise not start the pods whose limits DRA serves.
	if state.Role == node.Draining {
		wanted[schema.ResourceGPU] = listing{}
		for _, name := range p.endpoints.resources() {
			wanted[name] = listing{}
		}
	}
	// Without an endpoint, the kubelet cannot start or restart a container of a pod
	// that holds the resource. So one that is no longer offered stays, with no devices.
	for _, held := range heldDevices(state.Pods) {
		if held.pod.Allocated {
			wanted[held.resource] = listing{guarded: true}
		}
	}
	for name, offered := range current.resources {
		wanted[name] = listing{guarded: true, devices: offered.listed}
	}
	return wanted
}

// Suspend implements [node.Suspender].
func (p *plugin) Suspend() {
	p.guard.suspend()
	p.mps.modes.stop()
	p.endpoints.suspend()
}

// Stop implements [node.Service].
func (p *plugin) Stop() {
	p.guard.suspend()
	p.mps.modes.stop()
	p.endpoints.stop()
	p.catalog.Store(&catalog{})
}
