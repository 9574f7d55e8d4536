// Package deviceplugin speaks the kubelet's device plugin protocol, with the
// resource names, device IDs and responses of NVIDIA's plugin.
package deviceplugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"sync/atomic"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/schema"
)

// NewCommand returns the device plugin's command line.
func NewCommand() *cobra.Command {
	var socketFlag *pflag.Flag
	return node.NewCommand(node.Program{
		Name:  "device-plugin",
		Short: "Offer this node's NVIDIA GPUs to the kubelet as extended resources",
		Mode:  v1alpha1.ModeDevicePlugin,
		AddFlags: func(fs *pflag.FlagSet) {
			fs.String("kubelet-socket", "", "Where to register. The default is device-plugins/kubelet.sock under the kubelet's root; empty is not to register.")
			config.BindEnv(fs, "kubelet-socket", "KUBELET_SOCKET")
			socketFlag = fs.Lookup("kubelet-socket")
		},
		NewService: func(env node.Environment) (node.Service, error) {
			p := newPlugin(env)
			if socketFlag.Changed {
				p.kubeletSocket = socketFlag.Value.String()
			}
			return p, nil
		},
	})
}

// plugin keeps one endpoint for each resource that the node offers or a pod holds.
type plugin struct {
	env           node.Environment
	socketDir     string
	kubeletSocket string

	guard    *guard
	delivery *delivery
	// catalog is all that the endpoints read, so no call of the kubelet ever
	// waits for NVML.
	catalog   atomic.Pointer[catalog]
	endpoints map[corev1.ResourceName]*endpoint
}

func newPlugin(env node.Environment) *plugin {
	socketDir := filepath.Join(env.KubeletRoot, "device-plugins")
	p := &plugin{
		env:           env,
		socketDir:     socketDir,
		kubeletSocket: filepath.Join(socketDir, filepath.Base(pluginapi.KubeletSocket)),
		guard:         newGuard(env.Holders, clock.RealClock{}),
		endpoints:     map[corev1.ResourceName]*endpoint{},
	}
	p.catalog.Store(&catalog{})
	return p
}

// Sync implements [node.Service].
func (p *plugin) Sync(ctx context.Context, state *node.State) node.Report {
	if state.Displaced {
		p.Stop()
		p.delivery = nil
		return node.Report{}
	}
	current := &catalog{machine: state.Machine}
	if state.Machine == nil {
		p.delivery = nil
	} else {
		// Specs come first: the kubelet may restart a container at any time. They
		// are kept up while draining for the same reason.
		p.delivery = prepareDelivery(ctx, p.delivery, state, p.env.CDIRoot)
	}
	var tooMany *node.Problem
	offering := state.Role == node.Serving && state.Machine != nil
	if offering {
		// The agent could not check its first config, and a new MIG layout can outgrow any.
		if err := p.CheckConfig(state.Config, state.Machine); err != nil {
			tooMany = &node.Problem{Reason: "TooManyDevices", Message: err.Error()}
		} else {
			current = newCatalog(p.catalog.Load(), state, p.delivery)
		}
	}
	current.undeliverable = state.Undeliverable
	p.catalog.Store(current)
	unregistered := p.serve(ctx, current, p.wanted(current, state))

	report := node.Report{Devices: current.uses(state.Pods)}
	if !offering {
		if unregistered != nil {
			report.Busy = []string{"the kubelet to hear that no device is offered"}
		}
		return report
	}
	report.Problem = cmp.Or(tooMany, p.delivery.problem(), unregistered)
	if len(current.resources) == 0 {
		report.Note = "there is no device to offer"
	}
	return report
}

// wanted returns the resources that need an endpoint, and whether each is guarded.
func (p *plugin) wanted(current *catalog, state *node.State) map[corev1.ResourceName]bool {
	guarded := map[corev1.ResourceName]bool{}
	// The kubelet goes by a plugin's last options for five minutes after it has
	// left. The guard would then hold back the pods whose limits DRA serves.
	if state.Role == node.Draining {
		guarded[schema.ResourceGPU] = false
		for name := range p.endpoints {
			guarded[name] = false
		}
	}
	// Without an endpoint, the kubelet cannot start or restart a container of a pod
	// that holds the resource. So one that is no longer offered stays, with no devices.
	for _, held := range heldDevices(state.Pods) {
		if held.pod.Allocated {
			guarded[held.resource] = true
		}
	}
	for name := range current.resources {
		guarded[name] = true
	}
	return guarded
}

// serve starts, mends and stops endpoints, and says why one is not serving.
func (p *plugin) serve(ctx context.Context, current *catalog, wanted map[corev1.ResourceName]bool) *node.Problem {
	for name, e := range p.endpoints {
		if _, ok := wanted[name]; !ok || e.broken() {
			e.stop()
			delete(p.endpoints, name)
		}
	}
	var problem *node.Problem
	for _, name := range slices.Sorted(maps.Keys(wanted)) {
		var devices []*pluginapi.Device
		if offered := current.resources[name]; offered != nil {
			devices = offered.listed
		}
		if err := p.serveResource(ctx, name, devices, wanted[name]); err != nil && problem == nil {
			problem = &node.Problem{Reason: "NotRegistered", Message: fmt.Sprintf("%s: %v", name, err)}
		}
	}
	return problem
}

func (p *plugin) serveResource(ctx context.Context, name corev1.ResourceName, devices []*pluginapi.Device, guarded bool) (err error) {
	e := p.endpoints[name]
	if e != nil && e.server.guarded != guarded {
		// The kubelet refuses a socket that it thinks is still connected, so the
		// next pass finds this one broken and replaces it.
		e.stop()
		p.env.Wake()
		return errors.New("registering again, with other options")
	}
	if e == nil {
		s := &server{resource: name, catalog: &p.catalog, guard: p.guard, guarded: guarded, wake: p.env.Wake}
		if e, err = listen(ctx, p.socketDir, s, p.env.Measure); err != nil {
			return err
		}
		p.endpoints[name] = e
	}
	e.server.list.set(devices)
	if p.kubeletSocket == "" {
		return nil
	}
	return e.register(ctx, p.kubeletSocket)
}

// Stop implements [node.Service].
func (p *plugin) Stop() {
	p.catalog.Store(&catalog{})
	for name, e := range p.endpoints {
		e.stop()
		delete(p.endpoints, name)
	}
}
