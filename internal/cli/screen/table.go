package screen

import "strings"

const columnGap = 2

// Cell is one field of a table.
type Cell []Span

// Cells returns a plain cell for each text.
func Cells(texts ...string) []Cell {
	cells := make([]Cell, len(texts))
	for i, text := range texts {
		cells[i] = Cell{{Text: text}}
	}
	return cells
}

func (c Cell) width() int {
	sum := 0
	for _, span := range c {
		sum += width(span.Text)
	}
	return sum
}

// Table is rows of equally many cells.
type Table struct {
	// Header may be nil.
	Header []string
	Rows   [][]Cell
	// Optional is how many of the last columns may be left out for lack of room.
	// A cell is never cut short.
	Optional int
}

// Add appends a row of plain cells.
func (t *Table) Add(texts ...string) { t.Rows = append(t.Rows, Cells(texts...)) }

// Width is that of the table with all its columns.
func (t *Table) Width() int { return sumWidths(t.columnWidths()) }

func sumWidths(widths []int) int {
	sum := -columnGap
	for _, w := range widths {
		sum += w + columnGap
	}
	return sum
}

func (t *Table) withHeader() [][]Cell {
	if t.Header == nil {
		return t.Rows
	}
	header := Cells(t.Header...)
	for _, cell := range header {
		cell[0].Style = Bold
	}
	return append([][]Cell{header}, t.Rows...)
}

func (t *Table) columnWidths() []int {
	var widths []int
	for _, row := range t.withHeader() {
		widths = append(widths, make([]int, len(row)-len(widths))...)
		for i, cell := range row {
			widths[i] = max(widths[i], cell.width())
		}
	}
	return widths
}

// Table adds a table, unless it has no rows.
func (p *Page) Table(indent int, t Table) {
	if len(t.Rows) == 0 {
		return
	}
	widths := t.columnWidths()
	for spare := t.Optional; spare > 0 && indent+sumWidths(widths) > p.Width && !p.Wide; spare-- {
		widths = widths[:len(widths)-1]
	}
	for _, row := range t.withHeader() {
		var line []Span
		for i, columnWidth := range widths {
			line = append(append(line, row[i]...),
				Span{Text: strings.Repeat(" ", columnWidth-row[i].width()+columnGap)})
		}
		p.Line(indent, line...)
	}
}

// Flow adds cells side by side, on as many lines as they need.
func (p *Page) Flow(cells ...Cell) {
	var line Cell
	for _, cell := range cells {
		if line != nil && line.width()+cell.width() > p.Width {
			p.Line(0, line...)
			line = nil
		}
		line = append(append(line, cell...), Span{Text: "   "})
	}
	if line != nil {
		p.Line(0, line...)
	}
}
