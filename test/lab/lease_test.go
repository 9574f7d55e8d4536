package lab

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

func TestLeases(t *testing.T) {
	for name, test := range map[string]struct {
		first, second Need
		waits         bool
	}{
		"other nodes":               {first: Need{Plugin: 1}, second: Need{Plugin: 1, DRA: 1}},
		"the same nodes":            {first: Need{Plugin: 1}, second: Need{Plugin: 2}, waits: true},
		"restart spares scheduler":  {first: Need{Plugin: 1}, second: Need{Plugin: 1, Restart: true}, waits: true},
		"cluster after a namespace": {first: Need{}, second: Need{Cluster: true}, waits: true},
		"namespace after a cluster": {first: Need{Cluster: true}, second: Need{}, waits: true},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l := newLeases([]*Node{
					{Mode: v1alpha1.ModeDevicePlugin},
					{Mode: v1alpha1.ModeDevicePlugin, runsScheduler: true},
					{Mode: v1alpha1.ModeDRA},
				})
				held, err := l.acquire(t.Context(), test.first)
				if err != nil {
					t.Fatal(err)
				}
				ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
				defer cancel()
				if _, err := l.acquire(ctx, test.second); errors.Is(err, context.DeadlineExceeded) != test.waits {
					t.Fatalf("second lease: %v, want waiting to be %t", err, test.waits)
				}
				if test.waits {
					time.AfterFunc(time.Hour, func() { l.release(held) })
					if _, err := l.acquire(t.Context(), test.second); err != nil {
						t.Fatal(err)
					}
				}
			})
		})
	}
}
