package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node/containerruntime"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// deliveryCheck finds problems of the container runtime, the CDI hook or the driver's files under
// which no container would get its GPUs, although NVML works. Its zero value is ready for use.
type deliveryCheck struct {
	hook        hookInstaller
	inspector   containerruntime.Inspector
	hookChecker containerruntime.HookChecker

	// deviceHooks caches the CDI hooks that a GPU adds to the common ones.
	// deviceHooksOf is the client that found them.
	deviceHooks   []*specs.Hook
	deviceHooksOf *nvml.Client

	// runtime and isolation are nil until the runtime has been looked at.
	runtime   *containerruntime.Runtime
	isolation *metav1.Condition
}

// run installs the CDI hook and checks the node. The inventory must have been refreshed in this reconcile.
func (c *deliveryCheck) run(
	ctx context.Context, opts *options, mode v1alpha1.Mode, state *State, inv *inventory,
) *Problem {
	// Containers that the previous process serves still run the installed hook, so
	// a preflight tries the new hook under another name before it replaces that.
	if state.Preflight && opts.bundledHook != "" {
		candidate := opts.installedHook() + ".new"
		defer func() { _ = os.Remove(candidate) }() // The next preflight overwrites a leftover.
		if problem := copyHook(opts, candidate); problem != nil {
			return problem
		}
		if problem := c.check(ctx, opts, mode, state.Config, inv, candidate); problem != nil {
			return problem
		}
	}
	if problem := c.hook.install(opts); problem != nil {
		return problem
	}
	return c.check(ctx, opts, mode, state.Config, inv, opts.installedHook())
}

// check runs the checks. It tries the program at ownHook in place of the hook that the agent installs.
func (c *deliveryCheck) check(
	ctx context.Context, opts *options, mode v1alpha1.Mode, cfg *config.Config, inv *inventory, ownHook string,
) *Problem {
	if opts.simulate != "" {
		return nil // A simulated driver has no files, and its pod may not inspect the runtime.
	}
	runtime := c.inspector.Inspect(ctx, opts.procRoot)
	c.runtime, c.isolation = runtime, new(runtime.Isolation())
	c.isolation.Message = truncate(c.isolation.Message)

	plugin := cfg.Flags.Plugin
	if mode == v1alpha1.ModeDRA {
		plugin.ListStrategies = config.ListStrategies{config.ListCDICRI}
	}
	if problem := runtime.CheckStrategies(plugin.ListStrategies, plugin.PassDeviceSpecs, opts.cdiRoot); problem != nil {
		return (*Problem)(problem)
	}
	client := inv.client.Load()
	if !plugin.ListStrategies.Has(config.ListCDICRI, config.ListCDIAnnotations) {
		return filesProblem(client.CheckLibrary())
	}
	common, err := client.CommonEdits(ctx)
	if err != nil {
		return filesProblem(err)
	}
	for _, node := range common.DeviceNodes {
		if runtime.Lacks(node.HostPath) {
			return filesProblem(fmt.Errorf(
				"the node has no %s. Set the chart's nvidiaDevRoot to the folder that holds its dev", node.HostPath))
		}
	}
	c.findDeviceHooks(ctx, client, inv.gpus())
	hooks := withProgram(slices.Concat(common.Hooks, c.deviceHooks), opts.installedHook(), ownHook)
	return (*Problem)(c.hookChecker.Check(ctx, runtime, hooks))
}

// findDeviceHooks fills the cache from the first GPU that answers, since all GPUs have the same hook commands.
func (c *deliveryCheck) findDeviceHooks(ctx context.Context, client *nvml.Client, gpus []gpu.GPU) {
	for _, g := range gpus {
		if c.deviceHooksOf == client || g.Lost || g.Stale {
			continue
		}
		// An error concerns only this GPU, and the service reports it.
		if edits, err := client.DeviceEdits(ctx, nvml.Device{GPU: g}); err == nil {
			c.deviceHooks, c.deviceHooksOf = edits.Hooks, client
		}
	}
}

// isolationError returns why pods can take GPUs that they were not given, if they can.
func (c *deliveryCheck) isolationError() error {
	if c.isolation == nil || c.isolation.Status != metav1.ConditionFalse {
		return nil
	}
	return errors.New(c.isolation.Message)
}

func filesProblem(err error) *Problem {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, nvml.ErrDriverMismatch), errors.Is(err, nvml.ErrNoDriver):
		return driverProblem(err)
	}
	return &Problem{Reason: v1alpha1.ReasonDeviceFilesMissing, Message: err.Error()}
}
