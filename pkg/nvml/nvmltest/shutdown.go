package nvmltest

import (
	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/nvml"
)

// ShutdownWatcher is a backend that tells when NVML is shut down.
type ShutdownWatcher struct {
	nvml.Backend
	// BeforeShutdown is called if it is set.
	BeforeShutdown func()
}

// Open implements [nvml.Backend].
func (w *ShutdownWatcher) Open() (gonvml.Interface, error) {
	lib, err := w.Backend.Open()
	if err != nil {
		return nil, err
	}
	return watchedLibrary{lib, w}, nil
}

type watchedLibrary struct {
	gonvml.Interface
	watcher *ShutdownWatcher
}

func (l watchedLibrary) Shutdown() gonvml.Return {
	if l.watcher.BeforeShutdown != nil {
		l.watcher.BeforeShutdown()
	}
	return l.Interface.Shutdown()
}
