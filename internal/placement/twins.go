package placement

import (
	"encoding/binary"
	"iter"
	"slices"
	"strconv"
)

// twins tells which parts of a node, such as its GPUs, a problem cannot tell apart. A search
// need try only one of them. It is indexed by part.
type twins []part

type part struct {
	// cells has those that only its candidates use.
	cells []int
	// outline lists its candidates, and names those cells by their positions.
	outline []byte
}

func findTwins(p *problem, partOf func(*candidate) int) twins {
	const unused, several = -1, -2
	usedBy, parts := slices.Repeat([]int{unused}, len(p.cells)), 0
	for _, c := range p.candidates() {
		index := partOf(c)
		parts = max(parts, index+1)
		for cell := range c.cellsAndAmounts() {
			if usedBy[cell] == unused || usedBy[cell] == index {
				usedBy[cell] = index
			} else {
				usedBy[cell] = several
			}
		}
	}

	t := make(twins, parts)
	for d, c := range p.candidates() {
		part := &t[partOf(c)]
		part.outline = strconv.AppendBool(part.outline, c.device.Shareable)
		part.write(int64(d.id), int64(len(c.own)), int64(len(c.shared)))
		for cell, amount := range c.cellsAndAmounts() {
			name := ^cell
			if usedBy[cell] != several {
				name = part.addCell(cell)
			}
			part.write(int64(name), amount)
		}
	}
	return t
}

// same reports whether two parts have the same outline, and are in the same state.
func (t twins) same(a, b int, cells []int64) bool {
	sameValue := func(x, y int) bool { return cells[x] == cells[y] }
	return slices.EqualFunc(t[a].cells, t[b].cells, sameValue) && string(t[a].outline) == string(t[b].outline)
}

func (p *part) write(numbers ...int64) {
	for _, number := range numbers {
		p.outline = binary.AppendVarint(p.outline, number)
	}
}

// addCell returns the position of a cell, which it adds only once.
func (p *part) addCell(cell int) int {
	if i := slices.Index(p.cells, cell); i >= 0 {
		return i
	}
	p.cells = append(p.cells, cell)
	return len(p.cells) - 1
}

func (p *problem) candidates() iter.Seq2[*demand, *candidate] {
	return func(yield func(*demand, *candidate) bool) {
		for _, d := range p.demands {
			for i := range d.candidates {
				if !yield(d, &d.candidates[i]) {
					return
				}
			}
		}
	}
}

// cellsAndAmounts yields each cell that taking the candidate may change, and by how much.
func (c *candidate) cellsAndAmounts() iter.Seq2[int, int64] {
	return func(yield func(int, int64) bool) {
		if !yield(c.holders, 1) {
			return
		}
		for _, charges := range [...][]charge{c.own, c.shared} {
			for _, charge := range charges {
				if !yield(charge.cell, charge.value) {
					return
				}
			}
		}
		for _, cell := range c.values {
			if !yield(cell, 1) {
				return
			}
		}
	}
}
