// Package apicluster runs schedulers against a real API server whose nodes are only API objects. Tests
// use it for more nodes than the lab could run, and for states that a working agent would correct at
// once.
package apicluster

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// Namespace holds all pods and claims.
const Namespace = metav1.NamespaceDefault

const parallelRequests = 16

// Cluster is etcd and an API server. A method that fails ends the test.
type Cluster struct {
	*lab.Lab
	tb testing.TB
}

// Start starts a cluster that has objects.Classes, until the test ends.
func Start(tb testing.TB) *Cluster {
	tb.Helper()
	return StartIn(tb, "")
}

// StartIn is Start with a folder of its own, for a cluster that runs beside another.
func StartIn(tb testing.TB, dir string) *Cluster {
	tb.Helper()
	l, err := lab.Start(tb.Context(), lab.Options{Dir: dir, ControlPlaneOnly: true})
	lab.Require(tb, err)
	c := &Cluster{l, tb}
	tb.Cleanup(func() { c.Must(l.Stop(context.Background())) })
	c.Create(AsObjects(objects.Classes())...)
	return c
}

// Fresh returns the cluster for use in a subtest, emptied of nodes and pods.
// Claims stay, as no controller would release them: give each a new name.
func (c *Cluster) Fresh(tb testing.TB) *Cluster {
	tb.Helper()
	fresh := &Cluster{c.Lab, tb}
	fresh.Must(c.Client.DeleteAllOf(tb.Context(), &corev1.Pod{},
		client.InNamespace(Namespace), client.GracePeriodSeconds(0)))
	for _, kind := range []client.Object{&corev1.Node{}, &v1alpha1.GPUNode{}, &resourceapi.ResourceSlice{}} {
		fresh.Must(c.Client.DeleteAllOf(tb.Context(), kind))
	}
	return fresh
}

// Must ends the test if err is not nil.
func (c *Cluster) Must(err error) {
	c.tb.Helper()
	if err != nil {
		c.tb.Fatal(err)
	}
}

// AsObjects converts a list for Create.
func AsObjects[T client.Object](list []T) []client.Object {
	converted := make([]client.Object, len(list))
	for i, object := range list {
		converted[i] = object
	}
	return converted
}

// Create creates objects in any order, GPUNodes with their status.
func (c *Cluster) Create(list ...client.Object) {
	c.tb.Helper()
	group, ctx := errgroup.WithContext(c.tb.Context())
	group.SetLimit(parallelRequests)
	for _, object := range list {
		group.Go(func() error { return c.create(ctx, object) })
	}
	c.Must(group.Wait())
}

func (c *Cluster) create(ctx context.Context, object client.Object) error {
	if namespaced, err := c.Client.IsObjectNamespaced(object); err != nil {
		return err
	} else if namespaced {
		object.SetNamespace(Namespace)
	}
	gpuNode, hasStatus := object.(*v1alpha1.GPUNode)
	if !hasStatus {
		return c.Client.Create(ctx, object)
	}
	bare := &v1alpha1.GPUNode{ObjectMeta: gpuNode.ObjectMeta}
	if err := c.Client.Create(ctx, bare); err != nil {
		return err
	}
	gpuNode.ObjectMeta = bare.ObjectMeta
	return c.Client.Status().Update(ctx, gpuNode)
}

// Scheduler says which scheduler to run. Its scheduler name is always gpupack.
type Scheduler struct {
	// Stock runs kube-scheduler in place of topo-scorer.
	Stock bool
	// Policy sets topo-scorer's default packing policy.
	Policy string
	// Config replaces the config file, all but its clientConnection.
	Config string
	Flags  []string
}

// Usage is the resources that a scheduler has used.
type Usage struct {
	CPU time.Duration
	// PeakBytes is its largest resident size.
	PeakBytes int64
}

// Program returns the path of a scheduler.
func (c *Cluster) Program(s Scheduler) string {
	if s.Stock {
		return filepath.Join(cmp.Or(os.Getenv("GPUPACK_LAB_TOOLS"), c.Repo(".tools", "bin")), "kube-scheduler")
	}
	return c.Repo(".lab", "build", "bin", lab.TopoScorer)
}

// Both schedulers get the same client rate limits, which are too high to throttle either.
const connectionFormat = "clientConnection: {kubeconfig: %q, qps: 5000, burst: 5000}\n"

const defaultConfig = `apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: false}
profiles:
- schedulerName: ` + schema.SchedulerName + "\n"

const argsFormat = `  pluginConfig:
  - name: GPUPack
    args: {apiVersion: gpupack.io/v1alpha1, kind: GPUPackArgs, policy: %q}
`

// Run starts a scheduler, which runs until stop is called or the test ends.
func (c *Cluster) Run(s Scheduler) (stop func() Usage) {
	c.tb.Helper()
	config := fmt.Sprintf(connectionFormat, c.Kubeconfig()) + cmp.Or(s.Config, defaultConfig)
	if s.Policy != "" {
		config += fmt.Sprintf(argsFormat, s.Policy)
	}
	dir := c.tb.TempDir()
	c.Must(os.WriteFile(filepath.Join(dir, "config.yaml"), []byte(config), 0o600))
	log, err := os.Create(filepath.Join(dir, "log"))
	c.Must(err)
	defer log.Close()

	args := append([]string{"--config=" + filepath.Join(dir, "config.yaml"), "--secure-port=0"}, s.Flags...)
	cmd := exec.CommandContext(c.tb.Context(), c.Program(s), args...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	c.Must(cmd.Start())

	stop = sync.OnceValue(func() Usage {
		usage := Usage{PeakBytes: peakBytes(cmd.Process.Pid)}
		_ = cmd.Process.Kill() // It fails only if the process has ended.
		_ = cmd.Wait()         // It reports the kill.
		usage.CPU = cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
		return usage
	})
	c.tb.Cleanup(func() {
		stop()
		text, err := os.ReadFile(log.Name())
		if _, report, found := strings.Cut(string(text), "WARNING: DATA RACE"); found {
			c.tb.Errorf("The scheduler has a data race:%.8000s", report)
		}
		if c.tb.Failed() && err == nil {
			const tail = 8000
			c.tb.Logf("The scheduler's log ends:\n%s", text[max(len(text)-tail, 0):])
		}
	})
	return stop
}

// peakBytes reads /proc, because the figure in a child's rusage starts from its
// parent's size. It is zero for a process that has ended.
func peakBytes(pid int) int64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, line, _ := bytes.Cut(status, []byte("VmHWM:"))
	var kibibytes int64
	_, _ = fmt.Sscan(string(line), &kibibytes)
	return kibibytes << 10
}
