package apicluster

import (
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/test/lab"
)

// AddPolicies creates the admission policies that the chart renders with these arguments. The API server takes a
// second or two to load them.
func (c *Cluster) AddPolicies(helmArgs ...string) {
	c.tb.Helper()
	manifest, err := c.Helm(c.tb.Context(), append([]string{"template", lab.Release, c.Chart()}, helmArgs...)...)
	c.Must(err)
	for _, object := range (&lab.Env{Lab: c.Lab, T: c.tb}).Decode(manifest) {
		if strings.Contains(object.GetObjectKind().GroupVersionKind().Kind, "AdmissionPolicy") {
			c.Create(object)
		}
	}
}

// ReplacePolicies is [Cluster.AddPolicies] after deleting all admission policies.
func (c *Cluster) ReplacePolicies(helmArgs ...string) {
	c.tb.Helper()
	for _, kind := range []client.Object{
		&admissionv1.MutatingAdmissionPolicy{}, &admissionv1.MutatingAdmissionPolicyBinding{},
		&admissionv1.ValidatingAdmissionPolicy{}, &admissionv1.ValidatingAdmissionPolicyBinding{},
	} {
		c.Must(c.Client.DeleteAllOf(c.tb.Context(), kind))
	}
	c.AddPolicies(helmArgs...)
}
