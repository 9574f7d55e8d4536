package sim

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/gpupack/gpupack/pkg/gpu"
)

// matrix is what `nvidia-smi topo -m` says of the GPUs.
type matrix struct {
	links     gpu.Topology
	numaNodes []int
	// cells has each GPU's link to every device, network cards too.
	cells [][]gpu.Link
	// byNUMAOnly is set when nothing is known of PCIe but the NUMA nodes.
	byNUMAOnly bool
}

// maxDevices is the most columns that a matrix may have.
const maxDevices = 256

var (
	// firstColumn also matches names that have run together, but not a prompt.
	firstColumn  = regexp.MustCompile(`^GPU0\w*$`)
	gpuName      = regexp.MustCompile(`^GPU\d+$`)
	affinityCell = regexp.MustCompile(`^(N/A|\d+(-\d+)?(,\d+(-\d+)?)*)$`)
	// affinityRest matches the end of a row that was wrapped in its affinities.
	affinityRest = regexp.MustCompile(`^[-,/N\d ]*[\dA][-,/NA\d ]*$`)
	numaCell     = regexp.MustCompile(`^\d{1,3}$`)
)

type header struct {
	devices []string
	gpus    int
	// affinities is how many columns follow the devices.
	affinities int
	hasNUMA    bool
}

// parseMatrix reads the output of `nvidia-smi topo -m` as people paste it.
func parseMatrix(text string) (*matrix, error) {
	lines := splitCells(text)
	start := slices.IndexFunc(lines, func(cells []string) bool { return firstColumn.MatchString(cells[0]) })
	if start < 0 || slices.Contains(lines[start], "X") {
		return nil, errors.New("no header: want the output of `nvidia-smi topo -m`, " +
			"from the line that names GPU0, GPU1 and so on")
	}
	h, err := parseHeader(lines[start])
	if err != nil {
		return nil, fmt.Errorf("header: %w", err)
	}
	rows := lines[start+1:]
	m := &matrix{links: gpu.NewTopology(h.gpus)}
	affinities := make([][]string, h.gpus)
	for i := range h.gpus {
		cells, err := h.parseRow(i, rows)
		if err != nil {
			return nil, fmt.Errorf("row GPU%d: %w", i, err)
		}
		m.cells, m.links[i], affinities[i] = append(m.cells, cells), cells[:h.gpus], rows[i][1+len(cells):]
	}
	if err := errors.Join(checkRest(rows[h.gpus:], h.gpus), m.checkSymmetry()); err != nil {
		return nil, err
	}
	m.numaNodes, err = h.numaNodes(affinities)
	return m, err
}

func parseHeader(cells []string) (header, error) {
	end := slices.IndexFunc(cells, func(cell string) bool { return cell == "CPU" || cell == "NUMA" || cell == "GPU" })
	if end < 0 {
		end = len(cells)
	}
	h := header{devices: cells[:end]}
	rest := strings.Join(cells[end:], " ")
	h.hasNUMA = strings.Contains(rest, "NUMA AFFINITY")
	for _, title := range []string{"CPU AFFINITY", "NUMA AFFINITY", "GPU NUMA ID"} {
		if after, ok := strings.CutPrefix(rest, title); ok {
			rest = strings.TrimSpace(after)
			h.affinities++
		}
	}
	if rest != "" {
		return h, fmt.Errorf("unknown column %.40q, perhaps from a wrapped line", rest)
	}
	for i, name := range h.devices {
		if !strings.HasPrefix(name, "GPU") {
			continue
		}
		if i != h.gpus || name != "GPU"+strconv.Itoa(i) {
			return h, fmt.Errorf("column %.40q is out of order, or two names have run together", name)
		}
		h.gpus++
	}
	if h.gpus > gpu.MaxGPUs || len(h.devices) > maxDevices {
		return h, fmt.Errorf("more than %d GPUs or %d devices", gpu.MaxGPUs, maxDevices)
	}
	return h, nil
}

// parseRow returns the links in the row of a GPU, and checks its other cells.
func (h header) parseRow(index int, rows [][]string) ([]gpu.Link, error) {
	if index >= len(rows) {
		return nil, errors.New("is missing")
	}
	if name := rows[index][0]; name != h.devices[index] {
		return nil, fmt.Errorf("found %.40q in its place: the row is missing, or the line above was wrapped", name)
	}
	cells := rows[index][1:]
	links := make([]gpu.Link, len(h.devices))
	for column, device := range h.devices {
		if column >= len(cells) {
			return nil, fmt.Errorf("ends before column %.40q, perhaps because the line was wrapped", device)
		}
		if column == index {
			if cells[column] != "X" {
				return nil, fmt.Errorf("has %.40q in its own column, not X", cells[column])
			}
			continue
		}
		var err error
		if links[column], err = gpu.ParseLink(cells[column]); err != nil {
			return nil, fmt.Errorf("column %.40q has %.40q, which is no link or is two cells run together",
				device, cells[column])
		}
	}
	for i, cell := range cells[len(links):] {
		if i >= h.affinities || !affinityCell.MatchString(cell) {
			return nil, fmt.Errorf("has %.40q after its links, which fits no column of the header", cell)
		}
	}
	if next := index + 1; next < len(rows) && affinityRest.MatchString(strings.Join(rows[next], " ")) {
		return nil, errors.New("goes on in the next line: join the wrapped line")
	}
	return links, nil
}

// checkRest looks at what follows the GPUs' rows: other devices and the legend.
func checkRest(rows [][]string, gpus int) error {
	for _, cells := range rows {
		if gpuName.MatchString(cells[0]) {
			return fmt.Errorf("row %.40s: comes after the %d GPUs that the header names", cells[0], gpus)
		}
	}
	return nil
}

func (m *matrix) checkSymmetry() error {
	for a := range m.links {
		for b := range a {
			if m.links[a][b] != m.links[b][a] {
				return fmt.Errorf("row GPU%d: has %s to GPU%d, whose row has %s", a, m.links[a][b], b, m.links[b][a])
			}
		}
	}
	return nil
}

// numaNodes reads the affinity cells of each row. Empty cells leave no trace, so
// a short row is read by the form of what is there.
func (h header) numaNodes(rows [][]string) ([]int, error) {
	if !h.hasNUMA {
		return numberCPUSets(rows), nil
	}
	longest := slices.MaxFunc(rows, func(a, b []string) int { return len(a) - len(b) })
	nodes := make([]int, len(rows))
	for i, cells := range rows {
		nodes[i] = gpu.NoNUMANode
		if len(cells) == 0 {
			continue
		}
		if len(cells) < len(longest) && cells[0] != "N/A" && !numaCell.MatchString(cells[0]) &&
			!slices.ContainsFunc(rows, func(other []string) bool {
				return len(other) == len(longest) && other[0] == cells[0]
			}) {
			return nil,
				fmt.Errorf("row GPU%d: has fewer affinity cells than the others, and %.40q may be two run together",
					i, cells[0])
		}
		cell := cells[0]
		if len(cells) > 1 && (len(cells) == h.affinities || !numaCell.MatchString(cell)) {
			cell = cells[1]
		}
		// A range means that the GPU has no affinity to one node.
		if node, err := strconv.Atoi(cell); err == nil && numaCell.MatchString(cell) {
			nodes[i] = node
		}
	}
	return nodes, nil
}

// numberCPUSets infers NUMA nodes for older drivers, which print only the CPUs.
// Where GPUs differ in those, each set is a node, in the order of their first CPUs.
func numberCPUSets(rows [][]string) []int {
	firstCPUs := make([]int, len(rows))
	for i, cells := range rows {
		firstCPUs[i] = -1
		if len(cells) > 0 {
			first := strings.FieldsFunc(cells[0], func(r rune) bool { return r == '-' || r == ',' })[0]
			if cpu, err := strconv.Atoi(first); err == nil {
				firstCPUs[i] = cpu
			}
		}
	}
	sets := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(firstCPUs))),
		func(cpu int) bool { return cpu < 0 })
	nodes := make([]int, len(rows))
	for i, cpu := range firstCPUs {
		nodes[i] = gpu.NoNUMANode
		if len(sets) > 1 && cpu >= 0 {
			nodes[i] = slices.Index(sets, cpu)
		}
	}
	return nodes
}
