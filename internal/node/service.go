// Package node is the controller that the device plugin and the DRA driver share. An agent watches
// the hardware, the config, the API server and the kubelet, decides whether it owns the node, and
// publishes what it sees. A [Service] speaks the kubelet's device plugin or DRA protocol for it.
package node

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/internal/node/containerruntime"
	"github.com/gpupack/gpupack/internal/node/health"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// Service hands out the node's GPUs through one of the kubelet's protocols.
type Service interface {
	// Sync brings what the kubelet is offered in line with state. It is called
	// from one goroutine, on every change and every few seconds besides, so it
	// must be cheap when nothing changed and must not wait for the API server.
	// When it returns, the service has stopped using the Hardware of earlier
	// states. The context lasts as long as the agent.
	Sync(ctx context.Context, state *State) Report
	// CheckConfig says why the service could not serve the machine under a
	// config. The agent then keeps the config that it has.
	CheckConfig(cfg *config.Config, machine *gpu.Machine) error
	// Stop closes the service's sockets. Running pods keep their GPUs.
	Stop()
}

// Suspender is a Service of which two processes can be registered at once, so
// that the kubelet always has one during a rolling update.
type Suspender interface {
	// Suspend has the service answer the kubelet from its last State, and do
	// nothing else until the next Sync. Another process may serve meanwhile.
	Suspend()
}

// Role is what an agent may do on its node.
type Role int

// The roles.
const (
	// Standby agents offer nothing and leave the hardware alone.
	Standby Role = iota
	// Serving agents offer GPUs.
	Serving
	// Draining agents offer nothing, but let what they offered before run and
	// end cleanly.
	Draining
)

// State is a read-only snapshot of the node.
type State struct {
	Role Role
	// NameConflict is set, on standby, while NVIDIA's counterpart of this agent serves the node. Both
	// register with the kubelet under the same names, so the service must then close its sockets.
	NameConflict bool
	// Preflight is set while an earlier process of the agent still serves the kubelet. A service that
	// has a problem must then report it without registering, so that the earlier one keeps serving.
	Preflight bool
	// Config is the same pointer until the config changes. It is nil only on
	// standby.
	Config *config.Config
	// MPSHost is where the config puts the MPS daemons. It is zero on standby.
	MPSHost mps.Host
	// Node has the Node's metadata. It is nil until the API server has answered.
	Node *corev1.Node

	// Hardware is nil while NVML must be left alone or does not work.
	Hardware *nvml.Client
	// Machine is the hardware as last seen, and the same pointer until that
	// changes. It is nil on standby and until the driver has answered.
	Machine *gpu.Machine
	// Faults says which devices must not be handed out. While Hardware is nil,
	// every GPU has one.
	Faults health.Faults
	// Undeliverable is why the container runtime would start a container without
	// its GPUs, even if they were allocated earlier.
	Undeliverable *Problem
	// Runtime is nil while Hardware is, and on simulated GPUs.
	Runtime *containerruntime.Runtime

	// Pods lists the pods that hold GPUs, through either protocol.
	Pods []holders.Pod
	// APIPods lists the pods that are bound to the node, with only some of their fields.
	APIPods []corev1.Pod
	// UsedOutside has the UUIDs of the GPUs that a process outside Kubernetes is using.
	UsedOutside sets.Set[string]
}

// UsedOutsideByIndex returns the GPUs of UsedOutside as the allocator names them.
func (s *State) UsedOutsideByIndex() allocator.Set {
	var gpus allocator.Set
	if s.Machine != nil {
		for i := range s.Machine.GPUs {
			if s.UsedOutside.Has(s.Machine.GPUs[i].UUID) {
				gpus |= allocator.SetOf(i)
			}
		}
	}
	return gpus
}

// Report is a service's answer to a State.
type Report struct {
	// Problem is why a service that should be serving is not, or not fully.
	Problem *Problem
	// Note is added to the message of the Ready condition of a service that
	// has no problem.
	Note string
	// Devices says what the service does with each GPU and MIG device, by UUID.
	Devices map[string]Use
	// Enforcement has what holds each GPU's shares to their size, by UUID.
	Enforcement map[string]v1alpha1.Enforcement
	// EqualShares is how many shares each GPU is divided into, or 0.
	EqualShares int
	// NeedsMPS is set if the service may need MPS daemons, whatever the config says.
	NeedsMPS bool
	// Busy names what the service has handed out and not yet got back. A
	// draining agent keeps the node until it is empty.
	Busy []string
}

// Use is what a service does with one device.
type Use struct {
	// Resource and Replicas are set for a device that the device plugin offers.
	Resource corev1.ResourceName
	Replicas int
	Holders  []v1alpha1.Holder
	// Withheld is why the service keeps back a device that has no fault.
	Withheld *Problem
}

// Problem is why something is not served, in the form of a condition.
type Problem struct {
	// Reason is one of the API's Reason constants or, in Use.Withheld, one of its Fault constants.
	Reason  string
	Message string
}

func problemf(reason, format string, args ...any) *Problem {
	return &Problem{Reason: reason, Message: fmt.Sprintf(format, args...)}
}
