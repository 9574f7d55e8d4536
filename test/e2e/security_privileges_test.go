package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"golang.org/x/sys/unix"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/lab"
)

// privilegeRow is a row of docs/security.md: a resource, host namespace or host path, the
// access to it, who has that, and why.
var privilegeRow = regexp.MustCompile("(?m)^\\| `([^`]+)` \\| ([a-z, ]+) \\| (both|[a-z]+-[a-z]+) \\| .+ \\|$")

func TestEveryPrivilegeOfTheAgentsHasAReason(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{})
	page, err := os.ReadFile(e.Repo("docs", "security.md"))
	e.Must(err)
	for _, program := range []string{lab.DevicePlugin, lab.DRADriver, lab.MPSSupervisor} {
		var documented []string
		for _, row := range privilegeRow.FindAllStringSubmatch(string(page), -1) {
			for access := range strings.SplitSeq(row[2], ", ") {
				if row[3] == "both" && program != lab.MPSSupervisor || row[3] == program {
					documented = append(documented, access+" "+row[1])
				}
			}
		}
		diff := cmp.Diff(documented, productionPrivileges(e, program), cmpopts.SortSlices(strings.Compare))
		if diff != "" {
			t.Errorf("the privileges of %s (-docs/security.md +chart):\n%s", program, diff)
		}
	}
}

// productionPrivileges reads the chart with its default values.
func productionPrivileges(e *lab.Env, program string) []string {
	e.T.Helper()
	args := []string{"template", lab.Release, e.Chart(), "--show-only=templates/" + program + "/*"}
	if program == lab.MPSSupervisor {
		args = append(args, "--set=draDriver.mps=true")
	}
	manifest, err := e.Helm(e.T.Context(), args...)
	e.Must(err)
	var privileges []string
	for _, object := range e.Decode(manifest) {
		switch object := object.(type) {
		case *rbacv1.ClusterRole:
			privileges = append(privileges, rightsOf(object)...)
		case *appsv1.DaemonSet:
			privileges = append(privileges, hostAccessOf(&object.Spec.Template.Spec)...)
		}
	}
	return privileges
}

func rightsOf(role *rbacv1.ClusterRole) []string {
	var rights []string
	for _, rule := range role.Rules {
		for _, resource := range rule.Resources {
			for _, verb := range rule.Verbs {
				rights = append(rights, verb+" "+resource)
			}
		}
	}
	return rights
}

func hostAccessOf(pod *corev1.PodSpec) []string {
	var access []string
	for name, shared := range map[string]bool{
		"hostNetwork": pod.HostNetwork, "hostPID": pod.HostPID, "hostIPC": pod.HostIPC,
	} {
		if shared {
			access = append(access, "share "+name)
		}
	}
	for _, container := range slices.Concat(pod.InitContainers, pod.Containers) {
		for _, mount := range container.VolumeMounts {
			volume := pod.Volumes[slices.IndexFunc(pod.Volumes, func(v corev1.Volume) bool { return v.Name == mount.Name })]
			if volume.HostPath != nil && mount.ReadOnly {
				access = append(access, "read "+volume.HostPath.Path)
			} else if volume.HostPath != nil {
				access = append(access, "write "+volume.HostPath.Path)
			}
		}
	}
	return access
}

func TestSchedulerIsUnprivileged(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{})
	var status []byte
	var root unix.Statfs_t
	e.Eventually("the scheduler's process", func(ctx context.Context) (err error) {
		for _, node := range e.Nodes() {
			containers, _ := node.Containers(ctx) // Another test may have it powered off.
			i := slices.IndexFunc(containers, func(c lab.Container) bool { return c.Program == lab.TopoScorer })
			if i >= 0 {
				status, err = os.ReadFile(filepath.Join(containers[i].Proc, "status"))
				return errors.Join(err, unix.Statfs(filepath.Join(containers[i].Proc, "root"), &root))
			}
		}
		return errors.New("no node runs it")
	})
	for _, want := range []string{
		"Uid:\t65532\t65532", "Gid:\t65532\t65532", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2",
	} {
		if !strings.Contains(string(status), want) {
			t.Errorf("the process lacks %q:\n%s", want, status)
		}
	}
	if root.Flags&unix.ST_RDONLY == 0 {
		t.Error("its root file system is writable")
	}
}

func TestGPUNodeSizeLimits(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 1})
	gpuNode := &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: e.Plugin[0].Name}}
	for field, test := range map[string]struct {
		limit int
		fill  func(n *v1alpha1.GPUNode, size int)
	}{
		"spec.gpus": {128, func(n *v1alpha1.GPUNode, size int) {
			for i := range size {
				n.Spec.GPUs = append(n.Spec.GPUs, v1alpha1.GPUSpec{UUID: fmt.Sprint("GPU-", i)})
			}
		}},
		"spec.gpus[0].uuid": {64, func(n *v1alpha1.GPUNode, size int) {
			n.Spec.GPUs = []v1alpha1.GPUSpec{{UUID: strings.Repeat("a", size)}}
		}},
		"spec.gpus[0].clear": {128, func(n *v1alpha1.GPUNode, size int) {
			n.Spec.GPUs = []v1alpha1.GPUSpec{{UUID: "a", Clear: strings.Repeat("a", size)}}
		}},
		"status.gpus": {128, func(n *v1alpha1.GPUNode, size int) { n.Status.GPUs = make([]v1alpha1.GPUStatus, size) }},
		"status.gpus[0].links": {63, func(n *v1alpha1.GPUNode, size int) {
			n.Status.GPUs = []v1alpha1.GPUStatus{{Links: make([]v1alpha1.Link, size)}}
		}},
		"status.gpus[0].migDevices": {16, func(n *v1alpha1.GPUNode, size int) {
			n.Status.GPUs = []v1alpha1.GPUStatus{{MIGDevices: make([]v1alpha1.MIGDeviceStatus, size)}}
		}},
	} {
		write := func(size int) error {
			filled := gpuNode.DeepCopy()
			test.fill(filled, size)
			if strings.HasPrefix(field, "spec.") {
				return e.Client.Patch(t.Context(), filled, client.MergeFrom(gpuNode), client.DryRunAll)
			}
			return e.Client.Status().Patch(t.Context(), filled, client.MergeFrom(gpuNode), client.DryRunAll)
		}
		if err := write(test.limit); err != nil {
			t.Errorf("%s at its limit: %v", field, err)
		}
		if err := write(test.limit + 1); !apierrors.IsInvalid(err) || !strings.Contains(err.Error(), field+": Too") {
			t.Errorf("%s past its limit: got %v, want the field refused", field, err)
		}
	}

	for _, form := range []string{
		`{"index": 0, "memory": %q}`, `{"index": 0, "holders": [{"namespace": "a", "name": "b", "memory": %q}]}`,
	} {
		for quantity, valid := range map[string]bool{
			"81559Mi": true, "85520809985": true, "1e-20": false, strings.Repeat("9", 20): false,
		} {
			patch := fmt.Appendf(nil, `{"status": {"gpus": [`+form+`]}}`, quantity)
			err := e.Client.Status().Patch(t.Context(), gpuNode.DeepCopy(),
				client.RawPatch(types.MergePatchType, patch), client.DryRunAll)
			if valid && err != nil || !valid && !apierrors.IsInvalid(err) {
				t.Errorf("%s: got %v, want it valid: %t", patch, err, valid)
			}
		}
	}
}
