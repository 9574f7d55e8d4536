package placement_test

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

var withdrawnAt = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// The kubelet offers four of the resource in every case.
func TestWhoHasTheLastWord(t *testing.T) {
	type edit = func(*v1alpha1.GPUNodeStatus)
	unhealthy := func(s *v1alpha1.GPUNodeStatus) {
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
		want               placement.Reason
	}{
		"serving": {want: placement.Fits},
		"an unhealthy GPU": {
			status: unhealthy, reportedAfterwards: time.Hour, want: placement.DevicesWithdrawn,
		},
		"an unhealthy GPU, by an unknown agent": {status: unhealthy, anonymous: true, want: placement.DevicesWithdrawn},
		"an unknown agent's old word": {
			status: unhealthy, anonymous: true, reportedAfterwards: time.Minute, want: placement.Fits,
		},
		"not ready": {
			status: noDriver, reportedAfterwards: time.Minute, want: placement.AgentNotServing,
		},
		"not ready beside another plugin": {status: noDriver, reportedAfterwards: time.Hour, want: placement.Fits},
		"not ready, with its devices listed": {
			status: notReady("HoldersUnknown"), reportedAfterwards: time.Hour, want: placement.AgentNotServing,
		},
		"not ready beside NVIDIA's": {
			status: notReady(v1alpha1.ReasonNVIDIAAgentServing), want: placement.Fits,
		},
		"gone": {
			gone: true, reportedAfterwards: time.Second, want: placement.AgentNotServing,
		},
		"gone, and another plugin has come": {gone: true, reportedAfterwards: time.Minute, want: placement.Fits},
		"labelled for DRA":                  {label: "dra", want: placement.AgentNotServing},
		"labelled wrongly":                  {label: "DRA", want: placement.Fits},
		"handed to DRA":                     {status: byDRA, label: "dra", want: placement.AgentNotServing},
		"a resource of the last config":     {resource: "nvidia.com/gpu.shared", want: placement.AgentNotServing},
		"a network card":                    {resource: "nvidia.com/hostdev", want: placement.Fits},
		"a network card, and no agent":      {resource: "nvidia.com/hostdev", gone: true, want: placement.Fits},
		"what may be renamed GPUs": {
			resource: "nvidia.com/a100", status: noDriver, want: placement.AgentNotServing,
		},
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
			// The cache finds the agent gone unless it is told that it cannot see the pods.
			cache := clusterstate.NewCache(clusterstate.Options{
				Clock: clocktesting.NewFakePassiveClock(withdrawnAt), Unread: clusterstate.Unread{Pods: !test.gone},
			})
			cache.SetAgentStatus("node", r)
			r = cache.AgentStatus("node")
			node, resource := objects.Node("node", 4), schema.ResourceGPU
			if test.resource != "" {
				delete(node.Status.Allocatable, resource)
				resource, node.Status.Allocatable[test.resource] = test.resource, objects.Count(4)
			}
			node.Labels[schema.LabelMode] = test.label
			node.Status.Conditions = []corev1.NodeCondition{
				{Type: corev1.NodeReady, LastHeartbeatTime: metav1.NewTime(withdrawnAt.Add(test.reportedAfterwards))},
			}
			view := newNode(node, nil, r)
			if got := request(t, pod("a", lab.Limit(resource, 4))).Plan(t.Context(), view,
				bestFit).Reason; got != test.want {
				t.Errorf("the reason is %v, want %v", got, test.want)
			}
			if want := test.want != placement.Fits; view.Overstated() != want {
				t.Errorf("Overstated is not %t", want)
			}
			if got := request(t, pod("no-gpu")).Plan(t.Context(), view, bestFit).Reason; got != placement.Fits {
				t.Errorf("the reason on a pod without GPUs is %d", got)
			}
		})
	}
}

// A node has no slices while it drains or, without device taints, if its GPUs are all unhealthy.
func TestAClaimOnANodeWithNoSlices(t *testing.T) {
	result := &resourceapi.DeviceRequestAllocationResult{Driver: schema.DriverName, Pool: "node", Device: "gpu-0"}
	for name, test := range map[string]struct {
		notReady        string
		unhealthy, want bool
	}{
		"unhealthy":              {unhealthy: true, want: true},
		"draining":               {notReady: v1alpha1.ReasonDraining},
		"draining and unhealthy": {notReady: v1alpha1.ReasonDraining, unhealthy: true, want: true},
		"served by NVIDIA":       {notReady: v1alpha1.ReasonNVIDIAAgentServing, unhealthy: true},
	} {
		r := report(t, objects.Pairs, v1alpha1.ModeDRA, func(s *v1alpha1.GPUNodeStatus) {
			if test.notReady != "" {
				notReady(test.notReady)(s)
			}
			if test.unhealthy {
				s.GPUs[0].Fault = &v1alpha1.Fault{Reason: "Lost"}
			}
		})
		if got := newNode(objects.Node("node", 0), nil, r).IsWithdrawn(result); got != test.want {
			t.Errorf("%s: withdrawn is %t", name, got)
		}
	}
}
