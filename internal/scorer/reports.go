package scorer

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
)

// reports follows the cluster's GPUNodes, and whether the agents that wrote them
// still run. Its informer is untyped, so that an object that cannot be decoded
// spoils only itself.
type reports struct {
	pods     corelisters.PodLister
	nodes    corelisters.NodeLister
	links    *linkWatcher
	refusals *refusals
	// leading is set once this replica schedules pods.
	leading     atomic.Bool
	predictions predictions

	mutex  sync.RWMutex
	byNode map[string]nodeReport
}

type nodeReport struct {
	written *cluster.Report
	// current differs from written once the agent has ended.
	current *cluster.Report
}

// storedReport is all that the informer keeps of a GPUNode.
type storedReport struct {
	metav1.ObjectMeta
	// report is nil for a malformed object.
	report *cluster.Report
}

func watchReports(ctx context.Context, handle fwk.Handle) (*reports, error) {
	logger := klog.FromContext(ctx)
	client, err := dynamic.NewForConfig(handle.KubeConfig())
	if err != nil {
		return nil, err
	}
	links, err := newLinkWatcher(logger, handle)
	if err != nil {
		return nil, err
	}
	refusals, err := newRefusals(logger, handle)
	if err != nil {
		return nil, err
	}
	pods := handle.SharedInformerFactory().Core().V1().Pods()
	r := &reports{
		pods: pods.Lister(), nodes: handle.SharedInformerFactory().Core().V1().Nodes().Lister(),
		links: links, refusals: refusals, predictions: newPredictions(), byNode: map[string]nodeReport{},
	}
	if _, err := pods.Informer().AddEventHandler(onAnyChange(r.podChanged)); err != nil {
		return nil, err
	}
	informer := dynamicinformer.NewFilteredDynamicInformer(client, v1alpha1.GroupVersion.WithResource("gpunodes"), metav1.NamespaceAll, 0, nil, nil).Informer()
	if err := informer.SetTransform(func(object any) (any, error) { return toStoredReport(logger, object), nil }); err != nil {
		return nil, err
	}
	return r, startOptional(ctx, informer, r.handler(), "Packing by counts until GPUNodes can be listed")
}

func (r *reports) handler() cache.ResourceEventHandler {
	store := func(object any) {
		if stored, ok := object.(*storedReport); ok {
			r.update(stored.Name, func(*cluster.Report) *cluster.Report { return stored.report })
		}
	}
	return cache.ResourceEventHandlerFuncs{
		AddFunc:    store,
		UpdateFunc: func(_, object any) { store(object) },
		DeleteFunc: func(object any) {
			if name, err := cache.DeletionHandlingObjectToName(object); err == nil {
				r.update(name.Name, func(*cluster.Report) *cluster.Report { return nil })
			}
		},
	}
}

func toStoredReport(logger klog.Logger, object any) any {
	raw, ok := object.(*unstructured.Unstructured)
	if !ok {
		return object // It has been transformed before.
	}
	report, err := decodeReport(raw)
	if err != nil {
		logger.Error(err, "Packing the node by counts, as its GPUNode is malformed", "node", klog.KObj(raw))
	}
	return &storedReport{metav1.ObjectMeta{Name: raw.GetName(), ResourceVersion: raw.GetResourceVersion()}, report}
}

func decodeReport(raw *unstructured.Unstructured) (*cluster.Report, error) {
	var gpuNode v1alpha1.GPUNode
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(raw.Object, &gpuNode); err != nil {
		return nil, fmt.Errorf("decoding: %w", err)
	}
	return cluster.NewReport(&gpuNode)
}

// onAnyChange hands a function each pod that is added, changed or deleted.
func onAnyChange(changed func(*corev1.Pod)) cache.ResourceEventHandler {
	handle := func(object any) {
		if last, ok := object.(cache.DeletedFinalStateUnknown); ok {
			object = last.Obj
		}
		if pod, ok := object.(*corev1.Pod); ok {
			changed(pod)
		}
	}
	return cache.ResourceEventHandlerFuncs{AddFunc: handle, UpdateFunc: func(_, object any) { handle(object) }, DeleteFunc: handle}
}

func (r *reports) podChanged(pod *corev1.Pod) {
	if agent := r.get(pod.Spec.NodeName).Agent(); agent != nil && agent.Pod == pod.Name && agent.Namespace == pod.Namespace {
		r.update(pod.Spec.NodeName, func(written *cluster.Report) *cluster.Report { return written })
	}
}

func (r *reports) get(node string) *cluster.Report {
	r.mutex.RLock()
	defer r.mutex.RUnlock()
	return r.byNode[node].current
}

// retryOnChange has a pod tried again when the Node or the report by which it was
// refused has changed, as they may have already.
func (r *reports) retryOnChange(e *entry, pod *corev1.Pod) {
	r.refusals.add(e.name, pod)
	node, _ := r.nodes.Get(e.name) // Nil when absent.
	if r.get(e.name) != e.report || node != nil && node.ResourceVersion != e.host.Object.ResourceVersion {
		r.refusals.retry(e.name)
	}
}

func (r *reports) update(node string, rewrite func(written *cluster.Report) *cluster.Report) {
	old, report := r.store(node, rewrite)
	if report == old || !r.leading.Load() {
		return
	}
	if report == nil || !report.OffersAlike(old) {
		r.refusals.retry(node)
	}
	if report != nil {
		r.links.reportChanged(old, report, r.predictions.check(report))
	}
}

// store keeps a report's address for as long as it says the same, since plans are cached by it.
func (r *reports) store(node string, rewrite func(*cluster.Report) *cluster.Report) (old, current *cluster.Report) {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	last := r.byNode[node]
	written := rewrite(last.written)
	if written == nil {
		delete(r.byNode, node)
		return last.current, nil
	}
	if written.Equal(last.written) {
		written = last.written
	}
	switch {
	case r.agentRuns(written.Agent()):
		current = written
	case written == last.written && last.current != last.written:
		current = last.current
	default:
		current = written.WithoutAgent(time.Now())
	}
	r.byNode[node] = nodeReport{written, current}
	return last.current, current
}

// agentRuns gives an unknown agent the benefit of the doubt.
func (r *reports) agentRuns(agent *v1alpha1.Agent) bool {
	if agent == nil {
		return true
	}
	pod, _ := r.pods.Pods(agent.Namespace).Get(agent.Pod) // Nil when absent.
	return schema.AgentRuns(agent, pod)
}
