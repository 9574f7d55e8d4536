package e2e

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpupack/gpupack/test/lab"
)

func TestLabCgroupsNameTheNodeAndThePod(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 1})
	c := e.Run("job")
	proc, err := e.Plugin[0].Path(t.Context(), "/proc")
	e.Must(err)
	files, err := filepath.Glob(filepath.Join(proc, "[0-9]*", "cgroup"))
	e.Must(err)

	want := "/" + c.Node + "/kubepods/burstable/pod" + string(c.PodUID) + "/"
	var processes int
	for _, file := range files {
		// Other processes come and go.
		if text, err := os.ReadFile(file); err == nil && strings.Contains(string(text), want) {
			processes++
		}
	}
	if processes != 2 {
		t.Errorf("%d processes are in %s, want the container's and the sandbox's", processes, want)
	}
}

func TestLabFreezesAContainer(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{DRA: 1, Restart: true})
	ctx, node := t.Context(), e.DRA[0]
	freeze := func(c lab.Container) func() error {
		thaw, err := c.Freeze(ctx)
		e.Must(err)
		t.Cleanup(func() { e.Must(thaw()) })
		return thaw
	}

	c := e.Run("signalled")
	outlivesKill, err := c.OutlivesKillWhenFrozen()
	e.Must(err)
	signal := "TERM"
	if outlivesKill {
		signal = "KILL"
	}
	thaw := freeze(c)
	e.Must(node.Signal(ctx, c, signal))
	// Starting this one takes far longer than the other would need to end.
	other := e.Run("rebooted")
	if !c.Running() {
		t.Errorf("SIG%s ended a frozen container", signal)
	}
	e.Must(thaw())
	e.Eventually("the thawed container to end", func(context.Context) error {
		if c.Running() {
			return errors.New("it runs")
		}
		return nil
	})

	freeze(other)
	e.Must(node.Reboot(ctx))
	if after := e.WaitRunning(other.Pod); after.ID == other.ID {
		t.Error("a frozen container outlived a reboot")
	}
}
