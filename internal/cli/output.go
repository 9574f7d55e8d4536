package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unicode"
	"unicode/utf16"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"k8s.io/cli-runtime/pkg/printers"
	"sigs.k8s.io/yaml"

	"github.com/gpupack/gpupack/internal/cli/screen"
)

// The width of text that is not for a terminal, and the most on one.
const (
	defaultWidth = 80
	maxWidth     = 140
)

// answer is what a command has found. It encodes as JSON.
type answer interface{ Print(*screen.Page) }

// format is the value of --output.
type format string

const (
	formatText format = ""
	formatWide format = "wide"
	formatJSON format = "json"
	formatYAML format = "yaml"
)

var formats = []string{string(formatJSON), string(formatYAML), string(formatWide)}

func newFormat(cmd *cobra.Command) *format {
	f := new(format)
	cmd.Flags().VarP(f, "output", "o", "json, yaml, or wide to leave nothing out")
	completeFlag(cmd, "output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp))
	return f
}

func (f *format) String() string { return string(*f) }
func (f *format) Type() string   { return "format" }

func (f *format) Set(value string) error {
	value = strings.ToLower(value)
	if !slices.Contains(formats, value) {
		return fmt.Errorf("want one of %s", strings.Join(formats, ", "))
	}
	*f = format(value)
	return nil
}

func (f *format) isText() bool { return *f == formatText || *f == formatWide }

func (f *format) print(out io.Writer, a answer) error {
	text, err := f.render(out, a)
	if err == nil {
		_, err = io.WriteString(out, text)
	}
	return err
}

// render returns an answer as it should be written to out.
func (f *format) render(out io.Writer, a answer) (string, error) {
	if f.isText() {
		page := &screen.Page{Width: defaultWidth, Colour: printers.AllowsColorOutput(out), Wide: *f == formatWide}
		if width, _, ok := terminalSize(out); ok {
			page.Width = min(width, maxWidth)
		}
		a.Print(page)
		return page.String(), nil
	}
	return f.encode(a)
}

// encode is for the formats that are not text.
func (f *format) encode(value any) (string, error) {
	encoded, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return "", err
	}
	text := escapeUnicode(string(encoded)) + "\n"
	if *f == formatJSON {
		return text, nil
	}
	encoded, err = yaml.JSONToYAML([]byte(text))
	return escapeUnicode(string(encoded)), err
}

// escapeUnicode escapes the control characters that JSON or YAML allow in a
// string and a terminal would act on.
func escapeUnicode(text string) string {
	var escaped strings.Builder
	for _, r := range text {
		if r == '\n' || unicode.IsGraphic(r) || utf16.RuneLen(r) > 1 {
			escaped.WriteRune(r)
		} else {
			fmt.Fprintf(&escaped, `\u%04x`, r)
		}
	}
	return escaped.String()
}

func terminalSize(out io.Writer) (width, height int, ok bool) {
	file, ok := out.(*os.File)
	if !ok {
		return 0, 0, false
	}
	width, height, err := term.GetSize(int(file.Fd()))
	return width, height, err == nil && width > 0 && height > 0
}
