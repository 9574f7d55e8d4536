package soak

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
	"github.com/gpupack/gpupack/test/soak/check"
)

// bed is a soak of one node, in which a test plants what gpupack must never do.
type bed struct {
	*soak

	node *node
	mu   sync.Mutex
	// found holds the violations that no test has yet expected.
	found []error
}

func newBed(t *testing.T, need lab.Need) *bed {
	t.Helper()
	b := &bed{}
	e := newEnv(t, need)
	t.Cleanup(func() {
		if err := errors.Join(b.found...); err != nil {
			t.Errorf("not planted: %v", err)
		}
	})
	b.soak = start(e, func(err error) {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.found = append(b.found, err)
	})
	b.node = b.nodes[0]
	return b
}

func jobOf(name, shapeName string, options ...lab.PodOption) *job {
	return newJob(name, shapes[slices.IndexFunc(shapes, func(s shape) bool { return s.name == shapeName })], options...)
}

// run returns the job's container, once the checker has seen it.
func (b *bed) run(j *job) lab.Container {
	b.T.Helper()
	b.load.submit(j)
	return b.WaitRunning(b.waitRunning(j))
}

// waitRunning waits until the checker has seen all of a job's pods run, and names the first.
func (b *bed) waitRunning(j *job) (pod string) {
	b.T.Helper()
	b.Eventually(j.name+" to run", func(context.Context) error {
		b.load.mu.Lock()
		defer b.load.mu.Unlock()
		if len(j.pods) < j.size || slices.ContainsFunc(j.pods, func(name string) bool { return !b.checker.Running(name) }) {
			return fmt.Errorf("it has the pods %v", j.pods)
		}
		pod = j.pods[0]
		return nil
	})
	return pod
}

// swapGPU gives a running container another GPU in place of its own.
func (b *bed) swapGPU(c lab.Container, gpu int) {
	b.T.Helper()
	device := func(minor int) string { return filepath.Join(c.Proc, "root/dev", fmt.Sprint("nvidia", minor)) }
	b.Must(os.Rename(device(c.GPUs[0]), device(gpu)))
}

// wantFound waits until the watch has reported a violation.
func (b *bed) wantFound(invariant check.Invariant, detail string) {
	b.T.Helper()
	b.Eventually("the watch to notice", func(context.Context) error {
		b.mu.Lock()
		defer b.mu.Unlock()
		err := hasViolation(errors.Join(b.found...), invariant, detail)
		b.found = slices.DeleteFunc(b.found, func(found error) bool {
			return hasViolation(found, invariant, detail) == nil
		})
		return err
	})
}

// wantFailure waits until a check fails with all of the details.
func (b *bed) wantFailure(condition func(context.Context) error, invariant check.Invariant, details ...string) {
	b.T.Helper()
	b.Eventually("the check to fail", func(ctx context.Context) error {
		got := condition(ctx)
		var errs []error
		for _, detail := range details {
			errs = append(errs, hasViolation(got, invariant, detail))
		}
		return errors.Join(errs...)
	})
}

func hasViolation(got error, invariant check.Invariant, detail string) error {
	for line := range strings.Lines(fmt.Sprint(got)) {
		if strings.HasPrefix(line, invariant.Violated("").Error()) && strings.Contains(line, detail) {
			return nil
		}
	}
	return fmt.Errorf("want %q with %q, got %q", invariant, detail, fmt.Sprint(got))
}

func TestPlantedInContainers(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{Plugin: 1})
	broken := unhealthyGPU{b.node, 0, "lost: true"}
	b.setDefect(broken)
	greedy := jobOf("greedy", "limit-2")
	greedy.ask.GPUs = 1
	b.load.submit(greedy)
	first, second := b.run(jobOf("first", "limit-1")), b.run(jobOf("second", "limit-1"))
	b.wantFound(check.AsAsked, "greedy-a")

	b.swapGPU(second, first.GPUs[0])
	b.wantFound(check.Exclusive, "second-a")
	second.GPUs = first.GPUs
	b.swapGPU(second, broken.index)
	b.wantFound(check.NotSick, "second-a")
	b.Must(b.node.Signal(t.Context(), first, "KILL"))
	b.wantFound(check.Undisturbed, "first-a")
}

func TestPlantedInSharesAndSlices(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{DRA: 1})
	first, second := b.run(jobOf("first", "share-45")), b.run(jobOf("second", "share-45"))
	b.swapGPU(second, first.GPUs[0])
	b.wantFound(check.WithinCapacity, "92160 MiB")

	// One of the two is made on demand, and a reset of every GPU destroys it.
	b.run(jobOf("slice-1", "mig-3g"))
	b.run(jobOf("slice-2", "mig-3g"))
	b.Must(b.node.SetMachine(machine + "bootID: planted\n"))
	b.wantFound(check.Undisturbed, "MIG state changed")
}

func TestPlantedLeftovers(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{DRA: 1})
	b.Eventually("an idle node to pass", b.leftovers)
	b.run(jobOf("slice-1", "mig-3g"))
	b.run(jobOf("slice-2", "mig-3g"))
	b.wantFailure(b.leftovers, check.NothingLeft,
		"claim slice-1", "claims/", "/v1_GPU-", "cdi/", kubeletCheckpoint, "a container", "in MIG mode", "holders")

	// A driver that is stopped cannot unprepare.
	b.Must(b.node.signal(t.Context(), lab.DRADriver, "STOP"))
	b.load.clear()
	b.wantFailure(b.leftovers, check.NothingLeft, "has not ended", "claims/")
	b.Must(b.node.signal(t.Context(), lab.DRADriver, "CONT"))
	b.Eventually("the node to pass again", b.leftovers)
}

func TestPlantedStuckPods(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{Plugin: 1})
	b.run(jobOf("large", "limit-4"))
	b.load.submit(jobOf("too-large", "limit-2"), jobOf("gang", "gang-limit"))
	b.Eventually("pods that do not fit to pass", b.stuckJobs)
	// Their priority gets them past a hold for the two that wait.
	b.load.submit(
		jobOf("unseen", "limit-1", ranked(patient), func(pod *corev1.Pod) { pod.Spec.SchedulerName = "nobody" }),
		jobOf("unstarted", "limit-1g", ranked(patient), func(pod *corev1.Pod) {
			pod.Spec.Containers[0].Image = "localhost/absent:lab"
			pod.Spec.Containers[0].ImagePullPolicy = corev1.PullNever
		}))
	b.wantFailure(b.stuckJobs, check.FitsRuns, "room for [unseen-a]", "unstarted-a is Pending on "+b.node.Name)
}

func TestPlantedLostPods(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{Plugin: 1})
	b.run(jobOf("evicted", "limit-1", stubborn))
	b.Must(b.Kube.CoreV1().Pods(b.Namespace).Delete(t.Context(), "evicted-a", metav1.DeleteOptions{}))
	b.wantFound(check.Undisturbed, "evicted-a was evicted")

	// Only the first pod bypasses the scheduler, so that its replacement waits.
	b.load.submit(jobOf("too-large", "limit-1", objects.Container(wholeGPUs), func(pod *corev1.Pod) {
		if pod.Name == "too-large-a" {
			pod.Spec.NodeName = b.node.Name
		}
	}))
	b.wantFound(check.NoPodLost, "too-large-a")
}

func TestPlantedLeaksAndCrashes(t *testing.T) {
	t.Parallel()
	b := newBed(t, lab.Need{DRA: 1})
	var before map[string]check.Usage
	b.Eventually("the usage", func(ctx context.Context) (err error) {
		before, err = b.usage(ctx)
		return err
	})
	growth := func(ctx context.Context) error {
		after, err := b.usage(ctx)
		return errors.Join(err, check.Growth(before, after))
	}

	// The driver keeps a file, a goroutine and buffers for each open connection.
	socket, err := b.node.Path(t.Context(), "/var/lib/kubelet/plugins/gpupack.io/dra.sock")
	b.Must(err)
	for range 20 {
		conn, err := new(net.Dialer).DialContext(t.Context(), "unix", socket)
		b.Must(err)
		defer conn.Close()
	}
	b.wantFailure(growth, check.Flat, "goroutines", "open files")

	b.Must(b.node.RestartAgent(t.Context(), lab.DRADriver))
	b.wantFailure(growth, check.NoCrash, "has restarted")

	log := filepath.Join(b.node.keptLogs(), "planted.log")
	b.Must(os.WriteFile(log, []byte("2026-01-01T00:00:00Z stderr F panic: planted\n"), 0o600))
	defer os.Remove(log)
	b.Must(hasViolation(b.node.panics(), check.NoCrash, "planted.log"))
}
