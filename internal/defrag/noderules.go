package defrag

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/component-helpers/storage/ephemeral"
	volumehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/placement"
)

// nodeRules is what the scheduler's filters check of a pod on one node, apart from its resources.
type nodeRules struct {
	affinity    nodeaffinity.RequiredNodeAffinity
	tolerations []corev1.Toleration
	ports       []corev1.ContainerPort
	volumes     []*corev1.PersistentVolume
	// unbound names a PersistentVolumeClaim whose volume is not known. No node is then allowed.
	unbound string
	// hasPeerRules is set if the pod has required affinity or anti-affinity to pods, or must be spread.
	hasPeerRules bool
}

func (w *world) nodeRulesOf(pod *corev1.Pod) nodeRules {
	rules := nodeRules{
		affinity: nodeaffinity.GetRequiredNodeAffinity(pod), tolerations: pod.Spec.Tolerations,
		ports: hostPortsOf(pod), hasPeerRules: hasPeerRules(pod),
	}
	for _, claim := range volumeClaimsOf(pod) {
		if volume := w.Objects.Volume(pod.Namespace, claim); volume != nil {
			rules.volumes = append(rules.volumes, volume)
		} else {
			rules.unbound = claim
		}
	}
	return rules
}

// isPlain reports whether only the pod's node selectors and tolerations limit its nodes.
func (r *nodeRules) isPlain() bool {
	return len(r.ports) == 0 && len(r.volumes) == 0 && !r.hasPeerRules
}

func (r *nodeRules) selects(node *corev1.Node) bool {
	selected, _ := r.affinity.Match(node) // False on an error.
	return selected
}

func (r *nodeRules) allows(node *corev1.Node) bool {
	isOutOfReach := func(volume *corev1.PersistentVolume) bool {
		return volumehelpers.CheckNodeAffinity(volume, node.Labels) != nil || !isInZoneOf(volume, node)
	}
	return r.unbound == "" && r.selects(node) && !slices.ContainsFunc(r.volumes, isOutOfReach) &&
		(len(node.Spec.Taints) == 0 || placement.UntoleratedTaint(node, r.tolerations) == nil)
}

// zoneLabels has each label that a volume can name its zones or regions in, beside its older form.
var zoneLabels = [][2]string{
	{corev1.LabelTopologyZone, corev1.LabelFailureDomainBetaZone},
	{corev1.LabelTopologyRegion, corev1.LabelFailureDomainBetaRegion},
}

func isInZoneOf(volume *corev1.PersistentVolume, node *corev1.Node) bool {
	isZoned, isOutside := false, false
	for _, keys := range zoneLabels {
		for _, key := range keys {
			zone, inZones := cmp.Or(node.Labels[key], node.Labels[keys[0]]), volume.Labels[key]
			isZoned = isZoned || zone != ""
			isOutside = isOutside || inZones != "" && !slices.Contains(strings.Split(inZones, "__"), zone)
		}
	}
	return !isZoned || !isOutside
}

func volumeClaimsOf(pod *corev1.Pod) []string {
	var names []string
	for i := range pod.Spec.Volumes {
		switch v := &pod.Spec.Volumes[i]; {
		case v.PersistentVolumeClaim != nil:
			names = append(names, v.PersistentVolumeClaim.ClaimName)
		case v.Ephemeral != nil:
			names = append(names, ephemeral.VolumeClaimName(pod, v))
		}
	}
	return names
}

func attachesToMany(volume *corev1.PersistentVolume) bool {
	modes := volume.Spec.AccessModes
	return slices.Contains(modes, corev1.ReadWriteMany) || slices.Contains(modes, corev1.ReadOnlyMany)
}

// hostPortsOf lists the ports that a pod holds on its node for as long as it runs.
func hostPortsOf(pod *corev1.Pod) []corev1.ContainerPort {
	var ports []corev1.ContainerPort
	add := func(c *corev1.Container) {
		for _, port := range c.Ports {
			if port.HostPort > 0 {
				ports = append(ports, port)
			}
		}
	}
	for i := range pod.Spec.InitContainers {
		if c := &pod.Spec.InitContainers[i]; ptr.Deref(c.RestartPolicy, "") == corev1.ContainerRestartPolicyAlways {
			add(c)
		}
	}
	for i := range pod.Spec.Containers {
		add(&pod.Spec.Containers[i])
	}
	return ports
}

// conflictsWith reports whether one of a node's pods has a host port that this pod needs.
func (r *nodeRules) conflictsWith(pods []*corev1.Pod) bool {
	isAnyIP := func(port corev1.ContainerPort) bool { return port.HostIP == "" || port.HostIP == "0.0.0.0" }
	isNeeded := func(taken corev1.ContainerPort) bool {
		return slices.ContainsFunc(r.ports, func(port corev1.ContainerPort) bool {
			return port.HostPort == taken.HostPort && (isAnyIP(port) || isAnyIP(taken) || port.HostIP == taken.HostIP) &&
				cmp.Or(port.Protocol, corev1.ProtocolTCP) == cmp.Or(taken.Protocol, corev1.ProtocolTCP)
		})
	}
	return len(r.ports) > 0 &&
		slices.ContainsFunc(pods, func(pod *corev1.Pod) bool { return slices.ContainsFunc(hostPortsOf(pod), isNeeded) })
}
