package moves

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/defrag"
)

func emptying(node, to, owner string) *defrag.Plan {
	pod := &corev1.Pod{}
	pod.OwnerReferences = []metav1.OwnerReference{{Kind: "ReplicaSet", Name: owner, Controller: new(true)}}
	return &defrag.Plan{Empties: node, Moves: []defrag.Move{{Pod: pod, To: to}}}
}

func TestPlansRunSideBySideOnlyIfApart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		plans := []*defrag.Plan{
			emptying("a", "x", "one"),
			emptying("b", "x", "two"),   // Its node is a's.
			emptying("c", "y", "two"),   // Its workload is b's, which has not begun.
			emptying("d", "z", "three"), // The rest are apart from all.
			emptying("e", "w", "four"),
			emptying("f", "v", "five"),
		}
		started, ends, done := make(chan string, len(plans)), map[string]chan error{}, make(chan map[string]error, 1)
		for _, plan := range plans {
			ends[plan.Empties] = make(chan error)
		}
		go func() {
			done <- runSideBySide(t.Context(), plans, 2, func(_ context.Context, plan *defrag.Plan, _ func()) error {
				started <- plan.Empties
				return <-ends[plan.Empties]
			})
		}()
		wantStarted := func(want ...string) {
			t.Helper()
			synctest.Wait()
			var got []string
			for len(started) > 0 {
				got = append(got, <-started)
			}
			if slices.Sort(got); !slices.Equal(got, want) {
				t.Fatalf("%v have started, want %v", got, want)
			}
		}

		wantStarted("a", "d")
		ends["d"] <- nil
		wantStarted("e")
		ends["a"] <- nil
		wantStarted("b")
		ends["b"] <- errors.New("refused")
		wantStarted()
		if len(done) > 0 {
			t.Error("it returned while a plan held nodes")
		}
		ends["e"] <- nil
		if failures := <-done; len(failures) != 1 || failures["b"] == nil {
			t.Errorf("the failures are %v, want b's", failures)
		}
	})
}

func TestAWorkloadsNextPlanDoesNotWaitForItsVictimsToEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const grace, placing = 30 * time.Second, time.Second
		plans, began := []*defrag.Plan{emptying("a", "x", "one"), emptying("b", "y", "one")}, time.Now()
		runSideBySide(t.Context(), plans, 2, func(_ context.Context, _ *defrag.Plan, replaced func()) error {
			time.Sleep(placing)
			replaced()
			time.Sleep(grace)
			return nil
		})
		if took := time.Since(began); took != 2*placing+grace {
			t.Errorf("it took %s on the test's own clock, want %s", took, 2*placing+grace)
		}
	})
}
