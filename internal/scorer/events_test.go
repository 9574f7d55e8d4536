package scorer

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	schedulingv1beta1 "k8s.io/api/scheduling/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestQueueingHints(t *testing.T) {
	waiting := newPod("waiting", lab.Claim("own"), needsNVLink, lab.Annotated(schema.AnnotationWithin, labelRack))
	without := func(annotation string) *corev1.Pod {
		pod := waiting.DeepCopy()
		delete(pod.Annotations, annotation)
		return pod
	}
	// A claim is allocated if it has consumers.
	claim := func(name string, consumers int) *resourceapi.ResourceClaim {
		claim := objects.Claim(name, objects.GPUs(1))
		claim.Namespace = namespace
		for range consumers {
			objects.Allocate(claim, newPod("consumer"), "gpu-0", "")
		}
		return claim
	}
	forLimits := claim("for-limits", 0)
	forLimits.OwnerReferences = []metav1.OwnerReference{{UID: waiting.UID, Controller: new(true)}}
	kubelet := func(version string) *corev1.Node {
		return &corev1.Node{Status: corev1.NodeStatus{NodeInfo: corev1.NodeSystemInfo{KubeletVersion: version}}}
	}
	byPlugin := map[string][]fwk.ClusterEventWithHint{"pack": packEvents, "jobs": jobsEvents, "devices": devicesEvents}
	nominee, victim := newPod("nominee"), newPod("victim", lab.Claim("other"), priority(-1))
	nominee.Status.NominatedNodeName = "node"
	tombstone := cache.DeletedFinalStateUnknown{Obj: newPod("cpu")}
	withinRack := &schedulingv1beta1.PodGroup{ObjectMeta: waiting.ObjectMeta}

	for name, test := range map[string]struct {
		resource     fwk.EventResource
		action       fwk.ActionType
		old, current any
		// want has the plugins whose rejected pods are requeued.
		want string
	}{
		"a GPU pod ends":      {fwk.AssignedPod, fwk.Delete, newPod("gpu", lab.GPUs(1)), nil, "jobs pack"},
		"another pod ends":    {fwk.AssignedPod, fwk.Delete, newPod("cpu"), nil, "jobs"},
		"a tombstone":         {fwk.AssignedPod, fwk.Delete, tombstone, nil, "jobs"},
		"an unreadable event": {fwk.AssignedPod, fwk.Delete, "text", nil, "devices jobs pack"},
		"a victim ends":       {fwk.AssignedPod, fwk.Delete, victim, nil, "devices jobs pack"},
		"a victim without devices ends": {
			fwk.AssignedPod, fwk.Delete, newPod("cpu", preempted, priority(-1)), nil, "devices jobs pack",
		},
		"an equal ends":          {fwk.AssignedPod, fwk.Delete, newPod("equal", lab.Claim("c")), nil, "jobs"},
		"a nomination ends":      {fwk.AssignedPod, fwk.Delete, nominee, nil, "devices jobs pack"},
		"NVLink is given up":     {fwk.TargetPod, fwk.Update, waiting, without(schema.AnnotationLinks), "devices pack"},
		"within is given up":     {fwk.TargetPod, fwk.Update, waiting, without(schema.AnnotationWithin), "jobs"},
		"a group's within":       {fwk.PodGroup, fwk.Update, withinRack, &schedulingv1beta1.PodGroup{}, "jobs"},
		"a group's status":       {fwk.PodGroup, fwk.Update, withinRack, withinRack, ""},
		"own claim is new":       {fwk.ResourceClaim, fwk.Add, nil, claim("own", 0), "pack"},
		"other claim is new":     {fwk.ResourceClaim, fwk.Add, nil, claim("other", 0), ""},
		"a claim is allocated":   {fwk.ResourceClaim, fwk.Update, claim("other", 0), claim("other", 1), ""},
		"a claim is freed":       {fwk.ResourceClaim, fwk.Update, claim("other", 1), claim("other", 0), "jobs pack"},
		"a claim is deleted":     {fwk.ResourceClaim, fwk.Delete, claim("other", 1), nil, "jobs pack"},
		"an unused claim goes":   {fwk.ResourceClaim, fwk.Delete, claim("other", 0), nil, ""},
		"the limits' claim goes": {fwk.ResourceClaim, fwk.Delete, forLimits, nil, "devices"},
		"own claim loses one":    {fwk.ResourceClaim, fwk.Update, claim("own", 2), claim("own", 1), "pack"},
		"other loses one":        {fwk.ResourceClaim, fwk.Update, claim("other", 2), claim("other", 1), ""},
		"a kubelet's upgrade":    {fwk.Node, fwk.UpdateNodeDeclaredFeature, kubelet("v1.35"), kubelet("v1.36"), "devices"},
		"a kubelet's patch":      {fwk.Node, fwk.UpdateNodeDeclaredFeature, kubelet("v1.35"), kubelet("v1.35.1"), ""},
	} {
		t.Run(name, func(t *testing.T) {
			queues := func(e fwk.ClusterEventWithHint) bool {
				if e.Event.Resource != test.resource || e.Event.ActionType&test.action == 0 {
					return false
				}
				if e.QueueingHintFn == nil {
					return true
				}
				hint, err := e.QueueingHintFn(klog.Background(), waiting, test.old, test.current)
				return err != nil || hint == fwk.Queue
			}
			var got []string
			for plugin, events := range byPlugin {
				if slices.ContainsFunc(events, queues) {
					got = append(got, plugin)
				}
			}
			slices.Sort(got)
			if !slices.Equal(got, strings.Fields(test.want)) {
				t.Errorf("it requeues the pods of %q, want %q", got, test.want)
			}
		})
	}
}
