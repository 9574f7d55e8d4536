package scenario

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/standin"
)

// DriverRoot is where the GPU Operator's driver container puts its files.
const DriverRoot = "/run/nvidia/driver"

func production() Case {
	return Case{
		Name:  "Production",
		Title: "The production pod spec, on a stand-in for NVIDIA's library, gives a pod its GPU and the driver",
		Need:  lab.Need{Plugin: 1},
		Run: func(e *lab.Env) {
			node := e.Plugin[0]
			InstallOnStandIn(e, node)
			e.WaitAllocatable(node, schema.ResourceGPU, 2)
			c := start(e, lab.NewPod("real-spec", lab.GPUs(1)))[0]
			wantGPUs(e, c, 1)
			WantDriver(e, c)
		},
	}
}

// InstallDriver puts the stand-in driver in a node's [DriverRoot] until the test ends.
func InstallDriver(e *lab.Env, node *lab.Node) standin.Root {
	e.T.Helper()
	path, err := node.Path(e.T.Context(), DriverRoot)
	e.Must(err)
	e.T.Cleanup(func() { e.Must(os.RemoveAll(path)) })
	e.Must(standin.Root(path).Build(e.T.Context()))
	return standin.Root(path)
}

// InstallOnStandIn serves a node, until the test ends, from a second release of
// the chart that simulates nothing. It returns once that has found the stand-in
// driver's GPUs. The arguments go to Helm last, and can name another image.
func InstallOnStandIn(e *lab.Env, node *lab.Node, helmArgs ...string) standin.Root {
	e.T.Helper()
	ctx := e.T.Context()
	root := InstallDriver(e, node)

	release := "real-" + node.Name
	e.T.Cleanup(func() {
		ctx := context.WithoutCancel(ctx)
		// A claim is released by the agent that prepared it, so its pod goes first.
		_, err := e.Kubectl(ctx, "delete", "pods", "--namespace="+e.Namespace, "--selector=!app.kubernetes.io/instance")
		e.Must(err)
		_, err = e.Helm(ctx, "uninstall", release, "--namespace="+e.Namespace, "--ignore-not-found")
		e.Must(err)
		waitNoAgents(ctx, e, node)
		e.Must(node.ForgetGPUs(ctx))
	})
	e.Must(node.SetLabel(ctx, lab.LabelSimulated, ""))
	waitNoAgents(ctx, e, node)
	// The simulated GPUs would otherwise be missing, and count towards a mass failure of the whole cluster.
	e.Must(node.ForgetGPUs(ctx))
	_, err := e.Helm(ctx, append([]string{
		"install", release, e.Chart(), "--namespace=" + e.Namespace,
		"--set=image.repository=localhost/gpupack,image.tag=lab,nvidiaDriverRoot=" + DriverRoot,
		// The lab's own release already has these objects, and a cluster can have only one of each.
		"--set=crds.enabled=false,scheduler.enabled=false,draDriver.deviceClasses=false",
	}, helmArgs...)...)
	e.Must(err)
	e.WaitGPUNode(node, "the stand-in's GPUs", func(n *v1alpha1.GPUNode) bool {
		return slices.ContainsFunc(n.Status.GPUs, func(g v1alpha1.GPUStatus) bool { return g.UUID == standin.GPU0 })
	})
	return root
}

func waitNoAgents(ctx context.Context, e *lab.Env, node *lab.Node) {
	e.T.Helper()
	e.Must(lab.Poll(ctx, "the agents to leave "+node.Name, func(ctx context.Context) error {
		containers, err := node.Containers(ctx)
		for _, c := range containers {
			if c.Program == lab.DevicePlugin || c.Program == lab.DRADriver {
				return fmt.Errorf("%s still runs", c.Pod)
			}
		}
		return err
	}))
}

// WantDriver fails the test unless a container has the stand-in driver's files, and the
// hooks have made them loadable.
func WantDriver(e *lab.Env, c lab.Container) {
	e.T.Helper()
	for _, file := range []string{
		"/usr/bin/nvidia-smi", standin.LibraryDir + "/libcuda.so." + standin.Version,
		standin.LibraryDir + "/libcuda.so.1", "/etc/ld.so.cache",
	} {
		if _, err := os.Stat(filepath.Join(c.Proc, "root", file)); err != nil {
			e.T.Errorf("%s lacks %s: %v", c.Pod, file, err)
		}
	}
}
