package sim

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/gpupack/gpupack/pkg/nvml"
)

// standInEnv holds the simulator's Options in a process that stands in for one of the driver's programs.
const standInEnv = "GPUPACK_STAND_IN"

var standIns = map[nvml.Program]func(s *simulator, args []string) error{
	nvml.ProgramSMI:        (*simulator).runSMI,
	nvml.ProgramMPSControl: (*simulator).runMPSControl,
}

// init turns a process that Command started into the stand-in. So every program
// that links the simulator has the stand-ins, a test binary included.
func init() {
	encoded, isStandIn := os.LookupEnv(standInEnv)
	if !isStandIn {
		return
	}
	if err := runStandIn(encoded); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func runStandIn(encodedOptions string) error {
	var options Options
	if err := json.Unmarshal([]byte(encodedOptions), &options); err != nil {
		return err
	}
	run := standIns[nvml.Program(os.Args[0])]
	if run == nil {
		return fmt.Errorf("$%s is set, and there is no stand-in for %s", standInEnv, os.Args[0])
	}
	s, err := newSimulator(options)
	if err != nil {
		return err
	}
	return run(s, os.Args[1:])
}

// Command runs this program again, as the stand-in for one of the driver's.
func (s *simulator) Command(ctx context.Context, program nvml.Program, args ...string) (*exec.Cmd, error) {
	if s.options.StateDir == "" {
		return nil, errors.New("another process cannot reach GPUs that are simulated in memory")
	}
	options := s.options
	self, selfErr := os.Executable()
	var fileErr, stateErr error
	options.File, fileErr = filepath.Abs(options.File)
	options.StateDir, stateErr = filepath.Abs(options.StateDir)
	encoded, err := json.Marshal(options)
	if err := errors.Join(selfErr, fileErr, stateErr, err); err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, self, args...)
	cmd.Args[0] = string(program)
	// A program with the race detector would otherwise sleep for a second as it exits.
	cmd.Env = []string{standInEnv + "=" + string(encoded), "GORACE=atexit_sleep_ms=0"}
	return cmd, nil
}
