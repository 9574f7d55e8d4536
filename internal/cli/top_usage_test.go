package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/top"
	"github.com/gpupack/gpupack/internal/usage"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// agent adds the running pod that a GPUNode names, which answers on a port that is not the default.
func (s *server) agent(gpuNode *v1alpha1.GPUNode, answer http.HandlerFunc) *corev1.Pod {
	pod := s.running("agent-"+gpuNode.Name, gpuNode.Name)
	pod.Spec.Containers[0].Ports = []corev1.ContainerPort{{Name: "other", ContainerPort: 1}, {Name: "metrics", ContainerPort: 7}}
	pod.Status.ContainerStatuses = []corev1.ContainerStatus{
		{ContainerID: "agent", State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{}}},
	}
	gpuNode.Status.Agent = &v1alpha1.Agent{Namespace: pod.Namespace, Pod: pod.Name, ContainerID: "agent"}
	s.proxied[pod.Namespace+"/"+pod.Name+":7"] = answer
	return pod
}

// reporting answers with the use of a GPUNode's first GPUs.
func reporting(gpuNode *v1alpha1.GPUNode, report usage.Report) http.HandlerFunc {
	for i := range report.GPUs {
		report.GPUs[i].UUID = gpuNode.Status.GPUs[i].UUID
	}
	return func(w http.ResponseWriter, _ *http.Request) { _ = json.NewEncoder(w).Encode(report) }
}

func failing(status int, text string) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { http.Error(w, text, status) }
}

func gibibytes(n int64) *int64 { return new(n << 30) }

// usedBy is the use of a GPU that has one pod.
func usedBy(pod *corev1.Pod, utilization float64, gi int64) usage.GPU {
	return usage.GPU{Utilization: &utilization, MemoryUsedBytes: gibibytes(gi), Pods: []usage.Pod{
		{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, Utilization: &utilization, MemoryUsedBytes: gibibytes(gi)},
	}}
}

func TestTopShowsUseBesideAllocation(t *testing.T) {
	s := newServer(t)
	_, a := s.pluginNode("a", objects.Pairs)
	trainer := s.holding("trainer", a, 0, 1)
	hot := usedBy(trainer, 1, 60)
	hot.PowerWatts, hot.TemperatureCelsius, hot.ThrottledBy = new(398.6), new(84.0), []string{"heat"}
	outside := usage.GPU{Utilization: new(0.0), MemoryUsedBytes: gibibytes(5), OutsideMemoryBytes: gibibytes(5)}
	a.Status.GPUs[2].UsedOutsideKubernetes = true
	s.agent(a, reporting(a, usage.Report{GPUs: []usage.GPU{hot, usedBy(trainer, 0.5, 10), outside, {}}}))

	b := s.draNode("b", twoH100s)
	chat := s.claiming("chat", "b", "gpu-0", "30Gi")
	s.claiming("unseen", "b", "gpu-0", "10Gi")
	s.agent(b, reporting(b, usage.Report{GPUs: []usage.GPU{usedBy(chat, 0, 7)}}))

	s.want("top --usage",
		"a ##o. 2 50% 50% of 3 75Gi/240Gi",
		"a 0 100% 100% 60Gi/80Gi 399W 84C heat 1 100% 50% 10Gi/80Gi unknown unknown",
		"3 0% unknown unknown unknown unknown",
		"GPU 0-1 team/trainer 75% 70Gi", "GPU 0: 30Gi team/chat 0% 7Gi", "GPU 0: 10Gi team/unseen unknown unknown",
		"a, GPU 2: 5Gi", "!Use is unknown")
	s.want("top --usage -n other", "75Gi/240Gi", "!trainer")
	s.want("top", "!BUSY", "!Use is unknown")
	s.want("top -o json", `!"usage"`, `!"sample"`)

	// Only the nodes that are shown are asked.
	clear(s.proxied)
	s.proxied["team/agent-b:7"] = reporting(b, usage.Report{GPUs: []usage.GPU{usedBy(chat, 0.25, 7)}})
	gpus := decode[top.Report](s, "top b --usage").Nodes[0].GPUs
	if use := gpus[0].Usage; use == nil || *use.Pods[0].Utilization != 0.25 || use.PowerWatts != nil || gpus[1].Usage != nil {
		t.Errorf("the GPUs' use is %+v and %+v", use, gpus[1].Usage)
	}
}

func TestTopSaysWhyUseIsUnknown(t *testing.T) {
	elsewhere := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		t.Error("the program followed a pod's redirect")
	}))
	defer elsewhere.Close()
	for name, test := range map[string]struct {
		answer http.HandlerFunc
		change func(*server, *v1alpha1.GPUNode, *corev1.Pod)
		want   string
	}{
		"no right":     {answer: failing(http.StatusForbidden, "no"), want: "you may not get pods/proxy in the namespace team"},
		"sampling off": {answer: failing(http.StatusNotFound, "sampling is\x1b off"), want: `answered "sampling is\x1b off"`},
		"no answer":    {answer: func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }, want: "did not answer"},
		"not a report": {answer: failing(http.StatusOK, "<html>"), want: "cannot read the agent's answer"},
		"no end": {want: "cannot read the agent's answer", answer: func(w http.ResponseWriter, _ *http.Request) {
			for text := `{"processesHidden": "`; ; text = strings.Repeat("x", 1<<16) {
				if _, err := io.WriteString(w, text); err != nil {
					return
				}
			}
		}},
		"a redirect": {answer: http.RedirectHandler(elsewhere.URL, http.StatusFound).ServeHTTP, want: "with a redirect"},
		"no agent": {
			change: func(_ *server, n *v1alpha1.GPUNode, _ *corev1.Pod) { n.Status.Agent = nil },
			want:   "no GPUNode names an agent",
		},
		"a stopped agent": {
			change: func(_ *server, _ *v1alpha1.GPUNode, pod *corev1.Pod) { pod.Status.Phase = corev1.PodFailed },
			want:   "the agent is not running",
		},
		"no port": {
			change: func(_ *server, _ *v1alpha1.GPUNode, pod *corev1.Pod) { pod.Spec.Containers[0].Ports = nil },
			want:   "no port named metrics",
		},
		"another node's pod": {want: "of another node", change: func(s *server, _ *v1alpha1.GPUNode, pod *corev1.Pod) {
			s.refused["pods"], pod.Spec.NodeName = http.StatusForbidden, "b"
		}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newServer(t)
			_, a := s.pluginNode("a", twoH100s)
			s.holding("trainer", a, 0)
			if pod := s.agent(a, test.answer); test.change != nil {
				test.change(s, a, pod)
			}
			s.want("top --usage -o wide", "50% unknown unknown", "team/trainer unknown unknown", "Use is unknown a:", test.want)
		})
	}
}

func TestTopUsageWithoutProcessesOrTheRightToListPods(t *testing.T) {
	s := newServer(t)
	_, a := s.pluginNode("a", twoH100s)
	s.holding("trainer", a, 0)
	s.agent(a, reporting(a, usage.Report{ProcessesHidden: "no hostPID", GPUs: []usage.GPU{{Utilization: new(0.9)}}}))
	s.refused["pods"] = http.StatusForbidden
	s.want("top --usage", "90% of 1", "team/trainer unknown unknown", "cannot see processes: no hostPID")
}

func TestTopUsageOfALargeCluster(t *testing.T) {
	s := newServer(t)
	for i := range 100 {
		_, n := s.pluginNode(fmt.Sprintf("node-%02d", i), twoH100s)
		if i < 10 {
			s.agent(n, failing(http.StatusServiceUnavailable, "starting"))
		} else {
			pod := s.holding("on-"+n.Name, n, 0)
			s.agent(n, reporting(n, usage.Report{GPUs: []usage.GPU{usedBy(pod, 0.6, 1), {Utilization: new(0.0)}}}))
		}
	}
	s.want("top --usage", "H100-80GB-HBM3 45% 30% of 180 90Gi/", "To see each GPU's use",
		`node-00, node-01, node-02 and 7 more: the agent answered "starting"`)
}

func TestUseOutsideKubernetesAndEnforcementAreShown(t *testing.T) {
	s := newServer(t)
	_, a := s.pluginNode("a", objects.Pairs)
	s.holding("beside-it", a, 3)
	a.Status.GPUs[0].UsedOutsideKubernetes, a.Status.GPUs[3].UsedOutsideKubernetes = true, true
	b := s.draNode("b", twoH100s)
	b.Status.GPUs[0].Enforcement, b.Status.GPUs[1].Enforcement = v1alpha1.EnforcementWatchdog, v1alpha1.EnforcementNone
	s.claiming("chat", "b", "gpu-0", "30Gi")

	s.want("top", "a o..# 3", "o free, but used outside Kubernetes", "handed out last a, GPU 0,3",
		"Memory shares on b are enforced by the watchdog.", "!not enforced", "fits now: 3 GPUs", "Largest with NVLink: 2 GPUs")
	s.want("top b", "!outside")
	s.want("top -o json", `"usedOutsideKubernetes": true`, `"enforcement": "watchdog"`)
	s.want("topo a", "handed out last: GPU 0,3.", "2 GPUs 1-2 no", "3 GPUs 0-2", "!Memory shares")
	s.want("topo b", "shares of GPU 0 are enforced by the watchdog.", "shares of GPU 1 are not enforced.", "!outside")
	s.want("why chat", "30Gi, enforced by the watchdog")
}

func idleFor(d time.Duration) metav1.Time { return metav1.NewTime(time.Now().Add(-d)) }

func idleCluster(t *testing.T) *server {
	t.Helper()
	s := newServer(t)
	_, a := s.pluginNode("a", objects.Pairs)
	s.holding("notebook", a, 0, 1, 2)
	a.Status.GPUs[0].Holders[0].IdleSince, a.Status.GPUs[1].Holders[0].IdleSince = idleFor(time.Hour), idleFor(4*time.Hour)
	s.holding("busy", a, 3)

	_, b := s.pluginNode("b", twoH100s)
	b.Status.GPUs[0].Holders = []v1alpha1.Holder{{Namespace: "other", Name: "forgotten", IdleSince: idleFor(10 * time.Hour)}}
	s.running("forgotten", "b", lab.GPUs(1), func(pod *corev1.Pod) { pod.Namespace = "other" })

	c := s.draNode("c", "model: A100-80GB\ncount: 1\n")
	chat := s.claiming("chat", "c", "gpu-0", "20Gi")
	c.Status.GPUs[0].Holders = []v1alpha1.Holder{{
		Namespace: chat.Namespace, Name: chat.Name, UID: chat.UID, Claim: "chat",
		Memory: new(resource.MustParse("20Gi")), IdleSince: idleFor(24 * time.Hour),
	}}
	return s
}

func TestTopListsIdleHolders(t *testing.T) {
	s := idleCluster(t)
	want := func() {
		t.Helper()
		s.want("top --idle", "3 pods with 3.25 GPUs", "other/forgotten 10 10h 1 b GPU 0 team/chat 6",
			"24h 0.25 c GPU 0: 20Gi team/notebook 5 4h 2 a GPU 0-1", "!busy", "!unknown", "!incomplete")
		report := decode[top.IdleReport](s, "top --idle")
		// The share is a little more than a quarter of what the driver leaves.
		if math.Abs(report.GPUHours-21) > 0.1 || len(report.Holders) != 3 || report.Holders[2].Share != 2 {
			t.Errorf("got %+v, want 21 GPU-hours", report)
		}
	}
	want()
	s.want("top --idle -n other", "1 pod with 1 GPU, and 10 GPU-hours wasted", "!team")
	s.want("top --idle -l kubernetes.io/hostname=a", "notebook", "!forgotten")
	s.want("top --idle b -n team", "No idle holder")

	for _, resource := range []string{"nodes", "pods", "resourceslices", "resourceclaims", "deviceclasses"} {
		s.refused[resource] = http.StatusForbidden
	}
	want()
}

func TestTopIdleDoesNotGuess(t *testing.T) {
	s := newServer(t)
	_, a := s.pluginNode("a", twoH100s)
	s.holding("ahead", a, 0)
	a.Status.GPUs[0].Holders[0].IdleSince = idleFor(-time.Hour)
	a.Status.GPUs[1].Holders = []v1alpha1.Holder{{Namespace: testNamespace, Name: "gone", IdleSince: idleFor(time.Hour)}}
	agent := s.agent(a, nil)
	s.want("top --idle", "team/ahead 0 0s 1", "!gone")
	agent.Status.Phase = corev1.PodFailed
	s.want("top --idle", "No idle holder", "Idleness is unknown on a")

	for _, test := range []struct{ refused, commandLine, want string }{
		{"", "top --idle --usage", "[idle usage] were all set"},
		{"nodes", "top --idle -l a=b", "--selector needs the nodes' labels"},
		{"gpunodes", "top --idle", "--idle needs the GPUNodes"},
	} {
		s.refused = map[string]int{test.refused: http.StatusForbidden}
		if output, status := s.try(test.commandLine); status == 0 || !strings.Contains(output, test.want) {
			t.Errorf("%s: got status %d and %q, want %q", test.commandLine, status, output, test.want)
		}
	}
}
