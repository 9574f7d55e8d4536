package soak

import (
	"context"
	"fmt"
	"strconv"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

// annotateNode sets an annotation, or removes it if the value is empty.
func (b *bed) annotateNode(key, value string) {
	b.T.Helper()
	quoted := "null"
	if value != "" {
		quoted = strconv.Quote(value)
	}
	patch := fmt.Appendf(nil, `{"metadata": {"annotations": {%q: %s}}}`, key, quoted)
	_, err := b.Kube.CoreV1().Nodes().Patch(b.T.Context(), b.node.Name,
		types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	b.Must(err)
}

// forceMove does what a scheduler without scruples would: it records a move for the job "bare", and deletes the pod.
func (b *bed) forceMove(pod string) {
	b.T.Helper()
	b.annotateNode(annotationMoves, fmt.Sprintf(`{"version": 1, "moves": [{"time": %q, "pod": %q, "for": {"name": %q}}]}`,
		time.Now().Format(time.RFC3339), pod, "bare"))
	b.Must(b.Kube.CoreV1().Pods(b.Namespace).Delete(b.T.Context(), pod, metav1.DeleteOptions{}))
}

// waitOldEnough waits until a pod's age no longer protects it.
func (b *bed) waitOldEnough(name string) {
	b.T.Helper()
	b.WaitPod(name, "to be old enough", func(pod *corev1.Pod) bool {
		return pod.Status.StartTime != nil && time.Since(pod.Status.StartTime.Time) >= check.MinRunTime
	})
}

func TestPlantedMoves(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{DRA: 1})
	bare := jobOf("bare", "share-10")
	bare.terms.Protection = check.Bare
	again := jobOf("again", "deploy-mig")
	cases := []struct {
		job       *job
		invariant check.Invariant
		detail    string
	}{
		{jobOf("opted-out", "share-10", optedOut), check.ProtectedStay, string(check.OptedOut)},
		{bare, check.ProtectedStay, string(check.Bare)},
		{jobOf("gang", "gang-share"), check.ProtectedStay, string(check.InGang)},
		{jobOf("fragile", "job-fragile"), check.ProtectedStay, string(check.FragileJob)},
		{jobOf("superior", "share-10", ranked(patient)), check.ProtectedStay, "at least its priority"},
		{jobOf("strict", "deploy-strict"), check.BudgetsKept, "asks for 1"},
	}
	b.load.submit(again)
	for _, c := range cases {
		b.load.submit(c.job)
	}
	first := b.waitRunning(again)
	b.waitOldEnough(first)
	b.forceMove(first)
	b.waitCounts("the move", func(c check.Counts) bool { return c.Moved == 1 })
	// This comes first, as it must be within the cool-down.
	second := b.waitRunning(again)
	b.waitOldEnough(second)
	b.forceMove(second)
	b.wantFound(check.CoolDownKept, second)

	for _, c := range cases {
		pod := b.waitRunning(c.job)
		b.waitOldEnough(pod)
		b.forceMove(pod)
		b.wantFound(c.invariant, c.detail)
	}

	// A pod that no scheduler places has not run at all.
	b.load.submit(jobOf("young", "share-10", func(pod *corev1.Pod) { pod.Spec.SchedulerName = "nobody" }))
	b.WaitPod("young-a", "to exist", func(*corev1.Pod) bool { return true })
	b.forceMove("young-a")
	b.wantFound(check.ProtectedStay, "had run for only")

	const hold = `{"version": 1, "id": "planted", "reason": "Compact", "for": {"name": "nobody"},
		"acquireTime": %[1]q, "renewTime": %[1]q, "durationSeconds": 60}`
	b.annotateNode(annotationHold, fmt.Sprintf(hold, time.Now().Format(time.RFC3339)))
	defer b.annotateNode(annotationHold, "")
	b.wantFailure(b.leftovers, check.HoldsEnd, "held for nobody")
}

func (b *bed) waitCounts(what string, condition func(check.Counts) bool) {
	b.T.Helper()
	b.Eventually("the checker to count "+what, func(context.Context) error {
		if counts := b.checker.Counts(); !condition(counts) {
			return fmt.Errorf("the counts are %+v", counts)
		}
		return nil
	})
}

// A short soak may have no move or preemption, so this one has the scheduler make each.
func TestRightfulMoveAndPreemptionPass(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{DRA: 2})
	b.run(jobOf("fixed", "claim-2", optedOut, lab.OnNode(b.DRA[1])))
	mover := jobOf("mover", "deploy-claim", preferring(b.node))
	b.run(mover)

	whole := shape{ask: check.Ask{Limit: true, GPUs: wholeGPUs}}
	b.run(newJob("large", whole))
	b.waitRunning(mover)
	b.run(jobOf("pressing", "claim-4", ranked(urgent), lab.OnNode(b.node.Node)))
	b.waitCounts("a move and a preemption", func(c check.Counts) bool {
		return c.Moved == 1 && c.Holds["MakeRoom"] > 0 && c.PreemptedFromDRA == 1
	})
	b.load.clear()
	b.Eventually("nothing to be left", b.leftovers)
}

func preferring(n *node) lab.PodOption {
	return func(pod *corev1.Pod) {
		term := corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{
			{Key: corev1.LabelHostname, Operator: corev1.NodeSelectorOpIn, Values: []string{n.Name}},
		}}
		pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
			PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{{Weight: 100, Preference: term}},
		}}
	}
}
