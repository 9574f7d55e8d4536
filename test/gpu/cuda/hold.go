package cuda

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"

	"tags.cncf.io/container-device-interface/specs-go"
)

// holdVariable holds a number of bytes, in a child that Hold has started.
const holdVariable = "GPUPACK_TEST_CUDA_BYTES"

// Holder is a child process that has a CUDA context and one allocation.
type Holder struct {
	PID int

	child *exec.Cmd
	input io.Closer
}

// Hold starts a Holder on the GPU with the given UUID, and waits until it has its memory. dir is an empty folder.
func Hold(ctx context.Context, dir, deviceUUID string, edits specs.ContainerEdits, size int64) (*Holder, error) {
	child, err := newChild(ctx, dir, deviceUUID, edits)
	if err != nil {
		return nil, err
	}
	var complaint bytes.Buffer
	child.Env, child.Stderr = append(child.Env, fmt.Sprintf("%s=%d", holdVariable, size)), &complaint
	input, err := child.StdinPipe()
	if err != nil {
		return nil, err
	}
	output, err := child.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := child.Start(); err != nil {
		return nil, err
	}
	h := &Holder{PID: child.Process.Pid, child: child, input: input}
	if _, err := bufio.NewReader(output).ReadString('\n'); err != nil {
		state := h.Release()
		if state.ExitCode() == reservedStatus {
			return nil, ErrReserved
		}
		return nil, fmt.Errorf("allocate %d bytes: %v: %s", size, state, &complaint)
	}
	return h, nil
}

// Release asks the process to exit unless it has ended, and returns how it ended. It can be called again.
func (h *Holder) Release() *os.ProcessState {
	_ = h.input.Close()
	_ = h.child.Wait() // The state tells.
	return h.child.ProcessState
}

// hold is the child's side. Its input ends with its parent too, so it cannot be left behind.
func hold(size string) error {
	count, err := strconv.ParseUint(size, 10, 63)
	if err != nil {
		return err
	}
	if err := allocate(count); err != nil {
		return err
	}
	fmt.Println("allocated")
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}
