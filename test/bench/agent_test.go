package bench

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	// An idle agent must stay under these.
	agentCorePercent, agentMiB = 1, 60

	agentWindow, scrapeInterval = 90 * time.Second, 15 * time.Second
)

// watchedAgent is the agent that owns a node of 8 GPUs.
type watchedAgent struct {
	lab.Container
	name string
	// held is set if pods hold its GPUs. It is then not idle, and has no target.
	held bool
}

// BenchmarkAgentAtRest measures the agents' pods with sampling at the chart's defaults, while the kubelet probes
// them and their metrics are scraped. Each agent has one node with no pods, and one with a busy pod on every GPU.
func BenchmarkAgentAtRest(b *testing.B) {
	cluster, err := lab.Start(b.Context(), lab.Options{Values: "usage: {interval: 15s, idleAfter: 30m, dcgmNames: false}"})
	lab.Require(b, err)
	b.Cleanup(func() {
		if err := cluster.Stop(context.Background()); err != nil {
			b.Error(err)
		}
	})
	e := cluster.Env(b, lab.Need{Plugin: 2, DRA: 2})
	occupy(e, e.Plugin[1], func(string) lab.PodOption { return lab.GPUs(1) })
	occupy(e, e.DRA[1], func(name string) lab.PodOption {
		e.Create(objects.Claim(name, objects.Share("60Gi")))
		return lab.Claim(name)
	})
	var agents []watchedAgent
	for program, nodes := range map[string][]*lab.Node{lab.DevicePlugin: e.Plugin, lab.DRADriver: e.DRA} {
		for i, state := range []string{"idle", "held"} {
			c, err := nodes[i].Agent(b.Context(), program)
			e.Must(err)
			agents = append(agents, watchedAgent{c, program + "-" + state, state == "held"})
		}
	}

	for b.Loop() {
		start, before := time.Now(), map[string]time.Duration{}
		for _, a := range agents {
			before[a.name] = cpuTime(e, a.Container)
		}
		for time.Since(start) < agentWindow {
			time.Sleep(scrapeInterval)
			for _, a := range agents {
				wantSampled(e, a.Container)
			}
		}
		for _, a := range agents {
			percent := 100 * (cpuTime(e, a.Container) - before[a.name]).Seconds() / time.Since(start).Seconds()
			peak := memoryMiB(e, a.Container, "VmHWM")
			b.Logf("%s: %.2f%% of a core, %.1f MiB at the peak, %.1f MiB anonymous",
				a.name, percent, peak, memoryMiB(e, a.Container, "RssAnon"))
			if !a.held {
				wantAtMost(b, percent, agentCorePercent, a.Program+"-%core")
				wantAtMost(b, peak, agentMiB, a.Program+"-MiB")
			}
		}
	}
}

// occupy runs a pod on each of a node's 8 GPUs, with a process that works there.
func occupy(e *lab.Env, node *lab.Node, request func(pod string) lab.PodOption) {
	var names []string
	for i := range 8 {
		names = append(names, fmt.Sprint(node.Name, "-", i))
		e.Create(lab.NewPod(names[i], lab.OnNode(node), request(names[i])))
	}
	for _, name := range names {
		c := e.WaitRunning(name)
		e.Must(node.SetGPUProcesses(c.GPUs[0], lab.GPUProcess{PID: c.PID(), MemoryMiB: 4096, Utilization: 80}))
	}
}

// wantSampled scrapes an agent, and fails unless it has a sample of every GPU.
func wantSampled(e *lab.Env, agent lab.Container) {
	text, err := e.Kube.CoreV1().Pods(agent.Namespace).ProxyGet("http", agent.Pod, "9400", "metrics", nil).DoRaw(e.T.Context())
	e.Must(err)
	if got := strings.Count(string(text), "\ngpupack_gpu_utilization_ratio{"); got != 8 {
		e.T.Errorf("%s has samples of %d GPUs, want 8", agent.Pod, got)
	}
}

// cpuTime is the user and system time of all threads of a container's process.
func cpuTime(e *lab.Env, c lab.Container) time.Duration {
	// These are the places of utime and stime after the process's name, and their unit on Linux.
	const userField, systemField, tick = 11, 12, 10 * time.Millisecond
	stat, err := os.ReadFile(filepath.Join(c.Proc, "stat"))
	e.Must(err)
	_, rest, _ := strings.Cut(string(stat), ") ")
	var total time.Duration
	for _, field := range strings.Fields(rest)[userField : systemField+1] {
		ticks, err := strconv.Atoi(field)
		e.Must(err)
		total += time.Duration(ticks) * tick
	}
	return total
}

// memoryMiB reads a field of the status of a container's process.
func memoryMiB(e *lab.Env, c lab.Container, field string) float64 {
	status, err := os.ReadFile(filepath.Join(c.Proc, "status"))
	e.Must(err)
	kib, err := strconv.ParseFloat(string(regexp.MustCompile(field + `:\s*(\d+)`).FindSubmatch(status)[1]), 64)
	e.Must(err)
	return kib / 1024
}
