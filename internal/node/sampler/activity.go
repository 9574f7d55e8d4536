package sampler

import (
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/schema"
)

// activity is what one sample says of a pod's use of a GPU.
type activity int

const (
	// unread is for a reading that failed.
	unread activity = iota
	// undecidable is for a pod that may be working, where the driver cannot say whose work it is.
	undecidable
	idle
	inUse
)

// podRef names a pod by its API object.
type podRef struct {
	namespace, name string
	uid             types.UID
}

func refOf(h *v1alpha1.Holder) podRef { return podRef{h.Namespace, h.Name, h.UID} }

// podSample is one pod's use of one GPU, through however many of its devices the pod holds.
type podSample struct {
	podRef
	activity activity
	// utilization is in percent.
	utilization *uint32
	memoryBytes *int64
	// idleFor is 0 while the GPU is in use, and nil if that is unknown.
	idleFor *time.Duration
}

// judgeHolders fills in the use of each pod that holds some of the GPU.
func (g *gpuSample) judgeHolders(pods []holders.Pod) {
	for _, device := range schema.Devices(g.status) {
		for i := range device.Holders {
			h := &device.Holders[i]
			if !slices.ContainsFunc(g.pods, func(p podSample) bool { return p.podRef == refOf(h) }) {
				g.pods = append(g.pods, podSample{podRef: refOf(h)})
			}
		}
	}
	for i := range g.pods {
		p := &g.pods[i]
		switch uid := kubeletUID(p.uid, pods); {
		case g.processesKnown && uid != "":
			g.judgeByProcesses(p, uid)
		case len(g.pods) == 1:
			g.judgeByGPU(p)
		}
	}
}

// kubeletUID returns the UID under which a pod's processes run. It differs from the API's for a static pod.
func kubeletUID(uid types.UID, pods []holders.Pod) types.UID {
	if i := slices.IndexFunc(pods, func(p holders.Pod) bool { return p.ObjectUID == uid }); uid != "" && i >= 0 {
		return pods[i].UID
	}
	return uid
}

// judgeByGPU takes all that the GPU does for the pod's work.
func (g *gpuSample) judgeByGPU(p *podSample) {
	p.utilization = g.usage.Utilization
	switch {
	case g.isActive():
		p.activity = inUse
	case g.usage.Utilization != nil:
		p.activity = idle
	}
}

func (g *gpuSample) judgeByProcesses(p *podSample, uid types.UID) {
	isOwn := func(p process) bool { return p.pod == uid }
	p.memoryBytes = g.memoryOf(isOwn)
	hasProcess := slices.ContainsFunc(g.processes, isOwn)
	hasCompany := len(g.pods) > 1 ||
		slices.ContainsFunc(g.processes, func(p process) bool { return !isOwn(p) && p.owner != ownerMPSServer })

	percent, active := g.activityOf(isOwn)
	switch mayBeItsWork := g.mayHideWork(hasProcess); {
	case active:
		p.activity, p.utilization = inUse, &percent
	case mayBeItsWork && !hasCompany && g.isActive():
		g.judgeByGPU(p)
	case mayBeItsWork:
		p.activity = undecidable
	case !hasProcess || g.usage.Active != nil || g.usage.Utilization != nil:
		p.activity, p.utilization = idle, &percent
	}
}

func (g *gpuSample) isActive() bool { return g.runsKernels() || len(g.usage.Active) > 0 }

func (g *gpuSample) runsKernels() bool { return g.usage.Utilization != nil && *g.usage.Utilization > 0 }

// activityOf sums the utilization of the processes that match, and reports whether any was active.
func (g *gpuSample) activityOf(match func(process) bool) (percent uint32, active bool) {
	for _, p := range g.active {
		if match(p) {
			percent, active = percent+g.usage.Active[p.pid], true
		}
	}
	return min(percent, 100), active
}

// mayHideWork reports whether a pod may have worked although none of its processes is listed as active.
func (g *gpuSample) mayHideWork(hasProcess bool) bool {
	isUnknown := func(p process) bool { return p.owner == ownerUnknown }
	switch {
	case slices.ContainsFunc(g.active, isUnknown):
		// A process can start and end between two samples.
		return true
	case g.status.MIGEnabled:
		// The driver tells no activity in MIG mode.
		return hasProcess || slices.ContainsFunc(g.processes, isUnknown)
	case g.runsKernels() && len(g.active) == 0:
		return hasProcess || len(g.processes) == 0
	}
	// The driver counts the work of MPS clients as their server's.
	return hasProcess && slices.ContainsFunc(g.active, func(p process) bool { return p.owner == ownerMPSServer })
}

// memoryOf sums the memory of the processes that match. It returns nil if that of one is unknown.
func (g *gpuSample) memoryOf(match func(process) bool) *int64 {
	var sum int64
	for _, p := range g.processes {
		if !match(p) {
			continue
		}
		if p.memoryBytes == nil {
			return nil
		}
		sum += *p.memoryBytes
	}
	return &sum
}
