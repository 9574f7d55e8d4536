package e2e

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/dra/watchdog"
	"github.com/gpupack/gpupack/test/lab"
)

// waitDriverMetric waits until the DRA driver's metrics have a line.
func (e draEnv) waitDriverMetric(format string, args ...any) {
	e.T.Helper()
	line := fmt.Sprintf(format, args...)
	e.Eventually("the metric "+line, func(ctx context.Context) error {
		agent, err := e.node.Agent(ctx, lab.DRADriver)
		if err != nil {
			return err
		}
		metrics, err := e.Kube.CoreV1().Pods(agent.Namespace).ProxyGet("http", agent.Pod, "9400", "metrics", nil).DoRaw(ctx)
		if err == nil && !strings.Contains(string(metrics), "\n"+line+"\n") {
			err = errors.New("the driver does not export it")
		}
		return err
	})
}

func (e draEnv) gpuUUID(index int) string {
	e.T.Helper()
	gpuNode, err := e.node.GPUNode(e.T.Context())
	e.Must(err)
	return gpuNode.Status.GPUs[index].UUID
}

func TestWatchdogStopsOnlyTheOffender(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: H100-80GB\ncount: 2\n")
	onGPU := func(index int) string { return draSelect(fmt.Sprint("gpu.uuid == '", e.gpuUUID(index), "'")) }
	// Root could kill root's processes without any capability.
	notRoot := func(pod *corev1.Pod) {
		pod.Spec.SecurityContext = &corev1.PodSecurityContext{RunAsUser: new(int64(1000))}
	}
	e.submit("offender", draShare("20Gi", onGPU(0)), notRoot)
	e.submit("neighbour", draShare("40Gi", onGPU(0)))
	e.submit("lone", draShare("10Gi", onGPU(1)))
	offender, neighbour, lone := e.WaitRunning("offender"), e.WaitRunning("neighbour"), e.WaitRunning("lone")
	hostProcess := e.StartHostProcess(e.node)

	// The lone overuser starts first, so its excess has lasted longer than the offender's.
	e.Must(e.node.SetGPUProcesses(1, lab.GPUProcess{PID: lone.PID(), MemoryMiB: 70 << 10}))
	e.WaitEvent("lone", watchdog.ReasonExceeded)
	e.waitDriverMetric("gpupack_share_excess_bytes{claim=\"lone\",tenant_namespace=%q,uuid=%q} %g",
		e.Namespace, e.gpuUUID(1), float64(60<<30))

	overrun := func(c lab.Container) {
		e.Must(e.node.SetGPUProcesses(0,
			lab.GPUProcess{PID: c.PID(), MemoryMiB: 35 << 10},
			lab.GPUProcess{PID: neighbour.PID(), MemoryMiB: 30 << 10},
			lab.GPUProcess{PID: hostProcess, MemoryMiB: 10 << 10}))
	}
	overrun(offender)
	e.WaitEvent("offender", watchdog.ReasonExceeded)
	want := fmt.Sprintf("Killed process %d in container main of pod offender, which had 35840Mi", offender.PID())
	if event := e.WaitEvent("offender", watchdog.ReasonKilled); !strings.HasPrefix(event.Message, want) {
		t.Errorf("the Event says %q, want %q", event.Message, want)
	}
	e.WaitPod("offender", "restarted after a SIGKILL", func(pod *corev1.Pod) bool {
		status := pod.Status.ContainerStatuses[0]
		last := status.LastTerminationState.Terminated
		return last != nil && last.ExitCode == 137 && status.State.Running != nil
	})

	// A new agent finds the shares in its checkpoints, and the new container by its cgroup.
	e.Must(e.node.RestartAgent(t.Context(), lab.DRADriver))
	overrun(e.WaitRunning("offender"))
	e.waitDriverMetric("gpupack_share_kills_total{tenant_namespace=%q} 1", e.Namespace)

	e.wantUndisturbed(neighbour, lone)
	if _, err := e.node.Exec(t.Context(), "grep", "-q", "^State:.S", "/proc/"+strconv.Itoa(hostProcess)+"/status"); err != nil {
		t.Errorf("the host's process has ended: %v", err)
	}
}

// replaceDriver takes the release's agents off the node, and runs a changed copy of the DRA driver's pod there.
func (e draEnv) replaceDriver(change func(*corev1.PodSpec)) {
	e.T.Helper()
	ctx := e.T.Context()
	var daemonSet appsv1.DaemonSet
	e.Must(e.Client.Get(ctx, client.ObjectKey{Namespace: lab.SystemNamespace, Name: "gpupack-dra-driver"}, &daemonSet))
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: lab.SystemNamespace, Name: e.Namespace},
		Spec:       daemonSet.Spec.Template.Spec,
	}
	pod.Spec.NodeName, pod.Spec.NodeSelector = e.node.Name, nil
	change(&pod.Spec)
	e.Must(e.node.SetLabel(ctx, lab.LabelSimulated, ""))
	e.Create(pod)
}

func TestWatchdogSaysWhenItIsBlind(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: H100-80GB\ncount: 1\n")
	uuid := e.gpuUUID(0)
	e.submit("offender", draShare("20Gi"))
	e.submit("neighbour", draShare("50Gi"))
	offender, neighbour := e.WaitRunning("offender"), e.WaitRunning("neighbour")
	e.waitDriverMetric("gpupack_watchdog_blind{uuid=%q} 0", uuid)

	e.replaceDriver(func(pod *corev1.PodSpec) { pod.HostPID = false })
	e.waitCondition(v1alpha1.ModeDRA, true, "the watchdog cannot see processes: the agent is not in the host's PID namespace")
	e.Must(e.node.SetGPUProcesses(0, lab.GPUProcess{PID: offender.PID(), MemoryMiB: 60 << 10}))
	if event := e.WaitEvent(e.node.Name, watchdog.ReasonImpaired); !strings.Contains(event.Message, "needs hostPID") {
		t.Errorf("the Event says %q", event.Message)
	}
	e.waitDriverMetric("gpupack_watchdog_blind{uuid=%q} 1", uuid)
	e.wantUndisturbed(offender, neighbour)
}
