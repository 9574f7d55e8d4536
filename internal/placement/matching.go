package placement

import "slices"

// matching assigns units of several needs to cells that have room for a few each. It moves earlier
// units to make room, so it fails only if no assignment exists.
type matching struct {
	needs []matchedNeed
	// These are indexed by cell. assigned has the need of each unit in it.
	room     []int
	assigned [][]int
	visited  []bool
}

type matchedNeed struct {
	cells []int
	// perCell bounds its units in one cell.
	perCell int
}

func newMatching(cells int) matching {
	return matching{room: make([]int, cells), assigned: make([][]int, cells), visited: make([]bool, cells)}
}

func (m *matching) reset() {
	m.needs = m.needs[:0]
	for cell := range m.assigned {
		m.assigned[cell] = m.assigned[cell][:0]
	}
}

// addNeed begins a need, to which allow and assign then refer.
func (m *matching) addNeed(perCell int) {
	m.needs = slices.Grow(m.needs, 1)[:len(m.needs)+1]
	last := &m.needs[len(m.needs)-1]
	last.cells, last.perCell = last.cells[:0], perCell
}

// allow lets the last need use a cell. A cell's room must not shrink until the next reset.
func (m *matching) allow(cell, room int) {
	last := &m.needs[len(m.needs)-1]
	last.cells, m.room[cell] = append(last.cells, cell), room
}

// assign reports whether that many units of the last need fit beside all earlier ones.
func (m *matching) assign(units int) bool {
	for range units {
		clear(m.visited)
		if !m.augment(len(m.needs) - 1) {
			return false
		}
	}
	return true
}

// augment finds a cell for one more unit of a need.
func (m *matching) augment(need int) bool {
	cells := m.needs[need].cells
	for _, cell := range cells {
		if len(m.assigned[cell]) < m.room[cell] && m.mayEnter(need, cell) {
			m.assigned[cell] = append(m.assigned[cell], need)
			return true
		}
	}
	for _, cell := range cells {
		if !m.mayEnter(need, cell) {
			continue
		}
		m.visited[cell] = true
		for i, other := range m.assigned[cell] {
			if other != need && m.augment(other) {
				m.assigned[cell][i] = need
				return true
			}
		}
	}
	return false
}

func (m *matching) mayEnter(need, cell int) bool {
	if m.visited[cell] {
		return false
	}
	units := 0
	for _, assigned := range m.assigned[cell] {
		if assigned == need {
			units++
		}
	}
	return units < m.needs[need].perCell
}
