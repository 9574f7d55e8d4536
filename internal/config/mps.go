package config

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// These are how many clients an MPS server takes, as NVIDIA's plugin counts them.
const (
	maxMPSReplicas             = 48
	maxMPSReplicasBeforeTuring = 16
)

var mpsPath = field.NewPath("sharing", "mps")

// MPS offers devices as replicas, which are clients of one MPS daemon for each resource.
type MPS struct {
	RenameByDefault bool `yaml:"renameByDefault"`
	// FailRequestsGreaterThanOne is true unless it is set.
	FailRequestsGreaterThanOne *bool            `yaml:"failRequestsGreaterThanOne"`
	Resources                  []SlicedResource `yaml:"resources"`
}

// Replication returns how the node's replicas are made, by the section that is in force.
func (s *Sharing) Replication() *TimeSlicing {
	if s.MPS == nil {
		return &s.TimeSlicing
	}
	return &TimeSlicing{
		RenameByDefault:            s.MPS.RenameByDefault,
		FailRequestsGreaterThanOne: ptr.Deref(s.MPS.FailRequestsGreaterThanOne, true),
		Resources:                  s.MPS.Resources,
	}
}

func (c *Config) validateMPS() field.ErrorList {
	if c.Sharing.MPS == nil {
		return nil
	}
	list, replication := mpsPath.Child("resources"), c.Sharing.Replication()
	errs := replication.validate(list, maxMPSReplicas)
	if len(replication.Resources) == 0 {
		errs = append(errs, field.Required(list, "name what to share, or remove sharing.mps"))
	}
	if c.Flags.MIGStrategy == MIGMixed {
		errs = append(errs, field.Forbidden(mpsPath, "it cannot be used with migStrategy mixed"))
	}
	if c.Flags.MPSRoot == "" {
		errs = append(errs, field.Required(field.NewPath("flags", "mpsRoot"), "sharing.mps needs a folder for its daemons"))
	}
	replicas := map[corev1.ResourceName]int{}
	for i, entry := range replication.Resources {
		if name := replication.sharedName(&entry); entry.Replicas > 1 {
			if earlier := replicas[name]; earlier != 0 && earlier != entry.Replicas {
				errs = append(errs, field.Invalid(list.Index(i).Child("replicas"), entry.Replicas, fmt.Sprintf(
					"an earlier entry gives %s %d replicas, and a resource has one thread percentage; rename one",
					name, earlier)))
			}
			replicas[name] = entry.Replicas
		}
	}
	return errs
}

// CheckMPS says why a machine's devices cannot be shared as sharing.mps asks.
func (c *Config) CheckMPS(machine *gpu.Machine) error {
	if c.Sharing.MPS == nil {
		return nil
	}
	for _, offer := range c.Offers(machine) {
		capability := offer.GPU.ComputeCapability
		switch {
		case !offer.MPS:
		case offer.MIG != nil:
			return field.Forbidden(mpsPath,
				fmt.Sprintf("%s has MIG devices, which only DRA claims can share by MPS", offer.Resource))
		case offer.GPU.BeforeVolta():
			return field.Forbidden(mpsPath, fmt.Sprintf(
				"GPU %d, a %s, is older than Volta, and its MPS server does not start with limits; use timeSlicing",
				offer.GPU.Index, offer.GPU.Product))
		case offer.Replicas > maxMPSReplicasBeforeTuring && capability.Major > 0 && capability.Major*10+capability.Minor < 75:
			return field.Invalid(mpsPath.Child("resources", "replicas"), offer.Replicas,
				fmt.Sprintf("GPU %d, a %s, takes at most %d", offer.GPU.Index, offer.GPU.Product, maxMPSReplicasBeforeTuring))
		}
	}
	return nil
}
