// Package repair says what is wrong with a node's GPUs, and writes the commands
// that bring them back.
package repair

import (
	"fmt"
	"slices"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
)

// Kubectl is the flags that make kubectl reach the cluster that was read.
type Kubectl []string

// Command returns a kubectl command line. The flags go last, as they must for a
// plugin.
func (k Kubectl) Command(args ...string) string {
	return screen.Command(slices.Concat([]string{"kubectl"}, args, k)...)
}

// In returns the same with a namespace.
func (k Kubectl) In(namespace string) Kubectl { return append(Kubectl{"-n", namespace}, k...) }

// Fix is one thing to do.
type Fix struct {
	Action string `json:"action"`
	// Command does it, and may be empty.
	Command string `json:"command,omitempty"`
}

// Print adds the fix to a page.
func (f Fix) Print(page *screen.Page, indent int) {
	if f.Command == "" {
		page.Item(indent, "- "+f.Action+".")
		return
	}
	page.Item(indent, "- "+f.Action+":")
	page.Line(indent+4, screen.Span{Text: f.Command, Style: screen.Cyan})
}

// Faults describes a node's problem and its unhealthy GPUs, those with one fault together.
func Faults(n *snapshot.Node) []string {
	var lines, messages []string
	if n.Problem != "" {
		lines = append(lines, n.Name+": "+n.Problem)
	}
	indexes := map[string][]int{}
	for i := range n.GPUs {
		g := &n.GPUs[i]
		fault := g.FirstFault()
		if fault == nil {
			continue
		}
		message := ": " + fault.Message
		if g.Fault == nil {
			message = ", a MIG device" + message
		}
		if indexes[message] == nil {
			messages = append(messages, message)
		}
		indexes[message] = append(indexes[message], g.Index)
	}
	for _, message := range messages {
		which := "GPU " + screen.Ranges(indexes[message])
		if n.Counted {
			which = screen.Count(len(indexes[message]), "GPU")
		}
		lines = append(lines, n.Name+", "+which+message)
	}
	if count := idleButUnavailable(n); count > 0 {
		lines = append(lines, fmt.Sprintf("%s: pods can get %d fewer than the idle GPUs, since Kubernetes takes a GPU "+
			"that is out of service from allocatable and still counts the pod that holds it", n.Name, count))
	}
	return lines
}

// idleButUnavailable counts the idle GPUs that a device plugin's node loses to pods on unhealthy or cordoned GPUs.
func idleButUnavailable(n *snapshot.Node) int {
	if n.Mode != v1alpha1.ModeDevicePlugin || n.Problem != "" {
		return 0
	}
	held, unavailable := 0, 0
	for i := range n.GPUs {
		switch g := &n.GPUs[i]; {
		case g.State == snapshot.Sick && g.Fault != nil && len(g.Holders) > 0:
			held++
		case g.State == snapshot.Unavailable && g.Fault == nil && !n.Model.GPUs[g.Index].Hidden:
			unavailable++
		}
	}
	return min(held, unavailable)
}

// Fixes lists what an operator can do through a node's GPUNode. There is none
// for a fault that only the hardware can end.
func (k Kubectl) Fixes(n *snapshot.Node) []Fix {
	if n.Model.Status == nil {
		return nil
	}
	var fixes []Fix
	toReset := withFault(n, v1alpha1.FaultXID, v1alpha1.FaultUncorrectableECC, v1alpha1.FaultRecoveryAction)
	if n.Model.Status.Object.Spec.ReleaseDriver {
		fixes = append(fixes, Fix{
			"When the work on " + n.Name + " is done, give the agent the driver again", k.ReleaseDriver(n.Name, false),
		})
	} else if len(toReset) > 0 {
		fixes = append(fixes, k.reset(n, toReset)...)
	}
	for _, c := range []struct {
		action, command string
		reasons         []string
	}{
		{"If %s is known to be healthy, clear the fault", "clear",
			[]string{v1alpha1.FaultXID, v1alpha1.FaultUncorrectableECC, v1alpha1.FaultRecurring}},
		{"If %s was taken out, forget it", "clear", []string{v1alpha1.FaultMissing}},
		{"Uncordon %s", "uncordon", []string{v1alpha1.FaultCordoned}},
	} {
		if gpus := withFault(n, c.reasons...); len(gpus) > 0 {
			fixes = append(fixes, Fix{
				fmt.Sprintf(c.action, "GPU "+indexesOf(gpus)+" of "+n.Name),
				k.Command("gpu", c.command, n.Name, indexesOf(gpus)),
			})
		}
	}
	return fixes
}

func (k Kubectl) reset(n *snapshot.Node, gpus []*snapshot.GPU) []Fix {
	var fixes []Fix
	held := slices.DeleteFunc(slices.Clone(gpus), func(g *snapshot.GPU) bool { return g.Allocated == 0 })
	if len(held) > 0 {
		fixes = append(fixes, Fix{
			fmt.Sprintf("See what it takes to move the pods off GPU %s of %s", indexesOf(held), n.Name),
			k.Command("gpu", "drain", n.Name, indexesOf(held)),
		})
	}
	return append(fixes, Fix{
		fmt.Sprintf("Reboot %s, or reset GPU %s there with nvidia-smi. For a reset the agent must "+
			"let go of the driver, until you run this again with --undo", n.Name, indexesOf(gpus)),
		k.ReleaseDriver(n.Name, true),
	})
}

// ReleaseDriver returns the command that has a node's agent let go of the driver, or take it back.
func (k Kubectl) ReleaseDriver(node string, released bool) string {
	if released {
		return k.Command("gpu", "release-driver", node)
	}
	return k.Command("gpu", "release-driver", node, "--undo")
}

func withFault(n *snapshot.Node, reasons ...string) []*snapshot.GPU {
	var gpus []*snapshot.GPU
	for i := range n.GPUs {
		if g := &n.GPUs[i]; g.UUID != "" && g.FirstFault() != nil && slices.Contains(reasons, g.FirstFault().Reason) {
			gpus = append(gpus, g)
		}
	}
	return gpus
}

func indexesOf(gpus []*snapshot.GPU) string {
	list := make([]int, len(gpus))
	for i, g := range gpus {
		list[i] = g.Index
	}
	return screen.Ranges(list)
}
