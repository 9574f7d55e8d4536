package upstreamhooks

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestOnlyAPodThatMayWaitForItsDevicesIsNominated(t *testing.T) {
	h := newHarness(t)
	slow := objects.NICSlice("slow")
	for i := range slow.Spec.Devices {
		device := &slow.Spec.Devices[i]
		device.BindingConditions, device.BindingFailureConditions = []string{"Attached"}, []string{"Failed"}
	}
	h.create(objects.Node("quick", 0), objects.NICSlice("quick"), objects.Node("slow", 0), slow)
	for _, name := range []string{"quick", "slow"} {
		h.create(nicClaim(name), newPod(name, lab.Claim(name), lab.OnNode(&lab.Node{Name: name})))
	}
	h.start()
	nominated := func(name string) string {
		pod, err := h.client.CoreV1().Pods(namespace).Get(h.ctx, name, metav1.GetOptions{})
		h.must(err)
		return pod.Status.NominatedNodeName
	}
	h.waitFor("the nomination", func() bool { return nominated("slow") == "slow" })
	h.waitBound("quick")
	if node, stored := nominated("quick"), h.claim("quick").Status.Allocation != nil; node != "" || !stored {
		t.Errorf("the pod was nominated for %q, and its allocation is stored: %t", node, stored)
	}
}
