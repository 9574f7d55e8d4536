package yamlfile

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
	"k8s.io/apimachinery/pkg/util/validation/field"
)

// decoder walks a document itself, since the YAML library knows neither the
// path of a key nor keys in another letter case.
type decoder struct {
	root reflect.Type
	errs []error
}

func (d *decoder) fail(at *field.Path, node *yaml.Node, problem string) {
	if at != nil {
		problem = at.String() + ": " + problem
	}
	d.errs = append(d.errs, fmt.Errorf("line %d: %s", node.Line, problem))
}

func (d *decoder) value(at *field.Path, node *yaml.Node, into reflect.Value) {
	if isNull(node) {
		return
	}
	var err error
	switch custom, isCustom := into.Addr().Interface().(yaml.Unmarshaler); {
	case isCustom:
		err = custom.UnmarshalYAML(node)
	case into.Kind() == reflect.Pointer:
		into.Set(reflect.New(into.Type().Elem()))
		d.value(at, node, into.Elem())
	case into.Kind() == reflect.Struct:
		err = d.keys(at, node, into)
	case into.Kind() == reflect.Slice:
		err = d.items(at, node, into)
	default:
		err = decodeScalar(node, into)
	}
	if err != nil {
		d.fail(at, node, fmt.Sprintf("%v, not %s", err, describe(node)))
	}
}

func describe(node *yaml.Node) string {
	switch {
	case node.Kind == yaml.MappingNode:
		return "keys with values"
	case node.Kind == yaml.SequenceNode && len(node.Content) == 0:
		return "an empty list"
	case node.Kind == yaml.SequenceNode:
		return "this list"
	}
	return fmt.Sprintf("%.60q", node.Value)
}

var plainKey = regexp.MustCompile(`^[\w-]{1,60}$`)

func (d *decoder) keys(at *field.Path, node *yaml.Node, into reflect.Value) error {
	if node.Kind != yaml.MappingNode {
		return errors.New("want keys with values")
	}
	fields, seen := fieldsOf(into.Type()), map[int]bool{}
	for pair := range slices.Chunk(node.Content, 2) {
		key, name := pair[0], pair[0].Value
		if !plainKey.MatchString(name) {
			name = fmt.Sprintf("%.60q", name)
		}
		switch i := slices.IndexFunc(fields, func(f keyField) bool { return strings.EqualFold(f.key, key.Value) }); {
		case i < 0:
			d.fail(at.Child(name), key, d.unknownKey(key.Value))
		case seen[i]:
			d.fail(at.Child(name), key, "given twice, in different case")
		default:
			seen[i] = true
			d.value(at.Child(name), pair[1], into.FieldByIndex(fields[i].index))
		}
	}
	return nil
}

func (d *decoder) unknownKey(key string) string {
	// The search for a suggestion is the slowest step, and errors past maxErrors are not shown.
	if len(d.errs) < maxErrors {
		for _, path := range keyPaths(d.root) {
			if strings.EqualFold(path[strings.LastIndex(path, ".")+1:], key) || strings.EqualFold(path, key) {
				return "misplaced key; did you mean " + path + "?"
			}
		}
	}
	return "unknown key"
}

func (d *decoder) items(at *field.Path, node *yaml.Node, into reflect.Value) error {
	if node.Kind != yaml.SequenceNode {
		return errors.New("want a list")
	}
	into.Set(reflect.MakeSlice(into.Type(), len(node.Content), len(node.Content)))
	for i, item := range node.Content {
		if isNull(item) {
			d.fail(at.Index(i), item, "is empty")
		}
		d.value(at.Index(i), item, into.Index(i))
	}
	return nil
}

func decodeScalar(node *yaml.Node, into reflect.Value) error {
	switch {
	case into.Type() == reflect.TypeFor[time.Duration]():
		duration, err := time.ParseDuration(strings.TrimSpace(node.Value))
		if err != nil {
			return errors.New("want a time such as 30ms")
		}
		into.SetInt(int64(duration))
	case into.CanInt():
		n, err := Int(node)
		into.SetInt(int64(n))
		return err
	case into.Kind() == reflect.Bool:
		on, known := switchWords[strings.ToLower(strings.TrimSpace(node.Value))]
		if !known {
			return errors.New("want true or false")
		}
		into.SetBool(on)
	case into.Kind() == reflect.String && node.Kind != yaml.ScalarNode:
		return errors.New("want text")
	case node.Decode(into.Addr().Interface()) != nil:
		return fmt.Errorf("want a value of type %s", into.Kind())
	}
	return nil
}

// switchWords has YAML 1.1's words, which Kubernetes reads too, and 1 and 0.
var switchWords = map[string]bool{
	"true": true, "yes": true, "y": true, "on": true, "1": true,
	"false": false, "no": false, "n": false, "off": false, "0": false,
}

// Int reads a whole number, in quotes or not.
func Int(node *yaml.Node) (int, error) {
	text := strings.TrimSpace(node.Value)
	if n, err := strconv.Atoi(text); err == nil {
		return n, nil
	}
	// Tools write 4.0 and 1e+06. But 1.000 is a thousand in much of the world.
	var number float64
	if node.Decode(&number) != nil || isNull(node) ||
		number != math.Trunc(number) || math.Abs(number) > math.MaxInt32 ||
		strings.HasSuffix(text, ".000") {
		return 0, errors.New("want a whole number")
	}
	return int(number), nil
}

// Items returns the items of a list, and any other node as a list of one.
func Items(node *yaml.Node) []*yaml.Node {
	if node.Kind == yaml.SequenceNode {
		return node.Content
	}
	return []*yaml.Node{node}
}
