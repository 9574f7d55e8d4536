package e2e

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"
)

// countPasses returns a function that tells how often the node's agents have looked
// at the node since this call. Each opens the lock of the owner record once in a pass.
func (e nodeEnv) countPasses() func() int {
	e.T.Helper()
	events, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
	e.Must(err)
	e.T.Cleanup(func() { _ = unix.Close(events) })
	// The closes keep the kernel from merging one open with the next.
	_, err = unix.InotifyAddWatch(events,
		e.node.DiskPath("/var/lib/kubelet/gpupack/owner.lock"), unix.IN_OPEN|unix.IN_CLOSE)
	e.Must(err)
	passes := 0
	return func() int {
		buffer := make([]byte, 1024*unix.SizeofInotifyEvent)
		n, _ := unix.Read(events, buffer) // It fails when nothing has happened.
		for event := range slices.Chunk(buffer[:max(n, 0)], unix.SizeofInotifyEvent) {
			if mask := binary.NativeEndian.Uint32(event[4:]); mask&unix.IN_OPEN != 0 {
				passes++
			}
		}
		return passes
	}
}

func (e nodeEnv) waitPasses(want int) {
	e.T.Helper()
	passes := e.countPasses()
	e.Eventually(fmt.Sprint(want, " passes of the agents"), func(context.Context) error {
		if got := passes(); got < want {
			return fmt.Errorf("there were %d", got)
		}
		return nil
	})
}
