package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/dra/watchdog"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const exclusiveMode = "EXCLUSIVE_PROCESS"

func TestMPSClaims(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: H100-80GB\ncount: 3\n")
	// The example's pod is the stock scheduler's, and would race with ours.
	e.Apply("dra-mps.yaml")
	first, second := e.WaitContainer("mps-halves", "first"), e.WaitContainer("mps-halves", "second")
	e.Create(objects.WithInterval(objects.Claim("turns", objects.GPUs(1)), "Medium"))
	e.Create(lab.NewPod("turns", lab.Claim("turns"), lab.Packed))
	restarts := func(pod *corev1.Pod) { pod.Spec.RestartPolicy = corev1.RestartPolicyAlways }
	for name, percent := range map[string]int{"small": 30, "large": 60} {
		e.Create(objects.Claim(name, objects.ComputeShare("10Gi", percent)))
		e.Create(lab.NewPod(name, lab.Claim(name), lab.Packed, restarts))
	}
	turns, small, large := e.WaitRunning("turns"), e.WaitRunning("small"), e.WaitRunning("large")
	settings := map[int][]string{first.GPUs[0]: {exclusiveMode}, turns.GPUs[0]: {"Medium"}}
	e.waitSettings(settings)
	e.wantMPSReply(first, "simulate_client 101 0", "50% 10240M")
	e.wantMPSReply(second, "simulate_client 102 0", "50% 10240M")
	e.wantMPSReply(small, "get_default_active_thread_percentage", "100.0")
	if got := small.Env[mps.EnvThreadPercentage] + " " + small.Env[mps.EnvMemoryLimit]; got != "30 0=10240M" {
		t.Errorf("the share's limits are %q", got)
	}
	halves, shares := e.daemonOf(first), e.daemonOf(small)
	if halves == shares || e.daemonOf(large) != shares || turns.Env[mps.EnvPipeDirectory] != "" {
		t.Fatalf("want one daemon for the claim and one for both shares, got %+v", e.node.MPSDaemons())
	}
	for pid, c := range map[int]lab.Container{halves: second, shares: large} {
		e.wantSharedMemoryOf(pid, c)
	}

	link := filepath.Join(first.Proc, "root", mps.ClaimPipePath, "link")
	e.Must(os.Symlink("control", link))
	if _, err := os.Stat(link); !errors.Is(err, syscall.ELOOP) {
		t.Errorf("following a link in the pipe folder: got %v, want %v", err, syscall.ELOOP)
	}

	// Neither a kill nor a new pod of the driver, nor a new pod of the supervisor, touches a client.
	e.Must(e.node.RestartAgent(t.Context(), lab.DRADriver))
	e.replacePodOf(lab.DRADriver)
	oldSupervisor := e.replacePodOf(lab.MPSSupervisor)
	e.Must(e.node.WaitOffered(t.Context()))
	e.wantUndisturbed(first, second, turns, small, large, oldSupervisor)
	e.wantMPSReply(first, "get_client_list "+e.mpsReply(first, "get_server_list"), "101\n102")
	if e.daemonOf(first) != halves || e.daemonOf(small) != shares {
		t.Errorf("the daemons were started again: %+v", e.node.MPSDaemons())
	}
	e.waitSettings(settings)

	// The watchdog has the server end a client's work before it kills the client.
	e.mpsReply(large, fmt.Sprintf("simulate_client %d 0\nsimulate_client %d 0", small.PID(), large.PID()))
	e.Must(e.node.SetGPUProcesses(large.GPUs[0], lab.GPUProcess{PID: large.PID(), MemoryMiB: 75 << 10, Type: "mps"}))
	e.WaitEvent("large", watchdog.ReasonKilled)
	e.wantMPSReply(small, "get_client_list "+e.mpsReply(small, "get_server_list"), strconv.Itoa(small.PID()))
	e.waitEnded(large)
	e.WaitPod("large", "to restart", func(pod *corev1.Pod) bool {
		status := pod.Status.ContainerStatuses[0]
		return status.RestartCount > 0 && status.State.Running != nil
	})
	large = e.WaitRunning("large")

	// A daemon that dies is reported. Until the next is ready, no container starts.
	log := "/run/nvidia/mps/shares-" + e.gpuUUID(small.GPUs[0]) + "/log/control.log"
	_, err := e.node.Exec(t.Context(), "sh", "-ec", fmt.Sprintf("rm %[1]s; mkdir %[1]s; kill -KILL %d", log, shares))
	e.Must(err)
	e.WaitEvent("small", mps.ReasonIncident)
	e.Must(e.node.Signal(t.Context(), large, "KILL"))
	e.WaitPod("large", "to be refused a restart", func(pod *corev1.Pod) bool {
		last := pod.Status.ContainerStatuses[0].LastTerminationState.Terminated
		return last != nil && strings.Contains(last.Message, "mps/ready")
	})
	_, err = e.node.Exec(t.Context(), "rmdir", log)
	e.Must(err)
	e.Eventually("the shares to find a new daemon", func(context.Context) error {
		_, err := small.MPSCommand("get_server_list")
		return err
	})

	// The last clients end while the driver is down.
	driver, err := e.node.Agent(t.Context(), lab.DRADriver)
	e.Must(err)
	e.Must(e.node.Signal(t.Context(), driver, "STOP"))
	e.Must(e.Client.DeleteAllOf(t.Context(), &corev1.Pod{}, client.InNamespace(e.Namespace)))
	e.waitEnded(first, second, turns, small, large, oldSupervisor)
	e.Must(e.node.Signal(t.Context(), driver, "KILL"))
	e.Eventually("the settings and daemons to go", func(context.Context) error { return e.node.CheckSharingUndone() })
}

func TestPluginSharesByMPS(t *testing.T) {
	t.Parallel()
	e := newPluginEnv(t, "model: T4\ncount: 2\n")
	e.useConfig("mps")
	e.waitOffers(schema.ResourceGPU, 8)
	e.Must(e.node.WaitOffered(t.Context()))
	replica := e.Run("replica", lab.GPUs(1), lab.Packed, func(pod *corev1.Pod) {
		pod.Spec.NodeSelector = map[string]string{"nvidia.com/gpu.sharing-strategy": "mps"}
	})
	e.Create(lab.NewPod("greedy", lab.GPUs(2), lab.Packed))
	if why := e.WaitUnschedulable("greedy"); !strings.Contains(why, "allowed a container only one replica") {
		t.Errorf("the pod with two replicas is told %q", why)
	}
	e.DeletePods("greedy")
	g := e.gpus()[0]
	limit := (g.Memory.Value() - g.ReservedMemory.Value()) / 4 >> 20
	e.wantMPSReply(replica, "simulate_client 101 1000", fmt.Sprintf("25%% %[1]dM %[1]dM", limit))
	e.waitSettings(map[int][]string{replica.GPUs[0]: {exclusiveMode}})
	daemon := e.daemonOf(replica)
	e.wantSharedMemoryOf(daemon, replica)

	// Time-sliced replicas have the same IDs, and must not get the GPU while it has a client.
	e.Must(e.node.RestartAgent(t.Context(), lab.DevicePlugin))
	e.replacePodOf(lab.DevicePlugin)
	e.useConfig("time-sliced")
	faults := []string{"", ""}
	faults[replica.GPUs[0]] = v1alpha1.FaultHeldUnderOldConfig
	e.waitFaults(faults...)
	e.wantUndisturbed(replica)
	if e.daemonOf(replica) != daemon {
		t.Errorf("the daemon was started again: %+v", e.node.MPSDaemons())
	}

	e.DeletePods("replica")
	e.waitFaults("", "")
	e.Eventually("the settings, the daemon and its pod to go", func(ctx context.Context) error {
		containers, err := e.node.Containers(ctx)
		if slices.ContainsFunc(containers, func(c lab.Container) bool { return c.Program == lab.MPSSupervisor }) {
			err = errors.New("the supervisor runs")
		}
		return errors.Join(err, e.node.CheckSharingUndone())
	})
}

func (e nodeEnv) mpsReply(c lab.Container, command string) string {
	e.T.Helper()
	reply, err := c.MPSCommand(command)
	e.Must(err)
	return reply
}

func (e nodeEnv) wantMPSReply(c lab.Container, command, want string) {
	e.T.Helper()
	if got := e.mpsReply(c, command); got != want {
		e.T.Errorf("the daemon of %s replies %q to %s, want %q", c.Pod, got, command, want)
	}
}

// daemonOf returns the PID of the daemon that a container reaches.
func (e nodeEnv) daemonOf(c lab.Container) int {
	e.T.Helper()
	text, err := os.ReadFile(filepath.Join(c.Proc, "root", c.Env[mps.EnvPipeDirectory], "nvidia-cuda-mps-control.pid"))
	e.Must(err)
	pid, err := strconv.Atoi(string(text))
	e.Must(err)
	return pid
}

func (e nodeEnv) wantSharedMemoryOf(daemon int, c lab.Container) {
	e.T.Helper()
	path, err := e.node.Path(e.T.Context(), fmt.Sprintf("/proc/%d/root/dev/shm", daemon))
	e.Must(err)
	daemons, daemonErr := os.Stat(path)
	containers, err := os.Stat(filepath.Join(c.Proc, "root/dev/shm"))
	e.Must(errors.Join(daemonErr, err))
	if !os.SameFile(daemons, containers) {
		e.T.Errorf("%s and its daemon have different shared memory", c.Pod)
	}
}

// waitSettings waits until just these GPUs, by index, have changed settings.
func (e nodeEnv) waitSettings(want map[int][]string) {
	e.T.Helper()
	e.Eventually("the GPUs' settings", func(ctx context.Context) error {
		gpuNode, nodeErr := e.node.GPUNode(ctx)
		changed, err := e.node.ChangedSettings()
		got := map[int][]string{}
		for _, g := range gpuNode.Status.GPUs {
			if settings, ok := changed[g.UUID]; ok {
				got[int(g.Index)] = settings
			}
		}
		if !cmp.Equal(want, got) {
			err = errors.Join(err, fmt.Errorf("they are %v, want %v", got, want))
		}
		return errors.Join(nodeErr, err)
	})
}

// replacePodOf deletes the node's pod of a program, as a rollout does, and waits for the next. It returns the old container.
func (e nodeEnv) replacePodOf(program string) lab.Container {
	e.T.Helper()
	old, err := e.node.Agent(e.T.Context(), program)
	e.Must(err)
	e.Must(e.Kube.CoreV1().Pods(old.Namespace).Delete(e.T.Context(), old.Pod, metav1.DeleteOptions{}))
	e.Eventually("a new pod of "+program, func(ctx context.Context) error {
		containers, err := e.node.Containers(ctx)
		if !slices.ContainsFunc(containers, func(c lab.Container) bool { return c.Program == program && c.Pod != old.Pod }) {
			err = errors.Join(err, errors.New("there is none"))
		}
		return err
	})
	return old
}

func (e nodeEnv) waitEnded(containers ...lab.Container) {
	e.T.Helper()
	e.Eventually("containers to end", func(context.Context) error {
		if i := slices.IndexFunc(containers, func(c lab.Container) bool { return c.Running() }); i >= 0 {
			return fmt.Errorf("that of %s runs", containers[i].Pod)
		}
		return nil
	})
}
