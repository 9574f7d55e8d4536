package replay

import (
	"context"
	"slices"
	"time"

	"github.com/gpupack/gpupack/internal/defrag"
)

// Moving says which jobs may move.
type Moving struct {
	// Fraction is each job's chance of being movable. A gang never moves.
	Fraction float64
	// Seeds, unless zero, is the number of draws to average over.
	Seeds int
}

// What a move costs a job, in seconds: the time to start again, and its work since a checkpoint.
const (
	restartTime        = 2 * 60
	checkpointInterval = 30 * 60
)

const (
	hour       = int64(time.Hour / time.Second)
	after      = int64(defrag.DefaultAfter / time.Second)
	minRunTime = int64(defrag.DefaultMinRunTime / time.Second)
	coolDown   = int64(defrag.DefaultCoolDown / time.Second)
)

// mover stands for the scheduler's controller with its defaults. It asks the same planner.
type mover struct {
	timeline *timeline
	nodes    *jobNodes
	view     *clusterView
	// movable is indexed like the timeline's jobs.
	movable []bool
	// resumed has, for each running job that has moved, when it went back to work.
	resumed map[*runningJob]int64
	// recent has the times of the moves of the last hour, the oldest first.
	recent []int64
	moves  int
}

func drawMovable(jobs int, fraction float64, seed uint64) []bool {
	movable, random := make([]bool, jobs), newRandom(seed, movableStream)
	for i := range movable {
		movable[i] = random.Float64() < fraction
	}
	return movable
}

// newMover makes itself the timeline's host, to follow the jobs that start and end.
func newMover(t *timeline, nodes *jobNodes, shapes []Node, movable []bool) *mover {
	for i, job := range t.jobs {
		movable[i] = movable[i] && job.GPUs <= nodes.podGPUs
	}
	m := &mover{
		timeline: t, nodes: nodes, view: newClusterView(shapes), movable: movable, resumed: map[*runningJob]int64{},
	}
	t.host = m
	return m
}

func (m *mover) observe(gpus int) { m.nodes.observe(gpus) }
func (m *mover) largestJob() int  { return m.nodes.largestJob() }

func (m *mover) start(ctx context.Context, job *runningJob) {
	m.nodes.start(ctx, job)
	for i, r := range m.nodes.requests(job.gpus) {
		m.view.add(job, r.GPUs, job.members[i].node, m.movable[job.index], m.timeline.now)
	}
}

func (m *mover) startOn(ctx context.Context, job *runningJob, gpus, node int) {
	m.nodes.startOn(ctx, job, gpus, node)
	m.view.add(job, gpus, node, m.movable[job.index], m.timeline.now)
}

func (m *mover) end(job *runningJob) {
	m.view.remove(job)
	m.nodes.end(job)
	delete(m.resumed, job)
}

// targets lists the first waiting job of each size for which enough GPUs are free in all, the
// oldest first. Those behind it in its queue would get the same answer.
func (m *mover) targets() []int {
	var targets []int
	free := m.nodes.freeGPUs()
	for size, queue := range m.timeline.waiting {
		if size <= free {
			targets = append(targets, queue[0])
		}
	}
	slices.Sort(targets)
	return targets
}

// makeRoom carries out one plan, and reports whether there was any.
func (m *mover) makeRoom(ctx context.Context) bool {
	t := m.timeline
	for len(m.recent) > 0 && m.recent[0]+hour <= t.now {
		m.recent = m.recent[1:]
	}
	policy := defrag.Policy{
		MinRunTime: defrag.DefaultMinRunTime, CoolDown: defrag.DefaultCoolDown, OnlySmaller: true,
		MaxMoves: defrag.DefaultMovesPerHour - len(m.recent),
	}
	for _, index := range m.targets() {
		if policy.MaxMoves <= 0 || t.jobs[index].Submitted+after > t.now {
			break
		}
		target := m.view.target(m.nodes.requests(t.jobs[index].GPUs))
		if plan, err := m.view.planner(policy, t.now).MakeRoom(ctx, target); err == nil {
			m.carryOut(ctx, plan, index)
			return true
		}
	}
	return false
}

func (m *mover) carryOut(ctx context.Context, plan *defrag.Plan, index int) {
	t := m.timeline
	victims := make([]*runningJob, len(plan.Moves))
	for i := range plan.Moves {
		move := &plan.Moves[i]
		victims[i] = m.view.jobs[move.Pod]
		resumed, hasMoved := m.resumed[victims[i]]
		if !hasMoved {
			resumed = move.Pod.Status.StartTime.Unix()
		}
		t.delay(victims[i], restartTime+(t.now-resumed)%checkpointInterval)
		m.end(victims[i])
		m.resumed[victims[i]] = t.now + restartTime
		m.view.record(move, t.now)
		m.recent, m.moves = append(m.recent, t.now), m.moves+1
	}
	job := t.dequeue(index)
	for _, start := range plan.Starts {
		m.startOn(ctx, job, gpusOfPod(start.Pod), m.view.indexes[start.Node])
	}
	for i, victim := range victims {
		m.startOn(ctx, victim, victim.gpus, m.view.indexes[plan.Moves[i].To])
	}
}

// nextChance returns the next time at which a plan could come about though no job arrives or ends.
func (m *mover) nextChance() int64 {
	t, targets := m.timeline, m.targets()
	next := int64(never)
	if len(targets) == 0 {
		return next
	}
	consider := func(at int64) {
		if at > t.now {
			next = min(next, at)
		}
	}
	for _, index := range targets {
		consider(t.jobs[index].Submitted + after)
	}
	for _, at := range m.recent {
		consider(at + hour)
		consider(at + coolDown)
	}
	for pod, job := range m.view.jobs {
		if m.movable[job.index] && job.gpus < m.nodes.podGPUs {
			consider(pod.Status.StartTime.Unix() + minRunTime)
		}
	}
	return next
}
