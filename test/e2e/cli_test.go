package e2e

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/cli/why"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/manual"
	"github.com/gpupack/gpupack/test/objects"
)

// TestCLIOnPluginNodes starts each step with GPUs 1 and 3 of two nodes held.
// That is the only NVLinked pair of each.
func TestCLIOnPluginNodes(t *testing.T) {
	t.Parallel()
	e := cliEnv{newEnv(t, lab.Need{Plugin: 2, Machine: objects.OneBridge})}
	e.Create(packedPod("holder-a", 2, lab.OnNode(e.Plugin[0])), packedPod("holder-b", 2, lab.OnNode(e.Plugin[1])))
	// It must go unseen for a while, so it is made first.
	e.Create(lab.NewPod("orphan", lab.GPUs(1), func(pod *corev1.Pod) { pod.Spec.SchedulerName = "nobody" }))
	e.WaitRunning("holder-a")
	e.WaitRunning("holder-b")

	e.run(t, "Running", cliShowsWhatRuns)
	e.run(t, "Shortages", cliTellsShortagesApart)
	e.run(t, "Labels", cliBlamesLabels)
	e.run(t, "Jobs", cliExplainsJobs)
	e.run(t, "Scheduler", func(e cliEnv) {
		e.waitCause("orphan", why.SchedulerNotRunning, "No scheduler named nobody", "No Event from a scheduler")
	})
	e.run(t, "Admission", func(e cliEnv) {
		e.Create(lab.NewPod("forced", lab.GPUs(3), objects.BoundTo(e.Plugin[0].Name)))
		e.waitCause("forced", why.AdmissionFailed, "refused to admit", "held by "+e.Namespace+"/holder-a")
	})
	page := manual.Read(t, e.Repo("docs", "kubectl-gpu.md"))
	role, link, folder := page.Under(t, "Rights", "yaml")[0], page.Under(t, "Flags and output", "sh")[0], t.TempDir()
	e.run(t, "Rights", func(e cliEnv) { cliNeedsOnlyToRead(e, e.Decode(role)[0]) })
	e.run(t, "Completion", func(e cliEnv) { cliCompletes(e, link, folder) })
	e.run(t, "Fixes", cliFixesWork)
	e.run(t, "Quota", cliFindsQuotas)
}

func cliShowsWhatRuns(e cliEnv) {
	a, b := e.Plugin[0].Name, e.Plugin[1].Name
	e.waitOutput("why holder-a", "is Running on "+a, "1 whole A100",
		"GPUs 1,3 are linked by NV12", "Successfully assigned")
	e.waitOutput("top "+a+" "+b, "8 GPUs on 2 nodes: 4 free, 4 in use",
		a+" .#.# 2", "GPU 1,3 "+e.Namespace+"/holder-b", e.Namespace+" 4 2 1",
		"Largest pod that fits now: 2 GPUs")
	e.waitOutput("topo "+a, "1 NODE X NODE NV12", "Free: 0,2.", "2 GPUs 0,2 no")
}

func cliTellsShortagesApart(e cliEnv) {
	report := e.wantRefused(packedPod("waiter", 3), why.Scattered, "4 free, at most 2 on one node, 3 needed")
	room := report.Causes[0].Room
	if room == nil || !room.Fewest || !slices.Equal(room.Pods, []string{e.Namespace + "/holder-a"}) {
		e.T.Errorf("the room to make is %+v, want holder-a's", room)
	}
	// The Events of the pod that had the name must not be quoted for its successor.
	e.DeletePods("waiter")
	e.Create(packedPod("waiter", 3, func(pod *corev1.Pod) {
		pod.Spec.SchedulingGates = []corev1.PodSchedulingGate{{Name: "example.com/budget"}}
	}))
	e.apply(e.waitCause("waiter", why.Gated, "gate example.com/budget", "No Event from a scheduler"), "lift all gates")
	e.waitRefused("waiter", why.Scattered)

	e.wantRefused(packedPod("few", 3, lab.OnNode(e.Plugin[0])), why.TooFewGPUs, "2 free, 3 needed")
	e.wantRefused(packedPod("more-than-exist", 9), why.TooFewGPUs, "8 in all, 9 needed")
	e.wantRefused(packedPod("large", 5), why.NoNodeLargeEnough, "at most 4 on one node, 5 needed")
	e.wantRefused(packedPod("linked", 2, lab.Annotated(schema.AnnotationLinks, "nvlink")),
		why.NoLinkedSet, "GPUs 0,2 are free", "after the end of "+e.Namespace+"/holder-a")
	e.wantRefused(packedPod("cpu", 1, requesting(corev1.ResourceCPU, "3")),
		why.CPUOrMemory, "Too little CPU where the GPUs are free", "3 needed")
	e.wantRefused(packedPod("memory", 1, requesting(corev1.ResourceMemory, "64Ti")),
		why.CPUOrMemory, "Too little memory")
	e.wantRefused(lab.NewPod("typo", lab.Limit("nvidia.com/gpus", 1)),
		why.ResourceNotOffered, "No node offers nvidia.com/gpus", "on offer: nvidia.com/gpu")
	e.DeletePods("waiter", "few", "more-than-exist", "large", "linked", "cpu", "memory", "typo")
}

func cliBlamesLabels(e cliEnv) {
	const product = "nvidia.com/gpu.product"
	// Each also asks for more GPUs than are free, which must not get the blame.
	for name, c := range map[string]struct{ spec, want string }{
		"selector": {"nodeSelector: {" + product + ": A100}",
			"with the label " + product + `=A100. Those nodes have "NVIDIA-`},
		"affinity": {
			"affinity: {nodeAffinity: {requiredDuringSchedulingIgnoredDuringExecution: " +
				"{nodeSelectorTerms: [{matchExpressions: [{key: rack, operator: Exists}]}]}}}",
			"None of those nodes has the label rack",
		},
		"pod-affinity": {
			"affinity: {podAffinity: {requiredDuringSchedulingIgnoredDuringExecution: " +
				"[{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: cache}}}]}}",
			"has a pod with app=cache",
		},
	} {
		e.Create(e.Decode(fmt.Sprintf("{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {%s, "+
			"containers: [{name: main, image: any, resources: {limits: {nvidia.com/gpu: 3}}}]}}", name, c.spec))...)
		if report := e.waitRefused(name, why.NoMatchingNode, c.want); len(report.Causes) > 1 {
			e.T.Errorf("%s has more causes: %+v", name, report.Causes[1:])
		}
	}
}

func cliExplainsJobs(e cliEnv) {
	member := func(name string) *corev1.Pod {
		return packedPod(name, 2, func(pod *corev1.Pod) {
			pod.Spec.SchedulingGroup = &corev1.PodSchedulingGroup{PodGroupName: new("gang")}
		})
	}
	e.Create(member("member-1"), member("member-2"))
	e.waitCause("member-1", why.GangShortOfMembers, "PodGroup gang does not exist")
	e.Create(objects.Gang("gang", 3))
	e.waitCause("member-1", why.GangShortOfMembers, "2 of 3 exist")
	e.wantRefused(member("member-3"), why.GangShortOfRoom, "2 of the 3 pods")

	job := objects.Job(packedPod("together", 1, lab.Annotated(schema.AnnotationWithin, corev1.LabelHostname)), 3)
	e.Create(job)
	e.waitCause("job/together", why.NoDomainWithRoom, "running 0 of 3 pods",
		"with 2 more like it", "3 pods needed, and at most 2 would fit", "(Event FailedScheduling)")
	_, err := e.Kubectl(e.T.Context(), "delete", "-n", e.Namespace,
		"job/together", "pod/member-1", "pod/member-2", "pod/member-3")
	e.Must(err)
}

func cliNeedsOnlyToRead(e cliEnv, role client.Object) {
	role.SetName(e.Namespace)
	user := func(name string) []rbacv1.Subject { return []rbacv1.Subject{{Kind: rbacv1.UserKind, Name: name}} }
	reference, named := rbacv1.RoleRef{Kind: "ClusterRole", Name: role.GetName()}, metav1.ObjectMeta{Name: e.Namespace}
	reader, tenant := e.Namespace+"-reader", e.Namespace+"-tenant"
	e.Create(role,
		&rbacv1.ClusterRoleBinding{ObjectMeta: named, RoleRef: reference, Subjects: user(reader)},
		&rbacv1.RoleBinding{ObjectMeta: named, RoleRef: reference, Subjects: user(tenant)})

	e.Create(packedPod("mine", 3))
	for command, want := range map[string]string{
		"why mine": "scattered", "top": "holder-a", "topo " + e.Plugin[0].Name: "NV12",
	} {
		if output := e.waitOutput(command+" --as "+reader, want); strings.Contains(output, "could not read") {
			e.T.Errorf("the manual's role does not cover `%s`", command)
		}
	}
	e.waitCause("mine --as "+tenant, why.Unknown, "Insufficient nvidia.com/gpu",
		"could not read nodes, pods", "gpupack-tenant-viewer")
	_, err := e.gpu(e.T.Context(), "top --as "+tenant)
	if err == nil || !strings.Contains(err.Error(), "could not read nodes") {
		e.T.Errorf("top without rights: %v", err)
	}
	e.DeletePods("mine")
}

// cliCompletes installs the plugin in a folder, and links it as the manual says.
func cliCompletes(e cliEnv, link, folder string) {
	e.Must(os.Symlink(e.Command(e.T.Context(), "kubectl-gpu").Path, filepath.Join(folder, "kubectl-gpu")))
	e.Must(e.Command(e.T.Context(), "/bin/sh", "-c", `PATH="$0:$PATH"; `+link, folder).Run())
	for typed, want := range map[string]string{
		"wh":                              "why",
		"why -n " + e.Namespace + " hold": "holder-a holder-b",
		"topo plugin":                     "plugin-1 plugin-2",
		"top -o j":                        "json",
	} {
		cmd := e.Command(e.T.Context(), "kubectl", strings.Fields("__complete gpu "+typed)...)
		cmd.Env = append(cmd.Env, "PATH="+folder)
		output, err := cmd.Output()
		e.Must(err)
		e.Must(lacking(string(output), want))
	}
}

// cliFixesWork pastes the commands that `why` prints, under `top --watch`.
func cliFixesWork(e cliEnv) {
	node := e.Plugin[0]
	watch := e.Command(e.T.Context(), "kubectl-gpu", "top", "--watch", node.Name)
	frames, err := watch.StdoutPipe()
	e.Must(err)
	e.Must(watch.Start())
	e.T.Cleanup(func() { _ = watch.Wait() }) // The test's context has killed it.
	lines := bufio.NewScanner(frames)
	waitMap := func(drawn string) {
		e.T.Helper()
		stop := time.AfterFunc(time.Minute, func() { _ = watch.Process.Kill() })
		defer stop.Stop()
		for lines.Scan() {
			if lacking(lines.Text(), node.Name+" "+drawn) == nil {
				return
			}
		}
		e.T.Fatalf("top --watch never drew %s", drawn)
	}
	waitMap(".#.#")

	e.Must(node.SetMachine(objects.OneBridge + "gpus: [{index: 0, xids: [79]}]\n"))
	waitMap("X#.#")
	e.WaitAllocatable(node, schema.ResourceGPU, 3)
	sick := e.wantRefused(packedPod("patient", 2, lab.OnNode(node)),
		why.SickGPUs, "GPU 0: XID 79", "kubectl gpu release-driver "+node.Name)
	e.waitOutput("top "+node.Name, "1 sick", sick.Causes[0].Fixes[len(sick.Causes[0].Fixes)-1].Command)

	e.apply(sick, "let go of the driver")
	e.apply(e.waitCause("patient", why.AgentNotServing, "DriverReleased"), "give the agent the driver again")

	// A cordon of another GPU must survive the clearing.
	_, err = e.gpu(e.T.Context(), "cordon "+node.Name+" 2")
	e.Must(err)
	e.apply(e.waitCause("patient", why.SickGPUs, "GPU 0: XID 79", "GPU 2: cordoned"), "clear the fault")
	waitMap(".#X#")

	e.Must(node.Update(e.T.Context(), func(n *corev1.Node) {
		n.Spec.Taints = append(n.Spec.Taints,
			corev1.Taint{Key: "team", Value: "vision", Effect: corev1.TaintEffectNoSchedule})
	}))
	e.apply(e.waitCause("patient", why.Taint, "Every node that it could use", "tainted team=vision:NoSchedule"),
		"tolerate the taint")
	e.apply(e.waitCause("patient", why.SickGPUs, "GPU 2: cordoned"), "Uncordon")
	e.WaitRunning("patient")
	waitMap("####")
}

func cliFindsQuotas(e cliEnv) {
	e.Create(e.Decode("{apiVersion: v1, kind: ResourceQuota, metadata: {name: gpus}, " +
		"spec: {hard: {requests.nvidia.com/gpu: 1}}}")...)
	_, err := e.Kubectl(e.T.Context(), "wait", "-n", e.Namespace,
		"resourcequota/gpus", "--for=jsonpath={.status.used}", "--timeout=90s")
	e.Must(err)
	e.Create(objects.Job(packedPod("batch", 2), 1))
	e.Create(e.Decode(`{apiVersion: apps/v1, kind: Deployment, metadata: {name: server},
  spec: {selector: {matchLabels: {app: server}}, template: {metadata: {labels: {app: server}},
    spec: {containers: [{name: main, image: any, resources: {limits: {nvidia.com/gpu: 2}}}]}}}}`)...)
	for _, object := range []string{"job/batch", "deployment/server"} {
		e.waitCause(object, why.Quota, "running 0 of 1 pods",
			"The ResourceQuota gpus stops its pods", "of 1 requests.nvidia.com/gpu are used")
	}
}

func TestCLIOnADRANode(t *testing.T) {
	t.Parallel()
	dra := newDRAEnv(t, "model: H100-80GB\ncount: 3\n")
	e, node := cliEnv{dra.Env}, dra.node.Name
	onGPU := func(index int) string { return draSelect(fmt.Sprint("gpu.index == ", index)) }
	dra.submit("share-0", draShare("60Gi", onGPU(0)))
	dra.submit("share-1", draShare("60Gi", onGPU(1)))
	dra.submit("slice",
		"requests: ["+draRequest("gpu", schema.ClassMIG, draSelect("gpu.profile == '4g.40gb' && gpu.index == 2"))+"]")
	for _, name := range []string{"share-0", "share-1", "slice"} {
		e.WaitRunning(name)
	}
	e.waitOutput("top "+node, node+" 88M 0", "GPU 0: 60Gi "+e.Namespace+"/share-0",
		"GPU 2: 4g.40gb "+e.Namespace+"/slice", "Largest gap on a shared GPU: 19.2Gi")
	e.waitOutput("why slice", "2 4g.40gb H100")

	for _, c := range []struct {
		name, devices string
		reason        why.Reason
		want          string
	}{
		{"gaps", draShare("30Gi"), why.Scattered, "38.4Gi free, at most 19.2Gi on one GPU, 30Gi needed"},
		{"whole", draGPU(), why.TooFewGPUs, "0 free, 1 needed"},
		{"mig", draSlice("4g.40gb"), why.TooFewGPUs, "It would fit on " + node},
		{"model", draGPU(draSelect("gpu.productName == 'H100'")), why.NoMatchingDevice, `GPUs on offer: "NVIDIA H100`},
		{"huge", draShare("1Ti"), why.NoMatchingDevice, "1Ti of memory"},
		{"attribute", draGPU(draSelect("gpu.colour == 'red'")), why.NoMatchingDevice, "no such key: colour"},
		{"class", "requests: [" + draRequest("gpu", "gpu.example.com") + "]",
			why.ClaimMissing, "DeviceClass gpu.example.com"},
	} {
		dra.submit(c.name, c.devices, lab.Packed)
		e.waitRefused(c.name, c.reason, c.want)
		dra.remove(c.name)
	}
	e.Create(lab.NewPod("no-claim", lab.Claim("absent")), lab.NewPod("no-template", lab.ClaimTemplate("absent")))
	e.waitCause("no-claim", why.ClaimMissing, "claim absent does not exist")
	e.waitCause("no-template", why.ClaimMissing, "template absent", "not found")

	dra.force("intruder", "gpu-0", "30Gi")
	e.waitCause("intruder", why.PrepareFailed,
		"conflicts with claim "+e.Namespace+"/share-0", "a share of 30Gi is more than")
}

// TestCLISkew has what differs between versions: which APIs are served, and
// whether a sick device stays in the slices.
func TestCLISkew(t *testing.T) {
	t.Parallel()
	const machine = "model: H100-80GB\ncount: 2\n"
	dra := newDRAEnv(t, machine)
	e, node := cliEnv{dra.Env}, dra.node.Name
	dra.run("owner", draGPU(draSelect("gpu.index == 0")))
	e.Must(dra.node.SetMachine(machine + "gpus: [{index: 1, xids: [79]}]\n"))
	dra.waitDevices("GPU 1 to be withdrawn", func(devices map[string]resourceapi.Device) bool {
		device, listed := devices["gpu-1"]
		return len(devices) > 0 && listed == (len(device.Taints) > 0)
	})
	output := e.waitOutput("top "+node, node+" #X 0", "GPU 0 "+e.Namespace+"/owner", "GPU 1: XID 79")
	if strings.Contains(output, "could not read") {
		t.Errorf("an API that is not served is taken for a gap")
	}
	e.waitOutput("topo "+node, "No whole GPU is free")
	dra.submit("waiting", draGPU(), lab.Packed)
	e.apply(e.waitRefused("waiting", why.SickGPUs, "GPU 1: XID 79"), "clear the fault")
	e.WaitRunning("waiting")
}
