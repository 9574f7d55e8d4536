package config

import (
	"strings"
	"testing"
)

func TestMPSOutranksTimeSlicing(t *testing.T) {
	const slicing = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 9}]}, "
	for fields, wantFail := range map[string]bool{"": true, ", failRequestsGreaterThanOne: false": false} {
		got := mustLoad(t, slicing+"mps: {resources: [{name: gpu, replicas: 48}]"+fields+"}}").Sharing.Replication()
		if got.FailRequestsGreaterThanOne != wantFail || got.Resources[0].Replicas != 48 {
			t.Errorf("with %q: got %+v", fields, got)
		}
	}
}

func TestMPSErrors(t *testing.T) {
	shared := func(entries string) string { return "sharing: {mps: {resources: [" + entries + "]}}\n" }
	for content, want := range map[string]string{
		shared("{name: gpu, replicas: 49}"):                                      "mps.resources[0].replicas: Invalid value",
		shared("{name: gpu, replicas: 2}") + "flags: {migStrategy: mixed}":       "sharing.mps: Forbidden",
		shared("{name: gpu, replicas: 2}") + "flags: {mpsRoot: ''}":              "flags.mpsRoot: Required",
		shared("{name: gpu, replicas: 2}") + "flags: {mpsRoot: mps}":             "flags.mpsRoot: Invalid value",
		shared("{name: gpu, replicas: 2, devices: 1}, {name: gpu, replicas: 3}"): "resources[1].replicas: Invalid value: 3",
	} {
		if _, err := load(t, content); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", content, err, want)
		}
	}
}
