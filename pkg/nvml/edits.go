package nvml

import (
	"context"
	"encoding/json"
	"fmt"

	"tags.cncf.io/container-device-interface/specs-go"
)

// CommonEdits returns what every GPU container needs: the control nodes, the
// driver's files and the hooks. Paths are the host's. The driver is searched
// again only if its files have changed, so this is cheap enough to poll. Callers
// get a copy of their own.
func (c *Client) CommonEdits(ctx context.Context) (specs.ContainerEdits, error) {
	edits, err := c.edits(ctx, func(s *session) (specs.ContainerEdits, error) {
		if s.commonEdits == nil || c.backend.DriverChanged() || c.backend.CheckEdits(*s.commonEdits) != nil {
			s.commonEdits = nil
			edits, err := c.backend.CommonEdits(s.lib)
			if err != nil {
				return edits, err
			}
			s.commonEdits = &edits
		}
		return cloneEdits(s.commonEdits)
	})
	if err != nil {
		return edits, fmt.Errorf("find the driver's files: %w", err)
	}
	return edits, nil
}

// DeviceEdits returns what a container needs for one device, on top of
// CommonEdits. It fails if one of the device's nodes is missing.
func (c *Client) DeviceEdits(ctx context.Context, device Device) (specs.ContainerEdits, error) {
	edits, err := withGPU(ctx, c, device.GPU.UUID, func(p *probe) (specs.ContainerEdits, error) {
		// The caller's copy may be from before a change of MIG mode.
		current := Device{GPU: p.facts(), MIG: device.MIG}
		if p.fatal != nil {
			return specs.ContainerEdits{}, p.fatal
		}
		return c.backend.DeviceEdits(p.lib, current)
	})
	if err != nil {
		return edits, fmt.Errorf("find the device nodes of %s: %w", device.UUID(), err)
	}
	return edits, nil
}

// FeatureEdits returns what a container needs for a feature. The edits are empty
// on a machine that does not have it.
func (c *Client) FeatureEdits(ctx context.Context, feature Feature) (specs.ContainerEdits, error) {
	if feature != FeatureGDRCopy && feature != FeatureGDS && feature != FeatureMOFED {
		return specs.ContainerEdits{}, fmt.Errorf("unknown feature %q", feature)
	}
	edits, err := c.edits(ctx, func(s *session) (specs.ContainerEdits, error) {
		return c.backend.FeatureEdits(s.lib, feature)
	})
	if err != nil {
		return edits, fmt.Errorf("find the files of %s: %w", feature, err)
	}
	return edits, nil
}

// DeviceNodes returns the nodes of one device. It does not need NVML.
func (c *Client) DeviceNodes(device Device) ([]DeviceNode, error) {
	nodes, err := c.backend.DeviceNodes(device)
	if err != nil {
		return nil, fmt.Errorf("find the device nodes of %s: %w", device.UUID(), err)
	}
	return nodes, nil
}

// ControlNodes returns the nodes that all devices share, as far as they exist.
// It does not need NVML.
func (c *Client) ControlNodes() []DeviceNode { return c.backend.ControlNodes() }

// IMEXChannel returns the node of an IMEX channel, if the machine has it. It does
// not need NVML.
func (c *Client) IMEXChannel(id int) (node DeviceNode, exists bool) { return c.backend.IMEXChannel(id) }

// CheckEdits fails if edits that were found earlier name a file or a device node
// that is gone, so that no container could start with them. It does not need NVML.
func (c *Client) CheckEdits(edits specs.ContainerEdits) error { return c.backend.CheckEdits(edits) }

// CheckLibrary returns ErrDriverMismatch or ErrNoDriver if the driver's files were
// upgraded or removed after NVML was opened. This process goes on working then,
// but a program that starts now, such as NVIDIA's container runtime, does not.
func (c *Client) CheckLibrary() error { return c.backend.CheckLibrary() }

func (c *Client) edits(
	ctx context.Context, fn func(*session) (specs.ContainerEdits, error),
) (specs.ContainerEdits, error) {
	return withSession(ctx, c, func(s *session) (specs.ContainerEdits, error) {
		return call(ctx, c.editsLane, changeLimit, func() (specs.ContainerEdits, error) {
			if err := s.stillOpen(); err != nil {
				return specs.ContainerEdits{}, err
			}
			return fn(s)
		})
	})
}

func cloneEdits(edits *specs.ContainerEdits) (specs.ContainerEdits, error) {
	var clone specs.ContainerEdits
	data, err := json.Marshal(edits)
	if err != nil {
		return clone, err
	}
	err = json.Unmarshal(data, &clone)
	return clone, err
}
