package nvml

import (
	"context"
	"slices"
	"sync"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"golang.org/x/time/rate"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// An NVLink call holds the driver's lock on all GPUs for about 30 ms, during
// which workloads wait. These intervals keep that under 1% of the time.
const (
	// sampleInterval is the pause between checks of one link, taken in turn.
	sampleInterval = 6 * time.Second
	// linkCallInterval bounds the average rate of link calls, whatever asks for them.
	linkCallInterval = 4 * time.Second
)

// minLinkedGPUs is the fewest GPUs that have a topology. With fewer, no link is read.
const minLinkedGPUs = 2

// linkXIDs are the errors that may come with a change in a GPU's links.
var linkXIDs = []int{74, 136, 144, 145, 146, 147, 148, 149, 150, 155}

// linkReader keeps the client's wiring up to date for one session. It has a
// goroutine of its own, because link calls are slow and wait for any hung GPU.
//
// It reads all of a GPU's links at first, and when there is a sign of change. In
// between it samples single links, for the changes that give no sign.
type linkReader struct {
	has    capabilities
	wiring *wiring
	budget *rate.Limiter

	wakeups chan struct{}
	cancel  context.CancelFunc
	done    chan struct{}

	mu   sync.Mutex
	gpus []reading
	// due holds the UUIDs of the GPUs to read.
	due map[string]bool
	// nextRound is closed when a round that has not yet begun is over.
	nextRound chan struct{}

	// These belong to the goroutine. tried holds the GPUs that have been read in
	// this session, and verified those for which no call failed.
	measured        map[pair]bool
	tried, verified map[string]bool
	samples         int
}

func (c *Client) startLinkReader(ctx context.Context, s *session) *linkReader {
	ctx, cancel := context.WithCancel(ctx)
	r := &linkReader{
		has: s.has, wiring: c.wiring,
		budget:  rate.NewLimiter(rate.Every(linkCallInterval), s.system.count*gonvml.NVLINK_MAX_LINKS),
		wakeups: make(chan struct{}, 1), cancel: cancel, done: make(chan struct{}),
		due: map[string]bool{}, nextRound: make(chan struct{}),
		measured: map[pair]bool{}, tried: map[string]bool{}, verified: map[string]bool{},
	}
	go r.run(ctx, c.timing.sample)
	return r
}

// stop ends the reader. It waits for a running call only up to the limit; no other call follows a hung one.
func (r *linkReader) stop(limit time.Duration) {
	r.cancel()
	select {
	case <-r.done:
	case <-time.After(limit):
	}
}

// update takes a poll's readings. If a GPU is new to the session, it returns a
// channel that is closed once that has been read, as far as it can be.
func (r *linkReader) update(readings []reading) (firstRead <-chan struct{}) {
	if len(readings) < minLinkedGPUs {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, now := range readings {
		var before reading
		if r.gpus != nil {
			before = r.gpus[i]
		}
		switch {
		case now.gpu.UUID == "":
			continue
		case now.gpu.UUID != before.gpu.UUID:
			r.due[now.gpu.UUID], firstRead = true, r.nextRound
		case linksMayDiffer(&before.gpu, &now.gpu):
			r.due[now.gpu.UUID] = true
		case now.responsive() == before.responsive():
			continue
		}
		r.wake()
	}
	r.gpus = readings
	return firstRead
}

func linksMayDiffer(before, now *gpu.GPU) bool {
	return before.MIG.Enabled != now.MIG.Enabled || before.Lost != now.Lost ||
		before.Vitals.FabricPending != now.Vitals.FabricPending
}

// readAgain asks for all of a GPU's links to be read.
func (r *linkReader) readAgain(uuid string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.due[uuid] = true
	r.wake()
}

func (r *linkReader) wake() {
	select {
	case r.wakeups <- struct{}{}:
	default:
	}
}

func (r *linkReader) readings() []reading {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.gpus
}

func (r *linkReader) run(ctx context.Context, interval time.Duration) {
	defer close(r.done)
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
			r.sample(ctx)
		case <-r.wakeups:
		}
		r.round(ctx)
	}
}

// sample checks one link. Successive samples take the GPUs in turn, to find soon a GPU that has lost or gained many
// links. Each GPU starts at another link number, to find soon a failed switch, which has the same numbers on all.
func (r *linkReader) sample(ctx context.Context) {
	gpus := slices.DeleteFunc(slices.Clone(r.readings()), func(g reading) bool { return !g.reportsLinks() })
	if len(gpus) == 0 || !r.has.nvlink {
		return
	}
	lap, place := r.samples/len(gpus), r.samples%len(gpus)
	g := gpus[place]
	ends := r.wiring.linksOf(g.gpu.UUID)
	link := (lap + place) % max(len(ends), 1)
	r.samples++
	query := linkQuery{linkReader: r, of: g, known: ends}
	if end, err := query.end(ctx, link); err == nil && end != endAt(ends, link) {
		r.readAgain(g.gpu.UUID)
	}
}

// round reads the links of the GPUs that are due. A GPU that cannot be read stays due for the next round.
func (r *linkReader) round(ctx context.Context) {
	r.mu.Lock()
	gpus, over := r.gpus, r.nextRound
	r.nextRound = make(chan struct{})
	var due []reading
	for _, g := range gpus {
		if r.due[g.gpu.UUID] && g.reportsLinks() {
			due = append(due, g)
			delete(r.due, g.gpu.UUID)
		}
	}
	r.mu.Unlock()
	defer close(over)

	r.wiring.set(nil, r.measurePCIe(ctx, gpus))
	links, gained := Links{}, false
	for _, g := range due {
		uuid := g.gpu.UUID
		known := r.wiring.linksOf(uuid)
		query := linkQuery{linkReader: r, of: g, known: known, free: !r.tried[uuid]}
		ends, err := query.all(ctx)
		r.tried[uuid] = r.tried[uuid] || err == nil
		if err == nil && !query.failed {
			r.verified[uuid] = true
		} else {
			r.mu.Lock()
			r.due[uuid] = true
			r.mu.Unlock()
		}
		if err == nil {
			links[uuid], gained = ends, gained || countUp(ends) > countUp(known)
		}
	}
	// The links are stored all at once, so that no topology shows a half-read machine.
	r.wiring.set(links, nil)
	if gained {
		r.readOtherEnds(gpus, links)
	}
}

// readOtherEnds queues the other GPUs that have a link down, since it may be the far end of one that just came up.
func (r *linkReader) readOtherEnds(gpus []reading, justRead Links) {
	for _, g := range gpus {
		ends := r.wiring.linksOf(g.gpu.UUID)
		if _, read := justRead[g.gpu.UUID]; !read && slices.Contains(ends, linkDown) {
			r.readAgain(g.gpu.UUID)
		}
	}
}

var pcieLevels = map[gonvml.GpuTopologyLevel]gpu.PCIeLevel{
	gonvml.TOPOLOGY_INTERNAL:   gpu.PCIeSameBoard,
	gonvml.TOPOLOGY_SINGLE:     gpu.PCIeSingleBridge,
	gonvml.TOPOLOGY_MULTIPLE:   gpu.PCIeSeveralBridges,
	gonvml.TOPOLOGY_HOSTBRIDGE: gpu.PCIeHostBridge,
	gonvml.TOPOLOGY_NODE:       gpu.PCIeNUMANode,
	gonvml.TOPOLOGY_SYSTEM:     gpu.PCIeSystem,
}

// measurePCIe finds the level of each pair of GPUs that answer, once a session.
func (r *linkReader) measurePCIe(ctx context.Context, gpus []reading) map[pair]gpu.PCIeLevel {
	levels := map[pair]gpu.PCIeLevel{}
	for i, a := range gpus {
		for _, b := range gpus[i+1:] {
			key := pairOf(a, b)
			if !a.responsive() || !b.responsive() || r.measured[key] || ctx.Err() != nil {
				continue
			}
			switch level, code := a.handle.GetTopologyCommonAncestor(b.handle); {
			case code == gonvml.SUCCESS:
				levels[key], r.measured[key] = pcieLevels[level], true
			case unavailable(code):
				levels[key], r.measured[key] = gpu.PCIeUnknown, true
			}
		}
	}
	return levels
}
