package config

import (
	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// Offer is a device as an extended resource.
type Offer struct {
	GPU gpu.GPU
	// MIG is nil for a whole GPU.
	MIG      *gpu.MIGInstance
	Resource corev1.ResourceName
	// Replicas is zero for a device that is not shared.
	Replicas int
	// MPS is set if the replicas are MPS clients. Otherwise they are time-sliced.
	MPS bool
	// Renamed is set if sharing moved the device to another resource.
	Renamed bool
}

// UUID identifies the device.
func (o *Offer) UUID() string {
	if o.MIG != nil {
		return o.MIG.UUID
	}
	return o.GPU.UUID
}

// Offers applies the config to a machine, in index order. The result includes
// unhealthy GPUs, but not hidden ones, nor those whose UUID is unknown.
func (c *Config) Offers(machine *gpu.Machine) []Offer {
	var offers []Offer
	for _, g := range machine.GPUs {
		switch {
		case g.UUID == "" || c.Hides(g):
		case c.Flags.MIGStrategy == MIGNone || !g.MIG.Enabled:
			offers = append(offers, Offer{GPU: g, Resource: nameFor(c.Resources.GPUs, g.Product, schema.ResourceGPU)})
		default:
			for i := range g.MIG.Instances {
				mig := &g.MIG.Instances[i]
				offers = append(offers, Offer{GPU: g, MIG: mig, Resource: c.migResource(mig.Profile)})
			}
		}
	}
	c.Sharing.Replication().apply(offers)
	for i := range offers {
		offers[i].MPS = offers[i].Replicas > 0 && c.Sharing.MPS != nil
	}
	return offers
}

func (c *Config) migResource(profile string) corev1.ResourceName {
	if c.Flags.MIGStrategy == MIGSingle {
		return nameFor(c.Resources.MIG, profile, schema.ResourceGPU)
	}
	return nameFor(c.Resources.MIG, profile, schema.MIGResource(profile))
}

// nameFor returns the resource that the first matching pattern names.
func nameFor(patterns []NamedPattern, text string, fallback corev1.ResourceName) corev1.ResourceName {
	for _, p := range patterns {
		if p.Pattern.Matches(text) {
			return p.Name.Qualified()
		}
	}
	return fallback
}

// apply shares each device by the first entry that picks it.
func (t *TimeSlicing) apply(offers []Offer) {
	taken := make([]bool, len(offers))
	for _, entry := range t.Resources {
		from, to, picked := entry.Name.Qualified(), t.sharedName(&entry), 0
		for i := range offers {
			offer := &offers[i]
			if taken[i] || offer.Resource != from || !entry.Devices.picks(offer, picked) {
				continue
			}
			picked++
			taken[i], offer.Resource = true, to
			if entry.Replicas > 1 {
				offer.Replicas, offer.Renamed = entry.Replicas, from != to
			}
		}
	}
}

func (t *TimeSlicing) sharedName(entry *SlicedResource) corev1.ResourceName {
	switch {
	case entry.Rename != "":
		return entry.Rename.Qualified()
	case t.RenameByDefault && entry.Replicas > 1:
		return entry.Name.Qualified() + schema.SharedSuffix
	default:
		return entry.Name.Qualified()
	}
}

func (s DeviceSelector) picks(offer *Offer, pickedSoFar int) bool {
	return s.All() || pickedSoFar < s.Count || anyNames(s.Refs, offer.GPU, offer.MIG)
}
