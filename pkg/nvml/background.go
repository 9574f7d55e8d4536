package nvml

import (
	"context"
	"errors"
	"fmt"
	"slices"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
)

// ErrSkipped means that a background reading was not taken, since NVML is closed or the GPU is lost, slow or busy.
var ErrSkipped = errors.New("the GPU cannot be read now")

// inBackground runs a reading that nothing waits for, such as one of a GPU's use. It never opens NVML,
// which would keep a driver from being unloaded. It has a lane of its own, so that Discover does not
// queue behind it and take the GPU for stale.
//
// fn may outlive the session if the GPU hangs, so it should check session.stillOpen between its calls.
func inBackground[T any](ctx context.Context, c *Client, uuid string, fn func(*session, gonvml.Device) (T, error)) (T, error) {
	var none T
	s, known := c.session.Load(), *c.known.Load()
	if s == nil {
		return none, fmt.Errorf("%w: NVML is closed", ErrSkipped)
	}
	index := slices.IndexFunc(known, func(r reading) bool { return r.gpu.UUID == uuid })
	switch {
	case uuid == "" || index < 0 || index >= len(s.gpus):
		return none, errors.New("no such GPU")
	case !known[index].responsive() || c.gpuLanes[index].silence() > c.timing.poll:
		return none, fmt.Errorf("%w: it is lost or slow", ErrSkipped)
	}
	value, err := call(ctx, c.backgroundLanes[index], c.timing.stall, func() (T, error) {
		handle, err := s.handle(index)
		if err != nil {
			return none, err
		}
		current, code := handle.GetUUID()
		if err := errors.Join(check("read the GPU's UUID", code), s.stillOpen()); err != nil {
			return none, err
		}
		if current != uuid {
			return none, fmt.Errorf("GPU %d is now %s", index, current)
		}
		return fn(s, handle)
	})
	if errors.Is(err, errHung) || errors.Is(err, errBusy) || driverGone(err) {
		return none, fmt.Errorf("%w: %w", ErrSkipped, err)
	}
	return value, err
}
