package dra

import (
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/types"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/internal/dra/prepare"
)

func TestClaimsOfOneCallRunConcurrently(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // It fails on a deadlock.
		var started sync.WaitGroup
		started.Add(2)
		got := forEachClaim([]string{"a", "b"}, func(name string) (types.UID, string) {
			started.Done()
			started.Wait()
			return types.UID("uid-" + name), name
		})
		if diff := cmp.Diff(map[types.UID]string{"uid-a": "a", "uid-b": "b"}, got); diff != "" {
			t.Errorf("results (-want +got):\n%s", diff)
		}
	})
}

func TestUnprepareWaitsBrieflyForTheLastProcess(t *testing.T) {
	for runsFor, want := range map[time.Duration]error{exitTimeout / 2: nil, 2 * exitTimeout: prepare.ErrInUse} {
		synctest.Test(t, func(t *testing.T) {
			clock := clocktesting.NewFakeClock(time.Now())
			start, result := clock.Now(), make(chan error, 1)
			go func() {
				result <- retryWhileInUse(t.Context(), clock, func() error {
					if clock.Since(start) < runsFor {
						return prepare.ErrInUse
					}
					return nil
				})
			}()
			for range exitTimeout / exitPollInterval {
				advance(clock, exitPollInterval)
			}
			if err := <-result; !errors.Is(err, want) {
				t.Errorf("with a process that runs for %v: got %v, want %v", runsFor, err, want)
			}
		})
	}
}
