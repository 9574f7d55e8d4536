package main

import (
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

const metricPrefix = "gpupack_"

// writeMetrics parses the source for metrics, because a registry shows only the series that have a value.
func writeMetrics(p *page) error {
	p.paragraph("# Metrics")
	p.paragraph("[Monitoring](../monitoring.md) says how to scrape these, and has the alerts and the dashboard. " +
		"Every program also exports the usual `go_*` and `process_*` metrics.")
	for _, section := range []struct {
		title, introduction string
		folders             []string
	}{
		{
			"Node agents", "Both agents export these. Those about GPUs come only from the agent that owns the node.",
			[]string{"internal/node", "internal/deviceplugin", "internal/dra"},
		},
		{
			"Scheduler",
			"topo-scorer exports these beside " +
				"[kube-scheduler's own](https://kubernetes.io/docs/reference/instrumentation/metrics/).",
			[]string{"internal/scorer", "internal/evict", "internal/recovery", "internal/defragmenter"},
		},
	} {
		rows, err := metricRows(os.DirFS("."), section.folders)
		if err != nil {
			return err
		}
		p.paragraph("## " + section.title)
		p.paragraph(section.introduction)
		p.table([]string{"Metric", "Type", "Labels", "Meaning"}, rows)
	}
	return nil
}

func metricRows(source fs.FS, folders []string) ([][]string, error) {
	var rows [][]string
	visit := func(name string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(name) != ".go" || strings.HasSuffix(name, "_test.go") {
			return err
		}
		text, err := fs.ReadFile(source, name)
		if err != nil {
			return err
		}
		metrics, err := metricsIn(name, text)
		for _, m := range metrics {
			rows = append(rows, []string{code(m.name), m.kind, code(m.labels...), prose(m.help)})
		}
		return err
	}
	for _, folder := range folders {
		if err := fs.WalkDir(source, folder, visit); err != nil {
			return nil, err
		}
	}
	slices.SortFunc(rows, slices.Compare)
	return rows, nil
}

type metric struct {
	name, kind, help string
	labels           []string
}

// metricsIn returns the metrics that a Go file declares. It fails if a metric's name appears in a form
// that it cannot parse, so that no metric is left out silently.
func metricsIn(name string, text []byte) ([]metric, error) {
	positions := token.NewFileSet()
	file, err := parser.ParseFile(positions, name, text, parser.SkipObjectResolution)
	if err != nil {
		return nil, err
	}
	var metrics []metric
	ast.Inspect(file, func(node ast.Node) bool {
		switch node := node.(type) {
		case *ast.CallExpr:
			if m := declaredBy(node); strings.HasPrefix(m.name, metricPrefix) && m.help != "" {
				metrics = append(metrics, m)
				return false
			}
		case *ast.BasicLit:
			if strings.HasPrefix(literal(node), metricPrefix) {
				err = errors.Join(err,
					fmt.Errorf("%s: give %s and its help as literals to NewDesc, or in a metric's options",
						positions.Position(node.Pos()), node.Value))
			}
		}
		return true
	})
	return metrics, err
}

// declaredBy reads NewDesc(name, help, labels, constLabels) and
// NewKind(KindOpts{...}, labels).
func declaredBy(call *ast.CallExpr) metric {
	if lastName(call.Fun) == "NewDesc" && len(call.Args) >= 4 {
		m := metric{name: literal(call.Args[0]), kind: "gauge", help: literal(call.Args[1])}
		m.labels = append(literals(call.Args[2]), literals(call.Args[3])...)
		if strings.HasSuffix(m.name, "_total") {
			m.kind = "counter"
		}
		return m
	}
	if len(call.Args) == 0 {
		return metric{}
	}
	options := composite(call.Args[0])
	m := metric{
		kind:   strings.ToLower(strings.TrimSuffix(lastName(options.Type), "Opts")),
		labels: literals(call.Args[len(call.Args)-1]),
	}
	for _, element := range options.Elts {
		if field, ok := element.(*ast.KeyValueExpr); ok {
			switch lastName(field.Key) {
			case "Name":
				m.name = literal(field.Value)
			case "Help":
				m.help = literal(field.Value)
			case "ConstLabels":
				m.labels = append(m.labels, literals(field.Value)...)
			}
		}
	}
	return m
}

func lastName(expression ast.Expr) string {
	switch e := expression.(type) {
	case *ast.SelectorExpr:
		return e.Sel.Name
	case *ast.Ident:
		return e.Name
	}
	return ""
}

// composite returns the composite literal in an expression, or an empty one if there is none.
func composite(expression ast.Expr) *ast.CompositeLit {
	switch e := expression.(type) {
	case *ast.UnaryExpr:
		return composite(e.X)
	case *ast.CompositeLit:
		return e
	}
	return &ast.CompositeLit{}
}

// literals returns the strings of a list, or the keys of a map.
func literals(expression ast.Expr) []string {
	var texts []string
	for _, element := range composite(expression).Elts {
		if entry, ok := element.(*ast.KeyValueExpr); ok {
			element = entry.Key
		}
		if text := literal(element); text != "" {
			texts = append(texts, text)
		}
	}
	return texts
}

// literal returns the value of a string literal or a concatenation of them, and "" for any other expression.
func literal(expression ast.Expr) string {
	switch e := expression.(type) {
	case *ast.BasicLit:
		text, _ := strconv.Unquote(e.Value)
		return text
	case *ast.BinaryExpr:
		if left, right := literal(e.X), literal(e.Y); left != "" && right != "" {
			return left + right
		}
	}
	return ""
}
