package sampler

import (
	"testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

func TestWhatCountsAsOutsideUse(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		gpu  string
		want bool
	}{
		"a host process":         {running(pidHost, 0), true},
		"one of unknown size":    {"processes: [{pid: 31, sizeWithheld: true}]", true},
		"a small one that works": {"processes: [{pid: 31, memoryMiB: 4, utilization: 5}]", true},
		"a display server":       {"processes: [{pid: 31, memoryMiB: 4, type: graphics}]", false},
		"a pod that holds none":  {running(pidB, 50), false},
		"an MPS server":          {running(pidMPSServer, 50), false},
		"a list that fails":      {"processListFails: true, " + running(pidHost, 50), false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			equal(t, "used outside", tc.want, newTestNode(t, tc.gpu).sampleFor(samplesToSet*interval).UsedOutsideKubernetes)
		})
	}
}

func TestOutsideUseDoesNotFlap(t *testing.T) {
	t.Parallel()
	const (
		present = "x.x.xx...x...x...."
		want    = ".....xxxxxxxxxxxx."
	)
	n, got := newTestNode(t, running()), ""
	for _, step := range present {
		n.setGPU(running())
		if step == 'x' {
			n.setGPU(running(pidHost, 0))
		}
		got += map[bool]string{true: "x", false: "."}[n.sampleFor(interval).UsedOutsideKubernetes]
	}
	equal(t, "used outside, by sample", want, got)
}

func TestOutsideUseOutlastsARestart(t *testing.T) {
	t.Parallel()
	n := newTestNode(t, running(pidHost, 0))
	n.restart([]v1alpha1.GPUStatus{n.sampleFor(samplesToSet * interval)})
	equal(t, "used outside before the first sample", true, n.reconcile().UsedOutsideKubernetes)
}
