package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/why"
	"github.com/gpupack/gpupack/test/lab"
)

// cliEnv runs `kubectl gpu` through kubectl, in the test's namespace.
type cliEnv struct{ *lab.Env }

// run runs a step as a subtest. Steps share the nodes, so they take turns.
func (e cliEnv) run(t *testing.T, name string, step func(cliEnv)) {
	t.Helper()
	t.Run(name, func(t *testing.T) { step(cliEnv{e.With(t)}) })
}

func (e cliEnv) gpu(ctx context.Context, command string) (string, error) {
	return e.Kubectl(ctx, strings.Fields("gpu "+command+" -n "+e.Namespace)...)
}

// lacking reports the first text that the output lacks, wherever lines break.
func lacking(output string, texts ...string) error {
	flat := strings.Join(strings.Fields(output), " ")
	for _, text := range texts {
		if !strings.Contains(flat, strings.Join(strings.Fields(text), " ")) {
			return fmt.Errorf("want %q in:\n%s", text, output)
		}
	}
	return nil
}

// waitOutput waits until a command's output has all the texts.
func (e cliEnv) waitOutput(command string, texts ...string) string {
	e.T.Helper()
	var output string
	e.Eventually("kubectl gpu "+command, func(ctx context.Context) (err error) {
		if output, err = e.gpu(ctx, command); err != nil {
			return err
		}
		return lacking(output, texts...)
	})
	e.T.Logf("$ kubectl gpu %s\n%s", command, output)
	return output
}

// waitCause waits until `why` has the texts, and gives that reason first.
func (e cliEnv) waitCause(object string, reason why.Reason, texts ...string) *why.Report {
	e.T.Helper()
	e.waitOutput("why "+object, texts...)
	var report *why.Report
	e.Eventually(fmt.Sprintf("the reason %s for %s", reason, object), func(ctx context.Context) error {
		output, err := e.gpu(ctx, "why -o json "+object)
		if err != nil {
			return err
		}
		report = &why.Report{}
		if err := json.Unmarshal([]byte(output), report); err != nil {
			return lab.Abort(err)
		}
		if len(report.Causes) == 0 && len(report.Pods) > 0 {
			report = report.Pods[0]
		}
		if len(report.Causes) == 0 || report.Causes[0].Reason != reason {
			return errors.New(output)
		}
		return nil
	})
	return report
}

// waitReport waits until `why` knows which GPUs a running pod holds.
func (e cliEnv) waitReport(pod string) *why.Report {
	e.T.Helper()
	var report why.Report
	e.Eventually("the GPUs of "+pod, func(ctx context.Context) error {
		output, err := e.gpu(ctx, "why -o json "+pod)
		if err != nil {
			return err
		}
		report = why.Report{}
		if err := json.Unmarshal([]byte(output), &report); err != nil {
			return lab.Abort(err)
		}
		if len(report.GPUs) == 0 || report.GPUs[0].Predicted {
			return errors.New(output)
		}
		return nil
	})
	return &report
}

// wantRefused creates a pod that the scheduler turns down. `why` must give the
// reason, and quote the scheduler's Event.
func (e cliEnv) wantRefused(pod *corev1.Pod, reason why.Reason, texts ...string) *why.Report {
	e.T.Helper()
	e.Create(pod)
	return e.waitRefused(pod.Name, reason, texts...)
}

func (e cliEnv) waitRefused(pod string, reason why.Reason, texts ...string) *why.Report {
	e.T.Helper()
	e.WaitEvent(pod, "FailedScheduling")
	report := e.waitCause(pod, reason, append(texts, "(Event FailedScheduling)")...)
	said, err := e.Kubectl(e.T.Context(), "get", "events", "-n", e.Namespace,
		"--field-selector", "involvedObject.uid="+string(report.UID), "-o", "jsonpath={.items[*].message}")
	e.Must(err)
	if report.Scheduler.Message == "" || !strings.Contains(said, report.Scheduler.Message) {
		e.T.Errorf("the quote %q is not among the pod's Events: %s", report.Scheduler.Message, said)
	}
	return report
}

// apply pastes into a shell the command of the main cause's fix that has a text.
func (e cliEnv) apply(report *why.Report, action string) {
	e.T.Helper()
	fixes := report.Causes[0].Fixes
	i := slices.IndexFunc(fixes, func(f repair.Fix) bool { return strings.Contains(f.Action, action) })
	if i < 0 {
		e.T.Fatalf("no fix says %q: %+v", action, fixes)
	}
	if output, err := e.Command(e.T.Context(), "/bin/sh", "-c", fixes[i].Command).CombinedOutput(); err != nil {
		e.T.Fatalf("%s: %v: %s", fixes[i].Command, err, output)
	}
}

func packedPod(name string, gpus int, options ...lab.PodOption) *corev1.Pod {
	return lab.NewPod(name, append(options, lab.Packed, lab.GPUs(gpus))...)
}

func requesting(name corev1.ResourceName, amount string) lab.PodOption {
	return func(pod *corev1.Pod) { pod.Spec.Containers[0].Resources.Requests[name] = resource.MustParse(amount) }
}
