package main

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/yamlfile"
)

// index tells the templates what the schema knows, which they cannot read.
type index struct {
	// Values says how to tidy each value that has several spellings.
	Values map[string]tidying `json:"values"`
	// Sections has the keys of each map that NVIDIA's charts have too. The top is "".
	Sections map[string][]string `json:"sections"`
	// Homes and FileHomes say where a key belongs, among the values and in a
	// config file. They are indexed by homeKey.
	Homes     map[string]string `json:"homes"`
	FileHomes map[string]string `json:"fileHomes"`
}

type tidying struct {
	// Blank is what every blank becomes.
	Blank    json.RawMessage `json:"blank,omitempty"`
	Form     string          `json:"form,omitempty"`
	Keywords []string        `json:"keywords,omitempty"`
}

func newIndex(root *schema) *index {
	i := &index{Values: map[string]tidying{}, Sections: map[string][]string{}}
	var names []string
	root.walk("", func(name string, s *schema) {
		if s.open {
			i.Sections[name] = slices.Sorted(maps.Keys(s.Properties))
		}
		if s.Form != "" || len(s.Enum) > 0 || s.optional() {
			i.Values[name] = tidying{Blank: s.blank(), Form: s.Form, Keywords: s.keywords()}
		}
		if s.works && name != "" {
			names = append(names, name)
		}
	})
	i.Homes, i.FileHomes = homes(names), homes(yamlfile.KeyPaths[config.Config]())
	return i
}

func (s *schema) blank() json.RawMessage {
	switch {
	case slices.Contains(s.Type, "string"):
		return nil
	case slices.Contains(s.Type, "array"):
		return []byte(`[]`)
	case slices.Contains(s.Type, "object"):
		return []byte(`{}`)
	}
	return nil
}

// homeKey is the same for migStrategy, mig-strategy and MIG_STRATEGY.
func homeKey(key string) string {
	return strings.NewReplacer("-", "", "_", "", ".", "").Replace(strings.ToLower(key))
}

// homes finds a path by all of it, or by its last key if no other path that is
// as short ends the same.
func homes(paths []string) map[string]string {
	depth := func(path string) int { return strings.Count(path, ".") }
	byKey := map[string][]string{}
	for _, path := range slices.SortedStableFunc(slices.Values(paths), func(a, b string) int { return depth(a) - depth(b) }) {
		key := homeKey(path[strings.LastIndex(path, ".")+1:])
		byKey[key] = append(byKey[key], path)
	}
	found := map[string]string{}
	for key, paths := range byKey {
		if len(paths) == 1 || depth(paths[0]) < depth(paths[1]) {
			found[key] = paths[0]
		}
	}
	for _, path := range paths {
		found[homeKey(path)] = path
	}
	return found
}
