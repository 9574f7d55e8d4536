package chart

import (
	"testing"
)

const (
	mpsSupervisor = "mps-supervisor"
	mpsConfigFile = `config: {map: {a: "sharing: {mps: {resources: [{name: gpu, replicas: 2}]}}"}}`
)

func TestMPSSupervisorRunsOnlyWhereAskedFor(t *testing.T) {
	t.Parallel()
	const nowhere, everywhere, byLabel = "nowhere", "everywhere", "by label"
	for values, want := range map[string]string{
		"": nowhere,
		`config: {map: {a: "flags: {mpsRoot: /run/mps}"}}`: nowhere,
		"featureGates: {MPSSupport: 'false'}":              nowhere,
		"draDriver: {enabled: false, mps: true}":           nowhere,
		"draDriver: {mps: true}":                           byLabel,
		"featureGates: {MPSSupport: true}":                 byLabel,
		mpsConfigFile:                                      byLabel,
		"config: {map: {a: {sharing: {mps: {resources: [{name: gpu, replicas: 2}]}}}}}": byLabel,
		"config: {name: mine}\ngfd: {enabled: false}":                                   byLabel,
		mpsConfigFile + "\ngfd: {enabled: false}":                                       everywhere,
	} {
		t.Run(values, func(t *testing.T) {
			t.Parallel()
			m, got := render(t, values), nowhere
			if m.find("DaemonSet", "gpupack-"+mpsSupervisor) != nil {
				got = everywhere
				if m.pod(t, mpsSupervisor).Spec.NodeSelector["nvidia.com/mps.capable"] == "true" {
					got = byLabel
				}
			}
			if got != want {
				t.Errorf("it runs %s, want %s", got, want)
			}
		})
	}
}

func TestMPSValues(t *testing.T) {
	t.Parallel()
	m := render(t, "featureGates: {MPSSupport: true}\nnvidiaDriverRoot: /run/nvidia/driver\n"+
		"mps: {root: /run/mps/, enableHostPID: false, resources: {limits: {cpu: 1}}}")
	wantArgs(t, m.pod(t, draDriver), "--mps=true", "--mps-root=/run/mps")
	wantArgs(t, m.pod(t, devicePlugin), "--mps-root=/run/mps")
	wantFlagsParse(t, m)
	pod := m.pod(t, mpsSupervisor)
	if pod.Spec.HostPID || *pod.Spec.AutomountServiceAccountToken || pod.Spec.Containers[0].Resources.Limits.Cpu().IsZero() {
		t.Errorf("the pod is %+v", pod.Spec)
	}
	// The driver's requests name these folders as its own container has them.
	for _, path := range []string{"/run/mps", "/driver-root"} {
		if got, want := hostPaths(pod)[path], hostPaths(m.pod(t, draDriver))[path]; got != want || got == "" {
			t.Errorf("the supervisor has %q at %s, and the driver %q", got, path, want)
		}
	}
}
