package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// changingCluster is a control plane whose API server a test replaces.
type changingCluster struct {
	*apicluster.Cluster
	t *testing.T
}

// TestClusterUpgrade has an API server of its own, which emulates older releases.
func TestClusterUpgrade(t *testing.T) {
	t.Parallel()
	shared := apicluster.StartIn(t, filepath.Join("..", "..", ".lab", "upgrade"))
	for _, step := range []struct {
		name string
		run  func(changingCluster)
	}{
		{"the scheduler has a place among tainted nodes", changingCluster.schedulerHasAPlace},
		{"gangs are found", changingCluster.gangsAreFound},
		{"APIs that are not served", changingCluster.unservedAPIs},
		{"from 1.35 to 1.37", changingCluster.upgrade},
	} {
		t.Run(step.name, func(t *testing.T) { step.run(changingCluster{shared.Fresh(t), t}) })
	}
}

func (c changingCluster) schedulerHasAPlace() {
	text, err := c.Helm(c.t.Context(), "template", lab.Release,
		c.Chart(), "--show-only=templates/scheduler/deployment.yaml")
	c.Must(err)
	var deployment appsv1.Deployment
	for document := range strings.SplitSeq(text, "\n---\n") {
		if strings.Contains(document, "\nkind: Deployment\n") {
			c.Must(yaml.Unmarshal([]byte(document), &deployment))
		}
	}
	tainted := func(node *corev1.Node, key string) *corev1.Node {
		node.Labels[corev1.LabelOSStable] = "linux"
		node.Spec.Taints = []corev1.Taint{{Key: key, Effect: corev1.TaintEffectNoSchedule}}
		return node
	}
	gpus := tainted(objects.Node("gpus", 8), "nvidia.com/gpu")
	gpus.Labels["nvidia.com/gpu.count"] = "8"
	c.Create(gpus, tainted(objects.Node("control-plane", 0), "node-role.kubernetes.io/control-plane"))
	// The other node is the emptier, which the stock scheduler would prefer.
	c.Create(lab.NewPod("etcd", objects.BoundTo("control-plane"), requesting(corev1.ResourceCPU, "8")))
	c.Run(apicluster.Scheduler{Stock: true})

	place := func(name string) apicluster.Outcome {
		pod := &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: *deployment.Spec.Template.Spec.DeepCopy()}
		lab.Packed(pod)
		return c.Place(pod)
	}
	if got := place("preferring"); got.Node != "control-plane" {
		c.t.Errorf("the scheduler's pod got %+v, want the node without GPUs", got)
	}
	c.Must(c.Client.Delete(c.t.Context(), objects.Node("control-plane", 0)))
	c.Must(lab.Poll(c.t.Context(), "a pod to go to the GPU node", func(context.Context) error {
		// The scheduler can take a moment to learn that a node has gone.
		switch got := place("tolerating-" + rand.String(8)); got.Node {
		case "gpus":
			return nil
		case "":
			return lab.Abort(fmt.Errorf("it got %+v", got))
		default:
			return errors.New("it went to " + got.Node)
		}
	}))
}

func (c changingCluster) gangsAreFound() {
	c.Create(objects.Node("a", 8))
	c.asKubeScheduler()
	c.wantGangHeldBack("too-large")
}

// wantGangHeldBack needs a cluster with eight free GPUs.
func (c changingCluster) wantGangHeldBack(name string) {
	c.t.Helper()
	c.Create(objects.Gang(name, 2), packedPod(name+"-1", 8, inGroup(name)))
	second := c.Place(packedPod(name+"-2", 8, inGroup(name)))
	first, err := c.Kube.CoreV1().Pods(apicluster.Namespace).Get(c.t.Context(), name+"-1", metav1.GetOptions{})
	c.Must(err)
	if first.Spec.NodeName != "" || first.Status.NominatedNodeName != "" || second.Node != "" {
		c.t.Error("half of a gang was placed")
	}
}

func (c changingCluster) unservedAPIs() {
	c.Must(c.ReplaceAPIServer(c.t.Context(), "--feature-gates=DRADeviceTaintRules=false"))
	insisting := c.asKubeScheduler("--feature-gates=GenericWorkload=true")
	err := insisting.waitExit()
	if err == nil ||
		!strings.Contains(insisting.output(), "GenericWorkload, but the cluster does not serve podgroups") {
		c.t.Errorf("with a gate for an API that is not served, it ended with %v", err)
	}
	c.Create(objects.Node("a", 8))
	c.asKubeScheduler()
	c.wantBound("without-taint-rules", schema.SchedulerName)
}

func (c changingCluster) upgrade() {
	const often = "--cluster-check-interval=500ms"
	ctx := c.t.Context()
	c.Must(c.ReplaceAPIServer(ctx, "--emulated-version=1.35"))
	c.wantInstall(false, "this cluster has no\nMutatingAdmissionPolicy")
	c.Create(objects.Node("a", 8))
	following := c.asKubeScheduler(often)
	c.Run(apicluster.Scheduler{
		Flags: []string{often, "--emulated-version=1.35"}, Config: fmt.Sprintf(namedSchedulerFormat, "pinned"),
	})
	c.wantBound("before", schema.SchedulerName)
	c.wantBound("pinned-before", "pinned")

	c.Must(errors.Join(c.StopAPIServer(ctx), c.StartAPIServer(ctx)))
	if err := following.waitExit(); err != nil || !strings.Contains(following.output(), `to="Kubernetes 1.37`) {
		c.t.Fatalf("after the upgrade it ended with %v", err)
	}
	lease, err := c.Kube.CoordinationV1().Leases(metav1.NamespaceSystem).Get(ctx, "kube-scheduler", metav1.GetOptions{})
	c.Must(err)
	if holder := ptr.Deref(lease.Spec.HolderIdentity, ""); holder != "" {
		c.t.Errorf("%s still holds the lease", holder)
	}
	c.asKubeScheduler()
	c.wantGangHeldBack("upgraded")
	c.wantBound("pinned-after", "pinned")
	c.wantInstall(true, "are routed")
}

func (c changingCluster) wantBound(name, scheduler string) {
	c.t.Helper()
	c.Create(lab.NewPod(name, func(pod *corev1.Pod) { pod.Spec.SchedulerName = scheduler }))
	c.WaitBound(name)
}

// wantInstall checks what the chart's defaults make of the cluster as it is.
func (c changingCluster) wantInstall(routed bool, note string) {
	c.t.Helper()
	out, err := c.Helm(c.t.Context(), "install", lab.Release, c.Chart(),
		"--dry-run=server", "--set=crds.enabled=false,draDriver.deviceClasses=false")
	c.Must(err)
	_, notes, _ := strings.Cut(out, "\nNOTES:\n")
	if strings.Contains(out, "\nkind: MutatingAdmissionPolicy\n") != routed || !strings.Contains(notes, note) {
		c.t.Errorf("want routing %t, and %q in the notes:\n%s", routed, note, notes)
	}
}

const namedSchedulerFormat = `apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: false}
profiles: [{schedulerName: %s}]
`

// The lease outlasts a restart of the API server.
const kubeSchedulerFormat = `apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection: {kubeconfig: %q}
leaderElection: {resourceName: kube-scheduler, leaseDuration: 5m, renewDeadline: 4m, retryPeriod: 500ms}
`

// schedulerProcess is a topo-scorer that may end by itself.
type schedulerProcess struct {
	changingCluster
	log   string
	ended chan error
}

// asKubeScheduler runs topo-scorer with only the rights of the scheduler that it replaces.
func (c changingCluster) asKubeScheduler(flags ...string) *schedulerProcess {
	c.t.Helper()
	dir := c.t.TempDir()
	kubeconfig, err := clientcmd.LoadFromFile(c.Kubeconfig())
	c.Must(err)
	for _, user := range kubeconfig.AuthInfos {
		user.Impersonate = "system:kube-scheduler"
	}
	c.Must(clientcmd.WriteToFile(*kubeconfig, dir+"/kubeconfig"))
	c.Must(os.WriteFile(dir+"/config.yaml", fmt.Appendf(nil, kubeSchedulerFormat, dir+"/kubeconfig"), 0o600))
	log, err := os.Create(dir + "/log")
	c.Must(err)
	defer log.Close()

	cmd := exec.CommandContext(c.t.Context(), c.Program(apicluster.Scheduler{}),
		append(flags, "--config="+dir+"/config.yaml", "--secure-port=0")...)
	// A signal makes it release the lease, for the next step.
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(os.Interrupt) }, 30*time.Second
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	c.Must(cmd.Start())
	p := &schedulerProcess{c, log.Name(), make(chan error, 1)}
	go func() {
		defer close(p.ended)
		p.ended <- cmd.Wait()
	}()
	c.t.Cleanup(func() {
		<-p.ended
		if text := p.output(); c.t.Failed() {
			c.t.Logf("The log of topo-scorer %s ends:\n%s", flags, text[max(len(text)-4000, 0):])
		}
	})
	return p
}

// waitExit returns how the process ended.
func (p *schedulerProcess) waitExit() (result error) {
	p.t.Helper()
	p.Must(lab.Poll(p.t.Context(), "topo-scorer to exit", func(context.Context) error {
		select {
		case result = <-p.ended:
			return nil
		default:
			return errors.New("it still runs")
		}
	}))
	return result
}

func (p *schedulerProcess) output() string {
	text, err := os.ReadFile(p.log)
	p.Must(err)
	return string(text)
}
