package lab

import (
	"context"
	"errors"
	"fmt"
	"strings"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// FreezeNodeStatus makes a node's kubelet report late: the Node's status, with its
// allocatable, stays as it is until thaw is called or the test ends. The kubelet
// runs on and renews its lease, and others can still write the status.
func (e *Env) FreezeNodeStatus(n *Node) (thaw func()) {
	e.T.Helper()
	name := e.Namespace + "-freeze-" + n.Name
	binding := &admissionv1.ValidatingAdmissionPolicyBinding{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: admissionv1.ValidatingAdmissionPolicyBindingSpec{
			PolicyName: name, ValidationActions: []admissionv1.ValidationAction{admissionv1.Deny},
		},
	}
	e.Create(&admissionv1.ValidatingAdmissionPolicy{
		ObjectMeta: metav1.ObjectMeta{Name: name},
		Spec: admissionv1.ValidatingAdmissionPolicySpec{
			MatchConstraints: &admissionv1.MatchResources{ResourceRules: []admissionv1.NamedRuleWithOperations{{
				ResourceNames: []string{n.Name},
				RuleWithOperations: admissionv1.RuleWithOperations{
					Operations: []admissionv1.OperationType{admissionv1.Update},
					Rule: admissionv1.Rule{
						APIGroups: []string{""}, APIVersions: []string{"v1"}, Resources: []string{"nodes/status"},
					},
				},
			}}},
			// A dry run is refused too, which tells when the policy is in force.
			Validations: []admissionv1.Validation{{
				Expression: fmt.Sprintf("request.userInfo.username != 'system:node:%s' && !request.dryRun", n.Name),
			}},
		},
	})
	e.Create(binding)
	e.Eventually("the status of "+n.Name+" to freeze", func(ctx context.Context) error {
		dryRun := metav1.PatchOptions{DryRun: []string{metav1.DryRunAll}}
		_, err := e.Kube.CoreV1().Nodes().Patch(ctx, n.Name, types.MergePatchType, []byte("{}"), dryRun, "status")
		switch {
		case err == nil:
			return errors.New("it can still be written")
		case strings.Contains(err.Error(), name):
			return nil
		}
		return err
	})
	return func() {
		e.T.Helper()
		e.Must(e.Client.Delete(e.T.Context(), binding))
	}
}
