package machine

import (
	"bytes"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"os/signal"
	"sync"
	"syscall"
)

// supervisor is a machine's init. It alone waits for children, because it also
// inherits every orphan in its PID namespace. Its exported methods serve Client.
type supervisor struct {
	mu       sync.Mutex
	children map[int]*child
	services map[string]*child
}

type child struct {
	name   string
	pid    int
	done   chan struct{}
	status syscall.WaitStatus
}

func newSupervisor() *supervisor {
	s := &supervisor{children: map[int]*child{}, services: map[string]*child{}}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	go func() {
		for range exits {
			s.reap()
		}
	}()
	return s
}

func (s *supervisor) reap() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, syscall.WNOHANG, nil)
		if err != nil || pid <= 0 {
			return
		}
		c, ours := s.children[pid]
		if !ours {
			continue
		}
		if c.name != "" {
			log.Printf("%s ended with status %d", c.name, exitStatus(status))
		}
		delete(s.children, pid)
		delete(s.services, c.name)
		c.status = status
		close(c.done)
	}
}

// exitStatus follows the shell's convention for signals.
func exitStatus(status syscall.WaitStatus) int {
	if status.Signaled() {
		return 128 + int(status.Signal())
	}
	return status.ExitStatus()
}

// spawn starts a process. One with a name is a service.
func (s *supervisor) spawn(name string, args []string, attr *os.ProcAttr) (*child, error) {
	if len(args) == 0 {
		return nil, errors.New("no command given")
	}
	path, err := exec.LookPath(args[0])
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	process, err := os.StartProcess(path, args, attr)
	if err != nil {
		return nil, err
	}
	c := &child{name: name, pid: process.Pid, done: make(chan struct{})}
	s.children[c.pid] = c
	if name != "" {
		s.services[name] = c
	}
	return c, process.Release()
}

func (s *supervisor) running(name string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.services[name] != nil
}

// signal returns the service that it has signalled, or nil if that does not run.
func (s *supervisor) signal(name string, sig syscall.Signal) (*child, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := s.services[name]
	if c != nil {
		if err := syscall.Kill(c.pid, sig); err != nil {
			return nil, fmt.Errorf("signal %s: %w", name, err)
		}
	}
	return c, nil
}

// end signals a service and waits for it.
func (s *supervisor) end(name string, sig syscall.Signal) error {
	c, err := s.signal(name, sig)
	if c != nil {
		<-c.done
	}
	return err
}

func (s *supervisor) killServices() error {
	s.mu.Lock()
	names := make([]string, 0, len(s.services))
	for name := range s.services {
		names = append(names, name)
	}
	s.mu.Unlock()
	errs := make([]error, len(names))
	var group sync.WaitGroup
	for i, name := range names {
		group.Go(func() { errs[i] = s.end(name, syscall.SIGKILL) })
	}
	group.Wait()
	return errors.Join(errs...)
}

// Start serves Client.Start.
func (s *supervisor) Start(service Service, _ *bool) error {
	if s.running(service.Name) {
		return nil
	}
	null, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	defer null.Close()
	out, err := openLog(service.Log)
	if err != nil {
		return err
	}
	defer out.Close()
	_, err = s.spawn(service.Name, service.Args, &os.ProcAttr{Files: []*os.File{null, out, out}})
	return err
}

// Stop serves Client.Stop.
func (s *supervisor) Stop(name string, _ *bool) error {
	return s.end(name, syscall.SIGKILL)
}

// Terminate serves Client.Terminate.
func (s *supervisor) Terminate(name string, _ *bool) error {
	return s.end(name, syscall.SIGTERM)
}

// Pause serves Client.Pause.
func (s *supervisor) Pause(name string, _ *bool) error {
	_, err := s.signal(name, syscall.SIGSTOP)
	return err
}

// Resume serves Client.Resume.
func (s *supervisor) Resume(name string, _ *bool) error {
	_, err := s.signal(name, syscall.SIGCONT)
	return err
}

// Exec serves Client.Exec.
func (s *supervisor) Exec(args []string, result *Result) error {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	defer null.Close()
	stdout, readStdout, err := capture()
	if err != nil {
		return err
	}
	defer func() { result.Stdout = readStdout() }()
	stderr, readStderr, err := capture()
	if err != nil {
		return err
	}
	defer func() { result.Stderr = readStderr() }()
	c, err := s.spawn("", args, &os.ProcAttr{Files: []*os.File{null, stdout, stderr}})
	if err != nil {
		return err
	}
	<-c.done
	result.Status = exitStatus(c.status)
	return nil
}

// capture returns a pipe, and a function that closes it and returns all that
// was written to it.
func capture() (*os.File, func() []byte, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, nil, err
	}
	text := make(chan []byte)
	go func() {
		defer r.Close()
		var buf bytes.Buffer
		_, _ = buf.ReadFrom(r) // A pipe ends only by closing.
		text <- buf.Bytes()
	}()
	return w, func() []byte {
		_ = w.Close()
		return <-text
	}, nil
}

func openLog(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
}
