package dra

import (
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/dra/prepare"
	"github.com/gpupack/gpupack/internal/dra/watchdog"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/gpu"
)

func TestShareOf(t *testing.T) {
	parent := &gpu.GPU{UUID: "GPU-a", MemoryBytes: 80 << 30, ReservedBytes: 1 << 30}
	grant := func(uuid string, gib int64) prepare.Grant {
		return prepare.Grant{Kind: catalog.WholeGPU, GPU: uuid, ShareID: "id", MemoryBytes: gib << 30}
	}
	admin, exclusive := grant("GPU-a", 1), grant("GPU-a", 80)
	admin.Admin, exclusive.ShareID = true, ""
	for name, tc := range map[string]struct {
		grants []prepare.Grant
		gib    int64
	}{
		"two shares of the GPU": {[]prepare.Grant{grant("GPU-a", 10), grant("GPU-b", 1), grant("GPU-a", 5)}, 15},
		"all of its memory":     {[]prepare.Grant{grant("GPU-a", 79)}, 0},
		"an exclusive grant":    {[]prepare.Grant{exclusive}, 0},
		"a share of no memory":  {[]prepare.Grant{grant("GPU-a", 10), grant("GPU-a", 0)}, 0},
		"admin access":          {[]prepare.Grant{admin}, 0},
	} {
		if bytes, has := shareOf(&prepare.Claim{Grants: tc.grants}, parent); !has || bytes != tc.gib<<30 {
			t.Errorf("%s: got %d and %t, want %d GiB", name, bytes, has, tc.gib)
		}
	}
}

func TestWatchedGPUs(t *testing.T) {
	object := func(name string) watchdog.Object {
		return watchdog.Object{Namespace: "team", Name: name, UID: types.UID(name)}
	}
	claim := &prepare.Claim{
		Ref: prepare.Ref(object("claim")), Pods: []prepare.Ref{prepare.Ref(object("force-deleted"))},
		Grants: []prepare.Grant{{Kind: catalog.WholeGPU, GPU: "shared", ShareID: "id", MemoryBytes: 1 << 30}},
	}
	initOnly := corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: "init-only", UID: "init-only"},
		Spec: corev1.PodSpec{
			ResourceClaims: []corev1.PodResourceClaim{{Name: "gpu", ResourceClaimName: new("claim")}},
			InitContainers: []corev1.Container{
				{Name: "init", Resources: corev1.ResourceRequirements{Claims: []corev1.ResourceClaim{{Name: "gpu"}}}},
			},
			Containers: []corev1.Container{{Name: "main"}},
		},
	}
	elsewhere := *initOnly.DeepCopy()
	elsewhere.Namespace, elsewhere.UID = "other", "elsewhere"
	state := &node.State{
		Machine: &gpu.Machine{GPUs: []gpu.GPU{
			{UUID: "shared", MemoryBytes: 80 << 30}, {UUID: "not offered"},
			{UUID: "lost", Lost: true}, {UUID: "divided", MIG: gpu.MIG{Enabled: true}},
		}},
		Pods:    []holders.Pod{{Namespace: "team", Name: "joined", UID: "joined", Claims: []string{"claim", "lost"}}},
		APIPods: []corev1.Pod{initOnly, elsewhere},
	}
	want := []watchdog.GPU{{UUID: "shared", Shares: []watchdog.Share{
		{Claim: object("claim"), Bytes: 1 << 30, Users: []watchdog.User{
			{Pod: object("force-deleted")}, {Pod: object("init-only"), Containers: []string{"init"}}, {Pod: object("joined")},
		}},
		{Claim: watchdog.Object{Namespace: "team", Name: "lost"}, Users: []watchdog.User{{Pod: object("joined")}}},
	}}}
	got := watchedGPUs(state, []*prepare.Claim{claim}, func(g gpu.GPU) bool { return g.Lost || g.MIG.Enabled })
	byPod := cmpopts.SortSlices(func(a, b watchdog.User) bool { return a.Pod.Name < b.Pod.Name })
	if diff := cmp.Diff(want, got, byPod); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}
