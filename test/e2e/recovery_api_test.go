package e2e

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// The limits count across the cluster, so this test has one of its own.
func TestRecoveryLimits(t *testing.T) {
	t.Parallel()
	c := apiNodes{apicluster.StartApart(t), t}
	job := objects.Job(lab.NewPod("owner"), 1)
	c.Create(job)
	// Six of the sixteen GPUs failed together an hour ago, and two have just failed.
	paused := c.addNodeWithDeadGPUs("mass", 6, time.Now().Add(-time.Hour), job)
	later := c.addNodeWithDeadGPUs("later", 2, time.Now(), job)

	stop := c.Run(apicluster.Scheduler{Flags: []string{"--eviction-dry-run"}})
	c.waitEventsAbout("GPUPodWouldBeEvicted", later...)
	c.waitEventsAbout("GPURecoveryPaused", append(paused, "mass")...)
	c.Must(lab.Poll(t.Context(), "GPUFailed",
		hasGPUFailed(c.Client, "later", corev1.ConditionTrue, "GPU 0 (Lost), GPU 1 (Lost)")))
	stop()
	if evicted := c.disruptedPods(); len(evicted) > 0 {
		t.Fatalf("the dry run evicted %v", evicted)
	}

	waitSamples := c.runScraped("--evictions-per-minute=1")
	waitSamples(`evictions_total{reason="FailedGPU",result="evicted"} 1`,
		`evictions_total{reason="FailedGPU",result="rate_limited"} 1`,
		"mass_failure_gpus 6", "pods_on_failed_gpus 8")
	if evicted := c.disruptedPods(); len(evicted) != 1 || !slices.Contains(later, evicted[0]) {
		t.Errorf("%v were evicted, want one of %v", evicted, later)
	}
}

// addNodeWithDeadGPUs adds a node of eight GPUs, and returns the pods on the dead ones.
func (c apiNodes) addNodeWithDeadGPUs(name string, dead int, since time.Time, owner *batchv1.Job) []string {
	gpuNode := objects.GPUNode(name, objects.Machine(c.t, objects.Switched), v1alpha1.ModeDevicePlugin)
	pods := numbered(name, dead)
	for i := range pods {
		pod := lab.NewPod(pods[i], lab.GPUs(1), objects.BoundTo(name), objects.OwnedBy(owner))
		c.Create(pod)
		gpuNode.Status.GPUs[i].Holders = []v1alpha1.Holder{{Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}}
		gpuNode.Status.GPUs[i].Fault = &v1alpha1.Fault{Reason: "Lost", Fatal: true, Since: metav1.NewTime(since)}
	}
	c.Create(objects.Node(name, 8-dead), gpuNode)
	return slices.Clip(pods)
}

// waitEventsAbout waits until exactly the named objects have Events of that reason.
func (c apiNodes) waitEventsAbout(reason string, want ...string) {
	c.t.Helper()
	c.Must(lab.Poll(c.t.Context(), "the Events "+reason, func(ctx context.Context) error {
		var events corev1.EventList
		if err := c.Client.List(ctx, &events, client.MatchingFields{"reason": reason}); err != nil {
			return err
		}
		var got []string
		for _, event := range events.Items {
			got = append(got, event.InvolvedObject.Name)
		}
		slices.Sort(got)
		if !slices.Equal(got, slices.Sorted(slices.Values(want))) {
			return fmt.Errorf("they are about %v, not %v", got, want)
		}
		return nil
	}))
}

// disruptedPods lists the pods that have the mark which a Job's failure policy reads.
func (c apiNodes) disruptedPods() []string {
	var pods corev1.PodList
	c.Must(c.Client.List(c.t.Context(), &pods))
	var names []string
	isDisruption := func(c corev1.PodCondition) bool { return c.Type == corev1.DisruptionTarget }
	for _, pod := range pods.Items {
		if slices.ContainsFunc(pod.Status.Conditions, isDisruption) {
			names = append(names, pod.Name)
		}
	}
	return names
}
