package node

import (
	"reflect"
	"testing"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
)

func admitted() bool { return false }

func TestAKubeletThatAdmitsNothingDoesNotHoldOrdersForEver(t *testing.T) {
	book, now, wanted := orderBook{}, time.Now(), orders{next: v1alpha1.ModeDRA}
	for _, step := range []struct {
		after time.Duration
		held  bool
	}{{0, true}, {noticePeriod, true}, {noticePeriod + admissionPatience, false}} {
		book.update(wanted, step.after == 0, func() bool { return true }, now.Add(step.after))
		if held := book.inForce.next == ""; held != step.held {
			t.Errorf("after %v: %+v", step.after, book)
		}
	}
}

func TestOnlyWithdrawalsFromAnOfferingNodeWait(t *testing.T) {
	gpus := func(specs ...v1alpha1.GPUSpec) orders { return orders{spec: v1alpha1.GPUNodeSpec{GPUs: specs}} }
	cordoned := gpus(v1alpha1.GPUSpec{UUID: "GPU-a", Cordoned: true})
	for name, tc := range map[string]struct {
		from, to       orders
		notOffering    bool
		wantNoticeWith string
	}{
		"a cordon":               {to: cordoned, wantNoticeWith: "Reconfiguring"},
		"a release":              {to: orders{spec: v1alpha1.GPUNodeSpec{ReleaseDriver: true}}, wantNoticeWith: "Reconfiguring"},
		"a config":               {to: orders{config: config.Default()}, wantNoticeWith: "Reconfiguring"},
		"the plugin's drain":     {to: orders{next: v1alpha1.ModeDRA}, wantNoticeWith: "Draining"},
		"the driver's drain":     {to: orders{next: v1alpha1.ModeDevicePlugin}},
		"an uncordon":            {from: cordoned},
		"a clear":                {from: cordoned, to: gpus(v1alpha1.GPUSpec{UUID: "gpu-A", Cordoned: true, Clear: "1"})},
		"a node that takes none": {to: cordoned, notOffering: true},
	} {
		t.Run(name, func(t *testing.T) {
			book, now := orderBook{inForce: tc.from}, time.Now()
			book.update(tc.to, !tc.notOffering, admitted, now)
			if tc.wantNoticeWith != "" {
				// The notice itself ends the offer.
				book.update(tc.to, false, admitted, now.Add(noticePeriod/2))
				if book.notice == nil || book.notice.Reason != tc.wantNoticeWith || !reflect.DeepEqual(book.inForce, tc.from) {
					t.Errorf("during the notice: %+v", book)
				}
				book.update(tc.to, false, admitted, now.Add(noticePeriod))
			}
			if book.notice != nil || !reflect.DeepEqual(book.inForce, tc.to) {
				t.Errorf("in the end: %+v", book)
			}
		})
	}
}
