package why

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

func (s *survey) tainted(nodes []*candidate, haveRoom bool) Cause {
	c := causef(Taint, "Every node that it could use is tainted or cordoned.")
	if haveRoom {
		c.Message = fmt.Sprintf("There is room on %s, but a taint or a cordon keeps it off.", namesOf(nodes))
	}
	for len(nodes) > 0 {
		taint := nodes[0].taint
		alike := where(nodes, func(n *candidate) bool { return describeTaint(n.taint) == describeTaint(taint) })
		nodes = where(nodes, func(n *candidate) bool { return describeTaint(n.taint) != describeTaint(taint) })
		c.detailf("%s: %s", namesOf(alike), describeTaint(taint))
		switch {
		case taint.Key == corev1.TaintNodeUnschedulable:
			c.fix("Uncordon the node when it is ready for work", s.Kubectl.Command("uncordon", alike[0].Name))
		case strings.HasPrefix(taint.Key, "node.kubernetes.io/"):
			c.fix("See what is wrong with the node", s.Kubectl.Command("describe", "node", alike[0].Name))
		default:
			// Tolerations can be added to a pod that exists. A merge would replace them.
			toleration := fmt.Sprintf(`{"key":%q,"value":%q,"effect":%q}`, taint.Key, taint.Value, taint.Effect)
			patch := `[{"op":"add","path":"/spec/tolerations/-","value":` + toleration + `}]`
			if len(s.pod.Spec.Tolerations) == 0 {
				patch = `[{"op":"add","path":"/spec/tolerations","value":[` + toleration + `]}]`
			}
			c.fix("If the pod is meant to run there, tolerate the taint",
				s.command("patch", "pod", s.pod.Name, "--type", "json", "-p", patch))
		}
	}
	return c
}

func describeTaint(taint *corev1.Taint) string {
	switch taint.Key {
	case corev1.TaintNodeUnschedulable:
		return "cordoned"
	case corev1.TaintNodeNotReady, corev1.TaintNodeUnreachable:
		return "not Ready"
	}
	return "tainted " + taint.ToString()
}
