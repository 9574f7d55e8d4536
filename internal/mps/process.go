package mps

import (
	"context"
	"errors"
	"runtime"
	"strings"
	"syscall"
	"time"
)

const (
	// quitTimeout is how long a daemon without clients gets to end its servers.
	quitTimeout = 5 * time.Second
	// tailBytes is how much of a daemon's last output goes into the report of its end.
	tailBytes = 300
)

// process is a running control daemon. Its servers are in its process group.
type process struct {
	control control
	pid     int
	started time.Time
	// ended is closed once err says how it ended.
	ended chan struct{}
	err   error
}

func startProcess(ctx context.Context, control control, mount bool) (*process, error) {
	cmd, err := control.daemon(ctx)
	if err != nil {
		return nil, err
	}
	output := &tail{}
	cmd.Stdout, cmd.Stderr = output, output
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	p := &process{control: control, started: time.Now(), ended: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The daemon inherits this thread's mounts, and is killed when the thread ends. It is never
		// unlocked, so it ends with the goroutine and no other runs on it.
		runtime.LockOSThread()
		var err error
		if mount {
			err = enterDaemonMounts(control.request)
		}
		if err == nil {
			err = cmd.Start()
		}
		started <- err
		if err != nil {
			return
		}
		_ = cmd.Wait() // Any end is unexpected, and ProcessState describes it.
		// A server that was left behind would keep the next daemon's out of the GPU.
		_ = syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL)
		p.err = errors.New(strings.TrimSuffix(cmd.ProcessState.String()+": "+output.String(), ": "))
		close(p.ended)
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	p.pid = cmd.Process.Pid
	return p, nil
}

func (p *process) runs() bool {
	select {
	case <-p.ended:
		return false
	default:
		return true
	}
}

func (p *process) stop(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, quitTimeout)
	defer cancel()
	if _, err := p.control.send(ctx, "quit"); err == nil {
		select {
		case <-p.ended:
		case <-ctx.Done():
		}
	}
	p.kill()
}

func (p *process) kill() {
	if p.runs() {
		_ = syscall.Kill(-p.pid, syscall.SIGKILL)
	}
	<-p.ended
}

// tail keeps the end of what is written to it.
type tail struct{ bytes []byte }

func (t *tail) Write(data []byte) (int, error) {
	t.bytes = append(t.bytes, data...)
	t.bytes = t.bytes[max(0, len(t.bytes)-tailBytes):]
	return len(data), nil
}

func (t *tail) String() string {
	return strings.Join(strings.Fields(strings.ToValidUTF8(string(t.bytes), "")), " ")
}
