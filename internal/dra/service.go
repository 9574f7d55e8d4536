// Package dra is the DRA driver: the [node.Service] that publishes a node's
// GPUs as ResourceSlices and prepares the claims that are allocated them.
//
// Package catalog decides what the devices are, and package prepare what is
// done to the node. This one connects them to the kubelet and the API server.
package dra

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/dra/memorycap"
	"github.com/gpupack/gpupack/internal/dra/prepare"
	"github.com/gpupack/gpupack/internal/dra/watchdog"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// migManagerLabels mark a node whose MIG layout NVIDIA's MIG manager keeps.
var migManagerLabels = []string{"nvidia.com/mig.config", "nvidia.com/mig.config.state"}

type service struct {
	env    node.Environment
	opts   options
	client kubernetes.Interface

	pendingPods *pendingPods
	watchdog    *watchdog.Watchdog
	prober      memorycap.Prober
	// caps is nil if the NVIDIA driver is not to cap shares.
	caps *memorycap.Caps
	// hardware is that of the last Sync, for the watchdog's goroutine.
	hardware atomic.Pointer[nvml.Client]
	// session is nil while the kubelet is not being served.
	session *session
	// migManaged is whether the last Sync found NVIDIA's MIG manager.
	migManaged bool
}

func (o *options) newService(env node.Environment) (node.Service, error) {
	if env.RESTConfig == nil {
		return nil, errors.New("the DRA driver needs a cluster: run it in a pod, or give --kubeconfig and --node-name")
	}
	restConfig := rest.CopyConfig(env.RESTConfig)
	restConfig.ContentType = runtime.ContentTypeProtobuf
	// Each Prepare reads its claim, and the kubelet sets the pace of those. A
	// limit here would only hold pods back.
	restConfig.QPS, restConfig.RateLimiter = -1, nil
	client, err := kubernetes.NewForConfig(restConfig)
	if err != nil {
		return nil, err
	}
	pending := newPendingPods(client, env.NodeName, env.Wake)
	s := &service{env: env, opts: *o, client: client, pendingPods: pending}
	s.prober = memorycap.Prober{Clock: env.Clock, Install: installSelf}
	s.watchdog = watchdog.New(watchdog.Options{
		Policy: o.enforcement, Host: watchdog.NewHost(env.Holders.Proc()), TerminateMPSClient: s.terminateMPSClient,
		Events: env.Events, Node: env.Node, Metrics: env.Metrics, Clock: env.Clock, Changed: env.Wake,
	})
	return s, nil
}

func (s *service) terminateMPSClient(ctx context.Context, uuid string, pid int) error {
	hardware := s.hardware.Load()
	if hardware == nil {
		return nvml.ErrNoDriver
	}
	return mps.NewRequests(s.env.StateDir, v1alpha1.ModeDRA).TerminateClient(ctx, hardware, uuid, pid)
}

func (s *service) stateDir() string { return filepath.Join(s.env.StateDir, "dra") }

func (s *service) hasServed() bool {
	_, err := os.Stat(s.stateDir())
	return err == nil
}

// Sync implements [node.Service].
func (s *service) Sync(ctx context.Context, state *node.State) node.Report {
	// A pod cannot end unless someone answers its Unprepare, even if its Prepare
	// failed. So the sockets stay open on a node that the driver has once served.
	if state.NameConflict || state.Role == node.Standby && !s.hasServed() {
		s.Stop()
		return node.Report{}
	}
	if err := s.ensureSession(ctx, state); err != nil {
		busy := []string{"the DRA driver's checkpoints, which cannot be read"}
		return node.Report{Problem: cannotServe(err), Busy: busy}
	}
	state, missing := markMissingDeviceNodes(state)
	s.hardware.Store(state.Hardware)
	s.refreshCaps(ctx, state)
	s.session.ledger.Observe(ctx, s.conditions(state))
	snapshot := s.session.ledger.Snapshot()
	s.watch(state, snapshot.Claims)
	report := node.Report{Busy: snapshot.Busy, Devices: uses(snapshot, state.Pods), NeedsMPS: s.opts.mps}
	report.Enforcement = s.enforcementLevels(state.Machine)
	snapshot.Inventory.Enforcement = report.Enforcement
	if s.opts.memoryShares && s.opts.shareMode.DividesEqually() {
		report.EqualShares = int(s.opts.shareMode)
	}
	for uuid, problem := range missing {
		report.Devices[uuid] = node.Use{Holders: report.Devices[uuid].Holders, Withheld: problem}
	}
	if err := s.session.serve(ctx, state, snapshot); err != nil {
		report.Problem = cannotServe(err)
		return report
	}

	if state.Role == node.Draining {
		report.Busy = append(report.Busy, s.pendingPods.names(ctx, state.APIPods)...)
	}
	status := s.session.publisher.status()
	switch {
	case state.Role != node.Serving:
		if status.withdrawing {
			report.Busy = append(report.Busy, "the withdrawal of the ResourceSlices")
		}
	case snapshot.SpecsErr != nil:
		report.Problem = &node.Problem{Reason: v1alpha1.ReasonCDISpecFailed, Message: snapshot.SpecsErr.Error()}
	case allDeviceNodesMissing(state, missing) != nil:
		report.Problem = allDeviceNodesMissing(state, missing)
	case !s.session.registered.Load():
		report.Problem = &node.Problem{
			Reason: v1alpha1.ReasonNotRegistered, Message: "the kubelet has not registered the DRA driver",
		}
	default:
		report.Problem, report.Note = status.problem, s.note(status)
		if status.problem == nil && (!snapshot.Inventory.OnDemand || !status.features.Counters) {
			noteEmptyMIGGPUs(report.Devices, snapshot.Machine)
		}
	}
	return report
}

func (s *service) ensureSession(ctx context.Context, state *node.State) (err error) {
	if s.session != nil {
		reason := s.session.restartReason(state)
		if reason == nil {
			return nil
		}
		klog.FromContext(ctx).Info("Restarting the DRA service", "reason", reason)
		s.Stop()
	}
	s.session, err = s.open(ctx, state)
	return err
}

func cannotServe(err error) *node.Problem {
	return &node.Problem{Reason: v1alpha1.ReasonCannotServe, Message: "cannot serve the kubelet: " + err.Error()}
}

func (s *service) conditions(state *node.State) prepare.Conditions {
	conditions := prepare.Conditions{
		Faults: state.Faults, Caps: s.caps, MPSHost: state.MPSHost, Standby: state.Role == node.Standby,
	}
	if state.Hardware != nil {
		conditions.Hardware = state.Hardware
	}
	if state.Machine != nil {
		conditions.Inventory.Machine = state.Machine
		for _, g := range state.Machine.GPUs {
			if state.Config.Hides(g) {
				conditions.Inventory.Hidden |= allocator.SetOf(g.Index)
			}
		}
	}
	if s.opts.dynamicMIG && state.Node != nil {
		managed := hasMIGManager(state.Node)
		if managed && !s.migManaged {
			s.env.Events.Event(s.env.Node, corev1.EventTypeWarning, "DynamicMIGRefused", migManagerNote)
		}
		s.migManaged = managed
	}
	conditions.Inventory.OnDemand = s.opts.dynamicMIG && !s.migManaged
	conditions.Inventory.Mode = s.opts.shareMode
	return conditions
}

func hasMIGManager(n *corev1.Node) bool {
	for _, label := range migManagerLabels {
		if _, ok := n.Labels[label]; ok {
			return true
		}
	}
	return false
}

const migManagerNote = "dynamic MIG is refused, " +
	"as the label nvidia.com/mig.config gives the node to NVIDIA's MIG manager"

// note says which of the configured features are not published, and why.
func (s *service) note(status publishStatus) string {
	var notes []string
	if s.opts.memoryShares && !status.features.Shares {
		notes = append(notes, "devices are exclusive, as the cluster lacks DRAConsumableCapacity")
	}
	if s.migManaged {
		notes = append(notes, migManagerNote)
	} else if s.opts.dynamicMIG && !status.features.Counters {
		notes = append(notes,
			"MIG devices are fixed, as the cluster lacks DRAPartitionableDevices or is older than 1.35")
	}
	if !status.features.Taints {
		notes = append(notes, "unhealthy GPUs are left out, as the cluster lacks DRADeviceTaints")
	}
	if refusal := s.caps.Refusal(); refusal != "" {
		notes = append(notes, "the NVIDIA driver does not cap shares: "+refusal)
	}
	if note := s.watchdog.Note(); note != "" {
		notes = append(notes, note)
	}
	return strings.Join(notes, "; ")
}

// Stop implements [node.Service]. The slices stay, so that a restart does not
// disturb scheduling. The kubelet removes them if no driver comes back.
func (s *service) Stop() {
	if s.session != nil {
		s.session.close()
		s.session = nil
	}
}

// CheckConfig implements [node.Service]. The DRA driver can serve under any config.
func (*service) CheckConfig(*config.Config, *gpu.Machine) error { return nil }
