package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// The release changes to defaultMode: dra under a running pod. Limits and routing have the chart's defaults.
func TestDRAByDefault(t *testing.T) {
	cluster := newEnv(t, lab.Need{Cluster: true})
	e, labelled := draEnv{nodeEnv{cluster, cluster.Plugin[0]}}, draEnv{nodeEnv{cluster, cluster.Plugin[1]}}
	defer watchForDoubleUse(e)()
	labelled.setMode(v1alpha1.ModeDevicePlugin)
	holder := e.Run("holder", lab.GPUs(8), lab.OnNode(e.node))

	// All nodes roll at once, or the one that drains would hold up the others.
	const (
		driverOnly = `
draDriver: {extendedResources: null, updateStrategy: {rollingUpdate: {maxUnavailable: 100%}}}
scheduler: {routing: {namespaces: []}}
`
		atOnce = driverOnly + "updateStrategy: {rollingUpdate: {maxSurge: 100%}}\n"
	)
	e.StartUpgrade(driverOnly + "updateStrategy: {type: OnDelete}\ndefaultMode: dra")
	// A driver that waited for the node would not be ready.
	_, err := e.Kubectl(t.Context(), "rollout", "status", "daemonset/"+lab.Release+"-"+lab.DRADriver,
		"--namespace="+lab.SystemNamespace, "--timeout=2m")
	e.Must(err)
	e.waitCondition(v1alpha1.ModeDevicePlugin, true, "")

	e.StartUpgrade(atOnce + "defaultMode: dra")
	e.waitCondition(v1alpha1.ModeDevicePlugin, false, e.Namespace+"/holder")
	e.WaitAllocatable(e.node, schema.ResourceGPU, 0)
	e.Create(lab.NewPod("limit", lab.GPUs(2), lab.OnNode(e.node)))
	e.WaitUnschedulable("limit")
	e.wantUndisturbed(holder)

	e.DeletePods("holder")
	e.waitCondition(v1alpha1.ModeDRA, true, "")
	if got := e.waitRetried("limit").GPUs; len(got) != 2 || e.Pod("limit").Status.ExtendedResourceClaimStatus == nil {
		t.Errorf("the limit got the GPUs %v, want two through a claim", got)
	}
	e.Must(e.WaitRollout(t.Context(), lab.SystemNamespace))
	labelled.waitCondition(v1alpha1.ModeDevicePlugin, true, "")

	e.DeletePods("limit")
	e.Upgrade(atOnce + "defaultMode: device-plugin")
	e.waitCondition(v1alpha1.ModeDevicePlugin, true, "")
}

// The lab's class of GPUs serves limits.
func TestQuotaOnLimitsCoversClaims(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 1, DRA: 1})
	dra := draEnv{nodeEnv{e, e.DRA[0]}}
	const (
		gpus    = "requests." + schema.ResourceGPU
		ofClass = corev1.ResourceName(schema.ClassGPU + corev1.ResourceClaimsPerClass)
		slices  = corev1.ResourceName(schema.ClassMIG + corev1.ResourceClaimsPerClass)
	)
	quota := &corev1.ResourceQuota{
		ObjectMeta: metav1.ObjectMeta{Name: "gpus"},
		Spec: corev1.ResourceQuotaSpec{Hard: corev1.ResourceList{
			gpus: objects.Count(4), ofClass: objects.Count(8), slices: objects.Count(1),
		}},
	}
	e.Create(quota)
	waitUsed := func(name corev1.ResourceName, want int64) {
		t.Helper()
		e.Eventually(fmt.Sprintf("the quota to count %d of %s", want, name), func(ctx context.Context) error {
			err := e.Client.Get(ctx, e.Key(quota.Name), quota)
			if used, counted := quota.Status.Used[name]; err == nil && (!counted || used.Value() != want) {
				err = fmt.Errorf("its status is %+v", quota.Status)
			}
			return err
		})
	}
	waitUsed(gpus, 0)

	e.Run("by-plugin", lab.Packed, lab.GPUs(1), lab.OnNode(e.Plugin[0]))
	dra.run("whole", draGPU(), lab.Packed)
	dra.run("share", draShare("6Gi"), lab.Packed)
	dra.run("slice", draSlice("1g.10gb"), lab.Packed)
	waitUsed(slices, 1)
	waitUsed(gpus, 3)
	// This pod fills the quota, so it starts only if the claim for its limit is not counted again.
	e.Run("by-dra", lab.Packed, lab.GPUs(1), lab.OnNode(dra.node))
	waitUsed(ofClass, 3)
	waitUsed(gpus, 4)

	for _, extra := range []client.Object{
		lab.NewPod("limit", lab.GPUs(1)),
		objects.Claim("claim", objects.GPUs(1)),
		objects.Claim("another-slice", objects.MIG("1g.10gb")),
	} {
		extra.SetNamespace(e.Namespace)
		e.Eventually("the quota to refuse "+extra.GetName(), func(ctx context.Context) error {
			err := e.Client.Create(ctx, extra, client.DryRunAll)
			if err == nil || !strings.Contains(err.Error(), "exceeded quota") {
				return errors.Join(errors.New("it does not"), err)
			}
			return nil
		})
	}
}
