package cli

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/cli/moves"
	"github.com/gpupack/gpupack/internal/cli/why"
	"github.com/gpupack/gpupack/internal/hold"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// replica adds a ReplicaSet and its one pod of a GPU, which has run for some time.
func (s *server) replica(name, node string, ran time.Duration) {
	set := &appsv1.ReplicaSet{ObjectMeta: metav1.ObjectMeta{Name: name}}
	s.add(set)
	pod := markReady(s.running(name, node, lab.Packed, lab.GPUs(1)))
	pod.Status.StartTime = new(metav1.NewTime(time.Now().Add(-ran)))
	adopt(set, pod)
}

// newScatteredServer has two nodes of two GPUs, with a pod of one on each.
func newScatteredServer(t *testing.T) (s *server, b *corev1.Node) {
	t.Helper()
	s = newServer(t)
	s.pluginNode("a", twoH100s)
	b, _ = s.pluginNode("b", twoH100s)
	s.replica("young", "a", 20*time.Minute)
	s.replica("old", "b", 10*time.Hour)
	return s, b
}

func (s *server) wantFailure(commandLine, text string) {
	s.t.Helper()
	if output, status := s.try(commandLine); status == 0 || !strings.Contains(output, text) {
		s.t.Errorf("%s: status %d, want a failure with %q:\n%s", commandLine, status, text, output)
	}
}

func (s *server) annotate(node *corev1.Node, key string, value any) {
	encoded, err := json.Marshal(value)
	if err != nil {
		s.t.Fatal(err)
	}
	metav1.SetMetaDataAnnotation(&node.ObjectMeta, key, string(encoded))
}

// hold keeps a place on a node for one pod of a workload.
func (s *server) hold(node *corev1.Node, reason hold.Reason, w hold.Workload, priority int32) {
	s.annotate(node, schema.AnnotationHold, hold.Hold{
		Version: 1, ID: "id", Reason: reason, For: w, Priority: priority, Accepted: true,
		Places: []hold.Place{{Workload: w, Pods: 1}}, AcquireTime: metav1.NewTime(time.Now().Add(-20 * time.Minute)),
	})
}

// The server fails a test at any write, so these also show that a plan changes nothing.
func TestMakeRoomPrintsItsPlan(t *testing.T) {
	s, _ := newScatteredServer(t)
	refuse(s.waiting(lab.GPUs(2)), "2 Insufficient nvidia.com/gpu")
	s.want("make-room p", "Moving 1 pod starts pod/p on a.", "team/young a b 20m", "Nothing was changed")
	s.want("make-room pod/p --min-run-time 1h", "team/old b a 10h")
	s.want("make-room young --yes", "No pod of pod/young waits")
	s.want("why p", "team/young can move from a to b, and would lose 20m", "kubectl gpu make-room pod/p --yes -n team")
	if room := s.explain("p").Causes[0].Room; room == nil || fmt.Sprint(*room) != "{a [team/young] true}" {
		t.Errorf("the room to make is %+v", room)
	}

	var out strings.Builder
	var report moves.RoomReport
	status := s.run("make-room p --min-run-time 24h --yes -o json", &out)
	err := json.NewDecoder(strings.NewReader(out.String())).Decode(&report)
	if status == 0 || err != nil || report.NoPlan == "" || len(report.Moves) > 0 {
		t.Errorf("with no pod that may move: status %d, %v:\n%s", status, err, &out)
	}
}

func TestMakeRoomMovesNothingForAPodThatFits(t *testing.T) {
	s, _ := newScatteredServer(t)
	s.waiting(lab.GPUs(1))
	s.want("make-room p --yes", "No move is needed")
}

func TestCompactPrintsItsPlan(t *testing.T) {
	s, _ := newScatteredServer(t)
	s.pluginNode("c", twoH100s)
	s.running("bare", "c", lab.Packed, lab.GPUs(2))
	s.want("compact", "Moving 1 pod empties 1 node: a.", "team/young a b 20m", "Nothing was changed")
	s.want("compact -l kubernetes.io/hostname=b", "team/old b a 10h", "!young")
	s.want("compact -l pool=typo", "No node with GPU pods matches the selector pool=typo.")
	newServer(t).want("compact", "No node has GPU pods.")
	s.want("compact --yes -n other", "No node can be emptied")
	s.want("compact --yes --scheduler-name other", "No node can be emptied")
}

func TestMovesRefuseBadInput(t *testing.T) {
	s, _ := newScatteredServer(t)
	for commandLine, want := range map[string]string{
		"make-room":                      "name one pod",
		"make-room a b c":                "name one pod",
		"make-room node/a":               `unknown kind "node"`,
		"make-room job/absent":           `not found in namespace "team"`,
		"make-room deployment/absent":    `not found in namespace "team"`,
		"make-room p --timeout 0":        "--timeout is 0s",
		"make-room p --min-run-time -1s": "--min-run-time is -1s",
		"compact a":                      "choose nodes with -l",
		"compact --timeout 30":           `--timeout is "30": want a duration`,
		"compact --min-run-time 1d":      `--min-run-time is "1d": want a duration in s, m or h`,
		"compact --max-nodes all":        `--max-nodes is "all": want a whole number`,
		"compact --yes=sure":             `--yes is "sure": want true or false`,
		"defrag":                         "compact",
		"compact --max-moves 0":          "--max-moves is 0",
		"compact --max-nodes -1":         "--max-nodes is -1",
		"compact --parallel 0":           "--parallel is 0",
		"compact --scheduler-name=":      "--scheduler-name",
		"compact -l a=(":                 "--selector",
	} {
		s.wantFailure(commandLine, want)
	}
}

func TestNoMoveWithoutAllThatSafetyDependsOn(t *testing.T) {
	for _, resource := range []string{
		"poddisruptionbudgets", "pods", "nodes", "resourceclaims", "resourceslices", "gpunodes",
	} {
		s, _ := newScatteredServer(t)
		s.waiting(lab.GPUs(2))
		s.refused[resource] = http.StatusForbidden
		s.wantFailure("make-room p --yes", "could not read "+resource)
		s.wantFailure("compact --yes", "could not read "+resource)
		if resource != "resourceclaims" && resource != "resourceslices" {
			s.want("why p", "!make-room")
		}
	}
}

func TestWhyPointsToMakeRoomOnlyIfThatWouldWork(t *testing.T) {
	for name, change := range map[string]func(*server, *corev1.Pod){
		"gated": func(_ *server, pod *corev1.Pod) {
			pod.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "example.com/gate"}}
		},
		"stock scheduler": func(_ *server, pod *corev1.Pod) { pod.Spec.SchedulerName = corev1.DefaultSchedulerName },
		"scheduler down":  func(s *server, _ *corev1.Pod) { s.add(schedulerLease(time.Hour)) },
		"missing volume":  func(_ *server, pod *corev1.Pod) { refuse(pod, `persistentvolumeclaim "data" not found`) },
		"preempting":      func(_ *server, pod *corev1.Pod) { refuse(pod, "2 full").Status.NominatedNodeName = "a" },
		"lower priority":  func(_ *server, pod *corev1.Pod) { priority(-1)(pod) },
		"too large":       func(_ *server, pod *corev1.Pod) { lab.GPUs(3)(pod) },
		"no other place":  func(s *server, _ *corev1.Pod) { s.replica("third", "b", time.Hour) },
	} {
		t.Run(name, func(t *testing.T) {
			s, _ := newScatteredServer(t)
			change(s, s.waiting(lab.GPUs(2)))
			s.want("why p", "!make-room", "!would fit on")
		})
	}
}

func TestWhyNamesThePodsInTheWay(t *testing.T) {
	s, _ := newScatteredServer(t)
	s.replica("third", "b", time.Hour)
	s.waiting(lab.GPUs(2))
	s.want("why p", "too few GPUs are free in all", "In its way on a: team/young. Evicting is no fix")
	s.add(schedulerLease(time.Hour))
	if causes := s.explain("p").Causes; len(causes) != 2 || causes[1].Room == nil {
		t.Errorf("with the scheduler down, the causes are %+v, want room in the second", causes)
	}
}

func TestWhyNamesReserveAfterForAStarvedPod(t *testing.T) {
	s := newServer(t)
	s.pluginNode("a", twoH100s)
	small, large := s.running("small", "a", lab.Packed, lab.GPUs(1)), refuse(s.waiting(lab.GPUs(2)), "1 full")
	small.CreationTimestamp = metav1.NewTime(time.Now().Add(-time.Hour))
	s.want("why p", "Moving pods would not help", "after the end of team/small", "!reserveAfter")
	large.CreationTimestamp = metav1.NewTime(time.Now().Add(-5 * time.Hour))
	s.want("why p", "In the 5h that it has waited", "1 later pod", "scheduler.reserveAfter", "!reserveMaxGPUs")

	for _, name := range []string{"b", "c"} {
		node := objects.Node(name, 40)
		node.Status.Allocatable = node.Status.Capacity.DeepCopy()
		s.add(node)
		s.running("on-"+name, name, lab.Packed, lab.GPUs(1))
	}
	s.add(objects.Gang("pair", 2), lab.NewPod("q", lab.Packed, lab.GPUs(40), inGroup("pair")))
	lab.GPUs(40)(large)
	inGroup("pair")(large)
	s.want("why p", "raise scheduler.reserveMaxGPUs")
}

func TestAllCommandsHonourAHold(t *testing.T) {
	s := newServer(t)
	node, _ := s.pluginNode("a", twoH100s)
	pod := s.waiting(lab.GPUs(1))
	s.hold(node, hold.Reserve, hold.Workload{Kind: "Job", Namespace: "other", Name: "big\x1b[2J"}, 5)
	purpose := `held for Job other/big\x1b[2J until it comes free`
	s.want("top", "0 free, 2 on hold", "a hh 0", purpose, "(20m so far)", "No pod that needs a whole GPU fits now")
	s.want("top -o json", `"onHold": 2`, `"reason": "Reserve"`, "!largestPod")
	s.want("topo a", purpose, "priority above 5", "!WOULD GET")
	s.want("why p", "It would fit on a, but that room is held", purpose, "!make-room")
	s.want("why", "that room is held")

	priority(6)(pod)
	s.want("why p", "There is room for it on a")
	priority(5)(pod)
	s.hold(node, hold.Reserve, hold.WorkloadOf(pod), 5)
	s.running("holder", "a", lab.GPUs(2))
	s.want("why p", "Room is held for it on a", "Still running there: team/holder", "!reserveAfter")
	if reason := s.explain("p").Causes[0].Reason; reason != why.AwaitingRoom {
		t.Errorf("the reason is %s", reason)
	}
}

func TestAFilledHoldClosesNothing(t *testing.T) {
	s := newServer(t)
	node, _ := s.pluginNode("a", twoH100s)
	s.hold(node, hold.MakeRoom, hold.WorkloadOf(s.running("arrived", "a", lab.GPUs(1))), 0)
	s.waiting(lab.GPUs(1))
	s.want("top", "1 free", "!hold")
	s.want("why p", "There is room for it on a")
}

func TestWhyOfAGangBesideAHold(t *testing.T) {
	s := newServer(t)
	s.pluginNode("a", twoH100s)
	node, _ := s.pluginNode("b", twoH100s)
	s.hold(node, hold.Reserve, hold.Workload{Kind: "Job", Namespace: "other", Name: "big"}, 0)
	s.add(objects.Gang("pair", 2), lab.NewPod("q", lab.Packed, lab.GPUs(2), inGroup("pair")))
	s.waiting(lab.GPUs(2), inGroup("pair"))
	s.want("why p", "1 of the 2 pods", "b is held for Job other/big", "!make-room")
}

func TestWhyOfAPreemption(t *testing.T) {
	s := newServer(t)
	s.pluginNode("a", twoH100s)
	graceEnds := metav1.NewTime(time.Now().Add(20*time.Minute + 30*time.Second))
	s.running("victim", "a", lab.GPUs(1)).DeletionTimestamp = &graceEnds
	refuse(s.waiting(lab.GPUs(2), priority(10)), "1 full").Status.NominatedNodeName = "a"
	s.add(lab.NewPod("small", lab.Packed, lab.GPUs(1)))
	s.want("why p", "yet to end there: team/victim", "grace periods ends in 20m", "!Moving pods")
	s.want("why small", "a is kept for team/p, which preempted pods there")
}

func TestTopShowsRecentMoves(t *testing.T) {
	s, b := newScatteredServer(t)
	s.pluginNode("c", twoH100s)
	move := func(pod, namespace string, ago time.Duration) hold.Move {
		return hold.Move{
			Time: metav1.NewTime(time.Now().Add(-ago)), Workload: hold.Workload{Namespace: namespace},
			Pod: pod, From: "a", Reason: hold.Compact,
		}
	}
	s.annotate(b, schema.AnnotationMoves, map[string]any{
		"version": 1,
		"moves":   []hold.Move{move("first\x1b[2J", "other", 25*time.Minute), move("last", "team", 15*time.Minute)},
	})
	s.want("top a", `Recent moves 15m ago: team/last to b from a, to empty that node 25m ago: other/first\x1b[2J`)
	s.want("top -o json -n team", `"pod": "last"`, `"to": "b"`, "!first")
	s.want("top c", "!Recent moves")
}

func TestReplayFromCluster(t *testing.T) {
	s, _ := newScatteredServer(t)
	s.draNode("c", twoH100s)
	s.draNode("d", twoH100s)
	s.claiming("one-share", "c", "gpu-0", "30Gi")
	s.claiming("other-share", "d", "gpu-1", "30Gi")
	s.waiting(lab.GPUs(2))
	output := s.want("replay --from-cluster", "4 nodes with 8 GPUs; 4 pods", "(now) 4 0", "spread 4 0", "best-fit 2 0")
	want := "Packing would free 2 of the 4 nodes in use; compact could free 1 now.\n"
	if !strings.HasSuffix(output, want) {
		t.Errorf("it does not end with %q", want)
	}
	s.want("replay --from-cluster --seeds 2 -o json", `"nodesFreed": 2`, `"nodesFreedByCompact": 1`, `"seeds": 2`)
	s.wantFailure("replay --from-cluster --jobs jobs.csv", "--jobs cannot be used with --from-cluster")

	s.refused["poddisruptionbudgets"] = http.StatusForbidden
	s.want("replay --from-cluster", "Packing would free 2", "could not read poddisruptionbudgets", "!compact")
	s.refused["pods"] = http.StatusForbidden
	s.wantFailure("replay --from-cluster", "cannot tell who holds the GPUs")
	newServer(t).wantFailure("replay --from-cluster", "no GPU in service")
}
