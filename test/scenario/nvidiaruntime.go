package scenario

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/standin"
)

const (
	// Where the GPU Operator puts NVIDIA's container runtime and its config.
	toolkitDir = "/usr/local/nvidia/toolkit"
	// NVIDIARuntimeConfig is the node's path of that config.
	NVIDIARuntimeConfig = toolkitDir + "/.config/nvidia-container-runtime/config.toml"

	cudaImage = "localhost/cuda:lab"
)

// NVIDIARuntime is NVIDIA's real container runtime on a node that has the
// stand-in driver.
type NVIDIARuntime struct {
	e    *lab.Env
	node *lab.Node
}

// InstallNVIDIARuntime puts the runtime on a node until the test ends, laid out as
// by the GPU Operator and with its default settings. containerd does not know of
// it before [NVIDIARuntime.Enable].
func InstallNVIDIARuntime(e *lab.Env, node *lab.Node) NVIDIARuntime {
	e.T.Helper()
	r := NVIDIARuntime{e, node}
	e.T.Cleanup(func() {
		// The pods are deleted before the runtime is removed, because they cannot be stopped without it.
		ctx := context.WithoutCancel(e.T.Context())
		_, err := e.Kubectl(ctx, "delete", "pods", "--namespace="+e.Namespace, "--selector=!app.kubernetes.io/instance")
		e.Must(errors.Join(err, node.SetRuntime(ctx, lab.Runtime{}), os.RemoveAll(r.path(toolkitDir))))
	})
	wrapper := fmt.Sprintf("#!/bin/sh\nNVIDIA_CTK_CONFIG_FILE_PATH=%s exec %s \"$@\"\n",
		NVIDIARuntimeConfig, lab.ToolPath("nvidia-container-runtime"))
	e.Must(os.MkdirAll(filepath.Dir(r.path(NVIDIARuntimeConfig)), 0o755))
	e.Must(os.WriteFile(r.path(toolkitDir+"/nvidia-container-runtime"), []byte(wrapper), 0o755))
	r.Configure("")
	e.Must(importCUDAImage(e, node))
	return r
}

func (r NVIDIARuntime) path(name string) string {
	path, err := r.node.Path(context.WithoutCancel(r.e.T.Context()), name)
	r.e.Must(err)
	return path
}

// Configure replaces the top-level settings of the runtime's config.
func (r NVIDIARuntime) Configure(settings string) {
	r.e.T.Helper()
	config := fmt.Sprintf("%s\n[nvidia-container-cli]\nroot = %q\n[nvidia-ctk]\npath = %q\n",
		settings, DriverRoot, lab.ToolPath("nvidia-cdi-hook"))
	pending := r.path(NVIDIARuntimeConfig + ".new")
	r.e.Must(errors.Join(os.WriteFile(pending, []byte(config), 0o644), os.Rename(pending, r.path(NVIDIARuntimeConfig))))
}

// Enable restarts containerd with the handler "nvidia", and otherwise as described.
func (r NVIDIARuntime) Enable(runtime lab.Runtime) {
	r.e.T.Helper()
	runtime.Handler, runtime.Program = "nvidia", toolkitDir+"/nvidia-container-runtime"
	r.e.Must(r.node.SetRuntime(r.e.T.Context(), runtime))
}

// CUDAImage gives a pod the workload with NVIDIA_VISIBLE_DEVICES=all in its image,
// as CUDA images have it. [InstallNVIDIARuntime] loads that image.
func CUDAImage(pod *corev1.Pod) { pod.Spec.Containers[0].Image = cudaImage }

func importCUDAImage(e *lab.Env, node *lab.Node) error {
	workload, err := tarball.ImageFromPath(e.Repo(".lab", "build", "workload.tar"), nil)
	if err != nil {
		return err
	}
	file, err := workload.ConfigFile()
	if err != nil {
		return err
	}
	file.Config.Env = append(file.Config.Env, "NVIDIA_VISIBLE_DEVICES=all")
	image, err := mutate.Config(workload, file.Config)
	if err != nil {
		return err
	}
	const archive = "/cuda.tar"
	defer os.Remove(node.DiskPath(archive))
	if err := tarball.WriteToFile(node.DiskPath(archive), name.MustParseReference(cudaImage), image); err != nil {
		return err
	}
	return node.ImportImage(e.T.Context(), archive)
}

// WantExactGPUUnderBothRuntimes runs two pods of a CUDA image on a node that serves
// the stand-in driver, one under runc and one under NVIDIA's runtime, and fails the test
// unless each has exactly the GPU that it was given. ask makes a pod ask for one
// GPU. The pods are deleted again.
func WantExactGPUUnderBothRuntimes(e *lab.Env, node *lab.Node, ask lab.PodOption) {
	e.T.Helper()
	InstallNVIDIARuntime(e, node).Enable(lab.Runtime{})
	class := &nodev1.RuntimeClass{ObjectMeta: metav1.ObjectMeta{Name: e.Namespace + "-" + node.Name}, Handler: "nvidia"}
	pods := []string{"runc-" + node.Name, "nvidia-" + node.Name}
	e.Create(class,
		lab.NewPod(pods[0], ask, CUDAImage, lab.OnNode(node)),
		lab.NewPod(pods[1], ask, CUDAImage, lab.OnNode(node), func(pod *corev1.Pod) {
			pod.Spec.RuntimeClassName = &class.Name
		}))
	for _, pod := range pods {
		WantExactGPU(e, e.WaitRunning(pod))
	}
	e.DeletePods(pods...)
}

// WantExactGPU fails the test unless a container has the stand-in driver, and the device
// node of the one GPU that the GPUNode says its pod holds.
func WantExactGPU(e *lab.Env, c lab.Container) {
	e.T.Helper()
	var held []int
	e.WaitGPUNode(e.Node(c.Node), "the GPU of "+c.Pod, func(n *v1alpha1.GPUNode) bool {
		held = nil
		for _, g := range n.Status.GPUs {
			isItsPod := func(h v1alpha1.Holder) bool { return h.Namespace == c.Namespace && h.Name == c.Pod }
			if slices.ContainsFunc(g.Holders, isItsPod) {
				held = append(held, standin.Minor(g.UUID))
			}
		}
		return len(held) > 0
	})
	if len(held) != 1 || !slices.Equal(c.GPUs, held) {
		e.T.Errorf("%s has %v, and was given the GPUs with the minors %v", c.Pod, c.Devices, held)
	}
	WantDriver(e, c)
}
