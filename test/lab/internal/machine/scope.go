package machine

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"strings"

	systemd "github.com/coreos/go-systemd/v22/dbus"
	"github.com/godbus/dbus/v5"
)

// scopeSuffix ends the name of a cgroup that systemd has delegated to the lab.
//
// Where systemd manages version 2, it turns on at the root only the controllers that its units ask for. A cgroup
// made behind its back would lack some that the kubelet needs, or keep systemd from turning them off again.
const scopeSuffix = ".scope"

const errNoSuchUnit = "org.freedesktop.systemd1.NoSuchUnit"

func isScope(cgroup string) bool { return strings.HasSuffix(cgroup, scopeSuffix) }

// bootedWithSystemd is sd_booted(3).
func bootedWithSystemd() bool {
	_, err := os.Stat("/run/systemd/system")
	return err == nil
}

// startScope has systemd make a cgroup just below the root, with all controllers, and move this process there.
// systemd removes it when it is empty.
func startScope(name string) error {
	err := runJob(func(ctx context.Context, conn *systemd.Conn, result chan<- string) (int, error) {
		return conn.StartTransientUnitContext(ctx, name, "fail", []systemd.Property{
			systemd.PropDescription("gpupack lab"),
			systemd.PropSlice("-.slice"),
			// PID 0 means the caller. Its real PID is valid only in its own PID namespace.
			systemd.PropPids(0),
			{Name: "Delegate", Value: dbus.MakeVariant(true)},
			{Name: "CPUWeight", Value: dbus.MakeVariant(uint64(cpuWeight))},
			{Name: "TasksMax", Value: dbus.MakeVariant(uint64(math.MaxUint64))},
			{Name: "CollectMode", Value: dbus.MakeVariant("inactive-or-failed")},
		}, result)
	})
	if err != nil {
		return fmt.Errorf("ask systemd to start %s: %w", name, err)
	}
	return nil
}

// stopScope returns once systemd has removed the cgroup, and its name is free.
func stopScope(name string) error {
	err := runJob(func(ctx context.Context, conn *systemd.Conn, result chan<- string) (int, error) {
		return conn.StopUnitContext(ctx, name, "replace", result)
	})
	if refusal, _ := errors.AsType[dbus.Error](err); err == nil || refusal.Name == errNoSuchUnit {
		return nil
	}
	return fmt.Errorf("ask systemd to stop %s: %w", name, err)
}

func runJob(enqueue func(context.Context, *systemd.Conn, chan<- string) (int, error)) error {
	ctx, cancel := context.WithTimeout(context.Background(), cgroupTimeout)
	defer cancel()
	conn, err := systemd.NewSystemdConnectionContext(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	result := make(chan string, 1)
	if _, err := enqueue(ctx, conn, result); err != nil {
		return err
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case outcome := <-result:
		if outcome != "done" {
			return fmt.Errorf("the job's result is %q", outcome)
		}
		return nil
	}
}
