package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const noLinkedSet = "no free NVLinked set of GPUs"

var needsNVLink = lab.Annotated(schema.AnnotationLinks, schema.LinksNVLink)

func wantPlaced(e *lab.Env, c lab.Container, node *lab.Node, gpus ...int) {
	e.T.Helper()
	if c.Node != node.Name || !slices.Equal(c.GPUs, gpus) {
		e.T.Fatalf("pod %s has GPUs %v of %s, want %v of %s", c.Pod, c.GPUs, c.Node, gpus, node.Name)
	}
}

func wantUnlinked(e *lab.Env, pod string) {
	e.T.Helper()
	if reason := e.WaitUnschedulable(pod); !strings.Contains(reason, noLinkedSet) {
		e.T.Fatalf("pod %s is pending because %q", pod, reason)
	}
}

// runClaim runs a pod with a claim of its own.
func runClaim(e *lab.Env, name string, request objects.Request, options ...lab.PodOption) lab.Container {
	e.T.Helper()
	e.Create(objects.Claim(name, request))
	return e.Run(name, append(options, lab.Packed, lab.Claim(name))...)
}

func TestSchedulerKnowsTheLinksOfPluginNodes(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 2, Machine: objects.Pairs})
	broken, whole := e.Plugin[0], e.Plugin[1]

	// Both nodes end with two free GPUs. The second's are linked, and the kubelet
	// reports only one of its other two.
	singles := []string{"a", "b", "c", "d"}
	for _, name := range singles {
		e.Create(lab.NewPod(name, lab.GPUs(1), objects.BoundTo(broken.Name)))
	}
	e.Create(lab.NewPod("init", objects.Init(2), lab.GPUs(1), objects.BoundTo(whole.Name)))
	holderOf := map[int]string{}
	for _, name := range singles {
		holderOf[e.WaitRunning(name).GPUs[0]] = name
	}
	e.WaitRunning("init")
	e.DeletePods(holderOf[0], holderOf[1])
	e.WaitGPUNode(broken, "to have GPUs 2 and 3 held", func(n *v1alpha1.GPUNode) bool {
		return n.Status.Summary.Free == 2
	})
	wantPlaced(e, e.Run("pair", lab.Packed, lab.GPUs(2)), whole, 1, 3)

	e.Apply("nvlink-job.yaml")
	wantUnlinked(e, "nvlink-job")

	// Past the scheduler, the kubelet has only the unlinked two to give.
	wantPlaced(e, e.Run("forced", lab.GPUs(2), needsNVLink, objects.BoundTo(broken.Name)), broken, 0, 1)
	if event := e.WaitEvent("forced", "NotNVLinked"); !strings.Contains(event.Message, "GPUs [0 1]") {
		t.Errorf("the Event says %q", event.Message)
	}

	e.DeletePods("forced", holderOf[3])
	wantPlaced(e, e.WaitRunning("nvlink-job"), broken, 1, 3)
}

func TestSchedulerChoosesLinkedDRADevices(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{DRA: 1, Machine: objects.Pairs})
	node := e.DRA[0]
	wantPlaced(e, runClaim(e, "share", objects.Share("30Gi", objects.Index(2))), node, 2)
	wantPlaced(e, runClaim(e, "beside", objects.Share("30Gi")), node, 2)
	wantPlaced(e, runClaim(e, "pair", objects.GPUs(2)), node, 1, 3)
	e.DeletePods("pair")
	wantPlaced(e, runClaim(e, "blocker", objects.GPUs(1, objects.Index(3))), node, 3)

	// A plain limit, which DRA serves on this node.
	e.Create(lab.NewPod("linked", lab.Packed, lab.GPUs(2), needsNVLink))
	e.WaitPod("linked", "pending for links", func(pod *corev1.Pod) bool {
		return len(pod.Status.Conditions) > 0 && strings.Contains(pod.Status.Conditions[0].Message, noLinkedSet)
	})
	e.DeletePods("blocker")
	wantPlaced(e, e.WaitRunning("linked"), node, 1, 3)
}

func TestSchedulerKeepsRoomForLargeMIGProfiles(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{DRA: 1, Machine: "model: H100-80GB\ncount: 1\n"})
	small := []string{"a", "b", "c"}
	for _, name := range small {
		e.Create(objects.Claim(name, objects.MIG("1g.10gb")), lab.NewPod(name, lab.Packed, lab.Claim(name)))
	}
	for _, name := range small {
		e.WaitRunning(name)
	}
	wantPlaced(e, runClaim(e, "large", objects.MIG("4g.40gb")), e.DRA[0], 0)
}

// `make test-skew` runs this on the oldest supported Kubernetes.
func TestSchedulerSkew(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 1, DRA: 1, Machine: objects.Pairs})
	e.Create(lab.NewPod("limit", lab.Packed, lab.GPUs(2), needsNVLink, lab.OnNode(e.Plugin[0])))
	wantPlaced(e, runClaim(e, "claim", objects.GPUs(2)), e.DRA[0], 0, 2)
	wantPlaced(e, e.WaitRunning("limit"), e.Plugin[0], 0, 2)

	logs, err := e.Kubectl(t.Context(), "logs", "--namespace", lab.SystemNamespace,
		"--selector=app.kubernetes.io/component=scheduler", "--tail=-1")
	e.Must(err)
	want := fmt.Sprintf(`emulatedKubernetes="1.%d"`, e.Minor())
	// An Event in another test's terminating namespace is forbidden too, but not for lack of rights.
	withoutEvents := strings.ReplaceAll(logs, "forbidden: unable to create new content", "")
	if !strings.Contains(logs, want) || strings.Contains(withoutEvents, "forbidden") {
		t.Errorf("want %s and nothing forbidden in the log:\n%s", want, logs)
	}
}

func TestSchedulerRoutingAndStandby(t *testing.T) {
	e := newEnv(t, lab.Need{Cluster: true})
	routing := func(t *testing.T, namespace, want string, options ...lab.PodOption) {
		t.Helper()
		e.With(t).Eventually("a pod to go to "+want, func(ctx context.Context) error {
			pod, err := e.Kube.CoreV1().Pods(namespace).Create(ctx, lab.NewPod("p", options...),
				metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
			if err == nil && pod.Spec.SchedulerName != want {
				err = errors.New("it goes to " + pod.Spec.SchedulerName)
			}
			return err
		})
	}
	const ours, stock = schema.SchedulerName, corev1.DefaultSchedulerName

	// The lab routes only the namespace of this name.
	chosen := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "routed"}}
	e.Must(client.IgnoreAlreadyExists(e.Client.Create(t.Context(), chosen)))
	routing(t, chosen.Name, ours, lab.GPUs(1))
	routing(t, e.Namespace, stock, lab.GPUs(1))

	e.Upgrade(schedulingDocBlock(t, "scheduler:") + "  replicas: 2\n")
	routing(t, e.Namespace, ours, lab.GPUs(1))
	for name, test := range map[string]struct {
		want    string
		options []lab.PodOption
	}{
		"MIG":            {ours, []lab.PodOption{lab.Limit("nvidia.com/mig-1g.10gb", 1)}},
		"init container": {ours, []lab.PodOption{objects.Init(1)}},
		"claim":          {ours, []lab.PodOption{lab.Claim("c")}},
		"group member":   {ours, []lab.PodOption{inGroup("g")}},
		"no GPU":         {stock, nil},
		"bound":          {stock, []lab.PodOption{lab.GPUs(1), objects.BoundTo("plugin-1")}},
		"opted out": {stock, []lab.PodOption{
			lab.GPUs(1), func(p *corev1.Pod) { p.Labels = map[string]string{"gpupack.io/routing": "disabled"} },
		}},
		"other scheduler": {"volcano",
			[]lab.PodOption{lab.GPUs(1), func(p *corev1.Pod) { p.Spec.SchedulerName = "volcano" }}},
	} {
		t.Run(name, func(t *testing.T) { routing(t, e.Namespace, test.want, test.options...) })
	}

	// A pod that has ended may still be named in the lease, so wait for a live one.
	var replicas corev1.PodList
	e.Must(e.Client.List(t.Context(), &replicas, client.InNamespace(lab.SystemNamespace), client.MatchingLabels{
		"app.kubernetes.io/component": "scheduler",
	}))
	replicas.Items = slices.DeleteFunc(replicas.Items, func(p corev1.Pod) bool {
		return p.Status.Phase != corev1.PodRunning
	})
	if len(replicas.Items) != 2 {
		t.Fatalf("%d replicas run, want 2", len(replicas.Items))
	}
	leader := waitSchedulerLeader(e, replicas.Items)
	first := e.Run("before", lab.GPUs(4))
	e.Must(e.Client.Delete(t.Context(), leader))
	if second := e.Run("after", lab.GPUs(4)); second.Node != first.Node {
		t.Errorf("the new leader chose %s, not the half-full %s", second.Node, first.Node)
	}
}

// schedulingDocBlock returns the YAML in the docs that starts with the prefix.
func schedulingDocBlock(t *testing.T, prefix string) string {
	t.Helper()
	page, err := os.ReadFile("../../docs/scheduling.md")
	_, rest, found := strings.Cut(string(page), "```yaml\n"+prefix)
	if !found {
		t.Fatalf("no block starts with %q: %v", prefix, err)
	}
	block, _, _ := strings.Cut(rest, "```")
	return prefix + block
}

func inGroup(name string) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.SchedulingGroup = &corev1.PodSchedulingGroup{PodGroupName: &name} }
}

func waitSchedulerLeader(e *lab.Env, replicas []corev1.Pod) *corev1.Pod {
	e.T.Helper()
	leader := -1
	e.Eventually("a replica to hold gpupack's own lease", func(ctx context.Context) error {
		var lease coordinationv1.Lease
		err := e.Client.Get(ctx, client.ObjectKey{Namespace: lab.SystemNamespace, Name: lab.Release + "-scheduler"}, &lease)
		if err != nil {
			return err
		}
		holder := ptr.Deref(lease.Spec.HolderIdentity, "")
		leader = slices.IndexFunc(replicas, func(p corev1.Pod) bool { return strings.HasPrefix(holder, p.Name) })
		if leader < 0 {
			return fmt.Errorf("%q holds it", holder)
		}
		return nil
	})
	return &replicas[leader]
}
