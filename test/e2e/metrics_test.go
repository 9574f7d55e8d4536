package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/common/model"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/manual"
	"github.com/gpupack/gpupack/test/objects"
)

const monitoredMachine = "model: H100-80GB\ncount: 4\n"

func TestMonitoring(t *testing.T) {
	t.Parallel()
	needPrometheus(t)
	e := newEnv(t, lab.Need{Plugin: 1, DRA: 1, Machine: monitoredMachine})
	plugin, dra := e.Plugin[0], e.DRA[0]
	chart := renderMonitoring(e)
	e.Create(chart["ServiceAccount"], chart["Secret"], chart["ClusterRole"], chart["ClusterRoleBinding"])
	rules := specOf[json.RawMessage](e, chart["PrometheusRule"])
	p := startPrometheus(e, specOf[podMonitor](e, chart["PodMonitor"]), withoutWaiting(rules))

	whole := e.Run("whole", lab.Packed, lab.GPUs(2), lab.OnNode(plugin))
	share := runClaim(e, "share", objects.Share("20Gi"), lab.OnNode(dra))
	p.wait(`count(up == 1) == 5`) // Two agents on each node, and the scheduler.
	p.wait(`sum(gpupack_allocated_gpus{tenant_namespace=%q}) > 2.24 < 2.26`, e.Namespace)
	p.wait(`sum(gpupack_gpus{state="free"}) == 5`)
	p.wait(`absent(ALERTS{alertname=~"GPUPack(TargetDown|SchedulerDown|GPUSick|AgentNotServing)"})`)

	overrunShares(p, dra, share)

	e.Create(lab.NewPod("too-large", lab.Packed, lab.GPUs(4), lab.OnNode(plugin)))
	e.Must(plugin.SetMachine(monitoredMachine + fmt.Sprintf("gpus: [{index: %d, xids: [79]}]", whole.GPUs[0])))
	e.Must(dra.SetMachine(monitoredMachine + "driver: mismatch"))
	p.wait(`ALERTS{alertname="GPUPackPodsPendingBesideFreeGPUs"}`)
	p.wait(`ALERTS{alertname="GPUPackAgentNotServing", node=%q}`, dra.Name)
	p.wait(`ALERTS{alertname="GPUPackGPUSick", node=%q} unless on () ALERTS{alertname="GPUPackGPUSick", node=%q}`,
		plugin.Name, dra.Name)
	p.wait(`ALERTS{alertname="GPUPackPodsOnFailedGPUs"}`)
	mend := stageMassFailure(e)
	p.wait(`ALERTS{alertname="GPUPackMassGPUFailure"}`)
	mend()

	wantDashboardFilled(p, chart["ConfigMap"])
	wantMetricsAsDocumented(p)
	for _, block := range manual.Read(t, e.Repo("docs", "monitoring.md")).Under(t, "GPU-hours", "promql") {
		for query := range strings.SplitSeq(block, "\n\n") {
			// The test is shorter than the queries' step.
			p.wait("%s", strings.ReplaceAll(query, "[1d:1m]", "[5m:1s]"))
		}
	}

	e.Must(dra.SetMachine(monitoredMachine))
	e.Must(e.Client.Delete(t.Context(), chart["ClusterRoleBinding"]))
	p.wait(`ALERTS{alertname="GPUPackTargetDown", container=%q}`, lab.TopoScorer)
	p.wait(`ALERTS{alertname="GPUPackSchedulerDown"}`)
	p.wait(`absent(ALERTS{alertname="GPUPackAgentNotServing"})`)
	for _, alert := range regexp.MustCompile(`"alert":"(\w+)"`).FindAllSubmatch(rules, -1) {
		p.wait(`count_over_time(ALERTS{alertname=%q, alertstate="firing"}[10m])`, alert[1])
	}
}

// overrunShares has a claim take what its neighbour was promised, and blinds the watchdog once it has been stopped.
func overrunShares(p prometheus, node *lab.Node, neighbour lab.Container) {
	p.T.Helper()
	gpu := neighbour.GPUs[0]
	offender := runClaim(p.Env, "offender", objects.Share("10Gi", objects.Index(gpu)), lab.OnNode(node))
	p.Must(node.SetGPUProcesses(gpu,
		lab.GPUProcess{PID: offender.PID(), MemoryMiB: 55 << 10}, lab.GPUProcess{PID: neighbour.PID(), MemoryMiB: 1 << 10},
	))
	p.wait(`gpupack_share_excess_bytes{claim="offender"} == 45 * 2^30`)
	p.Must(node.SetGPUProcesses(gpu, lab.GPUProcess{PID: offender.PID(), MemoryMiB: 75 << 10}))
	p.wait(`ALERTS{alertname="GPUPackShareOverrunStopped", tenant_namespace=%q}`, p.Namespace)
	p.Must(node.SetGPUProcesses(gpu, lab.GPUProcess{PID: neighbour.PID(), MemoryMiB: 10 << 10, SizeWithheld: true}))
	p.wait(`ALERTS{alertname="GPUPackWatchdogBlind", node=%q}`, node.Name)
	p.wait(`ALERTS{alertname="GPUPackGPUsIdle", tenant_namespace=%q}`, p.Namespace)
}

// stageMassFailure makes up 66 GPUs that failed together a day ago. Failing that
// many now would pause the recovery that parallel tests wait for.
func stageMassFailure(e *lab.Env) (mend func()) {
	e.T.Helper()
	var gpuNodes []*v1alpha1.GPUNode
	for _, name := range numbered(e.Namespace, 2) {
		gpuNode := &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: name}}
		e.Create(gpuNode)
		gpuNode.Status.Mode = v1alpha1.ModeDevicePlugin
		for index := range int32(33) {
			fault := &v1alpha1.Fault{Reason: "Lost", Fatal: true, Since: metav1.NewTime(time.Now().AddDate(0, 0, -1))}
			gpuNode.Status.GPUs = append(gpuNode.Status.GPUs,
				v1alpha1.GPUStatus{Index: index, DeviceStatus: v1alpha1.DeviceStatus{Fault: fault}})
		}
		e.Must(e.Client.Status().Update(e.T.Context(), gpuNode))
		gpuNodes = append(gpuNodes, gpuNode)
	}
	return func() {
		for _, gpuNode := range gpuNodes {
			e.Must(e.Client.Delete(e.T.Context(), gpuNode))
		}
	}
}

// renderMonitoring returns the chart's monitoring objects by kind. They are for
// the test's namespace, since the release cannot be upgraded beside other tests.
func renderMonitoring(e *lab.Env) map[string]client.Object {
	e.T.Helper()
	manifest, err := e.Helm(e.T.Context(), "template", lab.Release, e.Chart(),
		"--namespace="+e.Namespace, "--show-only=templates/monitoring/*",
		"--set=monitoring.podMonitor.enabled=true,monitoring.prometheusRule.enabled=true,monitoring.dashboard.enabled=true",
		"--set=monitoring.podMonitor.interval=2s")
	e.Must(err)
	byKind := map[string]client.Object{}
	for _, object := range e.Decode(manifest) {
		byKind[object.GetObjectKind().GroupVersionKind().Kind] = object
	}
	return byKind
}

// wantDashboardFilled runs each query as Grafana would, and checks that it has
// series with the labels that its legend shows.
func wantDashboardFilled(p prometheus, object client.Object) {
	p.T.Helper()
	configMap, ok := object.(*corev1.ConfigMap)
	if !ok {
		p.T.Fatalf("the chart has no dashboard")
	}
	var dashboard struct {
		Panels []struct {
			Type, Title string
			Targets     []struct {
				Expr, LegendFormat string
				Instant            bool
			}
		}
	}
	p.Must(json.Unmarshal([]byte(configMap.Data["gpupack.json"]), &dashboard))
	variables := strings.NewReplacer("$__rate_interval", "1m",
		"$__range", "5m", "$__interval_ms", "2000", "$__interval", "2s")
	for _, panel := range dashboard.Panels {
		if len(panel.Targets) == 0 && panel.Type != "row" {
			p.T.Errorf("the panel %q has no query", panel.Title)
		}
		for _, target := range panel.Targets {
			query := variables.Replace(target.Expr)
			if !target.Instant {
				query = "last_over_time((" + query + ")[5m:1s])"
			}
			series := p.wait("%s", query)[0].Metric
			for _, label := range regexp.MustCompile(`\{\{(\w+)}}`).FindAllStringSubmatch(target.LegendFormat, -1) {
				if series[model.LabelName(label[1])] == "" {
					p.T.Errorf("the panel %q shows %s, but has the series %v", panel.Title, label[0], series)
				}
			}
		}
	}
}

// wantMetricsAsDocumented compares the generated reference with what is scraped.
func wantMetricsAsDocumented(p prometheus) {
	p.T.Helper()
	page, err := os.ReadFile(p.Repo("docs", "reference", "metrics.md"))
	p.Must(err)
	documented := map[model.LabelValue]string{}
	tableRow := regexp.MustCompile("(?m)^\\| `(\\w+)` \\| (\\w+) \\| ([^|]*)\\|")
	for _, row := range tableRow.FindAllStringSubmatch(string(page), -1) {
		name := row[1]
		if row[2] == "histogram" {
			name += "_count"
		}
		documented[model.LabelValue(name)] = row[3]
		p.wait("last_over_time(%s[10m])", name)
	}
	ofTarget := []model.LabelName{model.MetricNameLabel, "job", "instance", "node", "pod", "container"}
	for _, sample := range p.wait(`last_over_time({__name__=~"gpupack_.*", __name__!~".*_(bucket|sum)"}[10m])`) {
		labels, ok := documented[sample.Metric[model.MetricNameLabel]]
		for label := range sample.Metric {
			ok = ok && (slices.Contains(ofTarget, label) || strings.Contains(labels, "`"+string(label)+"`"))
		}
		if !ok {
			p.T.Errorf("the reference lacks the metric %v, or one of its labels", sample.Metric)
		}
	}
}
