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

// rivalGrace covers the moment in which NVIDIA's agent restarts its servers, as
// it does for a new config or a new kubelet.
const rivalGrace = 10 * time.Second

// rival is one of NVIDIA's agents.
type rival struct {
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

var rivals = []rival{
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
func (r *rival) find(ctx context.Context, kubeletRoot string, pods []corev1.Pod) string {
	if socket := liveSocket(ctx, filepath.Join(kubeletRoot, r.dir), r.sockets); socket != "" {
		return "on " + socket
	}
	var names []string
	for i := range pods {
		if r.runsIn(&pods[i]) {
			names = append(names, "from pod "+pods[i].Namespace+"/"+pods[i].Name)
		}
	}
	return summarize(names)
}

func (r *rival) runsIn(pod *corev1.Pod) bool {
	return pod.Status.Phase != corev1.PodSucceeded && pod.Status.Phase != corev1.PodFailed &&
		slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool { return slices.Contains(r.containers, c.Name) }) &&
		slices.ContainsFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.HostPath != nil && filepath.Base(v.HostPath.Path) == r.registry })
}

// rivalWatch tells whether one of NVIDIA's agents serves the node.
type rivalWatch struct {
	kubeletRoot string
	mode        v1alpha1.Mode
	last        *Problem
	lastSeen    time.Time
	// namesakeSeen is when one with our name last was among them.
	namesakeSeen time.Time
}

// displaces reports whether the one that has our agent's names is there.
func (w *rivalWatch) displaces(now time.Time) bool { return now.Sub(w.namesakeSeen) <= rivalGrace }

func (w *rivalWatch) check(ctx context.Context, pods []corev1.Pod, now time.Time) *Problem {
	for _, r := range rivals {
		if sign := r.find(ctx, w.kubeletRoot, pods); sign != "" {
			w.lastSeen = now
			w.last = &Problem{Reason: v1alpha1.ReasonNVIDIAAgentServing, Message: "standing back while NVIDIA's " + r.name + " serves this node, " + sign}
			if r.mode == w.mode {
				w.namesakeSeen = now
			}
		}
	}
	if now.Sub(w.lastSeen) > rivalGrace {
		w.last = nil
	}
	return w.last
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
