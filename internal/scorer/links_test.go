package scorer

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/informers"
	"k8s.io/klog/v2"
	fwk "k8s.io/kube-scheduler/framework"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

type activationRecorder struct {
	fwk.Handle
	factory   informers.SharedInformerFactory
	activated []string
}

func (r *activationRecorder) SharedInformerFactory() informers.SharedInformerFactory {
	return r.factory
}

func (r *activationRecorder) Activate(_ klog.Logger, pods map[string]*corev1.Pod) {
	for _, pod := range pods {
		r.activated = append(r.activated, pod.Name)
	}
	slices.Sort(r.activated)
}

func TestOnlyAChangeThatHelpsWakesPods(t *testing.T) {
	holding := func(gpus ...int) *cluster.Report {
		gpuNode := objects.GPUNode("node", objects.Machine(t, objects.Switched), v1alpha1.ModeDevicePlugin)
		for _, i := range gpus {
			gpuNode.Status.GPUs[i].Holders = []v1alpha1.Holder{{Name: "holder"}}
		}
		report, err := cluster.NewReport(gpuNode)
		if err != nil {
			t.Fatal(err)
		}
		return report
	}
	for name, test := range map[string]struct {
		old, now     *cluster.Report
		mispredicted bool
		want         []string
	}{
		"a small pod comes":     {old: holding(0), now: holding(0, 1)},
		"a small pod goes":      {old: holding(0, 1), now: holding(0)},
		"the last one goes":     {old: holding(0), now: holding(), want: []string{"eight"}},
		"a new node":            {now: holding(), want: []string{"claim", "eight"}},
		"a pod took other GPUs": {old: holding(), now: holding(7), mispredicted: true, want: []string{"claim"}},
	} {
		t.Run(name, func(t *testing.T) {
			handle := &activationRecorder{factory: informers.NewSharedInformerFactory(nil, 0)}
			watcher, err := newLinkWatcher(klog.Background(), handle)
			if err != nil {
				t.Fatal(err)
			}
			for name, ask := range map[string]lab.PodOption{"eight": lab.GPUs(8), "claim": lab.Claim("claim")} {
				pod := lab.NewPod(name, ask, lab.Annotated(schema.AnnotationLinks, schema.LinksNVLink))
				pod.UID = types.UID(name)
				if err := watcher.pods.Add(pod); err != nil {
					t.Fatal(err)
				}
			}
			watcher.reportChanged(test.old, test.now, test.mispredicted)
			if !slices.Equal(handle.activated, test.want) {
				t.Errorf("it woke %v, want %v", handle.activated, test.want)
			}
		})
	}
}
