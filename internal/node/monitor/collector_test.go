package monitor

import (
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus/testutil"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

func TestNodeMetrics(t *testing.T) {
	type (
		device = v1alpha1.DeviceStatus
		holder = v1alpha1.Holder
	)
	share := holder{Namespace: "shares", Claim: "one", Memory: new(resource.MustParse("20Gi"))}
	m := New(v1alpha1.ModeDRA, clock.RealClock{})
	otherPod := share
	otherPod.Name = "other"
	serving := metav1.Condition{Status: metav1.ConditionTrue, Reason: "Serving"}
	m.Set(serving, &v1alpha1.GPUNodeStatus{Mode: v1alpha1.ModeDRA, GPUs: []v1alpha1.GPUStatus{
		{},
		{DeviceStatus: device{Fault: &v1alpha1.Fault{Reason: v1alpha1.FaultDeviceFilesMissing}}},
		{DeviceStatus: device{Fault: &v1alpha1.Fault{Reason: v1alpha1.FaultNoMIGDevices}}},
		{DeviceStatus: device{Fault: &v1alpha1.Fault{Reason: v1alpha1.FaultDriverUnavailable}}},
		{MemorySlices: 8, MIGDevices: []v1alpha1.MIGDeviceStatus{{Profile: "3g.40gb", Size: 4}}},
		{Hidden: true},
		{DeviceStatus: device{Fault: &v1alpha1.Fault{Reason: "Cordoned"}}},
		{DeviceStatus: device{Fault: &v1alpha1.Fault{Reason: "XID"}, Holders: []holder{{Namespace: "whole"}}}},
		{DeviceStatus: device{Replicas: 4, Holders: []holder{{Namespace: "replicas", Replicas: 3}}}},
		{Memory: new(resource.MustParse("80Gi")), DeviceStatus: device{Holders: []holder{share, otherPod}}},
		{MemorySlices: 8, MIGDevices: []v1alpha1.MIGDeviceStatus{
			{Profile: "3g.40gb", Size: 4, DeviceStatus: device{Holders: []holder{{Namespace: "mig"}}}},
		}},
	}})
	err := testutil.GatherAndCompare(m.registry, strings.NewReader(`
# HELP gpupack_allocated_gpus GPUs held by the pods of a namespace. `+
		`A replica, memory share or MIG device counts as its part of a GPU.
# TYPE gpupack_allocated_gpus gauge
gpupack_allocated_gpus{tenant_namespace="mig"} 0.5
gpupack_allocated_gpus{tenant_namespace="replicas"} 0.75
gpupack_allocated_gpus{tenant_namespace="shares"} 0.25
gpupack_allocated_gpus{tenant_namespace="whole"} 1
# HELP gpupack_gpus Physical GPUs of the node by state: free, allocated (in whole or part), `+
		`sliced (into MIG devices, none held), sick, cordoned, hidden or unavailable.
# TYPE gpupack_gpus gauge
gpupack_gpus{state="allocated"} 3
gpupack_gpus{state="cordoned"} 1
gpupack_gpus{state="free"} 1
gpupack_gpus{state="hidden"} 1
gpupack_gpus{state="sick"} 3
gpupack_gpus{state="sliced"} 1
gpupack_gpus{state="unavailable"} 1
`), "gpupack_allocated_gpus", "gpupack_gpus")
	if err != nil {
		t.Error(err)
	}
}

func TestPodsAddUpToTheirNamespace(t *testing.T) {
	holder := func(pod, claim, memory string) v1alpha1.Holder {
		return v1alpha1.Holder{Namespace: "team", Name: pod, Claim: claim, Memory: new(resource.MustParse(memory))}
	}
	m := New(v1alpha1.ModeDRA, clock.RealClock{})
	m.Set(metav1.Condition{Status: metav1.ConditionTrue}, &v1alpha1.GPUNodeStatus{
		Mode: v1alpha1.ModeDRA,
		GPUs: []v1alpha1.GPUStatus{{
			Product: "NVIDIA A100-SXM4-80GB", Memory: new(resource.MustParse("80Gi")),
			DeviceStatus: v1alpha1.DeviceStatus{UUID: "GPU-0", Holders: []v1alpha1.Holder{
				holder("a", "common", "20Gi"), holder("a", "own", "40Gi"), holder("b", "common", "20Gi"),
			}},
		}},
	})
	err := testutil.GatherAndCompare(m.registry, strings.NewReader(`
# HELP gpupack_pod_allocated_gpus The part of a GPU that a pod holds. Pods that share a claim have equal parts of it.
# TYPE gpupack_pod_allocated_gpus gauge
gpupack_pod_allocated_gpus{gpu="0",model="NVIDIA-A100-SXM4-80GB",tenant_namespace="team",tenant_pod="a",uuid="GPU-0"} 0.625
gpupack_pod_allocated_gpus{gpu="0",model="NVIDIA-A100-SXM4-80GB",tenant_namespace="team",tenant_pod="b",uuid="GPU-0"} 0.125
`), "gpupack_pod_allocated_gpus")
	if err != nil {
		t.Error(err)
	}
}
