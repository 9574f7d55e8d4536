package placement_test

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/placement"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func usedOutside(gpus ...int) func(*v1alpha1.GPUNodeStatus) {
	return func(status *v1alpha1.GPUNodeStatus) {
		for _, i := range gpus {
			status.GPUs[i].UsedOutsideKubernetes = true
		}
	}
}

// Kubernetes' own allocator says which devices the claims get.
func TestClaimsGetAGPUThatIsUsedOutsideLast(t *testing.T) {
	const threeH100s = "model: H100-80GB\ncount: 3\n"
	const firstOrSecond = "device.attributes['gpupack.io'].index < 2"
	for name, test := range map[string]struct {
		machine       string
		outside       []int
		before, claim *resourceapi.ResourceClaim
		options       []lab.PodOption
		want          []int
	}{
		"a GPU":           {machine: threeH100s, outside: []int{0}, claim: claim(objects.GPUs(1)), want: []int{1}},
		"all of the GPUs": {machine: threeH100s, outside: []int{0}, claim: claim(objects.GPUs(3)), want: []int{0, 1, 2}},
		"that very GPU": {
			machine: threeH100s, outside: []int{0}, claim: claim(objects.GPUs(1, objects.Index(0))), want: []int{0},
		},
		"a share, though it is the fullest": {
			machine: threeH100s, outside: []int{0}, before: claim(objects.Share("10Gi", objects.Index(0))),
			claim: claim(objects.Share("10Gi")), want: []int{1},
		},
		"a MIG device": {machine: threeH100s, outside: []int{0, 1}, claim: claim(objects.MIG("1g.10gb")), want: []int{2}},
		"requests that need a search": {
			machine: threeH100s, outside: []int{0}, claim: claim(objects.GPUs(1), objects.GPUs(1, objects.Index(1))),
			want: []int{1, 2},
		},
		"requests that the first would push onto it": {
			machine: threeH100s, outside: []int{0}, claim: claim(objects.GPUs(1), objects.GPUs(1, firstOrSecond)),
			want: []int{1, 2},
		},
		"an unlinked pair": {machine: objects.OneBridge, outside: []int{0, 1}, claim: claim(objects.GPUs(2)), want: []int{2, 3}},
		"the only linked pair": {
			machine: objects.OneBridge, outside: []int{1}, claim: claim(objects.GPUs(2)), options: []lab.PodOption{nvlink},
			want: []int{1, 3},
		},
		"the only linked pair in two requests": {
			machine: objects.OneBridge, outside: []int{1, 3}, options: []lab.PodOption{nvlink},
			claim: matching(resourceapi.FullyQualifiedName(schema.AttributeProductName),
				claim(objects.Share("50Gi"), objects.Share("50Gi"))),
			want: []int{1, 3},
		},
	} {
		t.Run(name, func(t *testing.T) {
			node := newDRANode(t, test.machine)
			node.report = report(t, test.machine, v1alpha1.ModeDRA, usedOutside(test.outside...))
			if test.before != nil {
				node.place(test.before)
			}
			plan, devices := node.place(test.claim, test.options...)
			var got allocator.Set
			for _, name := range devices {
				got |= allocator.SetOf(int(name[len("gpu-")] - '0'))
			}
			if got != allocator.SetOf(test.want...) || got != plan.GPUs {
				t.Errorf("got %v with the plan %+v, want GPUs %v", devices, plan, test.want)
			}
			if want := (got & allocator.SetOf(test.outside...)).Len(); plan.Cost.LastResorts() != want {
				t.Errorf("the cost counts %d last resorts, want %d", plan.Cost.LastResorts(), want)
			}
		})
	}
}

func TestLimitsGetAGPUThatIsUsedOutsideLast(t *testing.T) {
	for name, test := range map[string]struct {
		options []lab.PodOption
		want    []int
	}{
		"a pair":                   {[]lab.PodOption{lab.GPUs(2)}, []int{0, 2}},
		"a linked pair":            {[]lab.PodOption{lab.GPUs(2), nvlink}, []int{1, 3}},
		"several containers":       {[]lab.PodOption{lab.GPUs(1), objects.Container(2)}, []int{0, 2, 3}},
		"an init container's more": {[]lab.PodOption{objects.Init(3), lab.GPUs(1)}, []int{0, 2, 3}},
		"all":                      {[]lab.PodOption{lab.GPUs(4)}, []int{0, 1, 2, 3}},
	} {
		t.Run(name, func(t *testing.T) {
			status, p := report(t, objects.OneBridge, v1alpha1.ModeDevicePlugin, usedOutside(1)), pod("p", test.options...)
			plan := request(t, p).Plan(t.Context(), newNode(objects.Node("node", 4), nil, status), bestFit)
			if got := slices.Collect(plan.GPUs.All()); plan.Reason != placement.Fits || !slices.Equal(got, test.want) {
				t.Errorf("the plan is %v with GPUs %v, want %v", plan.Reason, got, test.want)
			}
			// Until the GPUNode lists the pod, the model must predict the same.
			if free := newNode(objects.Node("node", 4), []*corev1.Pod{p}, status).FreeGPUs(); free != 0b1111&^plan.GPUs {
				t.Errorf("beside the pod, GPUs %v are free", slices.Collect(free.All()))
			}
		})
	}
}

func TestReplicasOnAGPUThatIsUsedOutsideCostMore(t *testing.T) {
	for want, outside := range [][]int{{0, 1, 2}, {0, 1, 2, 3}} {
		status := report(t, objects.Pairs, v1alpha1.ModeDevicePlugin, func(status *v1alpha1.GPUNodeStatus) {
			usedOutside(outside...)(status)
			for i := range status.GPUs {
				status.GPUs[i].Replicas = 2
			}
		})
		plan := request(t, pod("p", lab.GPUs(1))).Plan(t.Context(), newNode(objects.Node("node", 8), nil, status), bestFit)
		if plan.Reason != placement.Fits || plan.Cost.LastResorts() != want {
			t.Errorf("with GPUs %v used outside, the plan is %+v, want %d last resorts", outside, plan, want)
		}
	}
}

func TestJobPrefersANodeThatHoldsItWithoutAGPUThatIsUsedOutside(t *testing.T) {
	hostWith := func(name string, outside ...int) *placement.Host {
		status := report(t, objects.Pairs, v1alpha1.ModeDevicePlugin, usedOutside(outside...))
		return &placement.Host{Node: newNode(objects.Node(name, 4), nil, status)}
	}
	hosts := []*placement.Host{hostWith("a", 0, 1), hostWith("b", 0)}
	for pods, want := range map[int]string{2: "a", 3: "b", 4: "a"} {
		job := placement.Job{Waiting: []placement.PodSet{podSet(t, pods, lab.GPUs(1))}}
		if got := job.TightestDomain(t.Context(), hosts, nil); len(got) != 1 || got[0].Name != want {
			t.Errorf("%d pods go to %d nodes, first %s, want only %s", pods, len(got), got[0].Name, want)
		}
	}
}
