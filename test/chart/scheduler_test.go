package chart

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/pflag"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/gpupack/gpupack/internal/defragmenter"
	"github.com/gpupack/gpupack/internal/recovery"
)

func TestRoutingFollowsTheCluster(t *testing.T) {
	t.Parallel()
	const (
		v1, beta = "admissionregistration.k8s.io/v1", "admissionregistration.k8s.io/v1beta1"
		// Helm learns of this kind from every real cluster.
		discovered = " --api-versions=" + v1 + "/ValidatingAdmissionPolicy"
	)
	for name, c := range map[string]struct{ args, want string }{
		"1.36": {"--kube-version=v1.36.0-eks-113cf36", v1},
		"1.35": {"--kube-version=1.35.2", ""},
		"1.34 with the gate": {
			"--kube-version=1.34.3 --api-versions=" + beta + "/MutatingAdmissionPolicy" + discovered, beta,
		},
		"1.37 that serves it": {
			"--kube-version=1.37.0 --api-versions=" + v1 + "/MutatingAdmissionPolicy" + discovered, v1,
		},
		"1.37 that does not":     {"--kube-version=1.37.0" + discovered, ""},
		"turned off":             {"--set=scheduler.routing.enabled=false", ""},
		"turned off by a number": {"--set=scheduler.routing.enabled=0", ""},
		"turned off by text":     {"--set-string=scheduler.routing.enabled=false", ""},
		"blank":                  {"--set-string=scheduler.routing.enabled=", v1},
		"no scheduler":           {"--set=scheduler.enabled=false", ""},
		"no scheduler, but wanted": {
			"--kube-version=1.34.3 --set=scheduler.enabled=false,scheduler.routing.enabled=true", "",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			m := render(t, "", strings.Fields(c.args)...)
			for _, kind := range []string{"MutatingAdmissionPolicy", "MutatingAdmissionPolicyBinding"} {
				got := ""
				if object := m.find(kind, "gpupack-scheduler"); object != nil {
					got = object.GetAPIVersion()
				}
				if got != c.want {
					t.Errorf("the %s has the API version %q, want %q", kind, got, c.want)
				}
			}
		})
	}
	if _, err := template(t, "scheduler: {routing: {enabled: true}}", "--kube-version=1.35.2"); err == nil {
		t.Error("routing was asked for, and silently left out")
	} else {
		wantAll(t, err.Error(), "needs MutatingAdmissionPolicy")
	}
	wantAll(t, notes(t, "scheduler: {routing: {enabled: false}}"), "scheduler.routing.enabled\nis false")
}

// The scheduler finds out at run time, so it needs the rights on any cluster.
func TestGangsAreLeftToTheScheduler(t *testing.T) {
	t.Parallel()
	without := render(t, "")
	if diff := cmp.Diff(without, render(t, "", "--api-versions=scheduling.k8s.io/v1beta1/PodGroup")); diff != "" {
		t.Errorf("the chart depends on whether PodGroups are served:\n%s", diff)
	}
	var role rbacv1.ClusterRole
	convert(t, without.find("ClusterRole", "gpupack-scheduler"), &role)
	onPodGroups := func(r rbacv1.PolicyRule) bool { return slices.Contains(r.Resources, "podgroups") }
	if !slices.ContainsFunc(role.Rules, onPodGroups) {
		t.Error("the scheduler may not read PodGroups")
	}
	wantArgs(t, render(t, "scheduler: {featureGates: {GenericWorkload: false}}").pod(t, scheduler),
		"--feature-gates=GenericWorkload=false")
}

// parseSchedulerArgs fills in some of topo-scorer's options from its arguments.
func parseSchedulerArgs(t *testing.T, m manifest, addFlags func(*pflag.FlagSet)) {
	t.Helper()
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	addFlags(flags)
	flags.ParseErrorsAllowlist.UnknownFlags = true
	if err := flags.Parse(m.pod(t, scheduler).Spec.Containers[0].Args); err != nil {
		t.Fatal(err)
	}
}

// reusedChart returns the chart as --reuse-values renders it: with the released chart's defaults.
func reusedChart(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS(chartDir)); err != nil {
		t.Fatal(err)
	}
	err := os.WriteFile(filepath.Join(dir, "values.yaml"), []byte(readFile(t, "testdata/values-0.1.0.yaml")), 0o644)
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestRecoveryValues(t *testing.T) {
	t.Parallel()
	reused := reusedChart(t)
	for values, change := range map[string]func(*recovery.Options){
		"{}":                 func(*recovery.Options) {},
		"null":               func(*recovery.Options) {},
		"{failedGPUs: null}": func(*recovery.Options) {},
		"{dryRun: true}":     func(o *recovery.Options) { o.DryRun = true },
		"{failedGPUs: false, unstartablePods: 'no'}": func(o *recovery.Options) {
			o.FailedGPUs, o.UnstartablePods = false, false
		},
		"{massFailurePercent: 0}":       func(o *recovery.Options) { o.MassFailurePercent = 0 },
		"{evictionsPerMinute: 2000000}": func(o *recovery.Options) { o.EvictionsPerMinute = 2000000 },
	} {
		want := recovery.NewOptions()
		change(want)
		for name, chart := range map[string]string{"today's": chartDir, "0.1.0's": reused} {
			text, err := helm(t, "scheduler: {recovery: "+values+"}", "template", "gpupack", chart, "--values=-")
			if err != nil {
				t.Fatalf("%s on %s defaults: %v", values, name, err)
			}
			got := recovery.NewOptions()
			parseSchedulerArgs(t, decode(t, text), got.AddFlags)
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("%s on %s defaults (-want +got):\n%s", values, name, diff)
			}
		}
	}
	// It would not turn recovery off.
	wantRefusal(t, "scheduler: {recovery: false}", "/scheduler/recovery")
	wantRefusal(t, "scheduler: {recovery: {evictionsPerMinute: 0}}", "/scheduler/recovery/evictionsPerMinute")
	wantRefusal(t, "scheduler: {recovery: {massFailurePercent: 101}}", "/scheduler/recovery/massFailurePercent")
}

func TestMovesAndHoldsMustBeAskedFor(t *testing.T) {
	t.Parallel()
	reused := reusedChart(t)
	const all = "{reserveAfter: 1s, reserveMaxGPUs: 8, reserveTimeout: 1.5h, defragment: {enabled: true, dryRun: true, " +
		"namespaces: [a, b], after: 0, minRunTime: 2s, coolDown: 3s, movesPerHour: 4, timeout: 5s}}"
	for values, change := range map[string]func(*defragmenter.Options){
		"{}": func(*defragmenter.Options) {},
		"{defragment: {dryRun: true}, reserveAfter: 0}": func(*defragmenter.Options) {},
		"{defragment: null, reserveAfter: 0s}":          func(*defragmenter.Options) {},
		"{defragment: {enabled: 'yes'}, reserveAfter: 1h30m}": func(o *defragmenter.Options) {
			o.Defragment, o.ReserveAfter = true, 90*time.Minute
		},
		all: func(o *defragmenter.Options) {
			*o = defragmenter.Options{
				Defragment: true, DryRun: true, Namespaces: []string{"a", "b"},
				MinRunTime: 2 * time.Second, CoolDown: 3 * time.Second, MovesPerHour: 4, Timeout: 5 * time.Second,
				ReserveAfter: time.Second, ReserveMaxGPUs: 8, ReserveTimeout: 90 * time.Minute,
			}
		},
	} {
		want := defragmenter.NewOptions()
		change(want)
		for name, chart := range map[string]string{"today's": chartDir, "0.1.0's": reused} {
			text, err := helm(t, "scheduler: "+values, "template", "gpupack", chart, "--values=-")
			if err != nil {
				t.Fatalf("%s on %s defaults: %v", values, name, err)
			}
			got := defragmenter.NewOptions()
			parseSchedulerArgs(t, decode(t, text), got.AddFlags)
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("%s on %s defaults (-want +got):\n%s", values, name, diff)
			}
		}
	}
	for values, path := range map[string]string{
		"{defragment: true}":                  "defragment",
		"{defragment: {movesPerHour: 0}}":     "defragment/movesPerHour",
		"{defragment: {namespaces: ['a,b']}}": "defragment/namespaces/0",
	} {
		wantRefusal(t, "scheduler: "+values, "/scheduler/"+path)
	}
	for values, want := range map[string]string{
		"{defragment: {after: 60}}":      `defragment.after: "60" is not a duration. Use the units`,
		"{defragment: {coolDown: 1d}}":   `defragment.coolDown: "1d" is not a duration`,
		"{defragment: {timeout: 500ms}}": `defragment.timeout: "500ms" is not a duration of at least 1s`,
		"{reserveAfter: -1m}":            `reserveAfter: "-1m" is not a duration`,
		"{reserveAfter: 9999999h}":       `reserveAfter: "9999999h" is not a duration`,
		"{reserveTimeout: 0}":            `reserveTimeout: "0" is not a duration of at least 1s`,
	} {
		wantRefusal(t, "scheduler: "+values, "scheduler."+want)
	}
}
