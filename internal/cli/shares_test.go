package cli

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/why"
	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// withOneSharedGPU has the node a, whose H100 is shared in the given mode.
func withOneSharedGPU(t *testing.T, mode catalog.ShareMode) *server {
	t.Helper()
	s, machine := newServer(t), objects.Machine(t, "{model: H100-80GB, count: 1}")
	s.add(objects.Node("a", 0), objects.GPUNode("a", machine, v1alpha1.ModeDRA))
	for _, slice := range objects.SlicesWithFaults("a", catalog.Inventory{Machine: machine, Mode: mode}, nil, true) {
		s.add(slice)
	}
	return s
}

// sharing adds a pod that runs with a share of that GPU.
func (s *server) sharing(name, memory string, compute, equalShares int64) *corev1.Pod {
	pod, claim := s.running(name, "a", lab.Claim(name)), objects.Claim(name, objects.Share(memory))
	objects.Allocate(claim, pod, "gpu-0", memory)
	consumed := claim.Status.Allocation.Devices.Results[0].ConsumedCapacity
	consumed[schema.CapacityCompute] = *resource.NewQuantity(compute, resource.DecimalSI)
	consumed[schema.CapacityShares] = *resource.NewQuantity(equalShares, resource.DecimalSI)
	s.add(claim)
	return pod
}

// waitingForShare adds the pod p as admission and Kubernetes' claim controller leave it.
func (s *server) waitingForShare(template string, request objects.Request, options ...lab.PodOption) {
	pod := s.waiting(append(options, lab.ClaimTemplate(template))...)
	pod.Status.ResourceClaimStatuses = []corev1.PodResourceClaimStatus{{Name: template, ResourceClaimName: new("made")}}
	s.add(objects.Claim("made", request))
}

func TestWhyAShareIsTooLarge(t *testing.T) {
	s := withOneSharedGPU(t, 1)
	s.waitingForShare("gpupack-share-81920mi", objects.Share("80Gi"))
	s.want("why p", "It needs 80Gi of a GPU", "81920Mi needed", "Ask for at most 81079Mi", "!claim", "!MIG")
}

func TestWhyAnnotationsRuleOutEveryGPU(t *testing.T) {
	s := withOneSharedGPU(t, 1)
	s.waitingForShare("gpupack-share-1024mi-on1", objects.Share("1Gi", "false"), lab.Annotated(schema.AnnotationUseTypes, "T4"))
	s.want("why p", "Its annotations rule out every GPU", `nvidia.com/use-gputype: "T4"`, "NVIDIA H100 80GB HBM3", "!claim")
}

func TestWhyHAMisLimitWasNotTranslated(t *testing.T) {
	s := withOneSharedGPU(t, 1)
	s.waiting(lab.Limit(schema.ResourceHAMiMemory, 3000))
	s.want("why p", "a limit of HAMi's", "schedulerName gpupack", "!Ask with a claim")
}

func TestWhyListsAPodThatWaitsForKAI(t *testing.T) {
	s := withOneSharedGPU(t, 1)
	pod := s.waiting(lab.Annotated(schema.AnnotationKAIFraction, "0.5"))
	pod.Spec.SchedulerName, pod.CreationTimestamp.Time = "kai-scheduler", time.Now().Add(-time.Minute)
	s.want("why", "1 pod: No scheduler named kai-scheduler")
}

func TestWhyNamesTheWatchdogsKill(t *testing.T) {
	s := withOneSharedGPU(t, 1)
	pod := s.sharing("p", "10Gi", 0, 0)
	pod.Status.Phase = corev1.PodFailed
	s.event(pod.UID, "GPUShareKilled", "Killed process 548", 0)
	s.want("why p", "more GPU memory than its share", "Killed process 548")
	if causes := s.explain("p").Causes; causes[0].Reason != why.ShareExceeded {
		t.Errorf("the causes are %+v, want the kill first", causes)
	}
}

func TestMemoryIsNotFreeWithoutAnEqualShare(t *testing.T) {
	s := withOneSharedGPU(t, 2)
	s.sharing("one", "1Gi", 0, 1)
	s.want("top", "78.2Gi (free)", "Largest gap")
	s.sharing("two", "1Gi", 0, 1)
	s.want("top", "a # 0", "!(free)", "!Largest gap")
	s.waitingForShare("gpupack-share-1024mi", objects.Share("1Gi"))
	s.want("why p", "too few equal shares", "!scattered")
}

func TestTopDoesNotAddComputeToMemory(t *testing.T) {
	s := withOneSharedGPU(t, 1)
	s.sharing("busy", "1Gi", 60, 0)
	s.sharing("large", "40Gi", 0, 0)
	s.want("top", "a 6 0", "38.2Gi (free)")
}
