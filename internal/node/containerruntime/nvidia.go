package containerruntime

import (
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/pkg/nvml"
)

const (
	// packagedConfig is where NVIDIA's runtime reads its config by default.
	packagedConfig = "/etc/nvidia-container-runtime/config.toml"
	// The GPU Operator installs the runtime in a folder of its own, and has it
	// read operatorConfig under that.
	operatorDir    = "/usr/local/nvidia/toolkit"
	operatorConfig = ".config/nvidia-container-runtime/config.toml"

	acceptVariableKey = "accept-nvidia-visible-devices-envvar-when-unprivileged"
	acceptVariableEnv = "ACCEPT_NVIDIA_VISIBLE_DEVICES_ENVVAR_WHEN_UNPRIVILEGED"
)

// nvidiaRuntime is an installation of NVIDIA's container runtime.
type nvidiaRuntime struct {
	nvml.RuntimeConfig
	// file is the node's path of its config.
	file string
	// found is set if that file exists, and err if it cannot be understood.
	found bool
	err   error
}

// nvidiaRuntimeIn reads the config of the runtime whose program is in dir.
func (r *Runtime) nvidiaRuntimeIn(dir string) nvidiaRuntime {
	n := nvidiaRuntime{file: filepath.Join(dir, operatorConfig)}
	if !filepath.IsAbs(dir) || r.Lacks(n.file) {
		n.file = packagedConfig
	}
	file, _, err := r.stat(n.file)
	n.found = err == nil
	if n.found || r.Lacks(n.file) {
		n.RuntimeConfig, err = nvml.ReadRuntimeConfig(file)
	}
	if err != nil {
		n.err = fmt.Errorf("%s: %w", n.file, err)
	}
	return n
}

func (n *nvidiaRuntime) howToRefuseVariable() string {
	if n.file == packagedConfig {
		return fmt.Sprintf("set %s = false at the top of %s", acceptVariableKey, n.file)
	}
	return fmt.Sprintf("set %s=false in the GPU Operator's toolkit.env, from which it writes %s",
		acceptVariableEnv, n.file)
}

// Isolation says whether an unprivileged pod can take GPUs that it was not given.
// No agent is told of such a pod, so only the runtime's config can stop it.
func (r *Runtime) Isolation() metav1.Condition {
	if r.containerd == nil {
		return r.isolationByFiles()
	}
	condition := isolated(metav1.ConditionTrue, v1alpha1.ReasonNoNVIDIARuntime,
		"no handler of containerd runs NVIDIA's container runtime")
	defaultName, handlers := r.containerd.Containerd.DefaultRuntimeName, r.containerd.Containerd.Runtimes
	// The default handler comes first, as it concerns the most pods.
	for _, name := range slices.Concat([]string{defaultName}, slices.Sorted(maps.Keys(handlers))) {
		h := handlers[name]
		if !h.isNVIDIAs() {
			if h.Type == runcShim && !h.isPlain() {
				condition = notInspected(fmt.Errorf(
					"containerd's handler %q has a program or base spec of its own, which may add GPUs", name))
			}
			continue
		}
		who := fmt.Sprintf("a pod whose RuntimeClass has the handler %q", name)
		if name == defaultName {
			who = "any pod"
		}
		switch n := r.nvidiaRuntimeIn(filepath.Dir(h.Options.BinaryName)); {
		case n.err != nil:
			condition = notInspected(n.err)
		case n.AcceptsVariable:
			return variableAccepted(who, &n)
		case h.passesAnnotations(n.AnnotationPrefixes):
			return isolated(metav1.ConditionFalse, v1alpha1.ReasonAnnotationsAccepted, fmt.Sprintf(
				"%s can take GPUs by naming them in an annotation. "+
					"Remove what matches %s from pod_annotations of containerd's handler %q",
				who, strings.Join(n.AnnotationPrefixes, " or "), name))
		case condition.Status == metav1.ConditionTrue:
			condition = isolated(metav1.ConditionTrue, v1alpha1.ReasonVariableRefused,
				"NVIDIA's container runtime ignores what unprivileged pods ask for")
		}
	}
	return condition
}

// isolationByFiles goes by the GPU Operator's config file alone, for a runtime that does not list its handlers.
func (r *Runtime) isolationByFiles() metav1.Condition {
	if n := r.nvidiaRuntimeIn(operatorDir); n.found && n.err == nil && n.AcceptsVariable {
		return variableAccepted("a pod that runs under NVIDIA's container runtime", &n)
	}
	return notInspected(r.unknown)
}

// passesAnnotations reports whether a pod's own annotation with one of the
// prefixes reaches the handler's program.
func (h *handler) passesAnnotations(prefixes []string) bool {
	for _, prefix := range prefixes {
		for _, pattern := range h.PodAnnotations {
			if matched, _ := path.Match(pattern, prefix+"gpu"); matched || strings.HasPrefix(pattern, prefix) {
				return true
			}
		}
	}
	return false
}

func variableAccepted(who string, n *nvidiaRuntime) metav1.Condition {
	return isolated(metav1.ConditionFalse, v1alpha1.ReasonVariableAccepted, fmt.Sprintf(
		"%s gets every GPU if it asks for none and has NVIDIA_VISIBLE_DEVICES=all, as CUDA images do. "+
			"Use the deviceListStrategy cdi-cri, and %s",
		who, n.howToRefuseVariable()))
}

func notInspected(err error) metav1.Condition {
	return isolated(metav1.ConditionUnknown, v1alpha1.ReasonRuntimeNotInspected, err.Error())
}

func isolated(status metav1.ConditionStatus, reason, message string) metav1.Condition {
	return metav1.Condition{Type: v1alpha1.ConditionIsolated, Status: status, Reason: reason, Message: message}
}
