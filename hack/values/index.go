package main

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/pkg/yamlfile"
)

// index holds what the chart's templates need to know of the schema, since Helm does not let them read it.
type index struct {
	// Values says how to normalize each value that has several spellings.
	Values map[string]normalization `json:"values"`
	// Sections has the keys of each map that NVIDIA's charts have too. The top is "".
	Sections map[string][]string `json:"sections"`
	// Homes and FileHomes say where a key belongs, among the values and in a
	// config file. They are indexed by homeKey.
	Homes     map[string]string `json:"homes"`
	FileHomes map[string]string `json:"fileHomes"`
}

type normalization struct {
	// Blank replaces any of the spellings of "none".
	Blank    json.RawMessage `json:"blank,omitempty"`
	Form     string          `json:"form,omitempty"`
	Keywords []string        `json:"keywords,omitempty"`
}

func newIndex(root *schema) *index {
	i := &index{Values: map[string]normalization{}, Sections: map[string][]string{}}
	var names []string
	root.walk("", func(name string, s *schema) {
		if s.open {
			i.Sections[name] = slices.Sorted(maps.Keys(s.Properties))
		}
		if s.Form != "" || len(s.Enum) > 0 || s.optional() {
			i.Values[name] = normalization{Blank: s.blank(), Form: s.Form, Keywords: s.keywords()}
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

// homeKey ignores case and separators, so that migStrategy, mig-strategy and MIG_STRATEGY are one key.
func homeKey(key string) string {
	return strings.NewReplacer("-", "", "_", "", ".", "").Replace(strings.ToLower(key))
}

// homes maps homeKeys to the paths where those keys belong. Each path is listed under its full name. It
// is also listed under its last key if it is the only shortest path that ends in that key.
func homes(paths []string) map[string]string {
	depth := func(path string) int { return strings.Count(path, ".") }
	byKey := map[string][]string{}
	byDepth := func(a, b string) int { return depth(a) - depth(b) }
	for _, path := range slices.SortedStableFunc(slices.Values(paths), byDepth) {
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
