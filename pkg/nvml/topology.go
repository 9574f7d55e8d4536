package nvml

import (
	"fmt"
	"maps"
	"slices"
	"sync"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// LinkEnd is where an NVLink leads: "switch", a PCI address, "unknown" if the
// driver does not say, or "" if it is down.
type LinkEnd string

const (
	linkDown      LinkEnd = ""
	linkToSwitch  LinkEnd = "switch"
	linkToUnknown LinkEnd = "unknown"
)

// Links lists the NVLinks of GPUs by UUID, in the order of their numbers.
type Links map[string][]LinkEnd

// Links returns the NVLinks as they were last read. A GPU in MIG mode does not
// report them, so a later process needs them from [Client.RestoreLinks].
func (c *Client) Links() Links {
	c.wiring.mu.Lock()
	defer c.wiring.mu.Unlock()
	return maps.Clone(c.wiring.links)
}

// RestoreLinks takes the links that an earlier process read. They stand until
// they have been read again. It must be called before Discover.
func (c *Client) RestoreLinks(links Links) { c.wiring.set(links, nil) }

// pair names two GPUs by UUID, in either order.
type pair [2]string

func pairOf(a, b reading) pair {
	return pair{min(a.gpu.UUID, b.gpu.UUID), max(a.gpu.UUID, b.gpu.UUID)}
}

// pciAddress is in the form of sysfs. A GPU is always function 0 of its device.
func pciAddress(info gonvml.PciInfo) string {
	return fmt.Sprintf("%04x:%02x:%02x.0", info.Domain, info.Bus, info.Device)
}

// wiring is what has been read of the connections between GPUs. It outlives
// sessions, so that the topology holds while it is read again.
type wiring struct {
	mu sync.Mutex
	// The lists in links are replaced, and never changed.
	links Links
	pcie  map[pair]gpu.PCIeLevel
}

func (w *wiring) set(links Links, pcie map[pair]gpu.PCIeLevel) {
	w.mu.Lock()
	defer w.mu.Unlock()
	maps.Copy(w.links, links)
	maps.Copy(w.pcie, pcie)
}

func (w *wiring) linksOf(uuid string) []LinkEnd {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.links[uuid]
}

// covers reports whether every link and PCIe level that can be read of these GPUs is known.
func (w *wiring) covers(readings []reading) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	answering := slices.DeleteFunc(slices.Clone(readings), func(r reading) bool { return !r.responsive() })
	for i, a := range answering {
		if _, known := w.links[a.gpu.UUID]; !known && a.reportsLinks() {
			return false
		}
		for _, b := range answering[:i] {
			if _, known := w.pcie[pairOf(a, b)]; !known {
				return false
			}
		}
	}
	return true
}

func (w *wiring) topology(readings []reading) gpu.Topology {
	w.mu.Lock()
	defer w.mu.Unlock()
	count := func(from reading, to LinkEnd) (n int) {
		for _, end := range w.links[from.gpu.UUID] {
			if end == to && end != linkDown {
				n++
			}
		}
		return n
	}
	topology := gpu.NewTopology(len(readings))
	for i, a := range readings {
		for j, b := range readings[:i] {
			// A link works only if both of its ends say so.
			direct := min(count(a, LinkEnd(b.gpu.PCI.Address)), count(b, LinkEnd(a.gpu.PCI.Address)))
			switched := min(count(a, linkToSwitch), count(b, linkToSwitch))
			topology.Connect(i, j, gpu.Link{
				PCIe: w.pcie[pairOf(a, b)], NVLinks: direct + switched, NVSwitch: switched > 0,
			})
		}
	}
	return topology
}
