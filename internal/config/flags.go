package config

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
)

// addFlags binds the flags that override the config file to c.
func (c *Config) addFlags(fs *pflag.FlagSet) {
	f, p := &c.Flags, &c.Flags.Plugin
	text := func(to *string, name, usage string, env ...string) {
		fs.StringVar(to, name, *to, usage)
		BindEnv(fs, name, env...)
	}
	toggle := func(to *bool, name, usage string, env ...string) {
		fs.BoolVar(to, name, *to, usage)
		BindEnv(fs, name, env...)
	}
	list := func(value pflag.Value, name, usage string, env ...string) {
		fs.Var(value, name, usage)
		BindEnv(fs, name, env...)
	}

	text((*string)(&f.MIGStrategy), "mig-strategy",
		"How MIG devices are offered: none, single or mixed.", "MIG_STRATEGY", "GFD_MIG_STRATEGY")
	toggle(&f.FailOnInitError, "fail-on-init-error",
		"Exit if there is no working driver at the start, instead of waiting for one.",
		"FAIL_ON_INIT_ERROR", "GFD_FAIL_ON_INIT_ERROR")
	text(&f.DriverRoot, "driver-root", "Root of the NVIDIA driver on the host.",
		"NVIDIA_DRIVER_ROOT", "HOST_DRIVER_ROOT")
	text(&f.DevRoot, "dev-root",
		"Root of the driver's /dev on the host. The default is the driver root.", "NVIDIA_DEV_ROOT")
	text(&p.ContainerDriverRoot, "driver-root-ctr-path",
		"Where the driver root is mounted in this container.", "DRIVER_ROOT_CTR_PATH", "CONTAINER_DRIVER_ROOT")
	text(&p.HookPath, "nvidia-cdi-hook-path", "Host path of the program that CDI hooks run.",
		"NVIDIA_CDI_HOOK_PATH", "NVIDIA_CTK_PATH")
	text(&f.DiscoveryStrategy, "device-discovery-strategy",
		"How GPUs are found: auto or nvml.", "DEVICE_DISCOVERY_STRATEGY")
	text(&f.MPSRoot, "mps-root",
		"Folder on the host for the MPS daemons' sockets. With --simulate the default is <kubelet-root>/mps.", "MPS_ROOT")
	toggle(&f.GDRCopy, "gdrcopy-enabled", "Give GPU containers GDRCopy.", "GDRCOPY_ENABLED")
	toggle(&f.GDS, "gds-enabled", "Give GPU containers GPUDirect Storage.", "GDS_ENABLED")
	toggle(&f.MOFED, "mofed-enabled", "Give GPU containers the MOFED devices.", "MOFED_ENABLED")

	toggle(&p.PassDeviceSpecs, "pass-device-specs",
		"Tell the kubelet the device nodes too, as the CPU manager needs without CDI.", "PASS_DEVICE_SPECS")
	list(newWords((*[]ListStrategy)(&p.ListStrategies)), "device-list-strategy",
		"How devices reach the runtime: any of envvar, volume-mounts, cdi-annotations and cdi-cri.",
		"DEVICE_LIST_STRATEGY")
	text((*string)(&p.IDStrategy), "device-id-strategy",
		"How devices are named to the runtime: uuid or index.", "DEVICE_ID_STRATEGY")
	text(&p.CDIAnnotationPrefix, "cdi-annotation-prefix",
		"Prefix of the annotation under cdi-annotations.", "CDI_ANNOTATION_PREFIX")
	text((*string)(&p.SharedPolicy), "shared-devices-allocation-policy",
		"Which shared device a pod gets: distributed or packed.",
		"SHARED_DEVICES_ALLOCATION_POLICY")
	list(&numbers{list: &c.IMEX.ChannelIDs}, "imex-channel-ids",
		"IMEX channels to give GPU containers: none, or 0.", "IMEX_CHANNEL_IDS")
	toggle(&c.IMEX.Required, "imex-required",
		"Make it an error if the node lacks one of those channels.", "IMEX_REQUIRED")

	list(newWords((*[]string)(&c.Health.Ignore)), "ignore-xids",
		`XIDs that are no fault; "xids" for every XID, "all" for the polled checks too.`,
		"DP_DISABLE_HEALTHCHECKS", "ADDITIONAL_XIDS_TO_IGNORE")
	list(newWords((*[]string)(&c.Health.Fault)), "fault-xids",
		`XIDs that are a fault even if ignored otherwise, or "all".`, "DP_ENABLE_HEALTHCHECKS")

	toggle(&f.GFD.NoTimestamp, "no-timestamp", "Leave out the node label nvidia.com/gfd.timestamp.", "GFD_NO_TIMESTAMP")
	text(&f.GFD.MachineTypeFile, "machine-type-file",
		"File that holds the value of nvidia.com/gpu.machine. The default is the DMI product name.",
		"GFD_MACHINE_TYPE_FILE")

	toggle(&f.GFD.Oneshot, "oneshot", "Refused: the agent does not label once and exit.", "GFD_ONESHOT")
	text(new(string), "sleep-interval", "No effect: labels follow every change.")
	fs.StringVarP(&f.GFD.OutputFile, "output-file", "o", f.GFD.OutputFile, "No effect: labels are written to the Node.")
	toggle(&f.UseNodeFeatureAPI, "use-node-feature-api", "No effect: labels are written to the Node.")

	addAlias(fs, "nvidia-driver-root", "driver-root")
	addAlias(fs, "nvidia-dev-root", "dev-root")
	addAlias(fs, "container-driver-root", "driver-root-ctr-path")
	addAlias(fs, "nvidia-ctk-path", "nvidia-cdi-hook-path")
	addAlias(fs, "additional-xids-to-ignore", "ignore-xids")
}

const envAnnotation = "gpupack.io/env"

// BindEnv lets environment variables stand in for a flag. The first one that is
// set wins.
func BindEnv(fs *pflag.FlagSet, name string, env ...string) {
	if len(env) == 0 {
		return
	}
	flag := fs.Lookup(name)
	flag.Annotations = map[string][]string{envAnnotation: env}
	flag.Usage += " [$" + strings.Join(env, ", $") + "]"
}

// ApplyEnv sets the flags that the command line left out from their variables.
// An empty variable counts as unset.
func ApplyEnv(fs *pflag.FlagSet) error {
	var failed error
	fs.VisitAll(func(flag *pflag.Flag) {
		for _, name := range flag.Annotations[envAnnotation] {
			if value := os.Getenv(name); value != "" && !flag.Changed {
				if err := fs.Set(flag.Name, value); err != nil {
					failed = fmt.Errorf("$%s: %w", name, err)
				}
			}
		}
	})
	return failed
}

// alias is another name of a flag.
type alias struct {
	pflag.Value
	fs     *pflag.FlagSet
	target string
}

func (a alias) Set(value string) error { return a.fs.Set(a.target, value) }

func addAlias(fs *pflag.FlagSet, name, target string) {
	fs.Var(alias{fs.Lookup(target).Value, fs, target}, name, "The same as --"+target+".")
}

// words is a list flag whose String can be given to Set again, which pflag's
// own lists do not allow.
type words[T ~string] struct {
	list *[]T
	set  bool
}

func newWords[T ~string](list *[]T) *words[T] { return &words[T]{list: list} }

func (w *words[T]) Type() string { return "strings" }

func (w *words[T]) Set(value string) error {
	if !w.set {
		*w.list, w.set = nil, true
	}
	*w.list = append(*w.list, splitWords[T](value)...)
	return nil
}

func (w *words[T]) String() string {
	return joinWords(*w.list)
}

// numbers is like words, for a list of integers.
type numbers struct {
	list *[]int
	set  bool
}

func (n *numbers) Type() string { return "ints" }

func (n *numbers) Set(value string) error {
	if !n.set {
		*n.list, n.set = nil, true
	}
	for _, word := range splitWords[string](value) {
		number, err := strconv.Atoi(word)
		if err != nil {
			return err
		}
		*n.list = append(*n.list, number)
	}
	return nil
}

func (n *numbers) String() string {
	return joinWords(*n.list)
}

func joinWords[T ~string | ~int](list []T) string {
	texts := make([]string, len(list))
	for i, item := range list {
		texts[i] = fmt.Sprint(item)
	}
	return strings.Join(texts, ",")
}
