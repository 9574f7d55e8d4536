package memorycap

import (
	"context"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/pkg/gpu"
)

func TestProber(t *testing.T) {
	clock := clocktesting.NewFakePassiveClock(time.Now())
	prober := Prober{Clock: clock, Install: func(path string) error { return os.WriteFile(path, nil, 0o600) }}
	var script string
	node := Node{
		Hook:    Hook{Program: filepath.Join(t.TempDir(), "hook")},
		Machine: &gpu.Machine{GPUs: []gpu.GPU{{UUID: "a"}, {UUID: "b"}, {UUID: "c", Stale: true}}},
		Command: func(ctx context.Context, _ string, _ ...string) (*exec.Cmd, error) {
			return exec.CommandContext(ctx, "sh", "-c", script), nil
		},
	}
	want := func(ctx context.Context, wantGPUs, wantRefusal string) {
		t.Helper()
		caps := prober.Refresh(ctx, node)
		var got []string
		for _, g := range node.Machine.GPUs {
			switch works, err := caps.Works(g.UUID); {
			case err != nil:
				got = append(got, "unknown")
			case works:
				got = append(got, "yes")
			default:
				got = append(got, "no")
			}
		}
		if strings.Join(got, " ") != wantGPUs || caps.Refusal() != wantRefusal {
			t.Errorf("got %v and %q, want %s and %q", got, caps.Refusal(), wantGPUs, wantRefusal)
		}
	}
	later := func() { clock.SetTime(clock.Now().Add(retryInterval)) }

	want(t.Context(), "no no no", "")
	if _, err := os.Stat(node.Hook.Program); err == nil {
		t.Error("the hook was installed for a driver without the call")
	}

	node.HasCall = true
	expired, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	want(expired, "unknown unknown unknown", "")

	later()
	script = "echo 'Error: no cgroup v2' >&2; exit 1"
	want(t.Context(), "no no unknown", "no cgroup v2")
	script = `echo '{"gpu": "a"}'; echo '{"gpu": "b", "refusal": "not supported"}'`
	want(t.Context(), "no no unknown", "no cgroup v2")
	later()
	want(t.Context(), "yes no unknown", "not supported")

	// A GPU that took the cap is not lowered by a later failure, but a new driver is tried afresh.
	later()
	script = "exit 1"
	want(t.Context(), "yes no unknown", "not supported")
	node.Machine.Driver.Version = "new"
	want(t.Context(), "no no unknown", "exit status 1")
}

func TestAProbeThatCannotBeKilledIsLeftBehind(t *testing.T) {
	input, release := io.Pipe()
	defer release.Close()
	clock, probes := clocktesting.NewFakePassiveClock(time.Now()), 0
	prober := Prober{Clock: clock, Install: func(string) error { return nil }}
	node := Node{
		Machine: &gpu.Machine{GPUs: []gpu.GPU{{UUID: "a"}}}, HasCall: true,
		Command: func(context.Context, string, ...string) (*exec.Cmd, error) {
			probes++
			cmd := exec.CommandContext(t.Context(), "cat") // The probe's timeout does not end it.
			cmd.Stdin = input
			return cmd, nil
		},
	}
	expired, cancel := context.WithTimeout(t.Context(), 0)
	defer cancel()
	for range 2 {
		if _, err := prober.Refresh(expired, node).Works("a"); err == nil || probes != 1 {
			t.Errorf("got %v after %d probes, want no answer and one probe", err, probes)
		}
		clock.SetTime(clock.Now().Add(retryInterval))
	}
}

func TestOnlyCgroupV2IsCapped(t *testing.T) {
	cmd := NewCommand()
	cmd.SilenceErrors = true
	cmd.SetArgs(Hook{CgroupRoot: t.TempDir()}.args(commandProbe, "a")[2:])
	if err := cmd.Execute(); err == nil || !strings.Contains(err.Error(), "is not cgroup v2") {
		t.Errorf("got %v, want a refusal of the folder", err)
	}
}
