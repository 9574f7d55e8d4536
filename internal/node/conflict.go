package node

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
)

// conflictGracePeriod covers the moment in which NVIDIA's agent restarts its servers, as
// it does for a new config or a new kubelet.
const conflictGracePeriod = 10 * time.Second

// nvidiaAgent is one of NVIDIA's agents.
type nvidiaAgent struct {
	name string
	// dir, under the kubelet's root, and sockets say where it listens.
	dir, sockets string
	// Its pod has a container of one of these names, and mounts the kubelet's
	// folder for registering, which keeps a tenant's pod from passing for it.
	containers []string
	registry   string
	// mode is that of our agent which the kubelet cannot tell it from.
	mode v1alpha1.Mode
}

var nvidiaAgents = []nvidiaAgent{
	{
		name: "device plugin",
		// GKE's own plugin has the socket nvidiaGPU-*.sock, and the last container name.
		dir: "device-plugins", sockets: "nvidia*.sock",
		containers: []string{"nvidia-device-plugin", "nvidia-device-plugin-ctr", "nvidia-gpu-device-plugin"},
		registry:   "device-plugins",
		mode:       v1alpha1.ModeDevicePlugin,
	},
	{
		name: "DRA driver",
		dir:  filepath.Join("plugins", schema.DriverName), sockets: "dra*.sock",
		containers: []string{"gpus"},
		registry:   "plugins_registry",
		mode:       v1alpha1.ModeDRA,
	},
}

// find returns a sign of the agent. Its pod counts too, because after a reboot
// or in a rollout that may take minutes to listen.
func (n *nvidiaAgent) find(ctx context.Context, kubeletRoot string, pods []corev1.Pod) string {
	if socket := liveSocket(ctx, filepath.Join(kubeletRoot, n.dir), n.sockets); socket != "" {
		return "on " + socket
	}
	var names []string
	for i := range pods {
		if n.runsIn(&pods[i]) {
			names = append(names, "from pod "+pods[i].Namespace+"/"+pods[i].Name)
		}
	}
	return summarize(names)
}

func (n *nvidiaAgent) runsIn(pod *corev1.Pod) bool {
	return pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed &&
		slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool { return slices.Contains(n.containers, c.Name) }) &&
		slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.HostPath != nil && filepath.Base(v.HostPath.Path) == n.registry })
}

// conflictDetector tells whether one of NVIDIA's agents serves the node.
type conflictDetector struct {
	kubeletRoot string
	mode        v1alpha1.Mode
	last        *Problem
	lastSeen    time.Time
	// nameConflictSeen is when one with our name last was among them.
	nameConflictSeen time.Time
}

// hasNameConflict reports whether the one that has our agent's names is there.
func (d *conflictDetector) hasNameConflict(now time.Time) bool {
	return now.Sub(d.nameConflictSeen) <= conflictGracePeriod
}

func (d *conflictDetector) check(ctx context.Context, pods []corev1.Pod, now time.Time) *Problem {
	for _, n := range nvidiaAgents {
		if evidence := n.find(ctx, d.kubeletRoot, pods); evidence != "" {
			d.lastSeen = now
			d.last = &Problem{Reason: v1alpha1.ReasonNVIDIAAgentServing, Message: "standing back while NVIDIA's " + n.name + " serves this node, " + evidence}
			if n.mode == d.mode {
				d.nameConflictSeen = now
			}
		}
	}
	if now.Sub(d.lastSeen) > conflictGracePeriod {
		d.last = nil
	}
	return d.last
}

// liveSocket returns a socket that is listened on. A killed agent leaves its
// files behind, so those alone say nothing.
func liveSocket(ctx context.Context, dir, pattern string) string {
	entries, _ := os.ReadDir(dir) // No folder, no socket.
	dialer := net.Dialer{Timeout: time.Second}
	for _, entry := range entries {
		if matched, _ := filepath.Match(pattern, entry.Name()); !matched {
			continue
		}
		if conn, err := dialer.DialContext(ctx, "unix", filepath.Join(dir, entry.Name())); err == nil {
			_ = conn.Close()
			return entry.Name()
		}
	}
	return ""
}
