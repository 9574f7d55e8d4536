// Package scenario holds the cases that `make demo` shows and the lab tests
// check. Each runs manifests from deployments/examples, and is judged by the
// /dev/nvidia* nodes inside the running containers.
package scenario

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/test/lab"
)

// Case is one thing that gpupack does.
type Case struct {
	// Name is the subtest's, and Title the demo's heading.
	Name, Title string
	Need        lab.Need
	// Run reports through the Env's T: Logf narrates, and Errorf fails the case.
	Run func(*lab.Env)
}

// All returns the cases in the order in which the demo shows them.
func All() []Case {
	return []Case{
		linkedPair(), migSlice(), memoryShares(), packing(), stockSpreads(), waitsForRoom(), tour(),
		preemption(), makeRoom(), production(),
	}
}

// start creates objects one by one, and lets each pod run before the next is
// made. It returns what the pods got.
func start(e *lab.Env, objects ...client.Object) []lab.Container {
	e.T.Helper()
	var containers []lab.Container
	for _, object := range objects {
		e.Create(object)
		if pod, ok := object.(*corev1.Pod); ok {
			containers = append(containers, show(e, pod.Name))
		}
	}
	return containers
}

// show waits until a pod runs, and tells which GPUs it got on which node.
func show(e *lab.Env, pod string) lab.Container {
	e.T.Helper()
	c := e.WaitRunning(pod)
	var devices []string
	for _, device := range c.Devices {
		if !commonDevice(device) {
			devices = append(devices, device)
		}
	}
	if len(devices) == 0 {
		devices = []string{"no GPU"}
	}
	e.T.Logf("%-11s %-9s %s", pod, c.Node, strings.Join(devices, " "))
	return c
}

// commonDevice reports whether a device node comes with any GPU.
func commonDevice(path string) bool {
	return path == "/dev/nvidiactl" || path == "/dev/nvidia-modeset" || strings.HasPrefix(path, "/dev/nvidia-uvm")
}

// showPending waits until a pod is unschedulable for lack of GPUs, and logs the reason.
func showPending(e *lab.Env, pod string) {
	e.T.Helper()
	// These cases use no priorities, so the part of the message about preemption is dropped.
	reason, _, _ := strings.Cut(e.WaitUnschedulable(pod), " preemption:")
	e.T.Logf("%-11s %-9s %s", pod, "Pending", reason)
	if !strings.Contains(reason, "2 Insufficient nvidia.com/gpu") {
		e.T.Errorf("the reason does not say that both nodes lack GPUs")
	}
}

// wantGPUs fails the test unless a container has that many GPUs.
func wantGPUs(e *lab.Env, c lab.Container, count int) {
	e.T.Helper()
	if len(c.GPUs) != count {
		e.T.Errorf("%s has GPUs %v, want %d of them", c.Pod, c.GPUs, count)
	}
}
