package defragmenter

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/pflag"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"

	"github.com/gpupack/gpupack/internal/defrag"
	"github.com/gpupack/gpupack/internal/mover"
)

// Options says whether the scheduler moves pods and reserves nodes by itself, and within which limits.
type Options struct {
	Defragment, DryRun          bool
	Namespaces                  []string
	After, MinRunTime, CoolDown time.Duration
	MovesPerHour                int
	Timeout                     time.Duration

	// ReserveAfter is zero if no nodes are to be reserved.
	ReserveAfter, ReserveTimeout time.Duration
	ReserveMaxGPUs               int
}

// NewOptions returns the defaults.
func NewOptions() *Options {
	return &Options{
		After: defrag.DefaultAfter, MinRunTime: defrag.DefaultMinRunTime, CoolDown: defrag.DefaultCoolDown,
		MovesPerHour: defrag.DefaultMovesPerHour, Timeout: mover.DefaultTimeout,
		ReserveMaxGPUs: defrag.DefaultReserveMaxGPUs, ReserveTimeout: 12 * time.Hour,
	}
}

// AddFlags binds the options to flags.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	fs.BoolVar(&o.Defragment, "defragment", o.Defragment, "Move running pods so that pods that have waited can start.")
	fs.BoolVar(&o.DryRun, "defragment-dry-run", o.DryRun, "Report those moves in Events, but do not make them.")
	fs.StringSliceVar(&o.Namespaces, "defragment-namespaces", o.Namespaces,
		"The only namespaces whose pods are moved or made room for. Empty means all.")
	fs.DurationVar(&o.After, "defragment-after", o.After, "How long a pod must have waited before others move for it.")
	fs.DurationVar(&o.MinRunTime, "defragment-min-run-time", o.MinRunTime, "How long a pod must have run before it moves.")
	fs.DurationVar(&o.CoolDown, "defragment-cool-down", o.CoolDown,
		"How long a moved pod's replacement stays, and a workload whose plan has failed waits for the next.")
	fs.IntVar(&o.MovesPerHour, "defragment-moves-per-hour", o.MovesPerHour, "The most pods to move in any hour.")
	fs.DurationVar(&o.Timeout, "defragment-timeout", o.Timeout,
		"How long a plan's pods may take to get their places, on top of the victims' grace periods.")
	fs.DurationVar(&o.ReserveAfter, "reserve-after", o.ReserveAfter,
		"Keep the nodes nearest to free for a large job that has waited this long. 0 means never.")
	fs.IntVar(&o.ReserveMaxGPUs, "reserve-max-gpus", o.ReserveMaxGPUs, "The most GPUs that those nodes may have together.")
	fs.DurationVar(&o.ReserveTimeout, "reserve-timeout", o.ReserveTimeout,
		"How long those nodes are kept at most. The job then waits as long again before any are kept for it.")
}

// Validate returns an error for each flag that is out of range.
func (o *Options) Validate() error {
	var errs []error
	for _, namespace := range o.Namespaces {
		if faults := apivalidation.ValidateNamespaceName(namespace, false); len(faults) > 0 {
			errs = append(errs, fmt.Errorf("--defragment-namespaces has %q: %s", namespace, strings.Join(faults, "; ")))
		}
	}
	return errors.Join(append(errs,
		atLeast("defragment-after", o.After, 0),
		atLeast("defragment-min-run-time", o.MinRunTime, 0),
		atLeast("defragment-cool-down", o.CoolDown, 0),
		atLeast("defragment-moves-per-hour", o.MovesPerHour, 1),
		atLeast("defragment-timeout", o.Timeout, time.Second),
		atLeast("reserve-after", o.ReserveAfter, 0),
		atLeast("reserve-max-gpus", o.ReserveMaxGPUs, 1),
		atLeast("reserve-timeout", o.ReserveTimeout, time.Second))...)
}

func atLeast[T int | time.Duration](flag string, value, least T) error {
	if value < least {
		return fmt.Errorf("--%s is %v, and must be at least %v", flag, value, least)
	}
	return nil
}
