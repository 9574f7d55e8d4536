package sim

import (
	"encoding/csv"
	"html"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/gpupack/gpupack/pkg/yamlfile"
)

var (
	// terminalCode also matches what is left when a paste loses the escape.
	terminalCode = regexp.MustCompile(`(\x1b|\^\[|\\e|\\033|\\x1[bB]|\x{FFFD}|␛)?\[[0-9;]*m`)
	// linePrefix marks the lines of a quotation or a comment.
	linePrefix = regexp.MustCompile(`^[\s>#]+`)
	// tableRule is a line between a table's rows, once the borders are gone.
	tableRule = regexp.MustCompile(`^[-=+:\s]*$`)
	csvHeader = regexp.MustCompile(`(?im)^[\w\s"]*,\s*"?GPU0"?\s*,`)
)

// splitCells returns the cells of a pasted matrix in capitals, without the
// markup around them. It splits at any white space, since pastes keep neither
// tabs nor columns.
func splitCells(text string) [][]string {
	text = html.UnescapeString(strings.ReplaceAll(terminalCode.ReplaceAllString(text, ""), `\t`, "\t"))
	isCSV := csvHeader.MatchString(text)
	var lines [][]string
	for line := range strings.Lines(text) {
		if isCSV {
			line = fromCSV(line)
		}
		line = linePrefix.ReplaceAllString(strings.Map(withoutMarkup, line), "")
		if tableRule.MatchString(line) {
			continue
		}
		cells := strings.Fields(strings.ToUpper(line))
		// A table may have a title in its corner, where nvidia-smi prints nothing.
		if len(cells) > 1 && cells[1] == "GPU0" && slices.Contains([]string{"GPU", "GPUS", "DEVICE", "-"}, cells[0]) {
			cells = cells[1:]
		}
		if len(cells) > 0 {
			lines = append(lines, cells)
		}
	}
	return lines
}

// fromCSV leaves alone a line that is not CSV, such as one of the legend.
func fromCSV(line string) string {
	reader := csv.NewReader(strings.NewReader(line))
	reader.TrimLeadingSpace = true
	cells, err := reader.Read()
	if err != nil {
		return line
	}
	return strings.Join(cells, " ")
}

func withoutMarkup(r rune) rune {
	const firstBoxDrawing, lastBoxDrawing = '\u2500', '\u257f'
	switch {
	case strings.ContainsRune("|;*`\"", r) || r >= firstBoxDrawing && r <= lastBoxDrawing:
		return ' '
	case unicode.Is(unicode.Dash, r):
		return '-'
	case yamlfile.IsInvisible(r):
		return -1
	}
	return r
}
