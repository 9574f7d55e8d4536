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

// conflictGracePeriod is how long NVIDIA's agent counts as present after it was last seen. Its sockets
// vanish briefly whenever it restarts its servers, as it does for a new config or a new kubelet.
const conflictGracePeriod = 10 * time.Second

// nvidiaAgent says how to recognize NVIDIA's device plugin or DRA driver on a node.
type nvidiaAgent struct {
	name string
	// dir is where it listens, under the kubelet's root, and sockets is a pattern for the files there.
	dir, sockets string
	// Its pod has one of these containers, and mounts the kubelet's directory
	// registry. Requiring the hostPath keeps a tenant's pod from passing for it.
	containers []string
	registry   string
	// mode is that of our agent which registers with the kubelet under the same names.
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

// find describes the agent's socket or pod, or returns "" if it has neither. A pod
// alone counts, because after a reboot or in a rollout it may take minutes to listen.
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
	isAgent := func(c corev1.Container) bool { return slices.Contains(n.containers, c.Name) }
	isRegistry := func(v corev1.Volume) bool {
		return v.HostPath != nil && filepath.Base(v.HostPath.Path) == n.registry
	}
	return pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed &&
		slices.ContainsFunc(pod.Spec.Containers, isAgent) && slices.ContainsFunc(pod.Spec.Volumes, isRegistry)
}

// conflictDetector tells whether one of NVIDIA's agents serves the node.
type conflictDetector struct {
	kubeletRoot string
	mode        v1alpha1.Mode
	last        *Problem
	lastSeen    time.Time
	// nameConflictSeen is when NVIDIA's agent of our own mode was last seen.
	nameConflictSeen time.Time
}

// hasNameConflict reports whether NVIDIA's agent of our own mode is present, as of the last check.
func (d *conflictDetector) hasNameConflict(now time.Time) bool {
	return now.Sub(d.nameConflictSeen) <= conflictGracePeriod
}

// check looks for NVIDIA's agents, and returns a problem while either is present.
func (d *conflictDetector) check(ctx context.Context, pods []corev1.Pod, now time.Time) *Problem {
	for _, n := range nvidiaAgents {
		if evidence := n.find(ctx, d.kubeletRoot, pods); evidence != "" {
			d.lastSeen = now
			d.last = problemf(v1alpha1.ReasonNVIDIAAgentServing,
				"standing back while NVIDIA's %s serves this node, %s", n.name, evidence)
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
	entries, _ := os.ReadDir(dir) // A missing directory has no sockets.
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
