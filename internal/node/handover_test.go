package node

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/owner"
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

// agentPair is both agents of one node, by their modes.
type agentPair map[v1alpha1.Mode]*testAgent

// wantOwner runs both agents for long enough that any handover ends, and wants that one serves.
// With steady set, it must do so throughout.
func (p agentPair) wantOwner(when string, mode v1alpha1.Mode, steady bool) {
	for round := 4; round >= 0; round-- {
		p[owner.Other(mode)].reconcileAfter(drainQuietPeriod)
		p[mode].reconcileAfter(0)
		if steady || round == 0 {
			p[mode].want(when, Serving, v1alpha1.ReasonServing)
			p[owner.Other(mode)].want(when, Standby, unpublished)
		}
	}
}

func TestDefaultModeChangesOnceBothAgentsHaveIt(t *testing.T) {
	const plugin, dra = v1alpha1.ModeDevicePlugin, v1alpha1.ModeDRA
	for _, first := range []v1alpha1.Mode{plugin, dra} {
		t.Run(string(first)+" rolls first", func(t *testing.T) {
			agents := agentPair{plugin: newServingAgent(t)}
			agents[dra] = agents[plugin].beside(dra)
			for _, to := range []v1alpha1.Mode{dra, plugin} {
				from := owner.Other(to)
				agents[first].agent.opts.defaultMode = to
				agents.wantOwner("after one agent's update", from, true)
				agents[owner.Other(first)].agent.opts.defaultMode = to
				agents.wantOwner("after both", to, false)

				agents[first].agent.opts.defaultMode = from
				agents.wantOwner("with one rolled back", to, true)
				agents[first].agent.opts.defaultMode = to
			}
		})
	}
}

func TestDefaultModeYields(t *testing.T) {
	const plugin, dra = v1alpha1.ModeDevicePlugin, v1alpha1.ModeDRA
	agents := agentPair{plugin: newServingAgent(t)}
	agents[dra] = agents[plugin].beside(dra)
	for _, a := range agents {
		a.agent.opts.defaultMode = dra
	}
	for _, step := range []struct {
		when        string
		label, want v1alpha1.Mode
		away        bool
	}{
		{"to the label", plugin, plugin, false},
		{"to the owner, while the label is not known", "", plugin, true},
		{"to the owner, while the label is wrong", "DRA", plugin, false},
		{"to nothing else", "", dra, false},
	} {
		for _, a := range agents {
			a.cluster.setMode(step.label)
			a.cluster.away = step.away
		}
		agents.wantOwner(step.when, step.want, step.want == plugin)
	}
}

func TestNewNodeGoesStraightToTheDefaultMode(t *testing.T) {
	const plugin, dra = v1alpha1.ModeDevicePlugin, v1alpha1.ModeDRA
	agents := agentPair{plugin: newAgentOnNewNode(t)}
	agents[dra] = agents[plugin].beside(dra)
	for _, a := range agents {
		a.agent.opts.defaultMode = dra
	}
	agents.wantOwner("at the start", dra, true)
}

func TestHandoverThatBeginsWithASurge(t *testing.T) {
	old := newServingAgent(t)
	driver, successor := old.beside(v1alpha1.ModeDRA), old.beside(v1alpha1.ModeDevicePlugin)
	driver.agent.opts.defaultMode, successor.agent.opts.defaultMode = v1alpha1.ModeDRA, v1alpha1.ModeDRA
	for _, a := range []*testAgent{driver, successor, old, successor, old} {
		a.reconcileAfter(0)
	}
	successor.want("while pods may be on their way", Serving, v1alpha1.ReasonDraining)
	if successor.agent.monitor.Ready().Status == metav1.ConditionTrue || old.service.stopped {
		t.Fatalf("the new process is %v, and the old one has stopped: %t", successor.agent.monitor.Ready(), old.service.stopped)
	}

	successor.reconcileAfter(withdrawalDelay)
	old.reconcileAfter(0)
	successor.want("after the withdrawal delay", Draining, v1alpha1.ReasonDraining)
	if !old.service.stopped || !old.agent.leader.IsBackup() {
		t.Errorf("the old process has stopped: %t, and is the backup: %t", old.service.stopped, old.agent.leader.IsBackup())
	}
}
