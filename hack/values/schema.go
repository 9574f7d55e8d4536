package main

import (
	"bytes"
	_ "embed"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

//go:embed types.yaml
var typesFile []byte

// schema is the part of JSON Schema that the chart needs. An empty one takes anything.
type schema struct {
	Dialect    string             `json:"$schema,omitempty"`
	Type       []string           `json:"type,omitempty"`
	Enum       []*string          `json:"enum,omitempty"`
	Pattern    string             `json:"pattern,omitempty"`
	Minimum    *int               `json:"minimum,omitempty"`
	Maximum    *int               `json:"maximum,omitempty"`
	MaxItems   int                `json:"maxItems,omitempty" yaml:"maxItems"`
	Unique     bool               `json:"uniqueItems,omitempty" yaml:"uniqueItems"`
	Items      *schema            `json:"items,omitempty"`
	Properties map[string]*schema `json:"properties,omitempty"`
	Required   []string           `json:"required,omitempty"`
	// Each describes the values of a map whose keys are free.
	Each *schema `json:"-"`
	// Additional is false or Each, once the schema is closed.
	Additional any        `json:"additionalProperties,omitempty"`
	If         *spellings `json:"if,omitempty" yaml:"-"`
	Else       *schema    `json:"else,omitempty" yaml:"-"`

	// Form names the template that normalizes the value.
	Form string `json:"-"`
	// open is set for a section whose unknown keys a template refuses.
	open bool
	// omissible is set for a section that may be absent or null. It may not be
	// false, which would read as turning it off.
	omissible bool
	// works is set for a value or section that has an effect.
	works bool
}

// schemaOf returns the schema of a values file.
func schemaOf(values []byte) (*schema, error) {
	var document yaml.Node
	if err := yaml.Unmarshal(values, &document); err != nil {
		return nil, err
	}
	if len(document.Content) == 0 || document.Content[0].Kind != yaml.MappingNode {
		return nil, errors.New("want a map of values")
	}
	root, err := section(document.Content[0])
	if err != nil {
		return nil, err
	}
	root.Dialect = "http://json-schema.org/draft-07/schema#"
	// When this is a subchart, Helm sets "global" and the parent chart usually sets "enabled".
	root.Properties["global"] = &schema{}
	root.Properties["enabled"] = &schema{Type: []string{"boolean"}}
	root.open = true
	return root, nil
}

func section(mapping *yaml.Node) (*schema, error) {
	s := &schema{Type: []string{"object"}, Properties: map[string]*schema{}}
	for pair := range slices.Chunk(mapping.Content, 2) {
		key := pair[0]
		property, err := describe(key, pair[1])
		if err != nil {
			return nil, fmt.Errorf("%s: %w", key.Value, err)
		}
		s.Properties[key.Value], property.works = property, true
		if !property.optional() {
			s.Required = append(s.Required, key.Value)
		}
	}
	return s, nil
}

func describe(key, value *yaml.Node) (*schema, error) {
	words := strings.Fields(strings.TrimPrefix(key.LineComment+value.LineComment, "#"))
	switch {
	case len(words) == 0 || !strings.HasPrefix(words[0], "@"):
		return infer(value)
	case words[0] == "@optional" && len(words) == 1 && value.Kind == yaml.MappingNode:
		s, err := section(value)
		if err != nil {
			return nil, err
		}
		s.Type, s.omissible = append(s.Type, "null"), true
		return s, nil
	case words[0] == "@type" && len(words) == 2:
		return namedType(words[1])
	case words[0] == "@enum" && len(words) > 1:
		s := &schema{}
		for _, word := range words[1:] {
			if word == "null" {
				s.Enum = append(s.Enum, nil)
			} else {
				s.Enum = append(s.Enum, &word)
			}
		}
		return s, nil
	}
	return nil, fmt.Errorf(`line %d: want "@type NAME" or "@enum A B", or "@optional" on a section`, key.Line)
}

func infer(value *yaml.Node) (*schema, error) {
	var types []string
	switch value.Tag {
	case "!!map":
		if len(value.Content) > 0 {
			return section(value)
		}
		types = []string{"object", "null"}
	case "!!seq":
		types = []string{"array", "null"}
	case "!!str":
		if value.Value == "" {
			return namedType("name")
		}
		types = []string{"string"}
	case "!!bool":
		return namedType("requiredSwitch")
	case "!!int":
		types = []string{"integer"}
	case "!!float":
		types = []string{"number"}
	default:
		return nil, fmt.Errorf(`line %d: the default does not tell the type; end the line with "# @type NAME"`, value.Line)
	}
	return &schema{Type: types}, nil
}

// namedType reads the file anew, so that the caller may change the result.
func namedType(name string) (*schema, error) {
	var types map[string]*schema
	if err := decodeStrictly(typesFile, &types); err != nil {
		return nil, fmt.Errorf("types.yaml: %w", err)
	}
	if types[name] == nil {
		return nil, fmt.Errorf("hack/values/types.yaml has no type %q", name)
	}
	return types[name], nil
}

func decodeStrictly[T any](text []byte, to *T) error {
	decoder := yaml.NewDecoder(bytes.NewReader(text))
	decoder.KnownFields(true)
	return decoder.Decode(to)
}

// add allows a value, given by its dotted name, unless it is allowed already.
func (s *schema) add(name string, value *schema) {
	key, rest, nested := strings.Cut(name, ".")
	if nested {
		if s.Properties[key] == nil {
			s.Properties[key] = &schema{Type: []string{"object", "null"}, Properties: map[string]*schema{}}
		}
		s.Properties[key].add(rest, value)
	} else if s.Properties[key] == nil {
		s.Properties[key] = value
	}
}

// walk visits the schema and those of its keys, with their dotted names.
func (s *schema) walk(name string, visit func(name string, s *schema)) {
	visit(name, s)
	for _, key := range slices.Sorted(maps.Keys(s.Properties)) {
		s.Properties[key].walk(strings.TrimPrefix(name+"."+key, "."), visit)
	}
}

// close makes every object that lists its keys refuse others, unless it is open.
func (s *schema) close() {
	for _, property := range s.Properties {
		property.close()
		if !s.open {
			s.Additional = false
		}
	}
	if s.Each != nil {
		s.Each.close()
		s.Additional = s.Each
	}
	if s.Items != nil {
		s.Items.close()
	}
}

// finish returns the index of a schema that has all its values, and readies
// the schema for writing.
func (s *schema) finish() *index {
	i := newIndex(s)
	s.close()
	s.walk("", func(_ string, value *schema) { value.allowSpellings() })
	return i
}
