package cli

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/why"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// The server fails a test at any write, so none of these commands changes anything.

func (s *server) wantError(commandLine string, texts ...string) {
	s.t.Helper()
	output, status := s.try(commandLine)
	for _, text := range texts {
		if status == 0 || !strings.Contains(output, text) {
			s.t.Errorf("%s: want a failure with %q, got status %d and:\n%s", commandLine, text, status, output)
		}
	}
}

func setNotReady(gpuNode *v1alpha1.GPUNode, reason string) {
	gpuNode.Status.Conditions = []metav1.Condition{{
		Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse,
		Reason: reason, Message: "so it is", LastTransitionTime: metav1.Now(),
	}}
}

func cordonAll(gpuNode *v1alpha1.GPUNode) {
	for i := range gpuNode.Status.GPUs {
		g := &gpuNode.Status.GPUs[i]
		g.Fault = &v1alpha1.Fault{Reason: "Cordoned", Message: "cordoned"}
		gpuNode.Spec.GPUs = append(gpuNode.Spec.GPUs, v1alpha1.GPUSpec{UUID: g.UUID, Cordoned: true})
	}
}

func TestMaintenanceRefusesBadArguments(t *testing.T) {
	s := newServer(t)
	_, gpuNode := s.pluginNode("a", "model: H100-80GB\ncount: 3\n")
	gpus := gpuNode.Status.GPUs
	gpus[1].MIGDevices = []v1alpha1.MIGDeviceStatus{{DeviceStatus: v1alpha1.DeviceStatus{UUID: "MIG-abc"}}}
	gpus[2].UUID = ""
	_, empty := s.pluginNode("empty", twoH100s)
	empty.Status.GPUs = nil
	setNotReady(empty, "NoDriver")

	listed := "GPU 0 (" + gpus[0].UUID + ")"
	for _, command := range []string{"cordon", "uncordon", "clear", "drain", "drain --yes"} {
		for args, texts := range map[string][]string{
			"":                       {"name a node"},
			"a":                      {"by index or UUID"},
			"a ,":                    {"by index or UUID"},
			"a 0 --all":              {"not both"},
			"a 0 --timeout=-1s":      {"must not be negative"},
			"b 0":                    {`no GPUNode "b"`, "a, empty"},
			"a 0,3":                  {`no GPU "3"`, listed},
			"a 1-0":                  {`no GPU "1-0"`},
			"a 99999999999999999999": {"no GPU"},
			"a GPU-\x1b[2J":          {`no GPU "GPU-\x1b[2J"`, listed},
			"a mig-ABC":              {"MIG device of GPU 1 (" + gpus[1].UUID},
			"a 0-2":                  {"GPU 2 of a has never answered"},
			"empty --all":            {"lists no GPUs", "NoDriver"},
		} {
			s.wantError(command+" "+args, texts...)
		}
	}
	s.wantError("release-driver a 0", "one node and no GPU")
	s.wantError("release-driver b", `no GPUNode "b"`)
}

func TestCordonFindsGPUsByAnyName(t *testing.T) {
	s := newServer(t)
	_, gpuNode := s.pluginNode("a", objects.Pairs)
	cordonAll(gpuNode)
	gpus := gpuNode.Status.GPUs
	output, status := s.try("cordon gpunode/a 3, 0-1,0 " + strings.ToUpper(gpus[3].UUID))
	want := ""
	for _, i := range []int{0, 1, 3} {
		want += fmt.Sprintf("gpunode/a GPU %d (%s) already cordoned\n", i, gpus[i].UUID)
	}
	if status != 0 || output != want {
		t.Errorf("got status %d and:\n%swant:\n%s", status, output, want)
	}
}

func TestMaintenanceSaysThatNoAgentRuns(t *testing.T) {
	s := newServer(t)
	_, marked := s.pluginNode("marked", twoH100s)
	cordonAll(marked)
	setNotReady(marked, v1alpha1.ReasonAgentNotRunning)
	_, unmarked := s.pluginNode("unmarked", twoH100s)
	cordonAll(unmarked)
	unmarked.Status.Agent = &v1alpha1.Agent{Namespace: testNamespace, Pod: "gone", ContainerID: "containerd://1"}
	for _, node := range []string{"marked", "unmarked"} {
		s.wantError("cordon --timeout=2s --all "+node, "Warning: no agent runs on "+node,
			"timed out waiting for the agent: no agent runs")
	}
}

func TestDrainEvictsNoPodOnAGuess(t *testing.T) {
	s := newServer(t)
	_, gpuNode := s.pluginNode("a", objects.Pairs)
	s.holding("bare", gpuNode, 0, 1)
	s.holding("bystander", gpuNode, 2)
	s.running("unreported", "a", lab.GPUs(1))
	s.running("no-gpu", "a")
	gpuNode.Status.GPUs[3].Holders = []v1alpha1.Holder{{Namespace: testNamespace, Name: "force-deleted", UID: "old"}}
	output, status := s.try("drain a 0 1 3")
	_, plan, _ := strings.Cut(output, "team/")
	const want = `bare on GPU 0-1 would stay: no controller would replace it (use --force to override)
team/force-deleted on GPU 3 would be waited for: it is no longer on the node, but has not let go
team/unreported would be waited for: the node has not yet said which GPUs it got
Nothing was changed. Add --yes to drain.
`
	if status != 0 || plan != want {
		t.Errorf("got status %d and:\n%s", status, output)
	}
	s.refused["pods"] = http.StatusForbidden
	s.wantError("drain a 0 --yes", "cannot tell who holds", "pods (forbidden)")
}

// The kubelet and the slices go on offering the GPUs for a while.
func TestANodeWhoseAgentHasLeftIsUnserved(t *testing.T) {
	for _, reason := range []string{v1alpha1.ReasonStopping, v1alpha1.ReasonAgentNotRunning} {
		for _, mode := range []v1alpha1.Mode{v1alpha1.ModeDevicePlugin, v1alpha1.ModeDRA} {
			t.Run(reason+" "+string(mode), func(t *testing.T) {
				s := newServer(t)
				if mode == v1alpha1.ModeDRA {
					setNotReady(s.draNode("a", twoH100s), reason)
					s.add(objects.Claim("c", objects.GPUs(1)))
					s.waiting(lab.Claim("c"))
				} else {
					_, gpuNode := s.pluginNode("a", twoH100s)
					setNotReady(gpuNode, reason)
					s.waiting(lab.GPUs(1))
				}
				s.want("top", "a -- 0", reason+": so it is", "!fits now: 2")
				s.want("topo a", "unavailable", reason+": so it is", "!WOULD GET")
				s.want("why p", reason+": so it is", "!room")
				if causes := s.explain("pod p").Causes; len(causes) != 1 || causes[0].Reason != why.AgentNotServing {
					t.Errorf("the causes are %+v", causes)
				}
			})
		}
	}
}

func TestANodeThatAnotherPluginHasTakenOverIsServed(t *testing.T) {
	s := newServer(t)
	node, gpuNode := s.pluginNode("a", twoH100s)
	setNotReady(gpuNode, v1alpha1.ReasonAgentNotRunning)
	later := metav1.NewTime(time.Now().Add(time.Hour))
	node.Status.Conditions = []corev1.NodeCondition{
		{Type: corev1.NodeReady, Status: corev1.ConditionTrue, LastHeartbeatTime: later},
	}
	s.waiting(lab.GPUs(1))
	s.want("top", "a .. 2", "!AgentNotRunning")
	s.want("why p", "There is room for it on a")
}
