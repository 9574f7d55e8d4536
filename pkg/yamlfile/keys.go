package yamlfile

import (
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// keyField is a field of a struct, or of one inlined in it, that a key sets.
type keyField struct {
	key   string
	index []int
}

func fieldsOf(t reflect.Type) []keyField {
	var fields []keyField
	for f := range t.Fields() {
		if key, options, _ := strings.Cut(f.Tag.Get("yaml"), ","); options == "inline" {
			for _, inner := range fieldsOf(f.Type) {
				fields = append(fields, keyField{inner.key, slices.Concat(f.Index, inner.index)})
			}
		} else if key != "" && key != "-" {
			fields = append(fields, keyField{key, f.Index})
		}
	}
	return fields
}

// KeyPaths lists every key that [Decode] takes for T, as in "gpus[*].index".
// Keys come before those that are nested deeper.
func KeyPaths[T any]() []string { return keyPaths(reflect.TypeFor[T]()) }

func keyPaths(root reflect.Type) []string {
	type place struct {
		prefix string
		t      reflect.Type
	}
	var paths []string
	for queue := []place{{"", root}}; len(queue) > 0; queue = queue[1:] {
		switch p := queue[0]; {
		case reflect.PointerTo(p.t).Implements(reflect.TypeFor[yaml.Unmarshaler]()):
		case p.t.Kind() == reflect.Pointer:
			queue = append(queue, place{p.prefix, p.t.Elem()})
		case p.t.Kind() == reflect.Slice:
			queue = append(queue, place{p.prefix + "[*]", p.t.Elem()})
		case p.t.Kind() == reflect.Struct:
			for _, f := range fieldsOf(p.t) {
				path := strings.TrimPrefix(p.prefix+"."+f.key, ".")
				paths, queue = append(paths, path), append(queue, place{path, p.t.FieldByIndex(f.index).Type})
			}
		}
	}
	return paths
}
