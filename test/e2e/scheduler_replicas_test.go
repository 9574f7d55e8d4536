package e2e

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// service is a Deployment of two replicas.
func service(name string, options ...lab.PodOption) *appsv1.Deployment {
	pod := lab.NewPod("", append(options, lab.Packed, labelled(name))...)
	return &appsv1.Deployment{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: appsv1.DeploymentSpec{
		Replicas: new(int32(2)), Selector: selecting(name),
		Template: corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec},
	}}
}

// waitReplicas waits until a service has rolled out, and returns each replica's "node/GPU".
func waitReplicas(e *lab.Env, name string) []string {
	e.T.Helper()
	var places []string
	e.Eventually("the replicas of "+name, func(ctx context.Context) error {
		var d appsv1.Deployment
		if err := e.Client.Get(ctx, e.Key(name), &d); err != nil {
			return err
		}
		places = nil
		for _, node := range e.Leased() {
			containers, err := node.Containers(ctx)
			if err != nil {
				return err
			}
			for _, c := range containers {
				if c.Namespace == e.Namespace && strings.HasPrefix(c.Pod, name+"-") {
					places = append(places, fmt.Sprint(c.Node, "/", c.GPUs))
				}
			}
		}
		s := d.Status
		if s.ObservedGeneration < d.Generation || s.UpdatedReplicas != 2 ||
			s.Replicas != 2 || s.ReadyReplicas != 2 || len(places) != 2 {
			return fmt.Errorf("they are on %v, with the status %+v", places, s)
		}
		return nil
	})
	return places
}

func TestReplicasDoNotShareAGPU(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{DRA: 2, Machine: objects.Pairs})
	e.Create(&resourceapi.ResourceClaimTemplate{
		ObjectMeta: metav1.ObjectMeta{Name: "small"},
		Spec:       resourceapi.ResourceClaimTemplateSpec{Spec: objects.Claim("", objects.Share("10Gi")).Spec},
	})
	services := []string{"a", "b", "c"}
	for _, name := range services {
		e.Create(service(name, lab.ClaimTemplate("small")))
	}
	used := sets.New[string]()
	for _, name := range services {
		places := waitReplicas(e, name)
		if places[0] == places[1] {
			t.Errorf("both replicas of %s are on %s", name, places[0])
		}
		used.Insert(places...)
	}
	if used.Len() != 2 {
		t.Errorf("three services take %v, want two GPUs", sets.List(used))
	}

	// The second node is idle, so only the example's rule sends a replica there.
	e.Apply("spread-replicas.yaml")
	wantTwoNodes := func() {
		t.Helper()
		places := waitReplicas(e, "spread")
		if !strings.HasPrefix(places[0], e.DRA[0].Name) || !strings.HasPrefix(places[1], e.DRA[1].Name) {
			t.Fatalf("the example's replicas are on %v, want two nodes", places)
		}
	}
	wantTwoNodes()
	_, err := e.Kubectl(t.Context(), "rollout", "restart", "deployment/spread", "--namespace", e.Namespace)
	e.Must(err)
	wantTwoNodes()
}

func replicaOf(kind, name string) lab.PodOption {
	return func(pod *corev1.Pod) {
		pod.OwnerReferences = []metav1.OwnerReference{
			{APIVersion: "apps/v1", Kind: kind, Name: name, UID: types.UID(name), Controller: new(true)},
		}
	}
}

const poolLabel = "pool"

func inPool(pool string) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.NodeSelector = map[string]string{poolLabel: pool} }
}

func (c apiNodes) replicas() {
	c.addPluginNodes(objects.Switched, "whole-busy", "whole-half", "whole-idle", "whole-little")
	c.addPluginNodes(objects.OneBridge, "links-broken")
	c.addPluginNodes(objects.Pairs, "links-sound")
	c.addDRANodes("model: H100-80GB\ncount: 1\n", "shares-1", "shares-2")
	c.addDRANodes("model: H100-80GB\ncount: 2\ngpus: [{index: 0, mig: [3g.40gb, 3g.40gb]}, "+
		"{index: 1, mig: [3g.40gb, 3g.40gb]}]", "mig")
	c.addTimeSlicedNode("sliced-one", 1)
	c.addTimeSlicedNode("sliced-two", 2)
	nodes, err := c.Kube.CoreV1().Nodes().List(c.t.Context(), metav1.ListOptions{})
	c.Must(err)
	for _, node := range nodes.Items {
		pool, _, _ := strings.Cut(node.Name, "-")
		c.patch(&node, fmt.Sprintf(`{"metadata": {"labels": {%q: %q}}}`, poolLabel, pool))
	}
	c.occupy("whole-busy", 5)
	c.occupy("whole-half", 4)
	c.occupy("whole-little", 1)
	c.occupy("links-broken", 2)
	c.Run(apicluster.Scheduler{})

	// A second node that is in use anyway, and then packing.
	for i, node := range []string{"whole-busy", "whole-half", "whole-busy", "whole-busy", "whole-half"} {
		c.want(node, fmt.Sprint("whole-", i), lab.GPUs(1), inPool("whole"), replicaOf("StatefulSet", "whole"))
	}
	// Not at the price of NVLinks.
	for _, pod := range numbered("links", 2) {
		c.want("links-sound", pod, lab.GPUs(2), inPool("links"), replicaOf("ReplicaSet", "links"))
	}
	// Another GPU even on an idle node, and the fullest once there is none.
	for i, node := range []string{"shares-1", "shares-2", "shares-1", "shares-1"} {
		name := fmt.Sprint("replica-share-", i)
		c.Create(objects.Claim(name, objects.Share("10Gi")))
		c.want(node, name, lab.Claim(name), inPool("shares"), replicaOf("ReplicaSet", "shares"))
	}
	var parents []string
	for _, name := range numbered("replica-mig", 2) {
		c.Create(objects.Claim(name, objects.MIG("3g.40gb")))
		c.want("mig", name, lab.Claim(name), replicaOf("ReplicaSet", "mig"))
		claim, err := c.Kube.ResourceV1().ResourceClaims(apicluster.Namespace).Get(c.t.Context(), name, metav1.GetOptions{})
		c.Must(err)
		parent, _, _ := strings.Cut(claim.Status.Allocation.Devices.Results[0].Device, "-mig")
		parents = append(parents, parent)
	}
	if want := []string{"gpu-0", "gpu-1"}; !slices.Equal(parents, want) {
		c.t.Errorf("the replicas have slices of %v, want %v", parents, want)
	}

	// The tighter node would give two replicas of one card, to one pod or to two of a service.
	c.want("sliced-two", "two-cards", lab.GPUs(2), inPool("sliced"))
	c.remove("two-cards")
	c.want("sliced-one", "sliced-0", lab.GPUs(1), inPool("sliced"), replicaOf("ReplicaSet", "sliced"))
	c.want("sliced-two", "sliced-1", lab.GPUs(1), inPool("sliced"), replicaOf("ReplicaSet", "sliced"))
}

func (c apiNodes) addTimeSlicedNode(name string, gpus int) {
	const replicas = 4
	gpuNode := objects.GPUNode(name,
		objects.Machine(c.t, fmt.Sprintf("model: T4\ncount: %d\n", gpus)), v1alpha1.ModeDevicePlugin)
	for i := range gpuNode.Status.GPUs {
		gpuNode.Status.GPUs[i].Resource, gpuNode.Status.GPUs[i].Replicas = string(schema.ResourceGPU), replicas
	}
	c.Create(objects.Node(name, gpus*replicas), gpuNode)
}
