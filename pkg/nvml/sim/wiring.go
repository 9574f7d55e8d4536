package sim

import (
	"slices"
	"strings"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
)

const (
	// toSwitch is the far end of a link that leads to an NVSwitch.
	toSwitch = -1
	// mostDirectLinks is how many NVLinks the best connected GPUs have.
	mostDirectLinks = 18
	// gpusPerSocket is how many GPUs fit one NUMA node of a default machine.
	gpusPerSocket = 4
	maxNUMANode   = 1023
)

// wire gives each card its NUMA node, PCIe levels and NVLinks.
func (b *builder) wire() {
	cards := b.machine.cards
	m, switched := b.matrix, b.file.NVSwitch
	if m == nil {
		m = defaultMatrix(cards, switched == nil || *switched)
	}
	for slot, spec := range b.specs {
		if spec.NUMANode != nil {
			m.numaNodes[slot] = int(*spec.NUMANode)
			b.require(*spec.NUMANode >= gpu.NoNUMANode && *spec.NUMANode <= maxNUMANode,
				b.paths[slot]+".numaNode", "must be from -1 to %d", maxNUMANode)
		}
		cards[slot].numaNode = m.numaNodes[slot]
	}
	b.wirePCIe(m)
	if switched == nil {
		switched = new(b.matrix == nil || looksSwitched(m.links))
	}
	if *switched &&
		!b.require(fitsSwitch(m.links), "nvswitch", "a switch links every pair alike, and the topology does not") {
		return
	}
	for slot := range cards {
		cards[slot].links = linksOf(m.links[slot], *switched)
		b.require(len(cards[slot].links) <= gonvml.NVLINK_MAX_LINKS, "topology",
			"row GPU%d has %d NVLinks, and NVML's limit is %d", slot, len(cards[slot].links), gonvml.NVLINK_MAX_LINKS)
	}
}

func (b *builder) wirePCIe(m *matrix) {
	cards := b.machine.cards
	if strings.TrimSpace(b.file.PCIe) != "" {
		levels, err := parseMatrix(b.file.PCIe)
		if !b.require(err == nil, "pcie", "%v", err) ||
			!b.require(len(levels.links) == len(cards), "pcie", "has %d GPUs, but the machine has %d",
				len(levels.links), len(cards)) {
			return
		}
		levels.numaNodes, m = m.numaNodes, levels
	}
	for a := range cards {
		for other := range cards {
			cards[a].pcie = append(cards[a].pcie, m.pcieLevel(a, other))
		}
	}
}

// defaultMatrix is that of a server with two sockets, in which the GPUs that
// have NVLink are joined by a switch.
func defaultMatrix(cards []card, switched bool) *matrix {
	n := len(cards)
	m := &matrix{links: gpu.NewTopology(n), numaNodes: make([]int, n), byNUMAOnly: true}
	for a := range cards {
		if n > gpusPerSocket {
			m.numaNodes[a] = 2 * a / n
		}
		for b := range a {
			if switched {
				m.links.Connect(a, b, gpu.Link{NVLinks: int(min(cards[a].model.NVLinks, cards[b].model.NVLinks))})
			}
		}
	}
	return m
}

// pcieLevel returns the level between two GPUs. The matrix hides it behind an
// NVLink, but two GPUs that are both near a third device are near each other.
func (m *matrix) pcieLevel(a, b int) gpu.PCIeLevel {
	if a == b {
		return gpu.PCIeSameBoard
	}
	if link := m.links[a][b]; link.NVLinks == 0 && !m.byNUMAOnly {
		return link.PCIe
	}
	level := gpu.PCIeSystem
	if m.numaNodes[a] == m.numaNodes[b] {
		level = gpu.PCIeNUMANode
	}
	if !m.byNUMAOnly {
		for device := range m.cells[a] {
			level = max(level, min(m.cells[a][device].PCIe, m.cells[b][device].PCIe))
		}
	}
	return level
}

func mostLinks(row []gpu.Link) int {
	return slices.MaxFunc(row, func(a, b gpu.Link) int { return a.NVLinks - b.NVLinks }).NVLinks
}

// fitsSwitch reports whether each pair has as many links as its weaker GPU.
func fitsSwitch(links gpu.Topology) bool {
	for a := range links {
		for b := range a {
			if links[a][b].NVLinks != min(mostLinks(links[a]), mostLinks(links[b])) {
				return false
			}
		}
	}
	return true
}

// looksSwitched reports whether the matrix shows more links than cables could
// make. It does not say so itself.
func looksSwitched(links gpu.Topology) bool {
	return fitsSwitch(links) && slices.ContainsFunc(links, func(row []gpu.Link) bool {
		return len(linksOf(row, false)) > mostDirectLinks
	})
}

func linksOf(row []gpu.Link, switched bool) []int {
	if switched {
		return slices.Repeat([]int{toSwitch}, mostLinks(row))
	}
	var links []int
	for peer, link := range row {
		links = append(links, slices.Repeat([]int{peer}, link.NVLinks)...)
	}
	return links
}
