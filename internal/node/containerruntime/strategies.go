package containerruntime

import (
	"cmp"
	"maps"
	"path/filepath"
	"slices"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
)

// CheckStrategies returns a problem unless one of the strategies gets GPUs
// into a container. specDir is where this process writes its CDI specs.
func (r *Runtime) CheckStrategies(strategies config.ListStrategies, passDeviceSpecs bool, specDir string) *Problem {
	if r.containerd == nil {
		return nil
	}
	var cdiOff *Problem
	if strategies.Has(config.ListCDICRI, config.ListCDIAnnotations) {
		cdiOff = r.containerd.checkCDIEnabled()
		if cdiOff == nil {
			return r.checkSpecDir(specDir)
		}
	}
	switch {
	case !strategies.Has(config.ListEnvVar, config.ListVolumeMounts, config.ListCDIAnnotations):
		return cdiOff
	case passDeviceSpecs && strategies.Has(config.ListEnvVar, config.ListVolumeMounts):
		return nil // Any runtime gives the device nodes, and the pod may mount the driver.
	}
	if ignored := r.checkNVIDIARuntime(strategies); ignored != nil {
		return cmp.Or(cdiOff, ignored)
	}
	return nil
}

// checkNVIDIARuntime returns a problem if no handler would act on any of the strategies.
func (r *Runtime) checkNVIDIARuntime(strategies config.ListStrategies) *Problem {
	why := "containerd has no handler that runs NVIDIA's container runtime"
	handlers := r.containerd.Containerd.Runtimes
	for _, name := range slices.Sorted(maps.Keys(handlers)) {
		h := handlers[name]
		if h.isPlain() {
			continue
		}
		n := r.nvidiaRuntimeIn(filepath.Dir(h.Options.BinaryName))
		// Without the file, the runtime may have been built to read another.
		if !h.isNVIDIAs() || !n.found || n.err != nil || n.accepts(strategies) {
			return nil
		}
		why = n.file + " has NVIDIA's container runtime ignore it"
	}
	return problemf(v1alpha1.ReasonDeviceListIgnored,
		"pods would start without their GPUs under this deviceListStrategy: %s. "+
			"Use cdi-cri, or configure that runtime", why)
}

func (n *nvidiaRuntime) accepts(strategies config.ListStrategies) bool {
	return strategies.Has(config.ListCDIAnnotations) ||
		strategies.Has(config.ListEnvVar) && n.AcceptsVariable ||
		strategies.Has(config.ListVolumeMounts) && n.AcceptsMounts
}
