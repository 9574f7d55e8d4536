package machine

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/rpc"
	"os"
	"os/exec"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"
)

// The roles in which labd runs, as its first argument.
const (
	roleControl = "control"
	roleEnter   = "enter"
	roleNode    = "node"
)

// The files that the control machine inherits.
const (
	fdLock = 3 + iota
	fdListener
)

const namespaces = unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC

// Launch describes the control machine.
type Launch struct {
	// Labd is the program that calls Main.
	Labd string
	// Dir is the folder for sockets and records.
	Dir string
	// Lock stays open for as long as the machine runs.
	Lock *os.File
	// Listener is a TCP socket of the host, whose connections are passed to
	// APIAddress.
	Listener *os.File
	// Lifeline is a pipe whose end shuts the machine down, so that a killed
	// test leaves nothing running. Without one, only SIGTERM does.
	Lifeline *os.File
	Log      *os.File
}

// Start starts the control machine.
func (l Launch) Start() error {
	cmd := &exec.Cmd{
		Path:        l.Labd,
		Args:        []string{l.Labd, roleControl, l.Dir},
		Env:         []string{"PATH=" + os.Getenv("PATH")},
		Stdout:      l.Log,
		Stderr:      l.Log,
		ExtraFiles:  []*os.File{l.Lock, l.Listener},
		SysProcAttr: &syscall.SysProcAttr{Cloneflags: namespaces, Setsid: true},
	}
	if l.Lifeline != nil {
		cmd.Stdin = l.Lifeline
	}
	if err := cmd.Start(); err != nil {
		return fmt.Errorf("start the lab in namespaces of its own: %w", err)
	}
	go func() { _ = cmd.Wait() }() // Its log says how it ended.
	return nil
}

// Main is the whole of labd.
func Main(args []string) error {
	// Unless labd is PID 1 of its own namespaces, it would change the host's mounts and addresses.
	if os.Getpid() != 1 || len(args) < 2 {
		return errors.New("labd is started by the lab: see `make lab-up`")
	}
	switch args[0] {
	case roleControl:
		return runControl(args[1])
	case roleEnter:
		return enterNode(args[1:])
	case roleNode:
		var node Node
		if err := json.Unmarshal([]byte(args[len(args)-1]), &node); err != nil {
			return err
		}
		return runNode(args[1], node)
	default:
		return fmt.Errorf("unknown role %q", args[0])
	}
}

// control adds to a supervisor what only the control machine does.
type control struct {
	supervisor *supervisor
	dir        string
	cgroups    cgroups
}

func runControl(dir string) (err error) {
	unix.CloseOnExec(fdLock)
	unix.CloseOnExec(fdListener)
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	go watchLifeline(stop)

	if err := mountAll(privateMounts, mount{"proc", "/proc", "proc", 0, ""}); err != nil {
		return err
	}
	if err := setUpControlNetwork(); err != nil {
		return err
	}
	groups, err := newCgroups(dir)
	if err != nil {
		return err
	}
	c := &control{supervisor: newSupervisor(), dir: dir, cgroups: groups}
	defer func() { err = errors.Join(err, c.supervisor.killServices(), groups.release(dir)) }()
	if err := c.serve(); err != nil {
		return err
	}
	<-stop
	return nil
}

func watchLifeline(stop chan<- os.Signal) {
	if info, err := os.Stdin.Stat(); err == nil && info.Mode()&os.ModeNamedPipe != 0 {
		_, _ = io.Copy(io.Discard, os.Stdin) // Only its end matters.
		stop <- syscall.SIGTERM
	}
}

func (c *control) serve() error {
	host, err := net.FileListener(os.NewFile(fdListener, "listener"))
	if err != nil {
		return err
	}
	go forward(host)

	server := rpc.NewServer()
	if err := errors.Join(server.RegisterName("Machine", c.supervisor), server.RegisterName("Control", c)); err != nil {
		return err
	}
	socket, err := listen(c.dir, ControlName)
	if err != nil {
		return err
	}
	go server.Accept(socket)
	return nil
}

// Boot serves Client.Boot.
func (c *control) Boot(node Node, _ *bool) error {
	if c.supervisor.running(node.Name) {
		return nil
	}
	spec, err := json.Marshal(node)
	if err != nil {
		return err
	}
	out, err := openLog(node.Log)
	if err != nil {
		return err
	}
	defer out.Close()
	// The node waits for this pipe to close.
	gate, hold, err := os.Pipe()
	if err != nil {
		return err
	}
	defer gate.Close()
	defer hold.Close()

	first, err := c.supervisor.spawn(node.Name, []string{"/proc/self/exe", roleEnter, c.dir, string(spec)}, &os.ProcAttr{
		Files: []*os.File{gate, out, out},
		Sys:   &syscall.SysProcAttr{Cloneflags: namespaces},
	})
	if err != nil {
		return err
	}
	if err := errors.Join(c.cgroups.add(node.Name, first.pid), connectNode(node.Number, first.pid)); err != nil {
		return errors.Join(err, c.supervisor.end(node.Name, syscall.SIGKILL))
	}
	return nil
}
