package apicluster

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"time"

	"golang.org/x/sys/unix"
)

// Usage is the resources that a process has used.
type Usage struct {
	CPU time.Duration
	// PeakBytes is its largest resident size.
	PeakBytes int64
}

// RunAndMeasure runs a command to its end. The peak may miss the last few milliseconds.
func RunAndMeasure(cmd *exec.Cmd) (Usage, error) {
	var usage Usage
	if err := cmd.Start(); err != nil {
		return usage, err
	}
	ended := make(chan error)
	go func() { ended <- cmd.Wait() }()
	for ticks := time.Tick(2 * time.Millisecond); ; {
		select {
		case <-ticks:
			usage.PeakBytes = max(usage.PeakBytes, peakBytes(cmd.Process.Pid))
		case err := <-ended:
			usage.CPU = cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
			return usage, err
		}
	}
}

// cpuTime reads the clock of a running process, which counts nanoseconds where /proc counts ticks of 10 ms.
func cpuTime(pid int) (time.Duration, error) {
	// This is what clock_getcpuclockid(3) returns on Linux.
	clock := int32(^pid<<3 | 2)
	var now unix.Timespec
	err := unix.ClockGettime(clock, &now)
	return time.Duration(now.Nano()), err
}

// peakBytes reads /proc, because the figure in a child's rusage starts from its
// parent's size. It is zero for a process that has ended.
func peakBytes(pid int) int64 {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, line, _ := bytes.Cut(status, []byte("VmHWM:"))
	var kibibytes int64
	_, _ = fmt.Sscan(string(line), &kibibytes)
	return kibibytes << 10
}
