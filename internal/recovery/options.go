package recovery

import (
	"errors"
	"fmt"

	"github.com/spf13/pflag"
)

// Options says which pods are evicted, and at what rate.
type Options struct {
	FailedGPUs, UnstartablePods bool
	DryRun                      bool
	EvictionsPerMinute          int
	MassFailurePercent          int
}

// NewOptions returns the defaults.
func NewOptions() *Options {
	return &Options{FailedGPUs: true, UnstartablePods: true, EvictionsPerMinute: 60, MassFailurePercent: 20}
}

// AddFlags binds the options to flags.
func (o *Options) AddFlags(fs *pflag.FlagSet) {
	fs.BoolVar(&o.FailedGPUs, "recover-failed-gpus", o.FailedGPUs,
		"Evict the pods whose GPU is certainly dead, so that their controllers replace them.")
	fs.BoolVar(&o.UnstartablePods, "recover-unstartable-pods", o.UnstartablePods,
		"Evict the bound pods that can never start, so that their controllers replace them.")
	fs.BoolVar(&o.DryRun, "eviction-dry-run", o.DryRun, "Give those pods an Event, but do not evict them.")
	fs.IntVar(&o.EvictionsPerMinute, "evictions-per-minute", o.EvictionsPerMinute,
		"The most pods to evict in a minute.")
	fs.IntVar(&o.MassFailurePercent, "mass-failure-percent", o.MassFailurePercent,
		"Pause evictions for GPUs that fail together if they are more than this percentage of the cluster's GPUs. "+
			"100 never pauses.")
}

// Validate returns an error for each flag that is out of range.
func (o *Options) Validate() error {
	var errs []error
	if o.EvictionsPerMinute < 1 {
		errs = append(errs, fmt.Errorf("--evictions-per-minute is %d, and must be at least 1; "+
			"to evict no pod, use --eviction-dry-run", o.EvictionsPerMinute))
	}
	if o.MassFailurePercent < 0 || o.MassFailurePercent > 100 {
		errs = append(errs, fmt.Errorf("--mass-failure-percent is %d, and must be from 0 to 100", o.MassFailurePercent))
	}
	return errors.Join(errs...)
}
