package cli

import (
	"encoding/json"
	"fmt"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/cli/why"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

var oneGPUTemplate = corev1.PodTemplateSpec{Spec: lab.NewPod("", lab.GPUs(1)).Spec}

// adopt makes an object that has been added to the server the controller of others.
func adopt(controller client.Object, owned ...client.Object) {
	for _, object := range owned {
		reference := metav1.NewControllerRef(controller, controller.GetObjectKind().GroupVersionKind())
		object.SetOwnerReferences([]metav1.OwnerReference{*reference})
	}
}

func markReady(pod *corev1.Pod) *corev1.Pod {
	pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
	return pod
}

// deployment adds the Deployment "d", with the default strategy and two revisions.
func (s *server) deployment(replicas int32) (d *appsv1.Deployment, oldSet, newSet *appsv1.ReplicaSet) {
	d = &appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Name: "d"}, Spec: appsv1.DeploymentSpec{
		Replicas: &replicas, Template: oneGPUTemplate,
		Strategy: appsv1.DeploymentStrategy{
			RollingUpdate: &appsv1.RollingUpdateDeployment{MaxUnavailable: new(intstr.FromString("25%"))},
		},
	}}
	set := func(revision string) *appsv1.ReplicaSet {
		return &appsv1.ReplicaSet{Spec: appsv1.ReplicaSetSpec{Template: oneGPUTemplate}, ObjectMeta: metav1.ObjectMeta{
			Name: "d-" + revision, Annotations: map[string]string{"deployment.kubernetes.io/revision": revision},
		}}
	}
	oldSet, newSet = set("9"), set("10")
	s.add(d, newSet, oldSet)
	adopt(d, oldSet, newSet)
	return d, oldSet, newSet
}

func TestWhyShowsEachReplicaOnAnUnhealthyGPU(t *testing.T) {
	for broken := range 3 {
		s := newServer(t)
		node, gpuNode := s.pluginNode("a", objects.Pairs)
		_, _, set := s.deployment(3)
		for i := range 3 {
			adopt(set, s.holding(fmt.Sprint("r-", i), gpuNode, i))
		}
		s.want("why deployment/d", "with 2 more like it")
		breakGPU(node, gpuNode, broken, "XID", "XID 79")
		s.want("why deployment/d", fmt.Sprintf("Pod team/r-%d is Running", broken), "XID 79", "!more like it")
		breakGPU(node, gpuNode, (broken+1)%3, "XID", "XID 48")
		s.want("why deployment/d", "It has 2 pods on GPUs that are unhealthy", "!more like it")
	}
}

func TestWhyOfARollout(t *testing.T) {
	const frees = `patch deployment/d -p '{"spec":{"strategy":{"rollingUpdate":{"maxSurge":0,"maxUnavailable":1}}}}'`
	s := newServer(t)
	_, gpuNode := s.pluginNode("a", "model: H100-80GB\ncount: 1\n")
	d, oldSet, newSet := s.deployment(1)
	old := markReady(s.holding("old", gpuNode, 0))
	adopt(oldSet, old)

	d.Status.Conditions = []appsv1.DeploymentCondition{
		{
			Type: appsv1.DeploymentReplicaFailure, Status: corev1.ConditionTrue,
			Message: "exceeded quota: gpus, requested: 1",
		},
	}
	s.want("why deployment/d", "The ResourceQuota gpus", "its new pod is refused", frees)
	d.Status.Conditions = nil

	pod := s.waiting(lab.GPUs(1))
	adopt(newSet, pod)
	s.want("why deployment/d", "!stuck")
	refuse(pod, "1 Insufficient nvidia.com/gpu")
	s.want("why deployment/d", "is stuck in a rollout, with 0 of 1 pods updated", frees, "0 free, 1 needed")
	s.want("why p", "The rollout of deployment/d is stuck", frees)
	s.want("why", "1 pod and 1 workload", "kubectl gpu why deployment/d -n team")
	s.tenant = true
	s.want("why deployment/d", frees)
	s.tenant = false

	lab.GPUs(2)(pod)
	s.want("why deployment/d", "is stuck", "Removing an old pod would not help", "rollout undo", "!maxUnavailable")
	d.Spec.Strategy.RollingUpdate.MaxUnavailable = new(intstr.FromInt32(1))
	s.want("why deployment/d", "!stuck")
}

func TestWhyOfAStatefulSet(t *testing.T) {
	s := newServer(t)
	s.pluginNode("a", twoH100s)
	set := &appsv1.StatefulSet{
		ObjectMeta: metav1.ObjectMeta{Name: "s"}, Spec: appsv1.StatefulSetSpec{Replicas: new(int32(3))},
		Status: appsv1.StatefulSetStatus{UpdateRevision: "v1"},
	}
	s.add(set)
	first, second := markReady(s.running("s-0", "a", lab.GPUs(2))), refuse(s.waiting(lab.GPUs(2)), "1 Insufficient")
	adopt(set, first, second)
	revise := func(pod *corev1.Pod, revision string) {
		pod.Labels = map[string]string{appsv1.ControllerRevisionHashLabelKey: revision}
	}
	revise(first, "v1")
	revise(second, "v1")
	s.want("why sts/s", "running 1 of 3 pods", "wait until p is Ready", "0 free, 2 needed", "!rollout")
	set.Status.UpdateRevision = "v2"
	s.want("why statefulset/s", "stuck in a rollout", "kubectl delete pod p")
	revise(second, "v2")
	s.want("why statefulsets.apps s", "stuck in a rollout", "rollout undo statefulset/s")
}

func TestWhyOfAPodGroup(t *testing.T) {
	s := newServer(t)
	s.pluginNode("a", twoH100s)
	s.add(objects.Gang("g", 2), lab.NewPod("stranger", lab.GPUs(9)))
	s.want("why podgroup/g", "0 of 2 exist", "!stranger")
	s.add(lab.NewPod("g-0", lab.GPUs(2), inGroup("g")), lab.NewPod("g-1", lab.GPUs(2), inGroup("g")))
	s.want("why podgroup/g", "running 0 of 2 pods", "with 1 more like it", "1 of the 2 pods that must start together")
}

func TestWhyListsAllThatWaits(t *testing.T) {
	s := newServer(t)
	_, gpuNode := s.pluginNode("a", twoH100s)
	s.holding("running", gpuNode, 0, 1)
	s.add(lab.NewPod("no-gpu"))
	s.want("why", "No GPU pod is waiting in namespace team")
	requests := s.requests.Swap(0)

	for i := range 20 {
		job := objects.Job(lab.NewPod(fmt.Sprint("job-", i), lab.GPUs(1)), 1)
		s.add(job)
		s.add(lab.NewPod(fmt.Sprint("small-", i), lab.GPUs(1), objects.OwnedBy(job)))
	}
	foreign, suspended := lab.NewPod("foreign", lab.GPUs(1)), objects.Job(lab.NewPod("queued", lab.GPUs(1)), 1)
	foreign.Namespace, suspended.Spec.Suspend = "other", new(true)
	s.add(foreign, suspended, lab.NewPod("picky", lab.GPUs(1), selecting("rack", "r1")))
	s.want("why", "21 pods and 1 workload", "20 pods: Too few GPUs: 0 free, 1 needed", "and 15 more",
		"1 pod: No node matches", "1 workload: A suspended Job", "kubectl gpu why job/queued -n team", "!foreign")
	if got := s.requests.Load(); got != requests {
		t.Errorf("it took %d requests, and %d with nothing waiting", got, requests)
	}

	var overview why.Overview
	if err := json.Unmarshal([]byte(s.want("why -A -o json")), &overview); err != nil {
		t.Fatal(err)
	}
	first := overview.Groups[0]
	if first.Reason != why.TooFewGPUs || len(first.Objects) != 21 || first.Objects[0].Namespace != "other" {
		t.Errorf("the largest group is %+v", first)
	}

	s.tenant = true
	s.want("why", "21 pods and 1 workload")
	if output, status := s.try("why -A"); status == 0 {
		t.Errorf("a tenant got an answer for all namespaces: %s", output)
	}
}

// Allocations stand in for time, which would make the test flaky.
func TestWhyTriesAlikePodsOnTheNodesOnce(t *testing.T) {
	const pods = 200
	costPerPod := func(nodes int) float64 {
		s := newServer(t)
		for i := range nodes {
			s.pluginNode(fmt.Sprint("node-", i), twoH100s)
		}
		s.add(lab.NewPod("first", lab.GPUs(3)))
		measure := func() float64 { return testing.AllocsPerRun(1, func() { s.try("why") }) }
		before := measure()
		for i := range pods {
			s.add(lab.NewPod(fmt.Sprint("pod-", i), lab.GPUs(3)))
		}
		return (measure() - before) / pods
	}
	few, many := costPerPod(2), costPerPod(200)
	t.Logf("a further pod costs %.0f allocations on 2 nodes, and %.0f on 200", few, many)
	if many > few+100 {
		t.Error("the cost of a pod grows with the number of nodes")
	}
}
