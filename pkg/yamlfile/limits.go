package yamlfile

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// A limit on a file's size does not bound memory: two bytes of text make a node of 150
// bytes, and an alias repeats any amount. These limits are far above what a real file needs.
const (
	maxEntries       = 50_000
	maxExpandedNodes = 2 * maxEntries
	maxExpandedBytes = 2 << 20
	maxDepth         = 32
	// maxKeys is for one mapping. The YAML library compares each key with all others.
	maxKeys = 100
)

// checkEntryCount bounds the parser's memory before it runs, by counting the
// marks that can begin a list item or a key's value.
func checkEntryCount(text string) error {
	entries := 0
	for _, mark := range []string{",", ":", "?", "[", "{", "- ", "-\t", "-\n", "-\u2028", "-\u2029"} {
		entries += strings.Count(text, mark)
	}
	if entries > maxEntries {
		return fmt.Errorf("the file has more than %d keys and list items", maxEntries)
	}
	return nil
}

// tagDirective begins a line. The parser ends lines at Unicode's separators too.
var tagDirective = regexp.MustCompile(`(?m)(?:^|[\x{2028}\x{2029}])%TAG[ \t]`)

// checkNoTagDirective refuses %TAG. No config needs it, and the parser would copy
// its prefix into each node that uses it, before any limit on nodes applies.
func checkNoTagDirective(text string) error {
	if at := tagDirective.FindStringIndex(text); at != nil {
		return fmt.Errorf("line %d: has a %%TAG directive; remove the line", strings.Count(text[:at[0]], "\n")+1)
	}
	return nil
}

// expander copies a tree, putting what each alias and merge key stands for in
// its place.
type expander struct {
	nodes, bytes int
}

func (e *expander) expand(node *yaml.Node, depth int) (*yaml.Node, error) {
	line := node.Line
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	e.nodes, e.bytes = e.nodes+1, e.bytes+len(node.Value)
	switch {
	case e.nodes > maxExpandedNodes || e.bytes > maxExpandedBytes:
		return nil, fmt.Errorf("line %d: with its aliases expanded, the file has more than %d values or %d MiB",
			line, maxExpandedNodes, maxExpandedBytes>>20)
	case depth > maxDepth:
		return nil, fmt.Errorf("line %d: nested more than %d deep", line, maxDepth)
	case len(node.Content) == 0:
		return node, nil
	}
	expanded := *node
	expanded.Content = make([]*yaml.Node, len(node.Content))
	for i, child := range node.Content {
		var err error
		if expanded.Content[i], err = e.expand(child, depth+1); err != nil {
			return nil, err
		}
	}
	if node.Kind == yaml.MappingNode {
		return &expanded, mergeKeys(&expanded)
	}
	return &expanded, nil
}

// mergeKeys resolves a mapping's "<<", and checks that its keys are few and distinct.
func mergeKeys(mapping *yaml.Node) error {
	var content, merged []*yaml.Node
	lines := map[string]int{}
	for pair := range slices.Chunk(mapping.Content, 2) {
		key, value := pair[0], pair[1]
		switch {
		case key.Kind != yaml.ScalarNode:
			return fmt.Errorf("line %d: a key must be text; is this a template that was not filled in?", key.Line)
		case lines[key.Value] != 0:
			return fmt.Errorf("line %d: the key %.40q is given twice, first in line %d",
				key.Line, key.Value, lines[key.Value])
		case key.ShortTag() == "!!merge":
			merged = append(merged, Items(value)...)
		default:
			content, lines[key.Value] = append(content, key, value), key.Line
		}
	}
	for _, source := range merged {
		if source.Kind != yaml.MappingNode {
			return fmt.Errorf("line %d: only keys with values can be merged with <<", source.Line)
		}
		for pair := range slices.Chunk(source.Content, 2) {
			if key := pair[0]; lines[key.Value] == 0 {
				content, lines[key.Value] = append(content, pair...), key.Line
			}
		}
	}
	if len(lines) > maxKeys {
		return fmt.Errorf("line %d: more than %d keys in one place", mapping.Line, maxKeys)
	}
	mapping.Content = content
	return nil
}
