package holders

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/fakenode"
)

const gpuResource = "nvidia.com/gpu"

var first, second = fakenode.UID(1), fakenode.UID(2)

// testNode has a tracker, and answers for the API server and PodResources.
type testNode struct {
	*fakenode.Node
	podresourcesapi.PodResourcesListerClient

	t       *testing.T
	tracker *Tracker
	clock   *clocktesting.FakePassiveClock
	api     []corev1.Pod
	apiAway bool
	// drivers has the driver of the claim "gpus" of each pod that the kubelet knows.
	drivers     map[string]string
	gets, lists int
}

func newNode(t *testing.T) *testNode {
	t.Helper()
	n := &testNode{
		Node: fakenode.New(t, t.TempDir()), t: t,
		clock: clocktesting.NewFakePassiveClock(time.Now()), drivers: map[string]string{},
	}
	n.restart(v1alpha1.ModeDevicePlugin)
	return n
}

func (n *testNode) restart(mode v1alpha1.Mode) {
	n.tracker = NewTracker(Options{
		Mode: mode, StateDir: n.KubeletRoot, KubeletRoot: n.KubeletRoot,
		ProcRoot: n.ProcRoot, PodResources: n, Clock: n.clock,
		APIPods: func(context.Context) ([]corev1.Pod, bool) { return n.api, !n.apiAway },
	})
}

func (n *testNode) Get(
	_ context.Context, request *podresourcesapi.GetPodResourcesRequest, _ ...grpc.CallOption,
) (*podresourcesapi.GetPodResourcesResponse, error) {
	n.gets++
	driver, ok := n.drivers[request.GetPodName()]
	if !ok {
		return nil, fmt.Errorf("pod %s in namespace %s not found", request.GetPodName(), request.GetPodNamespace())
	}
	claim := &podresourcesapi.DynamicResource{
		ClaimName: "gpus", ClaimResources: []*podresourcesapi.ClaimResource{{DriverName: driver}},
	}
	return &podresourcesapi.GetPodResourcesResponse{PodResources: &podresourcesapi.PodResources{
		Containers: []*podresourcesapi.ContainerResources{
			{DynamicResources: []*podresourcesapi.DynamicResource{claim}},
		},
	}}, nil
}

func (n *testNode) List(
	context.Context, *podresourcesapi.ListPodResourcesRequest, ...grpc.CallOption,
) (*podresourcesapi.ListPodResourcesResponse, error) {
	n.lists++
	return &podresourcesapi.ListPodResourcesResponse{}, nil
}

func object(uid types.UID, name string) corev1.Pod {
	return corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: name, UID: uid, ResourceVersion: "1"},
		Status:     corev1.PodStatus{StartTime: &metav1.Time{}},
	}
}

func withClaim(pod corev1.Pod) corev1.Pod {
	pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "gpus"}}
	return pod
}

func (n *testNode) want(names ...string) Snapshot {
	n.t.Helper()
	snapshot := n.tracker.Refresh(n.t.Context())
	var got []string
	for _, pod := range snapshot.Pods {
		got = append(got, pod.Name)
	}
	if diff := cmp.Diff(names, got, cmpopts.EquateEmpty()); diff != "" {
		n.t.Fatalf("holders (-want +got):\n%s", diff)
	}
	return snapshot
}

func TestAPodHoldsItsGPUsUntilItsProcessesEnd(t *testing.T) {
	n := newNode(t)
	n.api = []corev1.Pod{object(first, "old"), object(second, "new")}
	n.Allocate(fakenode.Entry(first, "init", gpuResource, "GPU-0"),
		fakenode.Entry(second, "main", "nvidia.com/hostdev", "0000:3b:00.0"))
	n.want("old")

	end := n.Run(first, "")
	n.api = n.api[1:]
	n.Allocate(fakenode.Entry(second, "main", gpuResource, "GPU-0"))
	if old := n.want("new", "old").Pods[1]; old.Allocated || old.Active || len(old.Devices) != 1 {
		t.Errorf("the force-deleted pod is %+v", old)
	}
	// The other agent starts with no record of its own.
	n.restart(v1alpha1.ModeDRA)
	n.want("new", "old")
	end()
	n.want("new")

	// The checkpoint keeps a pod that has finished.
	n.api[0].Status.Phase = corev1.PodSucceeded
	n.want()
	if n.gets+n.lists > 0 {
		t.Errorf("the kubelet was asked %d times", n.gets+n.lists)
	}
}

func TestAPodThatTheAPIServerTellsOfLate(t *testing.T) {
	n := newNode(t)
	n.Allocate(fakenode.Entry(first, "main", gpuResource, "GPU-0"))
	n.want()
	n.Run(first, "")
	if pods, err := n.tracker.Verified(t.Context()); len(pods) != 1 || err != nil {
		t.Fatalf("once it has a sandbox the holders are %v: %v", pods, err)
	}
	mirror := object(second, "static")
	mirror.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: string(first)}
	n.api = []corev1.Pod{mirror}
	if got := n.want("static").Pods[0].ObjectUID; got != second {
		t.Errorf("its object is %s, want the mirror pod", got)
	}
}

func TestADamagedCheckpointLosesNoHolder(t *testing.T) {
	n := newNode(t)
	n.api = []corev1.Pod{object(first, "train")}
	n.Allocate(fakenode.Entry(first, "main", gpuResource, "GPU-0"))
	n.want("train")
	if err := os.Truncate(filepath.Join(n.KubeletRoot, CheckpointFile), 20); err != nil {
		t.Fatal(err)
	}
	if n.want("train").DevicesErr == nil {
		t.Error("the damage was not reported")
	}
}

func TestClaims(t *testing.T) {
	n := newNode(t)
	claim := types.NamespacedName{Namespace: "team", Name: "gpus"}
	n.api = []corev1.Pod{withClaim(object(first, "train")), withClaim(object(second, "network"))}
	end := n.Run(first, "")
	if n.want().ClaimsErr == nil {
		t.Error("a kubelet that has not heard of a running pod was believed")
	}

	n.drivers = map[string]string{"train": schema.DriverName, "network": "dra.net"}
	n.api[1].ResourceVersion = "2"
	if err := n.want("train").ClaimsErr; err != nil {
		t.Error(err)
	}
	gets := n.gets
	n.want("train")
	if n.gets != gets {
		t.Error("the kubelet was asked again, though nothing had changed")
	}

	n.api[0].ResourceVersion, n.drivers["train"] = "2", "none"
	n.want("train")

	// The API server is away when the agent restarts, and so has no pods to tell of.
	n.api, n.apiAway = nil, true
	n.restart(v1alpha1.ModeDevicePlugin)
	if err := n.want("train").ClaimsErr; err != nil || !n.tracker.ClaimInUse(claim, nil) {
		t.Errorf("the claim was forgotten while its pod runs: %v", err)
	}
	end()
	if n.tracker.ClaimInUse(claim, []types.UID{first}) {
		t.Error("the claim is in use after its pod has ended")
	}
	n.want()
}

func TestAClaimsPodEndsWhileItsObjectIsStale(t *testing.T) {
	n := newNode(t)
	n.api, n.drivers["train"] = []corev1.Pod{withClaim(object(first, "train"))}, schema.DriverName
	end := n.Run(first, "")
	n.want("train")
	end()
	// It may only be getting a new sandbox.
	n.want("train")
	delete(n.drivers, "train")
	if err := n.want().ClaimsErr; err != nil {
		t.Error(err)
	}
}

func TestNothingIsKnownWithoutARecordOrTheAPIServer(t *testing.T) {
	n := newNode(t)
	n.apiAway = true
	for range 2 {
		if n.want().ClaimsErr == nil {
			t.Error("the node was taken to have no claims")
		}
		n.restart(v1alpha1.ModeDevicePlugin)
	}
}

func TestPurgesOnlyWhenNeededAndSafe(t *testing.T) {
	n := newNode(t)
	wantLists := func(want int, when string) {
		t.Helper()
		n.tracker.Refresh(t.Context())
		if err := n.tracker.PurgeEndedPods(t.Context()); err != nil || n.lists != want {
			t.Fatalf("%s: %d calls of List, want %d: %v", when, n.lists, want, err)
		}
	}
	limit, arriving := object(second, "limit"), object(fakenode.UID(3), "arriving")
	limit.Status.ExtendedResourceClaimStatus, arriving.Status.StartTime = &corev1.PodExtendedResourceClaimStatus{}, nil
	n.api = []corev1.Pod{limit}
	wantLists(0, "with no ended pod")
	n.Allocate(fakenode.Entry(first, "main", gpuResource, "GPU-0"))
	n.api = nil
	wantLists(0, "with no pod that would fail")
	n.api = []corev1.Pod{limit, arriving}
	wantLists(0, "during an admission")
	n.api = []corev1.Pod{limit}
	wantLists(1, "after it")
	wantLists(1, "at the next reconcile")
	n.clock.SetTime(n.clock.Now().Add(purgeInterval))
	wantLists(2, "when the kubelet may have restarted")
}

func TestOpensVersion1(t *testing.T) {
	n := newNode(t)
	if err := os.CopyFS(n.KubeletRoot, os.DirFS("testdata")); err != nil {
		t.Fatal(err)
	}
	n.Run(first, "")
	n.restart(v1alpha1.ModeDevicePlugin)
	want := Snapshot{Pods: []Pod{{
		UID: first, Namespace: "team", Name: "train", ObjectUID: first,
		Devices: []Device{{Container: "main", Resource: gpuResource, ID: "GPU-0"}}, Claims: []string{"gpus"},
	}}}
	if diff := cmp.Diff(want, n.want("train")); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
