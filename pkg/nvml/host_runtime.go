package nvml

import (
	"fmt"

	toolkitconfig "github.com/NVIDIA/nvidia-container-toolkit/api/config/v1"
)

// RuntimeConfig says where NVIDIA's container runtime takes a container's list of
// GPUs from.
type RuntimeConfig struct {
	// AcceptsVariable is set if an unprivileged container gets the GPUs that its
	// NVIDIA_VISIBLE_DEVICES names.
	AcceptsVariable bool
	// AcceptsMounts is set if it gets those that are named by its mounts.
	AcceptsMounts bool
	// AnnotationPrefixes are those of the annotations that can name CDI devices.
	AnnotationPrefixes []string
}

// ReadRuntimeConfig reads a config.toml of NVIDIA's container runtime as that
// does. Without the file, the defaults apply.
func ReadRuntimeConfig(file string) (RuntimeConfig, error) {
	tree, err := toolkitconfig.New(toolkitconfig.WithConfigFile(file))
	if err != nil {
		return RuntimeConfig{}, err
	}
	config, err := tree.Config()
	if err != nil {
		return RuntimeConfig{}, fmt.Errorf("invalid config: %w", err)
	}
	return RuntimeConfig{
		AcceptsVariable:    config.AcceptEnvvarUnprivileged,
		AcceptsMounts:      config.AcceptDeviceListAsVolumeMounts,
		AnnotationPrefixes: config.NVIDIAContainerRuntimeConfig.Modes.CDI.AnnotationPrefixes,
	}, nil
}
