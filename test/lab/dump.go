package lab

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
)

const dumpedLines = 25

// Describe says in one line what a pod is doing or waiting for.
func Describe(pod *corev1.Pod) string {
	parts := []string{fmt.Sprintf("%s on %s", pod.Status.Phase, cmp.Or(pod.Spec.NodeName, "no node"))}
	if pod.DeletionTimestamp != nil {
		parts = append(parts, "terminating")
	}
	if pod.Status.Message != "" {
		parts = append(parts, pod.Status.Message)
	}
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Message != "" {
			parts = append(parts, c.Message)
		}
	}
	for _, s := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if waiting := s.State.Waiting; waiting != nil {
			parts = append(parts, strings.TrimSpace(fmt.Sprintf("%s: %s %s", s.Name, waiting.Reason, waiting.Message)))
		}
		if s.RestartCount > 0 {
			parts = append(parts, fmt.Sprintf("%s: %d restarts", s.Name, s.RestartCount))
		}
	}
	return strings.Join(parts, "; ")
}

func lastSeen(event *corev1.Event) time.Time {
	switch {
	case event.Series != nil:
		return event.Series.LastObservedTime.Time
	case !event.LastTimestamp.IsZero():
		return event.LastTimestamp.Time
	default:
		return event.EventTime.Time
	}
}

// dump describes what a failed test left. The test's own pods come last, where a
// log that is cut to its end still shows them.
func (e *Env) dump(ctx context.Context) string {
	ctx, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	var out strings.Builder
	for _, n := range e.Leased() {
		n.dumpLogs(&out)
	}
	for _, args := range [][]string{
		{"get", "gpunodes", "--output=wide"},
		{"get", "resourceclaims", "--namespace=" + e.Namespace},
		{"events", "--namespace=" + e.Namespace},
	} {
		text, err := e.Kubectl(ctx, args...)
		if err != nil {
			text = err.Error() + "\n"
		}
		out.WriteString(tail(text))
	}
	for _, namespace := range []string{SystemNamespace, e.Namespace} {
		var pods corev1.PodList
		if err := e.Client.List(ctx, &pods, client.InNamespace(namespace)); err != nil {
			fmt.Fprintln(&out, err)
		}
		for i := range pods.Items {
			fmt.Fprintf(&out, "pod %s/%s: %s\n", namespace, pods.Items[i].Name, Describe(&pods.Items[i]))
		}
	}
	fmt.Fprintf(&out, "All logs are in %s", e.path("logs"))
	return out.String()
}

func (n *Node) dumpLogs(out *strings.Builder) {
	// Only a malformed pattern fails.
	files, _ := filepath.Glob(filepath.Join(n.LogDir(), "pods", SystemNamespace+"_*", "*", "*.log"))
	for _, file := range files {
		if text, err := os.ReadFile(file); err == nil {
			fmt.Fprintf(out, "==> %s <==\n%s", file, tail(string(text)))
		}
	}
}

func tail(text string) string {
	lines := slices.Collect(strings.Lines(text))
	return strings.Join(lines[max(0, len(lines)-dumpedLines):], "")
}
