package lab

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/google/renameio/v2"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab/internal/machine"
)

const (
	// DefaultMachine is the hardware with which every node starts.
	DefaultMachine = "model: H100-80GB\ncount: 8\n"
	// LabelSimulated is "true" on the nodes on which the release runs its agents.
	LabelSimulated = "lab.gpupack.io/simulated"
	// NodeDir is where a node sees its [Node.Dir].
	NodeDir = "/var/lib/gpupack-lab"

	// labelScheduler marks the node on which values.yaml puts the scheduler.
	labelScheduler = "lab.gpupack.io/scheduler"
)

// Where a node sees the lab's programs and images.
const (
	nodeTools      = "/opt/lab/tools"
	nodeKubernetes = "/opt/lab/kubernetes"
	nodeBuild      = "/opt/lab/build"
)

// Node is one machine of the lab, with a kubelet, a containerd, and a root file
// system and network of its own.
type Node struct {
	Name string
	// Mode is the agent that owns the node, unless a test has relabelled it.
	Mode v1alpha1.Mode

	lab           *Lab
	number        int
	runsScheduler bool
	// edited is set once the agents may have seen more than one machine file.
	edited       atomic.Bool
	labelsBefore map[string]string

	movedKubeletRoot string
}

// Dir returns the host folder that holds the node's machine file.
func (n *Node) Dir() string { return n.lab.path("nodes", n.Name) }

// LogDir returns the host folder that is the node's /var/log.
func (n *Node) LogDir() string { return n.lab.path("logs", n.Name) }

// DiskPath returns the host path of a file on the node's disk. It holds while the
// node is off, but does not lead into mounts such as /run and /dev.
func (n *Node) DiskPath(path string) string { return n.lab.path("disks", n.Name, path) }

// Path returns a host path to a file as the running node sees it, such as
// /var/run/cdi. It is short enough for a socket, and holds until a reboot.
func (n *Node) Path(ctx context.Context, path string) (string, error) {
	pid, err := n.machine().PID(ctx)
	if err != nil {
		return "", err
	}
	return filepath.Join("/proc", strconv.Itoa(pid), "root", path), nil
}

// Exec runs a command in the node as root, and returns its standard output. It
// finds the host's programs and ctr.
func (n *Node) Exec(ctx context.Context, args ...string) (string, error) {
	result, err := n.machine().Exec(ctx, args)
	if err == nil && result.Status != 0 {
		err = fmt.Errorf("exit status %d: %s", result.Status, result.Stderr)
	}
	if err != nil {
		err = fmt.Errorf("run %q on %s: %w", args, n.Name, err)
	}
	return string(result.Stdout), err
}

var bootIDLine = regexp.MustCompile(`(?m)^bootID:.*\n?`)

func (n *Node) machineFile() string { return filepath.Join(n.Dir(), "machine.yaml") }

// Machine returns the node's machine file without its boot ID.
func (n *Node) Machine() (string, error) {
	text, err := os.ReadFile(n.machineFile())
	return bootIDLine.ReplaceAllString(string(text), ""), err
}

// SetMachine writes the node's machine file atomically, as a change to running
// hardware: the agents remember what was there before. It keeps the boot ID
// unless the text has one. See [Node.ReplaceMachine] for a fresh start.
func (n *Node) SetMachine(text string) error {
	n.edited.Store(true)
	text = strings.TrimRight(text, "\n") + "\n"
	if old, err := os.ReadFile(n.machineFile()); err == nil && !bootIDLine.MatchString(text) {
		text += string(bootIDLine.Find(old))
	}
	return renameio.WriteFile(n.machineFile(), []byte(text), 0o644, renameio.WithTempDir(n.Dir()))
}

// StopKubelet kills the kubelet. Containers keep running.
func (n *Node) StopKubelet(ctx context.Context) error { return n.machine().Stop(ctx, "kubelet") }

// PauseKubelet freezes the kubelet, with its connections open.
func (n *Node) PauseKubelet(ctx context.Context) error { return n.machine().Pause(ctx, "kubelet") }

// ResumeKubelet lets a paused kubelet go on.
func (n *Node) ResumeKubelet(ctx context.Context) error { return n.machine().Resume(ctx, "kubelet") }

// StartKubelet starts the kubelet unless it runs. It does not wait for it.
func (n *Node) StartKubelet(ctx context.Context) error {
	return n.machine().Start(ctx, machine.Service{Name: "kubelet", Log: "/var/log/kubelet.log", Args: []string{
		nodeKubernetes + "/kubelet",
		"--config=/etc/kubernetes/kubelet.yaml",
		"--kubeconfig=/etc/kubernetes/kubelet.conf",
		"--root-dir=" + n.kubeletRoot(),
		"--node-ip=" + machine.NodeAddress(n.number),
		"--node-labels=" + n.labels().String(),
	}})
}

// RestartKubelet kills the kubelet and waits until a new one serves.
func (n *Node) RestartKubelet(ctx context.Context) error {
	if err := errors.Join(n.StopKubelet(ctx), n.StartKubelet(ctx)); err != nil {
		return err
	}
	return n.waitKubelet(ctx)
}

// PowerOff ends every process of the node at once, and with them /run, its CDI
// files and all mounts. The simulated GPUs get a new boot ID.
func (n *Node) PowerOff(ctx context.Context) error {
	if err := n.lab.control().Stop(ctx, n.Name); err != nil {
		return err
	}
	text, err := n.Machine()
	if err != nil {
		return err
	}
	return n.SetMachine(withNewBootID(text))
}

func withNewBootID(text string) string {
	return strings.TrimRight(bootIDLine.ReplaceAllString(text, ""), "\n") + "\nbootID: boot-" + rand.Text() + "\n"
}

// PowerOn starts whatever of the node is not running. It does not wait for it.
func (n *Node) PowerOn(ctx context.Context) error {
	if err := n.startRuntime(ctx); err != nil {
		return err
	}
	return n.StartKubelet(ctx)
}

// Reboot powers the node off and on, and waits until the API has heard from the
// new boot.
func (n *Node) Reboot(ctx context.Context) error {
	if err := errors.Join(n.PowerOff(ctx), n.PowerOn(ctx)); err != nil {
		return err
	}
	return n.waitKubelet(ctx)
}

func (n *Node) machine() machine.Client { return machine.Client{Dir: n.lab.path("run"), Name: n.Name} }

// labels returns the labels with which the node registers.
func (n *Node) labels() labels.Set {
	set := labels.Set{LabelSimulated: "true"}
	if n.Mode == v1alpha1.ModeDRA {
		set[schema.LabelMode] = string(n.Mode)
	}
	if n.runsScheduler {
		set[labelScheduler] = "true"
	}
	return set
}

func (n *Node) startRuntime(ctx context.Context) error {
	runc, err := exec.LookPath("runc")
	if err != nil {
		return err
	}
	o := &n.lab.options
	log := filepath.Join(n.LogDir(), "labd.log")
	if _, err := n.machine().PID(ctx); err != nil {
		err = errors.Join(os.RemoveAll(log), n.lab.control().Boot(ctx, machine.Node{
			Name: n.Name, Number: n.number, Root: n.DiskPath("/"), Log: log,
			Binds: []machine.Bind{
				{Source: n.Dir(), Target: NodeDir, Writable: true},
				{Source: n.LogDir(), Target: "/var/log", Writable: true},
				{Source: o.Tools, Target: nodeTools},
				{Source: o.Kubernetes, Target: nodeKubernetes},
				{Source: o.built(""), Target: nodeBuild},
				{Source: runc, Target: machine.NodeBin + "/runc"},
				{Source: o.tool("ctr"), Target: machine.NodeBin + "/ctr"},
				{Source: o.tool("containerd-shim-runc-v2"), Target: machine.NodeBin + "/containerd-shim-runc-v2"},
			},
		}))
		if err != nil {
			return err
		}
		if err := waitMachine(ctx, n.machine(), log); err != nil {
			return err
		}
	}
	service := machine.Service{
		Name: "containerd", Log: "/var/log/containerd.log", Args: []string{nodeTools + "/containerd"},
	}
	if err := n.machine().Start(ctx, service); err != nil {
		return err
	}
	return Poll(ctx, "containerd on "+n.Name, func(ctx context.Context) error {
		socket, err := n.Path(ctx, "/run/containerd/containerd.sock")
		if err == nil {
			_, err = os.Stat(socket)
		}
		return err
	})
}

// waitKubelet waits until the kubelet answers, and the Node is ready in this boot.
func (n *Node) waitKubelet(ctx context.Context) error {
	return Poll(ctx, "the kubelet of "+n.Name, func(ctx context.Context) error {
		path, err := n.Path(ctx, "/proc/sys/kernel/random/boot_id")
		if err != nil {
			return err
		}
		bootID, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		node, err := n.lab.Kube.CoreV1().Nodes().Get(ctx, n.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		if node.Status.NodeInfo.BootID != strings.TrimSpace(string(bootID)) {
			return errors.New("the Node has not reported since the boot")
		}
		for _, c := range node.Status.Conditions {
			if c.Type == corev1.NodeReady && c.Status != corev1.ConditionTrue {
				return fmt.Errorf("not ready: %s", c.Message)
			}
		}
		return n.lab.Kube.CoreV1().RESTClient().Get().AbsPath("/api/v1/nodes", n.Name, "proxy/healthz").Do(ctx).Error()
	})
}
