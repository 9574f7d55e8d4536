package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	corev1client "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/gpupack/gpupack/internal/usage"
)

const (
	// agentTimeout bounds the wait for one agent, and allAgentsTimeout that for a cluster whose
	// firewall keeps the API server from all of them.
	agentTimeout     = 3 * time.Second
	allAgentsTimeout = 15 * time.Second
	parallelAgents   = 64
	// maxReportBytes is far more than the report of the largest machine.
	maxReportBytes = 4 << 20
	// agentPortName is the chart's name for the port of an agent's metrics.
	agentPortName = "metrics"
)

// Sample tells about the readings in the Usage of a node's GPUs.
type Sample struct {
	Time metav1.Time `json:"time,omitzero"`
	// Error says why there are none.
	Error string `json:"error,omitempty"`
	// ProcessesHidden says why there are none by pod.
	ProcessesHidden string `json:"processesHidden,omitempty"`
}

// newAgentClient returns a client that follows no redirect. The pod proxy passes on
// whatever a pod answers, and the user's token would go along to the new address.
func newAgentClient(config *rest.Config, httpClient http.Client) (rest.Interface, error) {
	httpClient.CheckRedirect = func(*http.Request, []*http.Request) error {
		return errors.New("the agent answered with a redirect")
	}
	core, err := corev1client.NewForConfigAndClient(config, &httpClient)
	if err != nil {
		return nil, err
	}
	return core.RESTClient(), nil
}

// ReadUsage asks the agents of some nodes what their GPUs are doing. It gives each node a Sample.
func (c *Client) ReadUsage(ctx context.Context, nodes []*Node) {
	ctx, cancel := context.WithTimeout(ctx, allAgentsTimeout)
	defer cancel()
	var reading errgroup.Group
	reading.SetLimit(parallelAgents)
	for _, n := range nodes {
		reading.Go(func() error {
			if report, err := c.askAgent(ctx, n); err != nil {
				n.Sample = &Sample{Error: err.Error()}
			} else {
				n.setUsage(report)
			}
			return nil
		})
	}
	_ = reading.Wait() // Each node has its own error.
}

func (n *Node) setUsage(report *usage.Report) {
	n.Sample = &Sample{Time: report.Time, ProcessesHidden: report.ProcessesHidden}
	for i := range n.GPUs {
		g := &n.GPUs[i]
		if j := slices.IndexFunc(report.GPUs, func(u usage.GPU) bool { return u.UUID == g.UUID }); j >= 0 && g.UUID != "" {
			g.Usage = &report.GPUs[j]
		}
	}
}

func (c *Client) askAgent(ctx context.Context, n *Node) (*usage.Report, error) {
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	pod, err := c.agentPod(ctx, n)
	if err != nil {
		return nil, err
	}
	port := metricsPort(pod)
	if port == 0 {
		return nil, fmt.Errorf("the agent's pod has no port named %s", agentPortName)
	}
	body, err := c.agents.Get().Namespace(pod.Namespace).Resource("pods").Name(fmt.Sprint(pod.Name, ":", port)).
		SubResource("proxy").Suffix(usage.Path).MaxRetries(0).Stream(ctx)
	if err != nil {
		return nil, explainFailure(err, "pods/proxy", pod.Namespace)
	}
	defer body.Close()
	report := &usage.Report{}
	if err := json.NewDecoder(io.LimitReader(body, maxReportBytes)).Decode(report); err != nil {
		return nil, explainFailure(fmt.Errorf("cannot read the agent's answer: %w", err), "pods/proxy", pod.Namespace)
	}
	return report, nil
}

// agentPod returns the pod that a node's GPUNode names.
func (c *Client) agentPod(ctx context.Context, n *Node) (*corev1.Pod, error) {
	model := n.Model
	agent := model.Status.Agent()
	switch {
	case !model.Reported || agent == nil:
		return nil, errors.New("no GPUNode names an agent of gpupack there")
	case !model.Status.AgentRuns():
		return nil, errors.New("the agent is not running")
	}
	for _, pod := range model.Pods {
		if pod.Namespace == agent.Namespace && pod.Name == agent.Pod {
			return pod, nil
		}
	}
	// The user may not list the pods of all namespaces.
	pod, err := c.Kube.CoreV1().Pods(agent.Namespace).Get(ctx, agent.Pod, metav1.GetOptions{})
	switch {
	case err != nil:
		return nil, explainFailure(err, "pods", agent.Namespace)
	case pod.Spec.NodeName != n.Name:
		return nil, errors.New("the GPUNode names a pod of another node")
	}
	return pod, nil
}

// metricsPort returns 0 for a pod that has none. The pod proxy takes no names of ports.
func metricsPort(pod *corev1.Pod) int32 {
	for i := range pod.Spec.Containers {
		for _, port := range pod.Spec.Containers[i].Ports {
			if port.Name == agentPortName {
				return port.ContainerPort
			}
		}
	}
	return 0
}

// explainFailure words the common failures alike for all nodes, so that one line covers them.
func explainFailure(err error, resource, namespace string) error {
	switch {
	case apierrors.IsForbidden(err):
		return fmt.Errorf("you may not get %s in the namespace %s", resource, namespace)
	case errors.Is(err, context.DeadlineExceeded):
		return errors.New("the agent did not answer in time; can the API server reach its pod's port?")
	}
	// An agent says in plain text why it has no report, which client-go keeps only here.
	if cause, ok := apierrors.StatusCause(err, metav1.CauseTypeUnexpectedServerResponse); ok {
		return fmt.Errorf("the agent answered %.200q", strings.TrimSpace(cause.Message))
	}
	return err
}

// Usage returns what the holder's pod uses of the whole GPU, or nil if that is not known.
func (h *Holding) Usage() *usage.Pod {
	if h.GPU == nil || h.GPU.Usage == nil {
		return nil
	}
	for i := range h.GPU.Usage.Pods {
		if p := &h.GPU.Usage.Pods[i]; h.IsNamed(p.Namespace, p.Name, p.UID) {
			return p
		}
	}
	return nil
}
