package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
)

const valuesFile = "deployments/helm/gpupack/values.yaml"

func writeValues(p *page) error {
	text, err := os.ReadFile(valuesFile)
	if err != nil {
		return err
	}
	p.paragraph("# Chart values")
	p.paragraph("These are the values of the chart in `deployments/helm/gpupack`. " +
		"See [install](../install.md) for how to use them.")
	if err := p.values(text); err != nil {
		return fmt.Errorf("%s: %w", valuesFile, err)
	}
	return nil
}

// values lists the plain top-level keys, and then gives each group a section.
func (p *page) values(text []byte) error {
	var document yaml.Node
	if err := yaml.Unmarshal(text, &document); err != nil {
		return err
	}
	if len(document.Content) == 0 {
		return errors.New("it is empty")
	}
	var plain, groups []value
	for _, v := range valuesIn("", document.Content[0]) {
		if v.isGroup() {
			groups = append(groups, v)
		} else {
			plain = append(plain, v)
		}
	}
	err := p.valueTable(plain)
	for _, group := range groups {
		p.paragraph("## " + group.path)
		p.paragraph(prose(group.description))
		err = errors.Join(err, p.valueTable(group.children()))
	}
	return err
}

func (p *page) valueTable(values []value) error {
	rows, err := valueRows(values)
	p.table([]string{"Value", "Default", "Meaning"}, rows)
	return err
}

func valueRows(values []value) ([][]string, error) {
	var rows [][]string
	var errs []error
	for _, v := range values {
		if v.isGroup() {
			if v.description != "" {
				rows = append(rows, []string{code(v.path), "", prose(v.description)})
			}
			inner, err := valueRows(v.children())
			rows, errs = append(rows, inner...), append(errs, err)
			continue
		}
		if v.description == "" {
			errs = append(errs, fmt.Errorf("line %d: %s needs a comment directly above it", v.line, v.path))
		}
		rows = append(rows, []string{code(v.path), code(oneLine(v.node)), prose(v.description)})
	}
	return rows, errors.Join(errs...)
}

type value struct {
	path, description string
	line              int
	node              *yaml.Node
}

func valuesIn(prefix string, mapping *yaml.Node) []value {
	if mapping.Kind != yaml.MappingNode {
		return nil
	}
	var values []value
	for pair := range slices.Chunk(mapping.Content, 2) {
		key := pair[0]
		// A comment that a blank line sets apart is a heading.
		blocks := strings.Split(key.HeadComment, "\n\n")
		var words []string
		for line := range strings.Lines(blocks[len(blocks)-1]) {
			words = append(words, strings.Fields(strings.TrimLeft(line, "#"))...)
		}
		values = append(values, value{prefix + key.Value, strings.Join(words, " "), key.Line, pair[1]})
	}
	return values
}

func (v value) children() []value { return valuesIn(v.path+".", v.node) }

// isGroup reports whether the value is a mapping whose keys are documented one by one. Other mappings,
// such as a pod's resources, are documented as one value.
func (v value) isGroup() bool {
	return slices.ContainsFunc(v.children(), func(child value) bool {
		return child.description != "" || child.isGroup()
	})
}

// oneLine formats a node in YAML's flow style, without comments.
func oneLine(node *yaml.Node) string {
	var items []string
	switch {
	case node.Kind == yaml.SequenceNode:
		for _, item := range node.Content {
			items = append(items, oneLine(item))
		}
		return "[" + strings.Join(items, ", ") + "]"
	case node.Kind == yaml.MappingNode:
		for _, v := range valuesIn("", node) {
			items = append(items, v.path+": "+oneLine(v.node))
		}
		return "{" + strings.Join(items, ", ") + "}"
	case node.Style != 0:
		return strconv.Quote(node.Value)
	}
	return node.Value
}
