// Package yamlfile reads the YAML and JSON files that people write.
//
// It takes a file however an editor saved it, keys in any letter case, and
// numbers and switches in quotes. It refuses unknown keys and the characters
// that pasting leaves behind, and names their lines. Whatever a file holds, the
// time and memory that it takes and the length of its errors are bounded.
package yamlfile

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"reflect"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// ErrEmpty is the error of a file that has nothing but comments.
var ErrEmpty = errors.New("the file is empty")

// Read returns the content of a file of at most limit bytes.
func Read(path string, limit int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, int64(limit)+1))
	if len(content) > limit {
		return nil, fmt.Errorf("larger than the limit of %d KiB", limit>>10)
	}
	return content, err
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

// Text returns a file's content as UTF-8, with lines that end in "\n".
func Text(content []byte) (string, error) {
	text, _, err := transform.Bytes(unicode.BOMOverride(unicode.UTF8.NewDecoder()), content)
	return lineEnds.Replace(string(text)), err
}

// Decode sets the fields of a struct whose yaml tags are keys of the text, and
// leaves the others alone. A field's type may be a [yaml.Unmarshaler], whose
// node then has no aliases in it.
func Decode[T any](text string, into *T) error {
	root, err := parse(text)
	if err != nil {
		return err
	}
	d := decoder{root: reflect.TypeFor[T]()}
	d.value(nil, root, reflect.ValueOf(into).Elem())
	return Join(d.errs)
}

// parse returns the one document of the text, with its aliases expanded.
func parse(text string) (*yaml.Node, error) {
	if err := checkCharacters(text); err != nil {
		return nil, err
	}
	// Byte order marks are now only in comments and block scalars. Even there,
	// one can make the parser skip the first character of later lines.
	text = strings.ReplaceAll(text, "\ufeff", "")
	if err := cmp.Or(checkEntryCount(text), checkNoTagDirective(text)); err != nil {
		return nil, err
	}
	var root *yaml.Node
	for documents := yaml.NewDecoder(strings.NewReader(text)); ; {
		var document yaml.Node
		switch err := documents.Decode(&document); {
		case errors.Is(err, io.EOF) && root == nil:
			return nil, ErrEmpty
		case errors.Is(err, io.EOF):
			return new(expander).expand(root, 0)
		case err != nil:
			return nil, explainSyntax(err, text)
		case isNull(document.Content[0]):
		case root != nil:
			return nil, fmt.Errorf("line %d: the file has more than one YAML document", document.Line)
		default:
			root = document.Content[0]
		}
	}
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null" }

const (
	maxErrors     = 10
	maxErrorBytes = 300
)

// Join makes one line of a file's errors, short enough for a log or an Event. It returns nil if there are none.
func Join[E error](errs []E) error {
	if len(errs) == 0 {
		return nil
	}
	var messages []string
	for _, err := range errs[:min(len(errs), maxErrors)] {
		messages = append(messages, shorten(err.Error()))
	}
	if len(errs) > maxErrors {
		messages = append(messages, fmt.Sprintf("and %d more", len(errs)-maxErrors))
	}
	return errors.New(strings.Join(messages, "; "))
}

// shorten keeps both ends of a message: one says where, and the other why.
func shorten(message string) string {
	if len(message) <= maxErrorBytes {
		return message
	}
	return strings.ToValidUTF8(message[:maxErrorBytes/2]+"..."+message[len(message)-maxErrorBytes/2:], "")
}
