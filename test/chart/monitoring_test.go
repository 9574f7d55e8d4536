package chart

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestMonitoringSwitches(t *testing.T) {
	t.Parallel()
	_, documented, _ := strings.Cut(readFile(t, "../../docs/monitoring.md"), "```yaml\n")
	documented, _, _ = strings.Cut(documented, "```")
	for name, test := range map[string]struct {
		values string
		want   []string
	}{
		"off by default": {"", nil},
		"as documented": {documented, []string{
			"ClusterRole", "ClusterRoleBinding", "ConfigMap",
			"PodMonitor", "PrometheusRule", "Secret", "ServiceAccount",
		}},
		"no token without the scheduler": {documented + "scheduler: {enabled: false}",
			[]string{"ConfigMap", "PodMonitor", "PrometheusRule"}},
	} {
		t.Run(name, func(t *testing.T) {
			var kinds []string
			for _, object := range render(t, test.values) {
				if labels := object.GetLabels(); labels["app.kubernetes.io/component"] == "monitoring" {
					kinds = append(kinds, object.GetKind())
					if labels["release"] == "" {
						t.Errorf("the %s lacks monitoring.labels", object.GetKind())
					}
				}
			}
			slices.Sort(kinds)
			if diff := cmp.Diff(test.want, kinds); diff != "" {
				t.Errorf("objects (-want +got):\n%s", diff)
			}
		})
	}
}

func TestNoAlertAboutASchedulerThatIsNotInstalled(t *testing.T) {
	t.Parallel()
	text, err := template(t, "{monitoring: {prometheusRule: {enabled: true}}, scheduler: {enabled: false}}")
	if err != nil || !strings.Contains(text, "GPUPackGPUSick") || strings.Contains(text, "GPUPackSchedulerDown") {
		t.Errorf("want the agents' alerts alone, and got the error %v or this:\n%s", err, text)
	}
}
