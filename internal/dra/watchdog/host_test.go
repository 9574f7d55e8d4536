package watchdog

import (
	"errors"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/gpupack/gpupack/internal/node/holders"
)

func TestKill(t *testing.T) {
	host := NewHost("/proc")
	for name, tc := range map[string]struct {
		change func(*holders.Process)
		want   error
		// The test sends SIGTERM afterwards, which ends a process only if nothing has killed it.
		signal syscall.Signal
	}{
		"the same process":        {func(*holders.Process) {}, nil, syscall.SIGKILL},
		"an earlier with its PID": {func(p *holders.Process) { p.StartTime = "1" }, os.ErrProcessDone, syscall.SIGTERM},
		"one that left its pod":   {func(p *holders.Process) { p.Pod = "other" }, os.ErrProcessDone, syscall.SIGTERM},
	} {
		t.Run(name, func(t *testing.T) {
			child := exec.CommandContext(t.Context(), "sleep", "3600")
			if err := child.Start(); err != nil {
				t.Fatal(err)
			}
			p, err := host.Identify(child.Process.Pid)
			if err != nil {
				t.Fatal(err)
			}
			tc.change(&p)
			if err := host.Kill(p); !errors.Is(err, tc.want) {
				t.Errorf("got %v, want %v", err, tc.want)
			}
			_ = child.Process.Signal(syscall.SIGTERM)
			_ = child.Wait()
			equal(t, "the signal that ended it", tc.signal, child.ProcessState.Sys().(syscall.WaitStatus).Signal())
			if err := host.Kill(p); !errors.Is(err, os.ErrProcessDone) {
				t.Errorf("once it has ended: got %v", err)
			}
		})
	}
}
