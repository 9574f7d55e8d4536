package node

import (
	"testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// newDrainingAgent returns a device plugin that has just begun to drain, and is idle.
func newDrainingAgent(t *testing.T) *testAgent {
	t.Helper()
	a := newServingAgent(t)
	a.cluster.setMode(v1alpha1.ModeDRA)
	a.reconcileAfter(0)
	a.want("when the label changes", Serving, v1alpha1.ReasonDraining)
	a.reconcileAfter(withdrawalDelay)
	a.want("after the withdrawal delay", Draining, v1alpha1.ReasonDraining)
	return a
}

func TestNodeIsHandedOverAfterTheQuietPeriod(t *testing.T) {
	plugin := newDrainingAgent(t)
	driver := plugin.beside(v1alpha1.ModeDRA)

	plugin.reconcileAfter(drainQuietPeriod - instant)
	driver.reconcileAfter(0)
	plugin.want("the plugin, in the quiet period", Draining, v1alpha1.ReasonDraining)
	driver.want("the driver, in the quiet period", Standby, unpublished)

	plugin.reconcileAfter(instant)
	driver.reconcileAfter(0)
	plugin.want("the plugin, after it", Standby, unpublished)
	driver.want("the driver, after it", Serving, v1alpha1.ReasonServing)
}

func TestQuietPeriodStartsAgain(t *testing.T) {
	for name, interrupt := range map[string]func(*testAgent){
		"after the service was busy": func(a *testAgent) {
			a.service.report.Busy = []string{"a pod"}
			a.reconcileAfter(10 * drainQuietPeriod)
			a.want("while busy", Draining, v1alpha1.ReasonDraining)
			a.service.report.Busy = nil
			a.reconcileAfter(0)
		},
		"after the handover was called off": func(a *testAgent) {
			a.cluster.setMode(v1alpha1.ModeDevicePlugin)
			a.reconcileAfter(10 * drainQuietPeriod)
			a.want("with the old label", Serving, v1alpha1.ReasonServing)
			a.cluster.setMode(v1alpha1.ModeDRA)
			a.reconcileAfter(0)
			a.reconcileAfter(withdrawalDelay)
		},
	} {
		t.Run(name, func(t *testing.T) {
			a := newDrainingAgent(t)
			interrupt(a)
			a.reconcileAfter(drainQuietPeriod - instant)
			a.want("in the new quiet period", Draining, v1alpha1.ReasonDraining)
			a.reconcileAfter(instant)
			a.want("after it", Standby, unpublished)
		})
	}
}
