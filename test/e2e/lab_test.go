package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/lab"
)

// The other tests trust the lab to see what a container got, so this one hands
// out a device without gpupack.
func TestLabSeesWhatAContainerGot(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 1})
	c := e.Run("given", func(pod *corev1.Pod) {
		pod.Spec.Volumes = []corev1.Volume{{Name: "null", VolumeSource: corev1.VolumeSource{
			HostPath: &corev1.HostPathVolumeSource{Path: "/dev/null"},
		}}}
		main := &pod.Spec.Containers[0]
		main.VolumeMounts = []corev1.VolumeMount{
			{Name: "null", MountPath: "/dev/nvidia7"},
			{Name: "null", MountPath: "/dev/nvidia-caps/nvidia-cap3"},
		}
		main.Env = []corev1.EnvVar{{Name: "CUDA_X", Value: "a=b"}, {Name: "OTHER", Value: "c"}}
	})
	want := lab.Container{
		Node: e.Plugin[0].Name, Namespace: e.Namespace, Pod: "given", Name: "main", Program: "workload",
		PodUID: e.Pod("given").UID, ID: c.ID, Proc: c.Proc,
		Devices: []string{"/dev/nvidia-caps/nvidia-cap3", "/dev/nvidia7"},
		GPUs:    []int{7},
		Env:     map[string]string{"CUDA_X": "a=b"},
	}
	if diff := cmp.Diff(want, c); diff != "" {
		t.Errorf("container (-want +got):\n%s", diff)
	}
	e.Eventually("the workload to print the same", func(ctx context.Context) error {
		logs, err := e.Kubectl(ctx, "logs", "--namespace", e.Namespace, "given")
		if err == nil && logs != "/dev/nvidia-caps/nvidia-cap3\n/dev/nvidia7\nCUDA_X=a=b\n" {
			err = fmt.Errorf("it printed %q", logs)
		}
		return err
	})
}

func TestLabNodeSurvivesRestarts(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{DRA: 1, Restart: true})
	ctx, node := t.Context(), e.DRA[0]
	before := e.Run("job")

	e.Must(node.RestartKubelet(ctx))
	if after := e.WaitRunning("job"); after.ID != before.ID {
		t.Error("restarting the kubelet restarted a container")
	}

	marker := filepath.Join("/var/run", e.Namespace)
	_, err := node.Exec(ctx, "touch", marker)
	e.Must(err)
	if _, err := os.Stat(marker); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("the node's %s on the host: %v, want no such file", marker, err)
	}
	if _, err := node.Exec(ctx, "test", "-w", "/usr/bin"); err == nil {
		t.Error("the node can write to the host's /usr/bin")
	}

	e.Must(node.Reboot(ctx))
	if after := e.WaitRunning("job"); after.ID == before.ID {
		t.Error("a container outlived a reboot")
	}
	if _, err := node.Exec(ctx, "ls", marker); err == nil || !strings.Contains(err.Error(), "No such file") {
		t.Errorf("%s after a reboot: %v, want no such file", marker, err)
	}
}

func TestLabStartsAfterAKilledRunAndLeavesNothing(t *testing.T) {
	shared.Lab(t)
	ctx := t.Context()
	options := lab.Options{Dir: filepath.Join(t.TempDir(), strings.Repeat("long", 30))}
	before := hostState(t)

	killed, err := lab.Start(ctx, options)
	lab.Require(t, err)
	root, err := killed.Nodes()[0].Path(ctx, "/")
	lab.Require(t, err)
	nodeInit := filepath.Dir(root)
	cgroup := findIn(t, filepath.Join(nodeInit, "cgroup"), `(gpupack-lab-\w+)`)
	labd, err := strconv.Atoi(findIn(t, filepath.Join(nodeInit, "status"), `PPid:\s*(\d+)`))
	lab.Require(t, err)
	lab.Require(t, syscall.Kill(labd, syscall.SIGKILL))

	second, err := lab.Start(ctx, options)
	lab.Require(t, err)
	t.Run("RunsAPod", func(t *testing.T) { second.Env(t, lab.Need{Plugin: 1}).Run("job") })
	lab.Require(t, errors.Join(second.Stop(ctx), killed.Stop(ctx)))

	if diff := cmp.Diff(before, hostState(t)); diff != "" {
		t.Errorf("the host changed (-before +after):\n%s", diff)
	}
	lab.Require(t, filepath.WalkDir("/sys/fs/cgroup", func(path string, _ fs.DirEntry, _ error) error {
		if filepath.Base(path) == cgroup {
			t.Errorf("cgroup %s is left", path)
		}
		return nil // Other cgroups come and go.
	}))
}

// hostState reads what a kubelet and its pods would change, were they on the host.
func hostState(t *testing.T) map[string]string {
	t.Helper()
	state := map[string]string{}
	for _, path := range []string{
		"/proc/self/mounts", "/proc/net/route", "/proc/sys/kernel/hostname", "/proc/sys/kernel/panic",
		"/proc/sys/vm/overcommit_memory", "/proc/sys/net/ipv4/ip_forward",
	} {
		text, err := os.ReadFile(path)
		lab.Require(t, err)
		state[path] = string(text)
	}
	for _, pattern := range []string{"/dev/nvidia*", "/var/lib/*", "/run/cdi/*", "/etc/cdi/*"} {
		paths, err := filepath.Glob(pattern)
		lab.Require(t, err)
		state[pattern] = strings.Join(paths, "\n")
	}
	links, err := net.Interfaces()
	lab.Require(t, err)
	state["links"] = fmt.Sprint(links)
	return state
}

func findIn(t *testing.T, path, pattern string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	lab.Require(t, err)
	match := regexp.MustCompile(pattern).FindSubmatch(text)
	if match == nil {
		t.Fatalf("%s has no %s", path, pattern)
	}
	return string(match[1])
}

func TestLabControlPlaneOnly(t *testing.T) {
	t.Parallel()
	ctx := t.Context()
	l, err := lab.Start(ctx, lab.Options{ControlPlaneOnly: true, Dir: t.TempDir()})
	lab.Require(t, err)
	defer func() { lab.Require(t, l.Stop(ctx)) }()

	named := metav1.ObjectMeta{Name: "paper"}
	node, pod := &corev1.Node{ObjectMeta: named}, lab.NewPod("job")
	pod.Namespace = metav1.NamespaceDefault
	lab.Require(t, errors.Join(l.Client.Create(ctx, node),
		l.Client.Create(ctx, &v1alpha1.GPUNode{ObjectMeta: named}), l.Client.Create(ctx, pod)))
	if len(node.Spec.Taints) > 0 {
		t.Errorf("a new node has the taints %v, want none", node.Spec.Taints)
	}

	lab.Require(t, l.StopAPIServer(ctx))
	if err := l.Client.Delete(ctx, pod); err == nil {
		t.Error("a stopped API server answered")
	}
	lab.Require(t, l.StartAPIServer(ctx))
	lab.Require(t, l.Client.Get(ctx, client.ObjectKeyFromObject(pod), pod))
}

func TestLabManualWorks(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 1})
	// The lab is already up, and the test's namespace stands in for the default.
	commands := findIn(t, e.Repo("docs", "lab.md"), "(?s)\nmake lab-up\nexport [^\n]*\n(.*?)make lab-down\n")
	script := `kubectl() { command kubectl --namespace ` + e.Namespace + ` "$@"; }` + "\n" + commands
	out, err := e.Command(t.Context(), "sh", "-ec", script).CombinedOutput()
	if err != nil {
		t.Fatalf("%v:\n%s", err, out)
	}
	if gpus := regexp.MustCompile(`(?m)^/dev/nvidia\d+$`).FindAll(out, -1); len(gpus) != 2 {
		t.Errorf("the commands show %d GPUs, want 2:\n%s", len(gpus), out)
	}
}
