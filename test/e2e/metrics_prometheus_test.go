package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/renameio/v2"
	"github.com/prometheus/common/model"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/gpupack/gpupack/test/lab"
)

const prometheusPort = "9090"

// podMonitor has the fields of a PodMonitor's spec that the chart uses.
type podMonitor struct {
	JobLabel            string
	Selector            metav1.LabelSelector
	PodMetricsEndpoints []struct {
		Port, Interval, Scheme string
		TLSConfig              struct{ InsecureSkipVerify bool }
		Authorization          struct{ Credentials *corev1.SecretKeySelector }
		Relabelings            []struct {
			Action, TargetLabel string
			SourceLabels        []string
		}
	}
}

// prometheus is a real one, on a node of the test. The lab has no operator, so
// the chart's PodMonitor is turned into its config here.
type prometheus struct {
	*lab.Env

	node    *lab.Node
	monitor podMonitor
}

func needPrometheus(t *testing.T) {
	t.Helper()
	_, err := exec.LookPath(filepath.Join(os.Getenv("GPUPACK_LAB_TOOLS"), "prometheus"))
	if err != nil && os.Getenv("CI") != "true" {
		t.Skipf("run make test-lab, which fetches Prometheus: %v", err)
	}
}

// specOf reads the spec of an object strictly.
func specOf[T any](e *lab.Env, object client.Object) T {
	e.T.Helper()
	var whole struct{ Spec json.RawMessage }
	var spec T
	text, err := json.Marshal(object)
	e.Must(errors.Join(err, json.Unmarshal(text, &whole)))
	e.Must(yaml.UnmarshalStrict(whole.Spec, &spec))
	return spec
}

func startPrometheus(e *lab.Env, monitor podMonitor, rules []byte) prometheus {
	e.T.Helper()
	p := prometheus{e, e.Leased()[0], monitor}
	e.Must(os.Mkdir(p.node.DiskPath(p.path("")), 0o700))
	e.Must(errors.Join(p.write("rules.json", rules), p.write("config.yaml", p.config()), p.discover(e.T.Context())))
	e.Must(p.node.StartTool(e.T.Context(), "prometheus", "--config.file="+p.path("config.yaml"),
		"--storage.tsdb.path="+p.path("data"), "--web.listen-address=:"+prometheusPort))
	e.T.Cleanup(func() {
		e.Must(errors.Join(p.node.StopTool(context.Background(), "prometheus"), os.RemoveAll(p.node.DiskPath(p.path("")))))
	})
	return p
}

// path is as the node sees it.
func (p prometheus) path(name string) string { return filepath.Join("/var/lib", p.Namespace, name) }

func (p prometheus) write(name string, content []byte) error {
	path := p.node.DiskPath(p.path(name))
	return renameio.WriteFile(path, content, 0o600, renameio.WithTempDir(filepath.Dir(path)))
}

func (p prometheus) config() []byte {
	config := []byte("global: {evaluation_interval: 1s}\nrule_files: [rules.json]\nscrape_configs:\n")
	for _, endpoint := range p.monitor.PodMetricsEndpoints {
		config = fmt.Appendf(config, `- job_name: %[1]s
  file_sd_configs: [{files: [%[1]s.json]}]
  scrape_interval: %[2]s
  tls_config: {insecure_skip_verify: %[3]t}
`, endpoint.Port, endpoint.Interval, endpoint.TLSConfig.InsecureSkipVerify)
		if endpoint.Scheme != "" {
			config = fmt.Appendf(config, "  scheme: %s\n", endpoint.Scheme)
		}
		if ref := endpoint.Authorization.Credentials; ref != nil {
			config = fmt.Appendf(config, "  authorization: {credentials: %s}\n", p.secret(ref))
		}
		config = append(config, "  relabel_configs:\n"...)
		for _, r := range endpoint.Relabelings {
			config = fmt.Appendf(config, "  - {action: %s, source_labels: [%s], target_label: %s}\n",
				r.Action, strings.Join(r.SourceLabels, ", "), r.TargetLabel)
		}
	}
	return config
}

func (p prometheus) secret(ref *corev1.SecretKeySelector) []byte {
	var secret corev1.Secret
	p.Eventually("the Secret "+ref.Name, func(ctx context.Context) error {
		if err := p.Client.Get(ctx, p.Key(ref.Name), &secret); err != nil || len(secret.Data[ref.Key]) > 0 {
			return err
		}
		return errors.New("it has no " + ref.Key)
	})
	return secret.Data[ref.Key]
}

// discover lists the scheduler and the agents of the test's nodes as targets.
func (p prometheus) discover(ctx context.Context) error {
	type group struct {
		Targets []string       `json:"targets"`
		Labels  model.LabelSet `json:"labels"`
	}
	var pods corev1.PodList
	err := p.Client.List(ctx, &pods, client.InNamespace(lab.SystemNamespace),
		client.MatchingLabels(p.monitor.Selector.MatchLabels))
	if err != nil {
		return err
	}
	byPort := map[string][]group{}
	for _, pod := range pods.Items {
		container := pod.Spec.Containers[0]
		if pod.Status.PodIP == "" ||
			container.Name != lab.TopoScorer && !slices.Contains(p.Leased(), p.Node(pod.Spec.NodeName)) {
			continue
		}
		for _, port := range container.Ports {
			byPort[port.Name] = append(byPort[port.Name], group{
				Targets: []string{net.JoinHostPort(pod.Status.PodIP, strconv.Itoa(int(port.ContainerPort)))},
				Labels: model.LabelSet{
					"job": model.LabelValue(pod.Labels[p.monitor.JobLabel]), "pod": model.LabelValue(pod.Name),
					"container":                       model.LabelValue(container.Name),
					"__meta_kubernetes_pod_node_name": model.LabelValue(pod.Spec.NodeName),
				},
			})
		}
	}
	for port, groups := range byPort {
		text, err := json.Marshal(groups)
		if err := errors.Join(err, p.write(port+".json", text)); err != nil {
			return err
		}
	}
	return nil
}

func (p prometheus) query(ctx context.Context, expression string) (model.Vector, error) {
	body, err := p.Kube.CoreV1().RESTClient().Get().
		AbsPath("/api/v1/nodes", p.node.Name+":"+prometheusPort, "proxy/api/v1/query").
		Param("query", expression).DoRaw(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w: %s", err, body)
	}
	var answer struct{ Data struct{ Result model.Vector } }
	err = json.Unmarshal(body, &answer)
	return answer.Data.Result, err
}

// wait returns the first result of an expression that is not empty.
func (p prometheus) wait(format string, args ...any) model.Vector {
	p.T.Helper()
	var result model.Vector
	expression := fmt.Sprintf(format, args...)
	p.Eventually(expression, func(ctx context.Context) (err error) {
		result, err = p.query(ctx, expression)
		if err != nil || len(result) > 0 {
			return err
		}
		// A pod's address may have been missing or stale when it was last listed.
		return errors.Join(errors.New("it has no result"), p.discover(ctx))
	})
	return result
}

// withoutWaiting makes the rules fire as soon as their conditions hold.
func withoutWaiting(rules []byte) []byte {
	rules = regexp.MustCompile(`"for":"\w+"`).ReplaceAll(rules, []byte(`"for":"0s"`))
	return regexp.MustCompile(`(_seconds\) \S+) \d+`).ReplaceAll(rules, []byte("$1 0"))
}
