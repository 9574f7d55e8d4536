package bench

import (
	"testing"
	"time"

	"github.com/gpupack/gpupack/test/apicluster"
)

const (
	// patience ends a wait that is never going to succeed.
	patience = 3 * time.Minute
	// batchSize is how many pods are created before waiting for them to be bound.
	batchSize = 25
	// placeLimit is the time after which no further batch is begun.
	placeLimit = 6 * time.Second
)

// turn is one scheduler's time on a cluster.
type turn struct {
	b         *testing.B
	cluster   *apicluster.Cluster
	scheduler *apicluster.Monitor
	watcher   *apicluster.Watcher
	// pods is those that the turn has created.
	pods []gpuPod
}

// startTurn starts a scheduler and gets its start-up over with: it has placed the pod first, and is idle.
func (c *gpuCluster) startTurn(b *testing.B, scheduler apicluster.Scheduler, first gpuPod) *turn {
	b.Helper()
	cluster := c.For(b)
	t := &turn{b: b, cluster: cluster, watcher: cluster.NewWatcher(), scheduler: cluster.Monitor(scheduler)}
	t.place(first)
	t.waitIdle()
	return t
}

// end stops the scheduler, deletes the turn's pods, and returns the scheduler's peak memory in MiB.
func (t *turn) end() float64 {
	t.b.Helper()
	peak := t.stop()
	deletePods(t.cluster, t.pods...)
	return peak
}

// stop is end for a cluster that gets no further turn.
func (t *turn) stop() float64 {
	t.b.Helper()
	peak := mebibytes(t.scheduler.Stop().PeakBytes)
	report(t.b, peak, "peak-MiB")
	return peak
}

func (t *turn) create(pods ...gpuPod) {
	t.b.Helper()
	t.pods = append(t.pods, pods...)
	createPods(t.cluster, pods...)
}

// place creates pods and waits until they are bound.
func (t *turn) place(pods ...gpuPod) {
	t.b.Helper()
	t.create(pods...)
	t.waitBound(pods)
}

func (t *turn) waitBound(pods []gpuPod) {
	t.b.Helper()
	t.watcher.Wait(namesOf(pods), apicluster.Outcome.Bound, patience)
	for _, pod := range pods {
		if outcome := t.watcher.Outcome(pod.Name); !outcome.Bound() {
			t.b.Fatalf("%s is still Pending after %v: %s", pod.Name, patience, outcome.Reason)
		}
	}
}

// waitIdle keeps earlier work out of the next window. A scheduler that never rests is measured as it is.
func (t *turn) waitIdle() {
	t.b.Helper()
	t.scheduler.WaitIdle(10 * time.Second)
}

// cost is what a scheduler did in a window of time.
type cost struct {
	cpu      time.Duration
	attempts int
}

func (c cost) perAttempt() time.Duration { return c.cpu / time.Duration(max(c.attempts, 1)) }

// measure returns what the scheduler does while work runs. The name is for the profiles.
func (t *turn) measure(name string, work func()) cost {
	t.b.Helper()
	attempts := t.scheduler.Attempts()
	stopProfile := startProfile(t.b, t.scheduler, name)
	started := t.scheduler.CPU()
	work()
	cpu := t.scheduler.CPU() - started
	stopProfile()
	return cost{cpu: cpu, attempts: t.scheduler.Attempts() - attempts}
}

// cpuPerPod places up to count pods, as many as placeLimit allows, and reports the mean CPU time under a name.
func (t *turn) cpuPerPod(name string, count int, makePod func(index int) gpuPod) time.Duration {
	t.b.Helper()
	t.waitIdle()
	placed := 0
	spent := t.measure(name, func() {
		for started := time.Now(); placed < count && time.Since(started) < placeLimit; placed += batchSize {
			t.place(makePods(batchSize, func(i int) gpuPod { return makePod(placed + i) })...)
		}
	})
	perPod := spent.cpu / time.Duration(placed)
	report(t.b, milliseconds(perPod), "cpu-ms/"+name)
	report(t.b, float64(placed), name+"s")
	return perPod
}
