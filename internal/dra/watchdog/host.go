package watchdog

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gpupack/gpupack/internal/node/holders"
)

// Host is the node's processes.
type Host interface {
	// CheckHostPID says why the processes cannot be seen, and CheckKill why they cannot be stopped.
	CheckHostPID() error
	CheckKill() error
	Identify(pid int) (holders.Process, error)
	// Kill returns [os.ErrProcessDone] if the process has ended or has left its pod.
	Kill(holders.Process) error
}

// NewHost returns the Host whose /proc is given.
func NewHost(proc holders.ProcFS) Host { return linuxHost{proc} }

type linuxHost struct{ holders.ProcFS }

func (linuxHost) CheckKill() error {
	pidfd, err := unix.PidfdOpen(os.Getpid(), 0)
	if err != nil {
		return fmt.Errorf("pidfd_open, which came with Linux 5.3, fails: %w", err)
	}
	_ = unix.Close(pidfd)
	var capabilities [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &capabilities[0]); err != nil {
		return fmt.Errorf("read the agent's capabilities: %w", err)
	}
	if capabilities[0].Effective&(1<<unix.CAP_KILL) == 0 {
		return errors.New("the agent lacks the capability KILL")
	}
	return nil
}

// Kill opens a pidfd first and checks the process second. A pidfd stays that of
// one process, so the signal cannot reach another that gets the PID after the check.
func (h linuxHost) Kill(p holders.Process) error {
	pidfd, err := unix.PidfdOpen(p.PID, 0)
	if err != nil {
		return signalError("pidfd_open", err)
	}
	defer func() { _ = unix.Close(pidfd) }()
	if now, err := h.Identify(p.PID); err != nil || now.StartTime != p.StartTime || now.Pod != p.Pod {
		return os.ErrProcessDone
	}
	return signalError("pidfd_send_signal", unix.PidfdSendSignal(pidfd, unix.SIGKILL, nil, 0))
}

func signalError(call string, err error) error {
	if errors.Is(err, unix.ESRCH) {
		return os.ErrProcessDone
	}
	return os.NewSyscallError(call, err)
}
