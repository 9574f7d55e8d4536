package informer

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/dynamic/dynamicinformer"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/clusterstate"
)

// GPUNode is what the informer of [NewGPUNodes] stores.
type GPUNode struct {
	metav1.ObjectMeta
	// Object is nil if the GPUNode cannot be decoded. It may lack the links, which Status has.
	Object *v1alpha1.GPUNode
	// Status is also nil if the GPUs or their links are inconsistent.
	Status *clusterstate.AgentStatus
}

// NewGPUNodes returns the informer that the scheduler and the recovery controller share.
// It is untyped, so that one object that cannot be decoded does not hide the others.
func NewGPUNodes(logger klog.Logger, client dynamic.Interface) (*Optional, error) {
	resource := v1alpha1.GroupVersion.WithResource("gpunodes")
	untyped := dynamicinformer.NewFilteredDynamicInformer(client, resource, metav1.NamespaceAll, 0, nil, nil)
	transform := func(object any) (any, error) {
		if raw, ok := object.(*unstructured.Unstructured); ok {
			return DecodeGPUNode(logger, raw), nil
		}
		return object, nil // It has been transformed before.
	}
	return NewOptional(untyped.Informer(), transform,
		"Until GPUNodes can be listed, GPUs are only counted and no pod is recovered")
}

// DecodeGPUNode reads as much of a GPUNode as it can, and logs why it could not read the rest.
func DecodeGPUNode(logger klog.Logger, raw *unstructured.Unstructured) *GPUNode {
	stored := &GPUNode{ObjectMeta: metav1.ObjectMeta{Name: raw.GetName(), ResourceVersion: raw.GetResourceVersion()}}
	object := &v1alpha1.GPUNode{}
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(raw.Object, object); err != nil {
		logger.Error(err, "Cannot decode a GPUNode, so its GPUs are only counted and its pods are not recovered",
			"node", raw.GetName())
		return stored
	}
	status, err := clusterstate.NewAgentStatus(object)
	if err != nil {
		logger.Error(err, "A GPUNode is inconsistent, so its GPUs are only counted", "node", raw.GetName())
		stored.Object = object
		return stored
	}
	stored.Object, stored.Status = status.Object, status
	return stored
}
