package cluster_test

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

var withdrawnAt = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// The kubelet offers four of the resource in every case.
func TestWhoHasTheLastWord(t *testing.T) {
	type edit = func(*v1alpha1.GPUNodeStatus)
	sick := func(s *v1alpha1.GPUNodeStatus) {
		s.GPUs[0].Fault = &v1alpha1.Fault{Reason: "XID", Since: metav1.NewTime(withdrawnAt)}
	}
	noDriver := func(s *v1alpha1.GPUNodeStatus) {
		notReady("NoDriver")(s)
		s.GPUs = nil
	}
	byDRA := func(s *v1alpha1.GPUNodeStatus) { s.Mode = v1alpha1.ModeDRA }
	for name, test := range map[string]struct {
		status             edit
		anonymous, gone    bool
		label              string
		resource           corev1.ResourceName
		reportedAfterwards time.Duration
		want               cluster.Verdict
	}{
		"serving":                            {want: cluster.Fits},
		"a sick GPU":                         {status: sick, reportedAfterwards: time.Hour, want: cluster.Withdrawn},
		"a sick GPU, by an unknown agent":    {status: sick, anonymous: true, want: cluster.Withdrawn},
		"an unknown agent's old word":        {status: sick, anonymous: true, reportedAfterwards: time.Minute, want: cluster.Fits},
		"not ready":                          {status: noDriver, reportedAfterwards: time.Minute, want: cluster.Unserved},
		"not ready beside another plugin":    {status: noDriver, reportedAfterwards: time.Hour, want: cluster.Fits},
		"not ready, with its devices listed": {status: notReady("HoldersUnknown"), reportedAfterwards: time.Hour, want: cluster.Unserved},
		"not ready beside NVIDIA's":          {status: notReady(v1alpha1.ReasonNVIDIAAgentServing), want: cluster.Fits},
		"gone":                               {gone: true, reportedAfterwards: time.Second, want: cluster.Unserved},
		"gone, and another plugin has come":  {gone: true, reportedAfterwards: time.Minute, want: cluster.Fits},
		"labelled for DRA":                   {label: "dra", want: cluster.Unserved},
		"labelled wrongly":                   {label: "DRA", want: cluster.Fits},
		"handed to DRA":                      {status: byDRA, label: "dra", want: cluster.Unserved},
		"a resource of the last config":      {resource: "nvidia.com/gpu.shared", want: cluster.Unserved},
		"a network card":                     {resource: "nvidia.com/hostdev", want: cluster.Fits},
		"a network card, and no agent":       {resource: "nvidia.com/hostdev", gone: true, want: cluster.Fits},
		"what may be renamed GPUs":           {resource: "nvidia.com/a100", status: noDriver, want: cluster.Unserved},
	} {
		t.Run(name, func(t *testing.T) {
			r := report(t, objects.Pairs, v1alpha1.ModeDevicePlugin, func(s *v1alpha1.GPUNodeStatus) {
				if !test.anonymous {
					s.Agent = &v1alpha1.Agent{Namespace: "system", Pod: "agent"}
				}
				if test.status != nil {
					test.status(s)
				}
			})
			if test.gone {
				r = r.WithoutAgent(withdrawnAt)
			}
			node, resource := objects.Node("node", 4), schema.ResourceGPU
			if test.resource != "" {
				delete(node.Status.Allocatable, resource)
				resource, node.Status.Allocatable[test.resource] = test.resource, objects.Count(4)
			}
			node.Labels[schema.LabelMode] = test.label
			node.Status.Conditions = []corev1.NodeCondition{
				{Type: corev1.NodeReady, LastHeartbeatTime: metav1.NewTime(withdrawnAt.Add(test.reportedAfterwards))},
			}
			view := cluster.NewNode(node, nil, r, nil)
			if got := view.Plan(t.Context(), demand(t, pod("a", lab.Limit(resource, 4))), bestFit).Verdict; got != test.want {
				t.Errorf("the verdict is %d, want %d", got, test.want)
			}
			if want := test.want != cluster.Fits; view.Overstated() != want {
				t.Errorf("Overstated is not %t", want)
			}
			if got := view.Plan(t.Context(), demand(t, pod("no-gpu")), bestFit).Verdict; got != cluster.Fits {
				t.Errorf("the verdict on a pod without GPUs is %d", got)
			}
		})
	}
}

// A node has no slices while it drains or, without device taints, if its GPUs are all sick.
func TestAClaimOnANodeWithNoSlices(t *testing.T) {
	result := &resourceapi.DeviceRequestAllocationResult{Driver: schema.DriverName, Pool: "node", Device: "gpu-0"}
	for name, test := range map[string]struct {
		notReady   string
		sick, want bool
	}{
		"sick":              {sick: true, want: true},
		"draining":          {notReady: v1alpha1.ReasonDraining},
		"draining and sick": {notReady: v1alpha1.ReasonDraining, sick: true, want: true},
		"served by NVIDIA":  {notReady: v1alpha1.ReasonNVIDIAAgentServing, sick: true},
	} {
		r := report(t, objects.Pairs, v1alpha1.ModeDRA, func(s *v1alpha1.GPUNodeStatus) {
			if test.notReady != "" {
				notReady(test.notReady)(s)
			}
			if test.sick {
				s.GPUs[0].Fault = &v1alpha1.Fault{Reason: "Lost"}
			}
		})
		if got := cluster.NewNode(objects.Node("node", 0), nil, r, nil).IsWithdrawn(result); got != test.want {
			t.Errorf("%s: withdrawn is %t", name, got)
		}
	}
}
