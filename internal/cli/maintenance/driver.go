package maintenance

import (
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// ReleaseDriver has the agent close NVML.
func (n *Node) ReleaseDriver(ctx context.Context) error {
	before, err := n.edit(ctx, func(spec *v1alpha1.GPUNodeSpec) { spec.ReleaseDriver = true })
	if err != nil {
		return err
	}
	if err := n.await(ctx, func() bool { return n.readiness().Reason == v1alpha1.ReasonDriverReleased }); err != nil {
		return err
	}
	n.report("driver", already(before.Spec.ReleaseDriver, "released"))
	n.warn("%s takes no new GPU pods until you run: %s", n.name, n.Kubectl.ReleaseDriver(n.name, false))
	return nil
}

// TakeDriverBack undoes ReleaseDriver, and waits until the agent serves again.
func (n *Node) TakeDriverBack(ctx context.Context) error {
	before, err := n.edit(ctx, func(spec *v1alpha1.GPUNodeSpec) { spec.ReleaseDriver = false })
	if err != nil {
		return err
	}
	if err := n.await(ctx, func() bool { return n.readiness().Status == metav1.ConditionTrue }); err != nil {
		return err
	}
	n.report("driver", already(!before.Spec.ReleaseDriver, "taken back"))
	return nil
}
