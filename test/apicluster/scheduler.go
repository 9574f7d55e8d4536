package apicluster

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
)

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
	_, stop = c.start(s)
	return stop
}

func (c *Cluster) start(s Scheduler) (pid int, stop func() Usage) {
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
		// The log of a benchmark that misses its target would only bury the figures.
		if _, isBenchmark := c.tb.(*testing.B); c.tb.Failed() && !isBenchmark && err == nil {
			const tail = 8000
			c.tb.Logf("The scheduler's log ends:\n%s", text[max(len(text)-tail, 0):])
		}
	})
	return cmd.Process.Pid, stop
}
