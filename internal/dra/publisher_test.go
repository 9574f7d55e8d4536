package dra

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/dynamic-resource-allocation/resourceslice"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// The lab has the default gates of two versions. These tests add the API
// servers that it does not: other gates, and two versions during an upgrade.

// apiServer answers each dry run with what the given function leaves of it.
func apiServer(admit func(*resourceapi.Device) error) *fake.Clientset {
	client := fake.NewClientset()
	client.PrependReactor("create", "resourceslices", func(action clienttesting.Action) (bool, runtime.Object, error) {
		create, _ := action.(clienttesting.CreateActionImpl)
		slice, _ := create.Object.(*resourceapi.ResourceSlice)
		if len(create.CreateOptions.DryRun) == 0 {
			return true, nil, errors.New("not a dry run")
		}
		return true, slice, admit(&slice.Spec.Devices[0])
	})
	return client
}

func newTestPublisher(t *testing.T, client kubernetes.Interface) (*publisher, *clocktesting.FakeClock) {
	t.Helper()
	clock := clocktesting.NewFakeClock(time.Now())
	p := newPublisher(client, "node", true, clock, func() {})
	t.Cleanup(p.stop)
	return p, clock
}

func TestProbeFeatures(t *testing.T) {
	tests := map[string]struct {
		admit func(*resourceapi.Device) error
		want  catalog.Features
	}{
		"taints are off": {
			func(d *resourceapi.Device) error { d.Taints = nil; return nil },
			catalog.Features{Shares: true, Counters: true},
		},
		"shares are off": {
			func(d *resourceapi.Device) error { d.AllowMultipleAllocations = nil; return nil },
			catalog.Features{Counters: true, Taints: true},
		},
		"counters must be beside their devices": {
			func(d *resourceapi.Device) error {
				if len(d.ConsumesCounters) > 0 {
					kind := resourceapi.SchemeGroupVersion.WithKind("ResourceSlice").GroupKind()
					return apierrors.NewInvalid(kind, "probe", nil)
				}
				return nil
			},
			catalog.Features{Shares: true, Taints: true},
		},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			got, err := probeFeatures(t.Context(), apiServer(test.admit), "node")
			if diff := cmp.Diff(test.want, got); diff != "" || err != nil {
				t.Errorf("error %v and features (-want +got):\n%s", err, diff)
			}
		})
	}
}

func TestRefusedSlicesFailReadiness(t *testing.T) {
	slices := resourceapi.Resource("resourceslices")
	for err, want := range map[error]bool{
		errors.New("found duplicate device"):                         true,
		apierrors.NewForbidden(slices, "a", errors.New("by policy")): true,
		apierrors.NewConflict(slices, "a", errors.New("stale")):      false,
		&url.Error{Op: "Post", Err: io.EOF}:                          false,
	} {
		p, _ := newTestPublisher(t, nil)
		p.published = true
		p.handleError(fmt.Errorf("sync: %w", err))
		if problem := p.status().problem; (problem != nil) != want {
			t.Errorf("%v: got the problem %v, want one: %t", err, problem, want)
		}
	}
}

// lastPublished stands in for the kubeletplugin helper.
type lastPublished struct{ devices []resourceapi.Device }

func (l *lastPublished) PublishResources(_ context.Context, resources resourceslice.DriverResources) error {
	l.devices = nil
	for _, slice := range resources.Pools["node"].Slices {
		l.devices = append(l.devices, slice.Devices...)
	}
	return nil
}

func TestOverlappingDevicesNeedTheirCounters(t *testing.T) {
	apiErr := errors.New("the API server is away")
	p, _ := newTestPublisher(t, apiServer(func(*resourceapi.Device) error { return apiErr }))
	mig := gpu.MIG{Capable: true, Profiles: []gpu.MIGProfile{{Name: "1g.5gb", Placements: []gpu.Placement{{Size: 1}}}}}
	machine := &gpu.Machine{GPUs: []gpu.GPU{{UUID: "GPU-0", MIG: mig}}}
	p.set(desiredState{inventory: catalog.Inventory{Machine: machine, OnDemand: true}})
	var helper lastPublished
	var last publication
	wantDevices := func(when string, want int) {
		t.Helper()
		if err := p.reconcile(t.Context(), &helper, &last); !errors.Is(err, apiErr) {
			t.Fatalf("%s: %v", when, err)
		}
		if problem := p.status().problem; len(helper.devices) != want || (problem != nil) != (apiErr != nil) {
			t.Fatalf("%s: %d devices and problem %v, want %d devices", when, len(helper.devices), problem, want)
		}
	}

	wantDevices("before the features are known", 0)
	apiErr = nil
	wantDevices("with counters", 2)
	p.handleError(&resourceslice.DroppedFieldsError{
		DesiredSlice: &resourceapi.ResourceSlice{
			Spec: resourceapi.ResourceSliceSpec{SharedCounters: []resourceapi.CounterSet{{}}},
		},
		ActualSlice: &resourceapi.ResourceSlice{},
	})
	wantDevices("after an older API server dropped them", 1)
}

// countingHelper stands in for the kubeletplugin helper.
type countingHelper struct{ calls atomic.Int32 }

func (h *countingHelper) PublishResources(context.Context, resourceslice.DriverResources) error {
	h.calls.Add(1)
	return nil
}

// advance steps a fake clock, and lets the goroutines of the synctest bubble run before and after.
func advance(clock *clocktesting.FakeClock, d time.Duration) {
	synctest.Wait()
	clock.Step(d)
	synctest.Wait()
}

func TestPublisherTimers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var outage, noTaints atomic.Bool
		p, clock := newTestPublisher(t, apiServer(func(d *resourceapi.Device) error {
			if outage.Load() {
				return errors.New("the API server is unavailable")
			}
			if noTaints.Load() {
				d.Taints = nil
			}
			return nil
		}))
		var helper countingHelper
		go p.run(t.Context(), &helper)
		after := func(d time.Duration, when string, wantCalls int32, wantProblem bool) {
			t.Helper()
			advance(clock, d)
			calls, problem := helper.calls.Swap(0), p.status().problem
			if calls != wantCalls || (problem != nil) != wantProblem {
				t.Fatalf("%s: published %d times with the problem %v", when, calls, problem)
			}
		}

		outage.Store(true)
		p.set(desiredState{})
		after(0, "during an outage", 0, true)
		outage.Store(false)
		after(minRetryDelay, "at the first retry", 1, false)
		after(resyncInterval, "with nothing changed", 0, false)

		p.handleError(errors.New("found duplicate device"))
		after(resyncInterval, "after a refusal", 1, true)
		after(resyncInterval, "after no further refusal", 0, false)

		noTaints.Store(true)
		after(resyncInterval, "before the next probe", 0, false)
		after(probeInterval, "at the next probe", 1, false)
		if p.status().features.Taints {
			t.Error("the probe did not notice that taints are off")
		}
	})
}

func TestHandoverDoesNotWaitForEverForTheWithdrawal(t *testing.T) {
	p, clock := newTestPublisher(t, nil) // It is not run, as if it were waiting for the API server.
	p.set(desiredState{withdrawn: true})
	if !p.status().withdrawing {
		t.Error("the handover does not wait for the withdrawal")
	}
	clock.Step(withdrawTimeout)
	if p.status().withdrawing {
		t.Error("the handover still waits after the timeout")
	}
}
