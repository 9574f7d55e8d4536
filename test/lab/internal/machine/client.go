// Package machine runs the lab's machines. A machine is a set of Linux
// namespaces whose first process, labd, starts and stops programs on request.
// The control machine holds the others, so ending it ends the whole lab.
//
// The package knows nothing of Kubernetes.
package machine

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/rpc"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// ControlName is the name of the machine that holds the others.
const ControlName = "control"

// Service is a program that runs until it is stopped.
type Service struct {
	Name string
	Args []string
	// Log is the file, as the machine sees it, to which output is appended.
	Log string
}

// Node describes a machine with a root file system of its own.
type Node struct {
	Name string
	// Number, from 1, chooses the node's addresses.
	Number int
	// Root is the host folder that is the node's disk.
	Root  string
	Binds []Bind
	Log   string
}

// Bind shows a host file or folder inside a node.
type Bind struct {
	Source, Target string
	Writable       bool
}

// Result is how a command ended.
type Result struct {
	Stdout, Stderr []byte
	Status         int
}

// Client talks to one machine. It connects anew for each call, so it outlives
// a reboot.
type Client struct {
	// Dir is the folder that holds the machines' sockets.
	Dir  string
	Name string
}

// Start starts a service, unless one of that name is running.
func (c Client) Start(ctx context.Context, service Service) error {
	return c.call(ctx, "Machine.Start", service, new(bool))
}

// Stop kills a service or a node, and returns once it has ended.
func (c Client) Stop(ctx context.Context, name string) error {
	return c.call(ctx, "Machine.Stop", name, new(bool))
}

// Terminate is like Stop but lets the service shut down by itself.
func (c Client) Terminate(ctx context.Context, name string) error {
	return c.call(ctx, "Machine.Terminate", name, new(bool))
}

// Pause freezes a service until Resume.
func (c Client) Pause(ctx context.Context, name string) error {
	return c.call(ctx, "Machine.Pause", name, new(bool))
}

// Resume lets a paused service go on.
func (c Client) Resume(ctx context.Context, name string) error {
	return c.call(ctx, "Machine.Resume", name, new(bool))
}

// Exec runs a command to its end.
func (c Client) Exec(ctx context.Context, args []string) (Result, error) {
	var result Result
	if err := c.call(ctx, "Machine.Exec", args, &result); err != nil {
		return Result{}, err
	}
	return result, nil
}

// Boot makes the control machine start a node, unless it is running.
func (c Client) Boot(ctx context.Context, node Node) error {
	return c.call(ctx, "Control.Boot", node, new(bool))
}

// PID returns the machine's first process, as the caller numbers it.
func (c Client) PID(ctx context.Context) (int, error) {
	conn, err := c.dial(ctx)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var peer *unix.Ucred
	var peerErr error
	err = raw.Control(func(fd uintptr) {
		peer, peerErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	if err := errors.Join(err, peerErr); err != nil {
		return 0, fmt.Errorf("identify machine %s: %w", c.Name, err)
	}
	return int(peer.Pid), nil
}

func (c Client) call(ctx context.Context, method string, args, reply any) error {
	conn, err := c.dial(ctx)
	if err != nil {
		return err
	}
	client := rpc.NewClient(conn)
	defer client.Close()
	select {
	case <-ctx.Done():
		err = ctx.Err()
	case call := <-client.Go(method, args, reply, nil).Done:
		err = call.Error
	}
	if err != nil {
		return fmt.Errorf("machine %s: %w", c.Name, err)
	}
	return nil
}

func (c Client) dial(ctx context.Context) (*net.UnixConn, error) {
	dir, err := os.Open(c.Dir)
	if err != nil {
		return nil, fmt.Errorf("machine %s is not running: %w", c.Name, err)
	}
	defer dir.Close()
	conn, err := new(net.Dialer).DialUnix(ctx, "unix", nil, socketAddress(dir, c.Name))
	if err != nil {
		return nil, fmt.Errorf("machine %s is not running: %w", c.Name, err)
	}
	return conn, nil
}

// listen opens the socket of the named machine.
func listen(dirPath, name string) (net.Listener, error) {
	dir, err := os.Open(dirPath)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	address := socketAddress(dir, name)
	if err := os.RemoveAll(filepath.Join(dirPath, filepath.Base(address.Name))); err != nil {
		return nil, err
	}
	return net.ListenUnix("unix", address)
}

// socketAddress goes through an open folder because a socket's path is limited
// to 107 bytes, and a checkout can lie anywhere.
func socketAddress(dir *os.File, name string) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("/proc/self/fd/%d/%s.sock", dir.Fd(), name)}
}
