package dra

import (
	"errors"

	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	typedresourcev1 "k8s.io/client-go/kubernetes/typed/resource/v1"
	typedresourcev1beta1 "k8s.io/client-go/kubernetes/typed/resource/v1beta1"
	typedresourcev1beta2 "k8s.io/client-go/kubernetes/typed/resource/v1beta2"
	"k8s.io/client-go/rest"
)

// clientset has the API groups that the driver and upstream's helpers use. The helpers ask for a whole
// [kubernetes.Interface], but client-go's would link every group's client, and cost each node their memory.
type clientset struct {
	// Interface is nil, so asking for another group panics.
	kubernetes.Interface

	core            typedcorev1.CoreV1Interface
	resource        typedresourcev1.ResourceV1Interface
	resourceV1beta1 typedresourcev1beta1.ResourceV1beta1Interface
	resourceV1beta2 typedresourcev1beta2.ResourceV1beta2Interface
}

// newClientset returns clients that share one connection.
func newClientset(config *rest.Config) (kubernetes.Interface, error) {
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, err
	}
	var c clientset
	var errs [4]error
	c.core, errs[0] = typedcorev1.NewForConfigAndClient(config, httpClient)
	c.resource, errs[1] = typedresourcev1.NewForConfigAndClient(config, httpClient)
	c.resourceV1beta1, errs[2] = typedresourcev1beta1.NewForConfigAndClient(config, httpClient)
	c.resourceV1beta2, errs[3] = typedresourcev1beta2.NewForConfigAndClient(config, httpClient)
	return &c, errors.Join(errs[:]...)
}

func (c *clientset) CoreV1() typedcorev1.CoreV1Interface { return c.core }

func (c *clientset) ResourceV1() typedresourcev1.ResourceV1Interface { return c.resource }

func (c *clientset) ResourceV1beta1() typedresourcev1beta1.ResourceV1beta1Interface {
	return c.resourceV1beta1
}

func (c *clientset) ResourceV1beta2() typedresourcev1beta2.ResourceV1beta2Interface {
	return c.resourceV1beta2
}
