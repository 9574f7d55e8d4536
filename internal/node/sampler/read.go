package sampler

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// Hardware is what a sampler needs of the driver. [nvml.Client] implements it.
type Hardware interface {
	Usage(ctx context.Context, uuid string) (nvml.Usage, error)
	Processes(ctx context.Context, uuid string) (nvml.ProcessList, error)
}

// owner says whose a process is.
type owner int

const (
	ownerUnknown owner = iota
	ownerPod
	// ownerHost is for a process outside Kubernetes.
	ownerHost
	// ownerMPSServer works for its clients, wherever it runs.
	ownerMPSServer
	// ownerAgent is this program, which may run in no pod.
	ownerAgent
)

// process is a process on a GPU.
type process struct {
	pid   int
	owner owner
	// pod is the kubelet's UID, and empty for a process that is in no pod.
	pod         types.UID
	memoryBytes *int64
}

// gpuSample is the use of one GPU.
type gpuSample struct {
	status *v1alpha1.GPUStatus
	usage  nvml.Usage
	// processesKnown is set if processes has all that are on the GPU. active then has those of
	// usage.Active, which may have ended.
	processesKnown    bool
	processes, active []process
	pods              []podSample
}

func (s *Sampler) read(ctx context.Context, node *Node, previous *sample) *sample {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	next := &sample{time: s.clock.Now(), node: node, processesHidden: s.proc.CheckHostPID()}
	var reads sync.WaitGroup
	for i := range node.Status.GPUs {
		g := &gpuSample{status: &node.Status.GPUs[i]}
		if g.status.UUID == "" {
			continue
		}
		next.gpus = append(next.gpus, g)
		reads.Go(func() {
			if node.Hardware != nil {
				if err := s.readGPU(ctx, next, g, previous.processesOn(g.status.UUID)); err != nil {
					klog.FromContext(ctx).V(4).Info("Cannot sample a GPU", "gpu", g.status.UUID, "err", err)
				}
			}
			g.judgeHolders(node.Pods)
		})
	}
	reads.Wait()
	return next
}

// readGPU fills in as much as can be read. earlier has the GPU's processes at the last sample.
func (s *Sampler) readGPU(ctx context.Context, of *sample, g *gpuSample, earlier []process) (err error) {
	g.usage, err = of.node.Hardware.Usage(ctx, g.status.UUID)
	if err != nil || of.processesHidden != nil {
		return err
	}
	list, err := of.node.Hardware.Processes(ctx, g.status.UUID)
	if err != nil {
		return err
	}
	if list.Hidden() {
		return errors.New("its memory is in use, but the driver lists no process")
	}
	g.processesKnown = true
	for _, listed := range list.Processes {
		p := identify(s.proc, listed.PID, earlier)
		p.memoryBytes = listed.MemoryBytes
		g.processes = append(g.processes, p)
	}
	for pid := range g.usage.Active {
		p, listed := find(g.processes, pid)
		if !listed {
			p = identify(s.proc, pid, earlier)
		}
		g.active = append(g.active, p)
	}
	return nil
}

// identify finds a process's owner. One that has ended keeps the owner that it had.
func identify(proc holders.ProcFS, pid int, earlier []process) process {
	found, err := proc.Identify(pid)
	p := process{pid: pid, pod: found.Pod}
	switch {
	case err != nil:
		known, _ := find(earlier, pid)
		p.owner, p.pod = known.owner, known.pod
	case pid == os.Getpid():
		p.owner = ownerAgent
	case proc.IsMPSServer(pid):
		p.owner = ownerMPSServer
	case found.Pod == "":
		p.owner = ownerHost
	default:
		p.owner = ownerPod
	}
	return p
}

func find(processes []process, pid int) (process, bool) {
	if i := slices.IndexFunc(processes, func(p process) bool { return p.pid == pid }); i >= 0 {
		return processes[i], true
	}
	return process{}, false
}

func (s *sample) processesOn(uuid string) []process {
	if s == nil {
		return nil
	}
	if i := slices.IndexFunc(s.gpus, func(g *gpuSample) bool { return g.status.UUID == uuid }); i >= 0 {
		return s.gpus[i].processes
	}
	return nil
}
