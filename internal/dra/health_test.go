package dra

import (
	"testing"
	"time"

	"k8s.io/dynamic-resource-allocation/kubeletplugin"
	clocktesting "k8s.io/utils/clock/testing"
)

func TestHealthIsReportedOnAChangeAndBeforeItExpires(t *testing.T) {
	clock := clocktesting.NewFakeClock(time.Now())
	feed := newHealthFeed(clock)
	for _, step := range []struct {
		name       string
		after      time.Duration
		health     kubeletplugin.HealthStatus
		wantReport bool
	}{
		{"first", 0, kubeletplugin.HealthStatusHealthy, true},
		{"unchanged", healthRepeat - time.Second, kubeletplugin.HealthStatusHealthy, false},
		{"due again", time.Second, kubeletplugin.HealthStatusHealthy, true},
		{"changed", time.Second, kubeletplugin.HealthStatusUnhealthy, true},
	} {
		clock.Step(step.after)
		_, before := feed.latest()
		feed.set(healthByDevice{"gpu-0": {Health: step.health}})
		report, after := feed.latest()
		reported, isCurrent := before != after, report.Devices[0].LastUpdated.Equal(clock.Now())
		if reported != step.wantReport || isCurrent != step.wantReport {
			t.Errorf("%s: reported %t with %+v, want %t", step.name, reported, report.Devices, step.wantReport)
		}
	}
}
