package node

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/renameio/v2"
	"github.com/spf13/pflag"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/nvmltest"
)

// The driver tells of an XID once, so it must not be lost with the client that heard it.
func TestAnXIDThatNoReconcileHasSeenIsKept(t *testing.T) {
	cfg := config.NewSource(pflag.NewFlagSet("", pflag.ContinueOnError)).Defaults
	start := func(opts *options) *inventory { return newInventory(opts, clock.RealClock{}) }
	for name, replace := range map[string]func(*inventory, *nvmltest.ShutdownWatcher) (*inventory, error){
		"the agent stops": func(inv *inventory, _ *nvmltest.ShutdownWatcher) (*inventory, error) {
			return start(inv.opts), inv.closeNVML()
		},
		"the agent is killed while NVML closes": func(inv *inventory,
			driver *nvmltest.ShutdownWatcher) (*inventory, error) {
			left := &options{kubeletRoot: t.TempDir(), simulate: inv.opts.simulate}
			var copyErr error
			driver.BeforeShutdown = func() { copyErr = os.CopyFS(left.kubeletRoot, os.DirFS(inv.opts.kubeletRoot)) }
			err := inv.closeNVML()
			return start(left), errors.Join(err, copyErr)
		},
		"the agent stops as its client is replaced": func(inv *inventory,
			_ *nvmltest.ShutdownWatcher) (*inventory, error) {
			inv.outdated = true
			return start(inv.opts), errors.Join(inv.configure(t.Context(), cfg), inv.closeNVML())
		},
		"the client is replaced": func(inv *inventory, _ *nvmltest.ShutdownWatcher) (*inventory, error) {
			inv.outdated = true
			return inv, inv.configure(t.Context(), cfg)
		},
	} {
		t.Run(name, func(t *testing.T) {
			must := func(err error) { t.Helper(); must(t, err) }
			opts := &options{kubeletRoot: t.TempDir(), simulate: filepath.Join(t.TempDir(), "machine.yaml")}
			reconcile := func(inv *inventory) {
				must(inv.configure(t.Context(), cfg))
				must(inv.refresh(t.Context(), cfg, nil, must))
				must(inv.closeRetired())
			}
			const machine = "model: T4\ncount: 1\n"
			must(os.MkdirAll(opts.stateDir(), 0o750))
			must(os.WriteFile(opts.simulate, []byte(machine), 0o600))
			backend, err := newBackend(t.Context(), opts, opts.stateDir(), nvml.HostOptions{})
			must(err)
			driver := &nvmltest.ShutdownWatcher{Backend: backend}
			inv := start(opts)
			inv.client.Store(nvml.New(driver))
			reconcile(inv)

			raiseXID79(t, inv, machine)
			inv, err = replace(inv, driver)
			must(err)
			reconcile(inv)
			reconcile(inv)
			if fault := inv.evaluation.Faults.OfGPU(inv.gpus()[0].UUID); fault == nil || fault.XID != 79 {
				t.Errorf("the GPU's fault is %+v, want XID 79", fault)
			}
			must(inv.closeNVML())
		})
	}
}

func TestAnXIDIsEvaluatedWhileTheDriverFails(t *testing.T) {
	must := func(err error) { t.Helper(); must(t, err) }
	cfg := config.NewSource(pflag.NewFlagSet("", pflag.ContinueOnError)).Defaults
	opts := &options{kubeletRoot: t.TempDir(), simulate: filepath.Join(t.TempDir(), "machine.yaml")}
	const machine = "model: T4\ncount: 1\n"
	must(os.MkdirAll(opts.stateDir(), 0o750))
	must(os.WriteFile(opts.simulate, []byte(machine), 0o600))
	inv := newInventory(opts, clock.RealClock{})
	must(inv.configure(t.Context(), cfg))
	must(inv.refresh(t.Context(), cfg, nil, must))
	defer func() { must(inv.closeNVML()) }()

	raiseXID79(t, inv, machine)
	must(renameio.WriteFile(opts.simulate, []byte(machine+"driver: absent\n"), 0o600))
	if err := inv.refresh(t.Context(), cfg, nil, must); err == nil {
		t.Fatal("the driver still answers")
	}
	if inv.evaluation.Faults.DeadSince(inv.gpus()[0].UUID, gpu.Placement{}).IsZero() {
		t.Errorf("the faults are %+v, want a fatal one", inv.evaluation.Faults)
	}
}

// raiseXID79 returns once the client has heard it.
func raiseXID79(t *testing.T, inv *inventory, machine string) {
	t.Helper()
	err := renameio.WriteFile(inv.opts.simulate, []byte(machine+"gpus: [{index: 0, xids: [79]}]\n"), 0o600)
	must(t, err)
	eventually(t, func() bool { return len(inv.driverEvents()) > 0 })
}
