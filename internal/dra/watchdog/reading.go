package watchdog

import (
	"context"
	"errors"
	"io/fs"

	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// process is one entry of the driver's list.
type process struct {
	nvml.Process
	// identity is nil for a process that is unknown: one that has ended, or that may not be the one the driver means.
	identity *holders.Process
}

// reading is who used a GPU at one moment.
type reading struct {
	processes []process
	// memory is nil for a GPU that does not report it.
	memory *nvml.Memory
	hidden bool
}

// ended stands for the start time of a process that the driver lists although it has ended.
const ended = "ended"

// reader reads one GPU. The driver names a process only by its PID, which the kernel reuses.
// So an entry counts as a process's only if that had the PID both before and after the reading.
type reader struct {
	// startTimes has, for each PID in the last list, that of the first process that was found to have it.
	// The driver can list an ended process for as long as a child keeps its GPU open.
	startTimes map[int]string
}

func (r *reader) read(ctx context.Context, driver Driver, host Host, uuid string) (reading, error) {
	first, hasNew, err := r.readOnce(ctx, driver, host, uuid)
	if err != nil || !hasNew {
		return first, err
	}
	second, _, err := r.readOnce(ctx, driver, host, uuid)
	return second, err
}

// readOnce reports whether a process is unknown only because it is seen for the first time.
func (r *reader) readOnce(ctx context.Context, driver Driver, host Host, uuid string) (_ reading, hasNew bool, _ error) {
	list, err := driver.Processes(ctx, uuid)
	if err != nil {
		return reading{}, false, err
	}
	result, startTimes := reading{memory: list.Memory, hidden: list.Hidden()}, map[int]string{}
	for _, listed := range list.Processes {
		p := process{Process: listed}
		identity, err := host.Identify(p.PID)
		switch startTime, seen := r.startTimes[p.PID]; {
		case seen:
			startTimes[p.PID] = startTime
			if err == nil && identity.StartTime == startTime {
				p.identity = &identity
			}
		case err == nil:
			startTimes[p.PID], hasNew = identity.StartTime, true
		case errors.Is(err, fs.ErrNotExist):
			startTimes[p.PID] = ended
		}
		result.processes = append(result.processes, p)
	}
	r.startTimes = startTimes
	return result, hasNew, nil
}
