package snapshot

import "github.com/gpupack/gpupack/api/v1alpha1"

// EnforcementLevels has the strongest first.
var EnforcementLevels = []v1alpha1.Enforcement{
	v1alpha1.EnforcementDriver, v1alpha1.EnforcementWatchdog, v1alpha1.EnforcementNone,
}

// DescribeEnforcement ends a sentence that starts with "Memory shares are".
func DescribeEnforcement(level v1alpha1.Enforcement) string {
	if level == v1alpha1.EnforcementNone {
		return "not enforced"
	}
	return "enforced by the " + string(level)
}

// Enforcement is empty unless a memory share is held.
func (h *Holding) Enforcement() v1alpha1.Enforcement {
	if h.GPU == nil || h.MemoryBytes == 0 {
		return ""
	}
	return h.GPU.Enforcement
}
