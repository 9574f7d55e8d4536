package sim

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gofrs/flock"
	"github.com/spf13/pflag"

	"github.com/gpupack/gpupack/pkg/nvml"
)

// The files of a control daemon.
const (
	mpsSocket  = "control"
	mpsLock    = "control_lock"
	mpsPIDFile = "nvidia-cuda-mps-control.pid"
	mpsLog     = "control.log"
)

// commandTimeout bounds how long one connection keeps the daemon from the next.
const commandTimeout = 10 * time.Second

// ErrNoMPSDaemon means that no control daemon answers. A CUDA process then runs without MPS.
var ErrNoMPSDaemon = errors.New("cannot find MPS control daemon process")

// runMPSControl stands in for nvidia-cuda-mps-control: with -f it is the daemon, and
// otherwise it sends the lines of its standard input to the daemon.
func (s *simulator) runMPSControl(args []string) error {
	flags := pflag.NewFlagSet(string(nvml.ProgramMPSControl), pflag.ContinueOnError)
	foreground, multiUser := flags.BoolP("foreground", "f", false, ""), flags.BoolP("multiuser-server", "M", false, "")
	if err := flags.Parse(args); err != nil {
		return err
	}
	pipeDir := os.Getenv("CUDA_MPS_PIPE_DIRECTORY")
	if pipeDir == "" {
		return errors.New("CUDA_MPS_PIPE_DIRECTORY must be set to start or to communicate with MPS control daemon")
	}
	if !*foreground {
		commands, err := io.ReadAll(os.Stdin)
		if err != nil {
			return err
		}
		reply, err := MPSCommand(pipeDir, string(commands))
		fmt.Print(reply)
		return err
	}
	devices, err := s.visibleDevices(os.Getenv("CUDA_VISIBLE_DEVICES"))
	if err != nil {
		return err
	}
	return newMPSDaemon(devices, *multiUser).serve(pipeDir, os.Getenv("CUDA_MPS_LOG_DIRECTORY"))
}

// visibleDevices returns a list's UUIDs up to the first that is not a usable device, where CUDA stops reading it.
func (s *simulator) visibleDevices(list string) (visible []string, err error) {
	lib, err := s.Open()
	if err != nil {
		return nil, err
	}
	defer func() { _ = lib.Shutdown() }()
	for uuid := range strings.SplitSeq(list, ",") {
		if handle, _ := lib.DeviceGetHandleByUUID(uuid); handle == nil {
			break
		}
		visible = append(visible, uuid)
	}
	return visible, nil
}

// socketIn returns a path to a folder's socket that is short enough for an address, while the folder is open.
func socketIn(dir *os.File) string { return fmt.Sprintf("/proc/self/fd/%d/%s", dir.Fd(), mpsSocket) }

// MPSCommand sends commands to the stand-in daemon of a pipe folder, and returns its replies.
// Beside NVIDIA's commands there are these, since the protocol of real clients is private:
//
//	simulate_client PID UID      connects a process, and replies with its limits or with "waiting"
//	simulate_client_exit PID     disconnects it
//	simulate_fault               is a fatal error of a client on the GPU
func MPSCommand(pipeDir, commands string) (string, error) {
	dir, err := os.Open(pipeDir)
	if err != nil {
		return "", ErrNoMPSDaemon
	}
	defer dir.Close()
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: socketIn(dir)})
	if err != nil {
		return "", ErrNoMPSDaemon
	}
	defer conn.Close()
	_, err = io.WriteString(conn, commands)
	if err := errors.Join(err, conn.CloseWrite()); err != nil {
		return "", err
	}
	reply, err := io.ReadAll(conn)
	return string(reply), err
}

// serve answers commands until one of them is quit, or the process is told to end.
func (d *mpsDaemon) serve(pipeDir, logDir string) error {
	lock := flock.New(filepath.Join(pipeDir, mpsLock))
	if locked, err := lock.TryLock(); err != nil {
		return err
	} else if !locked {
		return errors.New("an instance of this daemon is already running")
	}
	defer lock.Close()
	log, logErr := os.OpenFile(filepath.Join(logDir, mpsLog), os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o644)
	dir, dirErr := os.Open(pipeDir)
	pidFile := filepath.Join(pipeDir, mpsPIDFile)
	if err := errors.Join(logErr, dirErr, os.WriteFile(pidFile, []byte(strconv.Itoa(os.Getpid())), 0o644)); err != nil {
		return err
	}
	defer log.Close()
	defer dir.Close()
	defer os.Remove(pidFile)
	listener, err := net.Listen("unix", socketIn(dir))
	if err != nil {
		return err
	}
	defer listener.Close()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	for !d.quit {
		conn, err := listener.Accept()
		if ctx.Err() != nil {
			break
		} else if err != nil {
			return err
		}
		d.answer(conn, log)
	}
	return nil
}

func (d *mpsDaemon) answer(conn net.Conn, log io.Writer) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(commandTimeout))
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		if words := strings.Fields(lines.Text()); len(words) > 0 {
			fmt.Fprintln(log, "Cmd:"+lines.Text())
			if reply := d.execute(words[0], words[1:]); reply != "" {
				fmt.Fprintln(conn, reply)
			}
		}
	}
}
