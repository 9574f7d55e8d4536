package mps

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gpupack/gpupack/pkg/nvml"
)

const controlTimeout = 10 * time.Second

var (
	errSilent      = errors.New("it does not answer")
	errOtherLimits = errors.New("it has other limits than it was given")
	errFault       = errors.New("a client had a fatal GPU error, and the server takes no new client until all have left")
)

// Driver finds the programs of NVIDIA's driver. [nvml.Client] implements it.
type Driver interface {
	Command(ctx context.Context, program nvml.Program, args ...string) (*exec.Cmd, error)
}

// control speaks to the daemon of a request.
type control struct {
	driver  Driver
	request *Request
}

func (c control) command(ctx context.Context, args ...string) (*exec.Cmd, error) {
	cmd, err := c.driver.Command(ctx, nvml.ProgramMPSControl, args...)
	if err == nil {
		cmd.Env = append(cmd.Env, EnvPipeDirectory+"="+c.request.PipeDir(), "CUDA_MPS_LOG_DIRECTORY="+c.request.logDir())
	}
	return cmd, err
}

// daemon returns the command that is the daemon.
func (c control) daemon(ctx context.Context) (*exec.Cmd, error) {
	args := []string{"-f"}
	if c.request.MultiUser {
		args = append(args, "-M")
	}
	cmd, err := c.command(ctx, args...)
	if err != nil {
		return nil, err
	}
	var uuids []string
	for _, device := range c.request.Devices {
		uuids = append(uuids, device.UUID)
	}
	cmd.Env = append(cmd.Env, "CUDA_VISIBLE_DEVICES="+strings.Join(uuids, ","))
	return cmd, nil
}

// send returns the words of the replies. The program succeeds even if the daemon refuses a command.
func (c control) send(ctx context.Context, commands ...string) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, controlTimeout)
	defer cancel()
	cmd, err := c.command(ctx)
	if err != nil {
		return nil, err
	}
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	replies, err := nvml.Output(cmd)
	switch {
	case err == nil:
		return strings.Fields(replies), nil
	case cmd.Process == nil:
		return nil, fmt.Errorf("it cannot be asked: %w", err)
	}
	return nil, fmt.Errorf("%w: %w", errSilent, err)
}

// memoryLimit is the limit of one device. Commands name the device by its place in the daemon's
// CUDA_VISIBLE_DEVICES, since some drivers take a limit by UUID and then do not apply it.
type memoryLimit struct {
	ordinal   int
	mebibytes int64
}

func (c control) memoryLimits() (limits []memoryLimit) {
	for ordinal, device := range c.request.Devices {
		if device.MemoryMiB > 0 {
			limits = append(limits, memoryLimit{ordinal, device.MemoryMiB})
		}
	}
	return limits
}

// setDefaults sets the limits of the servers that the daemon starts from now on.
func (c control) setDefaults(ctx context.Context) error {
	commands := []string{fmt.Sprint("set_default_active_thread_percentage ", c.request.ThreadPercent)}
	for _, limit := range c.memoryLimits() {
		commands = append(commands, fmt.Sprintf("set_default_device_pinned_mem_limit %d %dM", limit.ordinal, limit.mebibytes))
	}
	_, err := c.send(ctx, commands...)
	return err
}

// checkDefaults reads the limits back, because the daemon accepts one for an unknown device and then
// ignores it. It returns the daemon's servers.
func (c control) checkDefaults(ctx context.Context) (servers []string, err error) {
	limits, commands := c.memoryLimits(), []string{"get_default_active_thread_percentage"}
	for _, limit := range limits {
		commands = append(commands, fmt.Sprint("get_default_device_pinned_mem_limit ", limit.ordinal))
	}
	replies, err := c.send(ctx, append(commands, "get_server_list")...)
	if err != nil {
		return nil, err
	}
	matches := len(replies) >= len(commands)
	if matches {
		percent, _ := strconv.ParseFloat(replies[0], 64)
		matches = percent == float64(c.request.ThreadPercent) && slices.EqualFunc(replies[1:len(commands)], limits, showsLimit)
	}
	if !matches {
		return nil, fmt.Errorf("%w: it replies %.200q to %q", errOtherLimits, strings.Join(replies, " "), commands)
	}
	return onlyPIDs(replies[len(commands):]), nil
}

// showsLimit allows for the daemon's replies, which are rounded down to whole GiB.
func showsLimit(reply string, limit memoryLimit) bool {
	return reply == fmt.Sprint(limit.mebibytes, "M") ||
		limit.mebibytes >= 1<<10 && reply == fmt.Sprint(limit.mebibytes>>10, "G")
}

func onlyPIDs(words []string) []string {
	return slices.DeleteFunc(words, func(word string) bool {
		_, err := strconv.ParseUint(word, 10, 31)
		return err != nil
	})
}

// limitServer sets the limits of a server's future clients. The server may be from before the defaults
// were set, or a client may have changed its limits.
func (c control) limitServer(ctx context.Context, server string) error {
	commands := []string{fmt.Sprintf("set_active_thread_percentage %s %d", server, c.request.ThreadPercent)}
	for _, limit := range c.memoryLimits() {
		commands = append(commands, fmt.Sprintf("set_device_pinned_mem_limit %s %d %dM", server, limit.ordinal, limit.mebibytes))
	}
	replies, err := c.send(ctx, append(commands, "get_server_status "+server)...)
	if slices.Contains(replies, "FAULT") {
		return errFault
	}
	return err
}

func (c control) terminateClient(ctx context.Context, pid int) error {
	servers, err := c.send(ctx, "get_server_list")
	if err != nil {
		return fmt.Errorf("MPS daemon %s: %w", c.request.Name, err)
	}
	for _, server := range onlyPIDs(servers) {
		replies, err := c.send(ctx, "get_client_list "+server)
		if err == nil && slices.Contains(replies, strconv.Itoa(pid)) {
			// The reply is a CUDA status.
			if replies, err = c.send(ctx, fmt.Sprint("terminate_client ", server, " ", pid)); err == nil &&
				!slices.Equal(replies, []string{"0"}) {
				err = fmt.Errorf("it replies %.200q to terminate_client", strings.Join(replies, " "))
			}
		}
		if err != nil {
			return fmt.Errorf("MPS daemon %s: %w", c.request.Name, err)
		}
	}
	return nil
}
