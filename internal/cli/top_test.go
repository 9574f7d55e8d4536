package cli

import (
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const twoH100s = "model: H100-80GB\ncount: 2\n"

func cpus(n int) lab.PodOption {
	return func(pod *corev1.Pod) {
		pod.Spec.Containers[0].Resources.Requests[corev1.ResourceCPU] = objects.Count(n)
	}
}

// breakGPU withdraws a GPU of a device plugin's node.
func breakGPU(node *corev1.Node, gpuNode *v1alpha1.GPUNode, index int, reason, message string) {
	gpuNode.Status.GPUs[index].Fault = &v1alpha1.Fault{
		Reason: reason, Message: message, Since: metav1.NewTime(time.Date(2026, 5, 4, 3, 2, 1, 0, time.UTC)),
	}
	left := node.Status.Allocatable[schema.ResourceGPU]
	node.Status.Allocatable[schema.ResourceGPU] = objects.Count(int(left.Value()) - 1)
}

// mixedCluster has a GPU in each state.
func mixedCluster(t *testing.T) *server {
	t.Helper()
	s := newServer(t)
	a, aGPUs := s.pluginNode("a", objects.Pairs)
	cpus(8)(s.holding("trainer", aGPUs, 0, 2))
	breakGPU(a, aGPUs, 3, "XID", "XID 79")
	_, bGPUs := s.pluginNode("b", objects.Pairs)
	cpus(60)(s.holding("greedy", bGPUs, 1))
	s.draNode("c", twoH100s)
	cpus(4)(s.claiming("chat", "c", "gpu-0", "30Gi"))
	cpus(4)(s.claiming("notebook", "c", "gpu-1-mig-3g40gb-9-4", ""))
	s.pluginNode("d", objects.OneBridge)
	s.add(objects.Node("no-gpus", 0), lab.NewPod("waiting", lab.GPUs(8)), lab.NewPod("no-gpus"))
	return s
}

func TestTop(t *testing.T) {
	s := mixedCluster(t)
	s.want("top",
		"14 GPUs on 4 nodes: 6 free, 3 in use, 1 shared, 1 sliced, 2 stranded, 1 sick",
		"a #.#X 1 A100", "b s#s. 1", "c 4M 0 H100", "d .... 4", "!no-gpus",
		"GPU 0,2 team/trainer", "GPU 0: 30Gi team/chat", "GPU 0: 49.2Gi (free)",
		"GPU 1: 3g.40gb team/notebook", "GPU 1: up to 4g.40gb (free)",
		"a, GPU 3: XID 79", "kubectl gpu release-driver a", "kubectl gpu clear a 3", "!gpu drain",
		"team 3.88 4 1",
		"Stranded for lack of CPU, at 4 a GPU: 2 GPUs on b.",
		"Largest pod that fits now: 4 GPUs, 64 CPUs and 512Gi on d.", "Largest with NVLink: 2 GPUs", "!could not read")
	s.want("top node/a", "4 GPUs on 1 node", "!greedy")
	s.want("top -l kubernetes.io/hostname=b", "greedy", "!trainer")
	s.want("top -n other", "14 GPUs", "!team")
	s.want("top -n other -A", "team/trainer")
	s.want("top --context c", "kubectl gpu clear a 3 --context c")
}

func TestTopAsData(t *testing.T) {
	s := mixedCluster(t)
	var fromJSON, fromYAML struct {
		Totals map[string]int
		Nodes  []struct {
			Name string
			GPUs []struct {
				State     string
				Allocated float64
			}
		}
	}
	if err := json.Unmarshal([]byte(s.want("top -o json")), &fromJSON); err != nil {
		t.Fatal(err)
	}
	if err := yaml.Unmarshal([]byte(s.want("top -o YAML")), &fromYAML); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(fromJSON, fromYAML); diff != "" {
		t.Errorf("JSON and YAML differ: %s", diff)
	}
	shared := fromJSON.Nodes[2].GPUs[0]
	if fromJSON.Totals["stranded"] != 2 || shared.State != "shared" || shared.Allocated != 0.379 {
		t.Errorf("got %+v", fromJSON)
	}
}

func TestTopFollowsPodsWhereTheGPUNodeLags(t *testing.T) {
	s := newServer(t)
	_, gpuNode := s.pluginNode("a", objects.Pairs)
	gpuNode.Status.GPUs[1].Holders = []v1alpha1.Holder{{Namespace: testNamespace, Name: "gone", UID: "gone"}}
	s.running("new", "a", lab.GPUs(2))
	s.want("top", "a #.#. 2", "GPU 0,2 team/new (predicted)", "!gone")
}

func TestTopShowsReplicasAndFixedMIG(t *testing.T) {
	s := newServer(t)
	node, gpuNode := s.pluginNode("a", twoH100s+"gpus: [{index: 1, mig: [3g.40gb, 1g.10gb]}]\n")
	gpuNode.Status.GPUs[0].Replicas = 4
	node.Status.Allocatable[schema.ResourceGPU] = objects.Count(4)
	node.Status.Allocatable["nvidia.com/mig-3g.40gb"] = objects.Count(1)
	node.Status.Allocatable["nvidia.com/mig-1g.10gb"] = objects.Count(1)
	s.running("sharer", "a", lab.GPUs(2))
	s.running("slice", "a", lab.Limit("nvidia.com/mig-3g.40gb", 1))
	s.want("top", "a 5M 0", "GPU 0: 2 of 4 replicas team/sharer",
		"GPU 1: 3g.40gb team/slice", "GPU 1: 1g.10gb (free)", "team 1 2 0")
}

func TestTopCountsAnA30ByItsOwnSlices(t *testing.T) {
	s := newServer(t)
	node, _ := s.pluginNode("a", "model: A30\ncount: 1\ngpus: [{index: 0, mig: [2g.12gb]}]\n")
	node.Status.Allocatable[schema.ResourceGPU] = objects.Count(0)
	node.Status.Allocatable["nvidia.com/mig-2g.12gb"] = objects.Count(1)
	s.running("half", "a", lab.Limit("nvidia.com/mig-2g.12gb", 1))
	s.want("top", "team 0.5 1 0")
}

func TestTopWithoutGPUNodesOrDRA(t *testing.T) {
	s := newServer(t)
	for _, resource := range []string{
		"gpunodes", "resourceslices", "resourceclaims", "deviceclasses", "devicetaintrules",
	} {
		s.refused[resource] = http.StatusNotFound
	}
	s.want("top", "No nodes with GPUs")

	whole, sliced := objects.Node("whole", 4), objects.Node("sliced", 0)
	whole.Labels["nvidia.com/gpu.product"] = "NVIDIA-L40S"
	whole.Status.Allocatable = whole.Status.Capacity.DeepCopy()
	whole.Status.Allocatable[schema.ResourceGPU] = objects.Count(3)
	sliced.Status.Allocatable["nvidia.com/mig-1g.10gb"] = objects.Count(7)
	s.add(whole, sliced, lab.NewPod("waiting", lab.GPUs(2)))
	s.running("pair", "whole", lab.GPUs(2))
	s.running("slice", "sliced", lab.Limit("nvidia.com/mig-1g.10gb", 1))
	s.want("top", "whole ##.X 1 L40S", "2 GPUs team/pair",
		"1 of nvidia.com/mig-1g.10gb team/slice", "6 of nvidia.com/mig-1g.10gb (free)",
		"whole, 1 GPU: the device plugin calls it unhealthy", "!could not read")
	s.want("topo whole", "Links and NUMA nodes are not known")
	s.want("why waiting", "It would fit on whole, but for GPUs that are unhealthy", "after the end of team/pair")
}

func TestTopSaysWhatItCouldNotRead(t *testing.T) {
	for resource, texts := range map[string][]string{
		"pods":           {"GPU 0,2 team/trainer", "b .#.. 3", "4 ?"},
		"nodes":          {"a #.#X 1", "team/chat"},
		"gpunodes":       {"2 GPUs team/trainer", "c 4M"},
		"resourceslices": {"a #.#X 1"},
		"resourceclaims": {"a #.#X 1"},
	} {
		t.Run(resource, func(t *testing.T) {
			s := mixedCluster(t)
			s.refused[resource] = http.StatusForbidden
			s.want("top", append(texts, "could not read "+resource+" (forbidden)")...)
		})
	}
}

func TestTopShowsNodesThatServeNothing(t *testing.T) {
	s := newServer(t)
	gone, _ := s.pluginNode("gone", twoH100s)
	gone.Status.Allocatable[schema.ResourceGPU] = objects.Count(0)
	cordoned, _ := s.pluginNode("cordoned", twoH100s)
	cordoned.Spec.Unschedulable = true
	_, malformed := s.pluginNode("malformed", twoH100s)
	malformed.Status.GPUs[0].Index = 7
	s.draNode("tainted", twoH100s)
	s.add(&resourceapi.DeviceTaintRule{Spec: resourceapi.DeviceTaintRuleSpec{
		DeviceSelector: &resourceapi.DeviceTaintSelector{Pool: new("tainted")},
		Taint:          resourceapi.DeviceTaint{Key: "repair", Effect: resourceapi.DeviceTaintEffectNoSchedule},
	}})
	s.want("top", "gone -- 0", "is the GPU agent running", "cordoned -- 0",
		"the node is cordoned", "tainted XX 0", "taint repair:NoSchedule",
		"malformed .. 2", "could not read gpunodes/malformed (status.gpus[0].index")
}

func TestTopFitsALargeClusterOnAScreen(t *testing.T) {
	s := newServer(t)
	for i := range 1000 {
		node, gpuNode := s.pluginNode(fmt.Sprintf("gpu-%04d", i), objects.Pairs)
		for j := range i % 5 {
			pod := s.holding(fmt.Sprint("pod-", i, "-", j), gpuNode, j)
			pod.Namespace = fmt.Sprint("team-", i%30)
			gpuNode.Status.GPUs[j].Holders[0].Namespace = fmt.Sprint("team-", i%30)
		}
		if i%100 == 7 {
			breakGPU(node, gpuNode, 3, "Lost", "the driver cannot reach the GPU")
		}
	}
	output := s.want("top", "4000 GPUs on 1000 nodes", "gpu-0000 4321#43X1# 4321#",
		"1000 200 4000 1990 0 10", "and 3 more", "(14 more)")
	if lines := strings.Count(output, "\n"); lines > 55 {
		t.Errorf("the output has %d lines", lines)
	}
}

func TestTopo(t *testing.T) {
	s := mixedCluster(t)
	s.want("topo d", "1 NODE X NODE NV12", "NV12 (12 NVLinks)",
		"Free: 0-3. Free and NVLinked: {1,3}.", "1 GPU 0", "2 GPUs 1,3 yes", "4 GPUs 0-3 no")
	s.want("topo a", "used team/trainer", "a, GPU 3: XID 79", "kubectl gpu clear a 3", "!fewer than the idle")
	s.want("topo c -o json", `"state": "sliced"`, `"links"`)
	s.pluginNode("large", "model: V100-32GB\ncount: 16\n")
	s.want("topo large", "GPU 12 13 14 15", "16 GPUs 0-15")
}

// Kubernetes takes a failed GPU from allocatable, and still counts the request of the pod that holds it.
func TestCommandsAgreeBesideAPodOnAFailedGPU(t *testing.T) {
	s := newServer(t)
	node, gpuNode := s.pluginNode("a", objects.Switched)
	s.holding("healthy", gpuNode, 0)
	s.holding("stuck", gpuNode, 1)
	breakGPU(node, gpuNode, 1, "XID", "XID 79")
	s.waiting(lab.GPUs(6))
	const explanation = "a: pods can get 1 fewer than the idle GPUs"
	s.want("top", "5 free", "Largest pod that fits now: 5", explanation)
	s.want("topo a", "!6 GPUs", explanation)
	s.want("why p", "but for GPUs that are unhealthy", "!There is room", explanation)
}

func TestBadCommandLines(t *testing.T) {
	s := mixedCluster(t)
	for commandLine, want := range map[string]string{
		"top absent":        `node "absent" not found`,
		"top -o xml":        "want one of json, yaml, wide",
		"top -l a==(":       "--selector",
		"topo":              "name one node",
		"topo no-gpus":      "has no GPUs",
		"why a b c":         "name one pod",
		"why job/":          "name one pod",
		"why absent":        `pods "absent" not found in namespace "team"`,
		"why team/trainer":  "a namespace goes after -n",
		"why job/absent":    `jobs.batch "absent" not found`,
		"top --context bad": `context "bad" does not exist`,
	} {
		if output, status := s.try(commandLine); status != 1 || !strings.Contains(output, want) {
			t.Errorf("%s: status %d, want 1 and %q in: %s", commandLine, status, want, output)
		}
	}
	s.refused["nodes"] = http.StatusUnauthorized
	if output, status := s.try("top"); status != 1 || !strings.Contains(output, "credentials") {
		t.Errorf("without credentials: status %d: %s", status, output)
	}
}

func TestTextFromTheClusterStaysText(t *testing.T) {
	const hostile = "\x1b]0;title\a\u009b2J\r\u202e\x7f'"
	s := newServer(t)
	node, gpuNode := s.pluginNode("a", twoH100s)
	breakGPU(node, gpuNode, 0, "XID", hostile)
	gpuNode.Status.DriverVersion = hostile
	gpuNode.Status.GPUs[0].UUID = hostile
	gpuNode.Status.GPUs[1].Product = hostile
	pod := lab.NewPod("waiting", lab.GPUs(2))
	s.add(pod)
	s.event(pod.UID, "FailedScheduling", hostile, 0)
	for _, command := range []string{"top", "topo a", "why waiting"} {
		for _, format := range []string{"wide", "json", "yaml"} {
			output := s.want(command+" -o "+format, "title")
			if i := strings.IndexFunc(output, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }); i >= 0 {
				t.Errorf("%s -o %s wrote %q", command, format, output[i:min(i+10, len(output))])
			}
		}
	}
}

func TestCrop(t *testing.T) {
	frame := "one\n\x1b[31m1234567890\x1b[0m\n12345678901\nfour\nfive\n"
	for height, want := range map[int]string{
		7: frame,
		6: "one\n\x1b[31m1234567890\x1b[0m\n12345678901\n(2 lines not shown)\n",
		4: "one\n\x1b[31m1234567890\x1b[0m\n(3 lines not shown)\n",
	} {
		if got := crop(frame, 10, height); got != want {
			t.Errorf("at height %d: got %q, want %q", height, got, want)
		}
	}
}
