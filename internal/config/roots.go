package config

import (
	"cmp"
	"os"
	"path/filepath"

	securejoin "github.com/cyphar/filepath-securejoin"
)

// LocalRoots returns the driver's root and the root of its /dev as this process
// sees them. The second is empty if the config does not tell.
func (c *Config) LocalRoots() (driver, dev string) {
	if c.HostRoot != "" {
		if c.Flags.DevRoot != "" {
			dev = c.onHost(c.Flags.DevRoot)
		}
		return c.onHost(c.Flags.DriverRoot), dev
	}
	if _, err := os.Stat(c.Flags.Plugin.ContainerDriverRoot); err != nil {
		// Outside a pod nothing is mounted, and the host's path is ours.
		return c.Flags.DriverRoot, ""
	}
	return c.Flags.Plugin.ContainerDriverRoot, ""
}

// onHost resolves a host path below HostRoot. It follows links as the host would: /var/run is usually one to /run.
func (c *Config) onHost(path string) string {
	// A path that cannot be resolved fails again, by name, where it is opened.
	resolved, _ := securejoin.SecureJoin(c.HostRoot, path)
	return cmp.Or(resolved, filepath.Join(c.HostRoot, path))
}
