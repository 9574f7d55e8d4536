package nvml

import (
	"bytes"
	"context"
	"fmt"
	"os/exec"
	"strings"
	"time"
)

// Program is one of the programs that come with NVIDIA's driver.
type Program string

// The programs that do what NVML has no call for.
const (
	ProgramSMI        Program = "nvidia-smi"
	ProgramMPSControl Program = "nvidia-cuda-mps-control"
)

// outputDelay bounds the wait for the output of a program that has ended, which its children may keep open.
const outputDelay = time.Second

// Command returns a command, not yet started, that runs one of the driver's programs. Callers
// may add to its Env. It does not need NVML.
func (c *Client) Command(ctx context.Context, program Program, args ...string) (*exec.Cmd, error) {
	cmd, err := c.backend.Command(ctx, program, args...)
	if err != nil {
		return nil, fmt.Errorf("find %s: %w", program, err)
	}
	cmd.WaitDelay = outputDelay
	return cmd, nil
}

// Output runs a command and returns its standard output. An error has all that
// the program printed, since NVIDIA's write their complaints to either stream.
func Output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Run(); err != nil {
		return "", fmt.Errorf("%w: %s", err, strings.Join(strings.Fields(stdout.String()+" "+stderr.String()), " "))
	}
	return stdout.String(), nil
}
