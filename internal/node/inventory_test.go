package node

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/renameio/v2"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node/health"
)

// The driver tells of an XID once, so it must not be lost with the client that heard it.
func TestAnXIDThatNoPassHasSeenIsKept(t *testing.T) {
	for name, replace := range map[string]func(*inventory) (*inventory, error){
		"the agent stops": func(inv *inventory) (*inventory, error) {
			return &inventory{opts: inv.opts, tracker: health.NewTracker(inv.opts.stateDir())}, inv.letGo()
		},
		"the client is replaced": func(inv *inventory) (*inventory, error) {
			inv.outdated = true
			return inv, nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			must := func(err error) {
				t.Helper()
				if err != nil {
					t.Fatal(err)
				}
			}
			opts := &options{kubeletRoot: t.TempDir(), simulate: filepath.Join(t.TempDir(), "machine.yaml")}
			cfg := config.NewSource(pflag.NewFlagSet("", pflag.ContinueOnError)).Defaults
			pass := func(inv *inventory) {
				must(inv.configure(t.Context(), cfg))
				must(inv.refresh(t.Context(), cfg, nil, must))
				must(inv.closeRetired())
			}
			const machine = "model: T4\ncount: 1\n"
			must(os.MkdirAll(opts.stateDir(), 0o750))
			must(os.WriteFile(opts.simulate, []byte(machine), 0o600))
			inv := &inventory{opts: opts, tracker: health.NewTracker(opts.stateDir())}
			pass(inv)

			must(renameio.WriteFile(opts.simulate, []byte(machine+"gpus: [{index: 0, xids: [79]}]\n"), 0o600))
			must(wait.PollUntilContextTimeout(t.Context(), 10*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
				return len(inv.driverEvents()) > 0, nil
			}))
			inv, err := replace(inv)
			must(err)
			pass(inv)
			pass(inv)
			if fault := inv.verdict.Faults.OfGPU(inv.gpus()[0].UUID); fault == nil || fault.XID != 79 {
				t.Errorf("the GPU's fault is %+v, want XID 79", fault)
			}
			must(inv.letGo())
		})
	}
}
