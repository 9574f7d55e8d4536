package config

import (
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

const (
	// maxReplicas is more replicas of even one device than fit in a message to the
	// kubelet. The real limit depends on the node, so the device plugin checks it.
	maxReplicas = 100_000
	// maxPattern is longer than any product's name, and keeps matching cheap.
	maxPattern = 256
	// maxResourceName is NVIDIA's limit, the domain included.
	maxResourceName = 63
)

// lowerKeywords lets the values that come from a fixed list be in any case,
// and have spaces around them.
func (c *Config) lowerKeywords() {
	f, p := &c.Flags, &c.Flags.Plugin
	words := []*string{
		&c.Version, &f.DiscoveryStrategy, (*string)(&f.MIGStrategy),
		(*string)(&p.IDStrategy), (*string)(&p.SharedPolicy),
	}
	p.ListStrategies = slices.Clone(p.ListStrategies) // The slice may be shared with the defaults.
	for i := range p.ListStrategies {
		words = append(words, (*string)(&p.ListStrategies[i]))
	}
	for _, word := range words {
		*word = strings.ToLower(strings.TrimSpace(*word))
	}
}

// validate reports every error in the config.
func (c *Config) validate() field.ErrorList {
	return slices.Concat(
		oneOf(field.NewPath("version"), c.Version, Version),
		c.validateSupported(),
		c.Flags.validate(field.NewPath("flags")),
		validatePatterns(field.NewPath("resources", "gpus"), c.Resources.GPUs),
		validatePatterns(field.NewPath("resources", "mig"), c.Resources.MIG),
		c.Sharing.TimeSlicing.validate(field.NewPath("sharing", "timeSlicing", "resources"), maxReplicas),
		c.validateMPS(),
		c.IMEX.validate(field.NewPath("imex")),
		validateHidden(field.NewPath("hide"), c.Hide),
		c.Health.validate(field.NewPath("health")),
	)
}

// validateSupported refuses what NVIDIA's plugin does and ours does not.
func (c *Config) validateSupported() field.ErrorList {
	var errs field.ErrorList
	refuse := func(asked bool, at *field.Path, feature string) {
		if asked {
			errs = append(errs, field.Forbidden(at, "gpupack does not support "+feature))
		}
	}
	discovery := field.NewPath("flags", "deviceDiscoveryStrategy")
	refuse(c.Flags.GFD.Oneshot, field.NewPath("flags", "gfd", "oneshot"), "labelling once and exiting")
	switch c.Flags.DiscoveryStrategy {
	case "tegra":
		refuse(true, discovery, "Tegra")
	case "vgpu", "vfio":
		refuse(true, discovery, "vGPU or VFIO passthrough")
	default:
		errs = append(errs, oneOf(discovery, c.Flags.DiscoveryStrategy, "auto", "nvml")...)
	}
	return errs
}

func (f *Flags) validate(at *field.Path) field.ErrorList {
	plugin := at.Child("plugin")
	errs := slices.Concat(
		oneOf(at.Child("migStrategy"), f.MIGStrategy, MIGNone, MIGSingle, MIGMixed),
		absolute(at.Child("nvidiaDriverRoot"), f.DriverRoot),
		absolute(at.Child("nvidiaDevRoot"), f.DevRoot),
		absolute(at.Child("mpsRoot"), f.MPSRoot),
		absolute(plugin.Child("nvidiaCTKPath"), f.Plugin.HookPath),
		absolute(plugin.Child("containerDriverRoot"), f.Plugin.ContainerDriverRoot),
		oneOf(plugin.Child("deviceIDStrategy"), f.Plugin.IDStrategy, IDUUID, IDIndex),
		oneOf(plugin.Child("sharedDevicesAllocationPolicy"), f.Plugin.SharedPolicy,
			v1alpha1.SharedDistributed, v1alpha1.SharedPacked),
	)
	strategies := plugin.Child("deviceListStrategy")
	if len(f.Plugin.ListStrategies) == 0 {
		errs = append(errs, field.Required(strategies, "containers would get no GPU"))
	}
	for _, strategy := range f.Plugin.ListStrategies {
		errs = append(errs,
			oneOf(strategies, strategy, ListEnvVar, ListVolumeMounts, ListCDIAnnotations, ListCDICRI)...)
	}
	return errs
}

func validatePatterns(at *field.Path, patterns []NamedPattern) field.ErrorList {
	var errs field.ErrorList
	for i, p := range patterns {
		if p.Pattern == "" {
			errs = append(errs, field.Required(at.Index(i).Child("pattern"), ""))
		} else if len(p.Pattern) > maxPattern {
			errs = append(errs, field.TooLong(at.Index(i).Child("pattern"), p.Pattern, maxPattern))
		}
		errs = append(errs, validateResource(at.Index(i).Child("name"), p.Name.Qualified())...)
	}
	return errs
}

func (t *TimeSlicing) validate(list *field.Path, maxReplicas int) field.ErrorList {
	var errs field.ErrorList
	whollyShared := map[corev1.ResourceName]bool{}
	for i, entry := range t.Resources {
		at, name := list.Index(i), entry.Name.Qualified()
		nameErrs := validateResource(at.Child("name"), name)
		if len(nameErrs) == 0 {
			nameErrs = validateResource(at.Child("rename"), t.sharedName(&entry))
		}
		errs = append(errs, nameErrs...)
		if whollyShared[name] {
			errs = append(errs, field.Invalid(at.Child("name"), name, "an earlier entry shares all of its devices"))
		}
		whollyShared[name] = whollyShared[name] || entry.Devices.All()
		if entry.Replicas < 1 || entry.Replicas > maxReplicas {
			errs = append(errs,
				field.Invalid(at.Child("replicas"), entry.Replicas, validation.InclusiveRangeError(1, maxReplicas)))
		}
		for j, ref := range entry.Devices.Refs {
			if !gpuRef.MatchString(string(ref)) && !migRef.MatchString(string(ref)) {
				errs = append(errs,
					field.Invalid(at.Child("devices").Index(j), ref, `want a UUID, or an index such as 2 or "2:0"`))
			}
		}
	}
	return errs
}

func (i *IMEX) validate(at *field.Path) field.ErrorList {
	if len(i.ChannelIDs) > 0 && !slices.Equal(i.ChannelIDs, []int{0}) {
		return field.ErrorList{field.Invalid(at.Child("channelIDs"), i.ChannelIDs, "must be [] or [0]")}
	}
	return nil
}

func validateHidden(at *field.Path, refs []DeviceRef) field.ErrorList {
	var errs field.ErrorList
	for i, ref := range refs {
		if !gpuRef.MatchString(string(ref)) {
			errs = append(errs, field.Invalid(at.Index(i), ref, "want the index or UUID of a GPU"))
		}
	}
	return errs
}

func (h *Health) validate(at *field.Path) field.ErrorList {
	errs := slices.Concat(h.Ignore.validate(at.Child("ignoreXIDs")), h.Fault.validate(at.Child("faultXIDs")))
	if h.RecurrenceLimit < 0 {
		errs = append(errs, field.Invalid(at.Child("recurrenceLimit"), h.RecurrenceLimit, "must not be negative"))
	}
	return errs
}

func (s XIDSet) validate(at *field.Path) field.ErrorList {
	var errs field.ErrorList
	for i, word := range s {
		_, err := strconv.ParseUint(word, 10, 31)
		if err != nil && !strings.EqualFold(word, everyXID) && !strings.EqualFold(word, everyCheck) {
			errs = append(errs, field.Invalid(at.Index(i), word, `want a number, "xids" or "all"`))
		}
	}
	return errs
}

func validateResource(at *field.Path, name corev1.ResourceName) field.ErrorList {
	problems := validation.IsQualifiedName(string(name))
	if len(name) > maxResourceName {
		problems = []string{fmt.Sprintf("must be at most %d characters with its domain", maxResourceName)}
	}
	if len(problems) > 0 {
		return field.ErrorList{field.Invalid(at, name, problems[0])}
	}
	return nil
}

func absolute(at *field.Path, file string) field.ErrorList {
	if file != "" && !path.IsAbs(file) {
		return field.ErrorList{field.Invalid(at, file, "must be an absolute path")}
	}
	return nil
}

func oneOf[T ~string](at *field.Path, value T, valid ...T) field.ErrorList {
	if !slices.Contains(valid, value) {
		return field.ErrorList{field.NotSupported(at, value, valid)}
	}
	return nil
}
