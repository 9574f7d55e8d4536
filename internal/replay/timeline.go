package replay

import (
	"container/heap"
	"context"
	"maps"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// never is later than any event.
const never = math.MaxInt64

// host is what jobs run on.
type host interface {
	// observe is told of a job that has arrived.
	observe(gpus int)
	// largestJob returns the GPUs of the largest job that could start now. Any smaller one could too.
	largestJob() int
	start(context.Context, *runningJob)
	end(*runningJob)
}

// timeline is a cluster with jobs that wait, run and leave.
type timeline struct {
	host host
	// mover is nil if no job moves.
	mover *mover
	// jobs is sorted, and each of them fits the empty cluster.
	jobs []Job
	now  int64
	// waiting has a queue of indexes into jobs for each size of job.
	waiting map[int][]int
	running departures
	waited  map[int]waitSum
}

type waitSum struct {
	jobs    int
	seconds float64
}

// runningJob is a job that has its GPUs.
type runningJob struct {
	// index is its position in the timeline's jobs, and position that in the departures.
	index, position int
	gpus            int
	ends            int64
	members         []member
}

// member is one of a running job's pods.
type member struct {
	pod  *corev1.Pod
	node int
}

func newTimeline(h host, jobs []Job) *timeline {
	return &timeline{host: h, jobs: jobs, waiting: map[int][]int{}, waited: map[int]waitSum{}}
}

// run replays the jobs until all have started.
func (t *timeline) run(ctx context.Context, p *progress) error {
	for next := 0; next < len(t.jobs) || len(t.waiting) > 0; {
		t.now = t.nextEvent(next)
		for len(t.running) > 0 && t.running[0].ends <= t.now {
			t.host.end(t.running[0])
			heap.Pop(&t.running)
		}
		for ; next < len(t.jobs) && t.jobs[next].Submitted <= t.now; next++ {
			size := t.jobs[next].GPUs
			t.waiting[size] = append(t.waiting[size], next)
			t.host.observe(size)
		}
		for t.startOne(ctx) {
			if err := p.step(ctx); err != nil {
				return err
			}
		}
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	return nil
}

func (t *timeline) nextEvent(nextJob int) int64 {
	at := int64(never)
	if nextJob < len(t.jobs) {
		at = t.jobs[nextJob].Submitted
	}
	if len(t.running) > 0 {
		at = min(at, t.running[0].ends)
	}
	if t.mover != nil {
		at = min(at, t.mover.nextChance())
	}
	return at
}

// startOne starts the oldest job that fits, or else one that others can move for. It reports whether there was any.
func (t *timeline) startOne(ctx context.Context) bool {
	if oldest := t.oldestThatFits(); oldest >= 0 {
		t.host.start(ctx, t.dequeue(oldest))
		return true
	}
	return t.mover != nil && t.mover.makeRoom(ctx)
}

// oldestThatFits returns the index of the oldest waiting job that could start now, or -1.
func (t *timeline) oldestThatFits() int {
	if len(t.waiting) == 0 {
		return -1
	}
	oldest, largest := -1, t.host.largestJob()
	for size, queue := range t.waiting {
		if size <= largest && (oldest < 0 || queue[0] < oldest) {
			oldest = queue[0]
		}
	}
	return oldest
}

// dequeue ends the wait of a job that is the first in its queue. It has yet to get its GPUs.
func (t *timeline) dequeue(index int) *runningJob {
	job := t.jobs[index]
	t.waiting[job.GPUs] = t.waiting[job.GPUs][1:]
	if len(t.waiting[job.GPUs]) == 0 {
		delete(t.waiting, job.GPUs)
	}
	running := &runningJob{index: index, gpus: job.GPUs, ends: t.now + job.Duration}
	heap.Push(&t.running, running)
	sum := t.waited[job.GPUs]
	t.waited[job.GPUs] = waitSum{sum.jobs + 1, sum.seconds + float64(t.now-job.Submitted)}
	return running
}

// delay makes a running job end later.
func (t *timeline) delay(job *runningJob, seconds int64) {
	job.ends += seconds
	heap.Fix(&t.running, job.position)
}

func (t *timeline) result(policy Policy) JobResult {
	result := JobResult{Policy: policy, BySize: []Wait{}}
	var all waitSum
	for _, size := range slices.Sorted(maps.Keys(t.waited)) {
		sum := t.waited[size]
		result.BySize = append(result.BySize, Wait{size, sum.jobs, sum.seconds / float64(sum.jobs)})
		all = waitSum{all.jobs + sum.jobs, all.seconds + sum.seconds}
	}
	result.MeanWaitSeconds = all.seconds / float64(max(all.jobs, 1))
	if t.mover != nil {
		result.Moves = new(t.mover.moves)
	}
	return result
}

// departures is a heap with the job that ends first on top.
type departures []*runningJob

func (d *departures) Len() int           { return len(*d) }
func (d *departures) Less(i, j int) bool { return (*d)[i].ends < (*d)[j].ends }

func (d *departures) Swap(i, j int) {
	(*d)[i], (*d)[j] = (*d)[j], (*d)[i]
	(*d)[i].position, (*d)[j].position = i, j
}

func (d *departures) Push(x any) {
	if next, ok := x.(*runningJob); ok {
		next.position, *d = len(*d), append(*d, next)
	}
}

func (d *departures) Pop() any {
	last := (*d)[len(*d)-1]
	*d = (*d)[:len(*d)-1]
	return last
}
