package bench

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
)

// BenchmarkAdmission measures what the chart's policies add to the creation of a pod. Dry runs leave etcd out of it.
func BenchmarkAdmission(b *testing.B) {
	const samples = 500
	c := apicluster.Start(b)
	admit := func(ctx context.Context, options ...lab.PodOption) (*corev1.Pod, error) {
		return c.Kube.CoreV1().Pods(apicluster.Namespace).
			Create(ctx, lab.NewPod("pod", options...), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	}
	measure := func(name string, options ...lab.PodOption) (median time.Duration) {
		times := make([]time.Duration, samples)
		for i := range times {
			start := time.Now()
			_, err := admit(b.Context(), options...)
			c.Must(err)
			times[i] = time.Since(start)
		}
		slices.Sort(times)
		b.ReportMetric(times[samples/2].Seconds()*1000, "ms/"+name)
		return times[samples/2]
	}
	before := measure("no-policies")
	c.AddPolicies()
	c.Must(lab.Poll(b.Context(), "the policies", func(ctx context.Context) error {
		_, refusal := admit(ctx, lab.GPUMemory("0"))
		if _, err := admit(ctx, lab.GPUMemory("10Gi")); refusal == nil || err != nil {
			return errors.Join(errors.New("they are not in force"), err)
		}
		return nil
	}))
	if added := measure("no-gpu") - before; added > time.Millisecond {
		b.Errorf("the policies add %s to a pod without GPUs, want at most 1ms", added)
	}
	measure("whole-gpu", lab.GPUs(1))
	measure("share", lab.GPUMemory("10Gi"))
	b.ReportMetric(0, "ns/op")
}
