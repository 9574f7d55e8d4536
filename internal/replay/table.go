package replay

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxFileBytes = 64 << 20
	maxLineBytes = 64 << 10
	// maxTitleRows is how far down the header may be.
	maxTitleRows = 20
)

// layout describes one kind of CSV file.
type layout struct {
	// what names the rows, in the plural.
	what               string
	required, optional []string
	maxRows            int
}

// readTable reads a CSV file as spreadsheets save it, and turns each row that
// is not blank into a value.
func readTable[T any](path string, l layout, parse func(*row) T) ([]T, error) {
	text, err := readText(path)
	if err != nil {
		return nil, err
	}
	values, err := parseTable(text, l, parse)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return values, nil
}

func readText(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer func() { _ = file.Close() }()
	decoded := transform.NewReader(file, unicode.BOMOverride(transform.Nop))
	text, err := io.ReadAll(io.LimitReader(decoded, maxFileBytes+1))
	if err != nil {
		return nil, err
	}
	if len(text) > maxFileBytes {
		return nil, fmt.Errorf("%s: larger than the limit of %d MiB", path, maxFileBytes>>20)
	}
	return text, nil
}

func parseTable[T any](text []byte, l layout, parse func(*row) T) ([]T, error) {
	text = bytes.ReplaceAll(bytes.ReplaceAll(text, []byte("\r\n"), []byte("\n")), []byte("\r"), []byte("\n"))
	if err := checkLines(text); err != nil {
		return nil, err
	}
	reader, header, err := findHeader(text, l)
	if err != nil {
		return nil, err
	}
	columns := map[string]int{}
	for i, name := range header {
		columns[name] = i
	}
	var values []T
	for {
		cells, err := reader.Read()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return nil, err
		}
		r := row{header: header, columns: columns, cells: cells}
		if r.blank() || r.repeatsHeader() {
			continue
		}
		if len(values) == l.maxRows {
			return nil, fmt.Errorf("more than the limit of %d %s", l.maxRows, l.what)
		}
		r.checkForm()
		values = append(values, parse(&r))
		if r.err != nil {
			line, _ := reader.FieldPos(0)
			return nil, fmt.Errorf("line %d: %w", line, r.err)
		}
	}
	if len(values) == 0 {
		return nil, fmt.Errorf("no %s below the header", l.what)
	}
	return values, nil
}

func checkLines(text []byte) error {
	number := 0
	for line := range bytes.Lines(text) {
		number++
		if len(line) > maxLineBytes {
			return fmt.Errorf("line %d: longer than the limit of %d KiB", number, maxLineBytes>>10)
		}
	}
	return nil
}

// findHeader returns a reader just past the first row that has the required
// columns, whichever separator that takes.
func findHeader(text []byte, l layout) (*csv.Reader, []string, error) {
	fewestMissing := l.required
	for _, separator := range ",;\t" {
		reader := csv.NewReader(bytes.NewReader(text))
		reader.Comma, reader.FieldsPerRecord = separator, -1
		reader.TrimLeadingSpace = separator != '\t'
		for range maxTitleRows {
			header, err := reader.Read()
			if errors.Is(err, io.EOF) {
				break
			}
			// A row that does not parse is a title, or has another separator.
			for i := range header {
				header[i] = columnName(header[i])
			}
			missing := slices.DeleteFunc(slices.Clone(l.required), func(c string) bool {
				return slices.Contains(header, c)
			})
			if err == nil && len(missing) == 0 {
				return reader, header, l.checkRepeats(header)
			}
			if err == nil && len(missing) < len(fewestMissing) {
				fewestMissing = missing
			}
		}
	}
	return nil, nil, fmt.Errorf("no header with the column %s: a list of %s needs %s",
		strings.Join(fewestMissing, ", "), l.what, strings.Join(l.required, ","))
}

func (l layout) checkRepeats(header []string) error {
	for _, column := range slices.Concat(l.required, l.optional) {
		if i := slices.Index(header, column); i >= 0 && slices.Contains(header[i+1:], column) {
			return fmt.Errorf("the header has the column %s twice", column)
		}
	}
	return nil
}

// columnName makes "CPU Milli" and "cpu-milli" into "cpu_milli".
func columnName(cell string) string {
	return strings.Join(strings.Fields(strings.ToLower(strings.ReplaceAll(cell, "-", " "))), "_")
}

// row is one line of a table. It keeps the first error, so that a parser can
// read all its cells without checking each.
type row struct {
	header, cells []string
	columns       map[string]int
	err           error
}

func (r *row) failf(format string, args ...any) {
	if r.err == nil {
		r.err = fmt.Errorf(format, args...)
	}
}

func hasText(cell string) bool { return strings.TrimSpace(cell) != "" }

func (r *row) blank() bool { return !slices.ContainsFunc(r.cells, hasText) }

// repeatsHeader reports whether the row is a copy of the header, as where two files were joined.
func (r *row) repeatsHeader() bool {
	return slices.EqualFunc(r.cells, r.header, func(cell, name string) bool { return columnName(cell) == name })
}

func (r *row) checkForm() {
	if len(r.cells) == 1 {
		r.failf("%.40q is no row of the table: remove it, or give it the header's separator", r.cells[0])
	}
	first := columnName(strings.TrimRight(r.cells[0], ": "))
	if slices.Contains([]string{"total", "totals", "grand_total"}, first) {
		r.failf("%q looks like a row of totals: remove it", r.cells[0])
	}
	if len(r.cells) > len(r.header) && slices.ContainsFunc(r.cells[len(r.header):], hasText) {
		r.failf("%d cells under a header of %d: quote a cell that contains the separator", len(r.cells), len(r.header))
	}
}

// text returns a cell, or "" for a column that the file or the row lacks.
func (r *row) text(column string) string {
	if i, ok := r.columns[column]; ok && i < len(r.cells) {
		return strings.TrimSpace(r.cells[i])
	}
	return ""
}

func (r *row) name(column string) string {
	name := r.text(column)
	if name == "" {
		r.failf("%s is empty", column)
	}
	return name
}

// spreadsheetNumber matches "64.0", "64,00" and "6.4E+01". It leaves out three
// decimals, since "1.000" may be a thousand.
var spreadsheetNumber = regexp.MustCompile(`^\d+([.,]00?|([.,]\d+)?[eE]\+?\d+)$`)

func (r *row) number(column string, limit int64) int64 {
	cell := r.text(column)
	n, err := strconv.ParseInt(cell, 10, 64)
	if err != nil && spreadsheetNumber.MatchString(cell) {
		f, _ := strconv.ParseFloat(strings.Replace(cell, ",", ".", 1), 64)
		if f == math.Trunc(f) && f <= float64(limit) {
			return int64(f)
		}
	}
	if err != nil || n < 0 || n > limit {
		r.failf("%s is %.40q: want a whole number from 0 to %d, in digits only", column, cell, limit)
		return 0
	}
	return n
}
