package main

import (
	"bytes"
	"strings"
)

// page is a Markdown page being written.
type page struct{ bytes.Buffer }

func (p *page) paragraph(text string) {
	if text == "" {
		return
	}
	if p.Len() > 0 {
		p.WriteString("\n")
	}
	p.WriteString(text + "\n")
}

func (p *page) table(header []string, rows [][]string) {
	if len(rows) == 0 {
		return
	}
	lines := []string{tableRow(header), strings.Repeat("|---", len(header)) + "|"}
	for _, row := range rows {
		lines = append(lines, tableRow(row))
	}
	p.paragraph(strings.Join(lines, "\n"))
}

func tableRow(cells []string) string {
	var line strings.Builder
	for _, cell := range cells {
		line.WriteString("| " + strings.ReplaceAll(strings.ReplaceAll(cell, "\n", " "), "|", `\|`) + " ")
	}
	return line.String() + "|"
}

// code joins texts as code spans, leaving out the empty ones.
func code(texts ...string) string {
	var spans []string
	for _, text := range texts {
		if text != "" {
			spans = append(spans, "`"+text+"`")
		}
	}
	return strings.Join(spans, ", ")
}

// prose escapes plain text for Markdown, leaving its code spans as they are.
func prose(text string) string {
	escape := strings.NewReplacer("<", `\<`, "*", `\*`, "$", `\$`)
	parts := strings.Split(text, "`")
	for i := 0; i < len(parts); i += 2 {
		parts[i] = escape.Replace(parts[i])
	}
	return strings.Join(parts, "`")
}
