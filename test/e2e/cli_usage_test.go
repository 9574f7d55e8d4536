package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/cli/top"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/manual"
	"github.com/gpupack/gpupack/test/objects"
)

// On each node a host process uses the GPU that would otherwise go first: on the plugin's, one of
// the only NVLinked pair.
func TestUseAndLastResorts(t *testing.T) {
	t.Parallel()
	// SetGPUProcesses reads strict YAML, which a pasted table is not.
	model, table, _ := strings.Cut(objects.OneBridge, "topology: |\n")
	e := cliEnv{newEnv(t, lab.Need{Plugin: 1, DRA: 1, Machine: fmt.Sprintf("%stopology: %q\n", model, table)})}
	plugin, dra := e.Plugin[0], e.DRA[0]
	nodes := plugin.Name + " " + dra.Name
	e.Must(plugin.SetGPUProcesses(1, lab.GPUProcess{PID: e.StartHostProcess(plugin), MemoryMiB: 5 << 10}))
	e.Must(dra.SetGPUProcesses(0, lab.GPUProcess{PID: e.StartHostProcess(dra), MemoryMiB: 2 << 10}))
	e.waitOutput("top "+nodes, plugin.Name+" .o.. 4", dra.Name+" o... 4")
	e.waitOutput("topo "+plugin.Name, "handed out last: GPU 1.", "2 GPUs 0,2 no")
	waitListedLast(e.Env, dra, "gpu-0")

	wantGPUs := func(c lab.Container, want ...int) lab.Container {
		t.Helper()
		if !slices.Equal(c.GPUs, want) {
			t.Fatalf("%s has GPUs %v, want %v", c.Pod, c.GPUs, want)
		}
		return c
	}
	train := wantGPUs(e.Run("train", lab.Packed, lab.GPUs(2), lab.OnNode(plugin)), 0, 2)
	chat := wantGPUs(runClaim(e.Env, "chat", objects.Share("20Gi")), 2)
	e.Must(plugin.SetGPUProcesses(0, lab.GPUProcess{PID: train.PID(), MemoryMiB: 30 << 10, Utilization: 80}))
	e.Must(dra.SetGPUProcesses(2, lab.GPUProcess{PID: chat.PID(), MemoryMiB: 12 << 10}))

	// The stock scheduler takes the first device that fits.
	e.Create(objects.Claim("stock", objects.GPUs(1)))
	wantGPUs(e.Run("stock", lab.Claim("stock")), 1)
	wantGPUs(e.Run("third", lab.Packed, lab.GPUs(1), lab.OnNode(plugin)), 3)
	// The plugin's node is now the fuller one, but has only that GPU left.
	if c := wantGPUs(e.Run("elsewhere", lab.Packed, lab.GPUs(1)), 3); c.Node != dra.Name {
		t.Errorf("the pod is on %s, want %s", c.Node, dra.Name)
	}
	// It is handed out when nothing else fits, or nothing else is NVLinked.
	wantGPUs(runClaim(e.Env, "last", objects.GPUs(1)), 0)
	e.DeletePods("third")
	wantGPUs(e.Run("linked", lab.Packed, lab.GPUs(2), lab.Annotated(schema.AnnotationLinks, schema.LinksNVLink)), 1, 3)

	e.waitOutput("top --usage "+nodes, "GPU 0,2 "+e.Namespace+"/train 40% 30Gi", "GPU 2: 20Gi "+e.Namespace+"/chat 0% 12Gi",
		plugin.Name+", GPU 1: 5Gi", "Memory shares on "+dra.Name+" are enforced by the watchdog")
	e.waitOutput("top --idle "+nodes, e.Namespace+"/chat", e.Namespace+"/train")
	output, err := e.gpu(t.Context(), "top --idle -o json "+plugin.Name)
	e.Must(err)
	var idle top.IdleReport
	e.Must(json.Unmarshal([]byte(output), &idle))
	i := slices.IndexFunc(idle.Holders, func(h top.IdleHolder) bool { return h.Pod == "train" })
	if i < 0 || !slices.Contains(idle.Holders[i].GPUs, 2) || idle.Holders[i].GPUHours <= 0 {
		t.Errorf("train is not listed with what it has wasted of GPU 2: %s", output)
	}
	wantUsageToNeedItsRole(t, e, nodes)
}

// waitListedLast waits until a node's slices have a GPU after all others.
func waitListedLast(e *lab.Env, node *lab.Node, device string) {
	e.T.Helper()
	e.Eventually(device+" to be listed last", func(ctx context.Context) error {
		var list resourceapi.ResourceSliceList
		if err := e.Client.List(ctx, &list, client.MatchingFields{"spec.nodeName": node.Name}); err != nil {
			return err
		}
		var gpus []string
		for i := range list.Items {
			for _, d := range list.Items[i].Spec.Devices {
				if !strings.Contains(d.Name, "-mig-") {
					gpus = append(gpus, d.Name)
				}
			}
		}
		if len(gpus) == 0 || slices.Index(gpus, device) != len(gpus)-1 {
			return fmt.Errorf("the order is %v", gpus)
		}
		return nil
	})
}

func wantUsageToNeedItsRole(t *testing.T, e cliEnv, nodes string) {
	t.Helper()
	page, user := manual.Read(t, e.Repo("docs", "kubectl-gpu.md")), e.Namespace+"-viewer"
	subjects := []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: user}}
	viewer := e.Decode(page.Under(t, "Rights", "yaml")[0])[0]
	viewer.SetName(user)
	e.Create(viewer, &rbacv1.ClusterRoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: user}, RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: user}, Subjects: subjects,
	})
	command := "top --usage --as " + user + " " + nodes
	e.waitOutput(command, "/train unknown unknown", "you may not get pods/proxy in the namespace "+lab.SystemNamespace)

	role := e.Decode(page.Under(t, "For --usage", "yaml")[0])[0]
	role.SetName(user)
	e.Create(role, &rbacv1.RoleBinding{
		ObjectMeta: metav1.ObjectMeta{Name: user, Namespace: role.GetNamespace()},
		RoleRef:    rbacv1.RoleRef{Kind: "Role", Name: user}, Subjects: subjects,
	})
	e.waitOutput(command, "/train 40% 30Gi")
}
