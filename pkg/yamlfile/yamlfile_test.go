package yamlfile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/text/encoding/unicode"
)

type rack struct {
	Name    string        `yaml:"name"`
	Notes   string        `yaml:"notes,omitempty"`
	Delay   time.Duration `yaml:"delay"`
	Tags    []string      `yaml:"tags,flow"`
	Servers []server      `yaml:"servers"`
	Power   power         `yaml:",inline"`
}

type server struct {
	Slot  *int  `yaml:"slot"`
	Power power `yaml:"power"`
}

type power struct {
	On    bool `yaml:"on"`
	Watts int  `yaml:"watts"`
}

func decode(content string) (rack, error) {
	r := rack{Notes: "default"}
	text, err := Text([]byte(content))
	if err != nil {
		return r, err
	}
	err = Decode(text, &r)
	return r, err
}

const clean = `name: a1
delay: 30ms
on: true
watts: 700
servers:
- slot: 0
  power: {on: true, watts: 350}
- slot: 1
  power: {on: false, watts: 350}
`

func TestFormsOfOneFile(t *testing.T) {
	want := rack{Name: "a1", Notes: "default", Delay: 30 * time.Millisecond, Power: power{true, 700},
		Servers: []server{{new(0), power{true, 350}}, {new(1), power{false, 350}}}}
	utf16, err := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().String(clean)
	if err != nil {
		t.Fatal(err)
	}
	edit := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	for name, content := range map[string]string{
		"clean":               clean,
		"BOM and CRLF":        "\ufeff" + edit("\n", "\r\n"),
		"CR":                  edit("\n", "\r"),
		"UTF-16":              utf16,
		"capitals":            edit("name", "NAME", "true", "TRUE"),
		"quotes":              edit("true", `"true"`, "false", "'False'", "700", `" 700"`, ": 0", `: "0"`),
		"other switch words":  edit("true", "yes", "false", `"off"`),
		"numbers of tools":    edit("700", "7e+02", "350", "350.0"),
		"empty values":        clean + "notes:\ntags: ~\n",
		"empty documents":     "---\n# A title\n---\n" + clean + "---\n...\n",
		"anything in comment": "# “Rack”\u00a0– caf\xe9\n" + edit("a1", "a1 # it’s\u200b"),
		"marks in a comment":  "#" + strings.Repeat("\ufeff", 1000) + "\n" + clean,
		"merge": edit("{on: true,", "&first {on: true,",
			"{on: false, watts: 350}", "{<<: *first, on: false}"),
		"JSON with tabs": "{\n\t\"name\": \"a1\", \"delay\": \"30ms\", \"on\": true, \"watts\": 700,\n" +
			"\t\"servers\": [\n" +
			`{"slot": 0, "power": {"on": true, "watts": 350}}, {"slot": 1, "power": {"watts": 350}}]}`,
	} {
		got, err := decode(content)
		if diff := cmp.Diff(want, got); err != nil || diff != "" {
			t.Errorf("%s: %v (-want +got):\n%s", name, err, diff)
		}
	}
}

func TestTextKeepsItsTypography(t *testing.T) {
	got, err := decode("name: Zoë’s rack – 👩\u200d🔬\nnotes: |\n  “a”\u00a0b\n\n  ```\ntags: [\"\\u00a0\", 4090]\n")
	want := rack{Name: "Zoë’s rack – 👩\u200d🔬", Notes: "“a”\u00a0b\n\n```\n", Tags: []string{"\u00a0", "4090"}}
	if diff := cmp.Diff(want, got); err != nil || diff != "" {
		t.Errorf("%v (-want +got):\n%s", err, diff)
	}
}

func TestErrors(t *testing.T) {
	for content, want := range map[string]string{
		"servers:\n\u00a0\u00a0- slot: 1\nname: a": "line 2: has a pasted no-break space (U+00A0)",
		"name: a\nwatts:\u202f7":                   "line 2: has a pasted narrow no-break space",
		"name: a\u3000":                            "line 1: has a pasted ideographic space",
		"name: \"a\u200b1\"":                       "line 1: has a pasted zero width space (U+200B); remove it",
		"name: a\n\u200eon: true":                  "line 2: has a pasted left-to-right mark",
		"name: a\u00ad1":                           "soft hyphen",
		"name: a\n\ufeffon: true":                  "line 2: has a pasted byte order mark",
		"name: a\u2028on: true":                    "line separator",
		"name: “a 1”":                              "left double quotation mark",
		"name: ‘a’":                                "left single quotation mark",
		"name: a‑1":                                "non-breaking hyphen",
		"tags:\n– a":                               "line 2: has a pasted en dash",
		"tags:\n• a":                               "line 2: has a pasted bullet",
		"name：a":                                   "fullwidth colon",
		"notes: |\n  a\nname: a\u00a0":             "line 3: has a pasted no-break space",
		"name: a\n# \x1b[0m":                       "line 2: has a pasted control character (U+001B)",
		"name: a\non:\xa0true":                     "line 2: has a byte that is not UTF-8",
		"\n```yaml\nname: a\n```":                  "line 2: has a Markdown fence",
		"{\n  // ours\n  \"name\": \"a\"}":         "line 2: a comment begins with #",
		"name: a\n~~~":                             "line 2: has a Markdown fence",
		"\tname: a":                                "line 1: has a tab in the indentation",
		"servers:\n\t- slot: 1":                    "line 2: has a tab in the indentation",
		"servers:\n- slot: 1\n\n\tpower: {}":       "line 4: has a tab in the indentation",
		"servers:\n- slot: '1'\n \tpower: {}":      "line 3: has a tab in the indentation",
		"name: *T4":                                "a value that begins with * needs quotes",
		"name: a\ntags: [a, *]":                    `line 2, "tags: [a, *]": `,
		"name: {{ .Values.name }}":                 "a template that was not filled in",

		"a title":                         `line 1: want keys with values, not "a title"`,
		"name: a\n---\nname: b":           "line 2: the file has more than one YAML document",
		"name: a\nname: b":                `line 2: the key "name" is given twice, first in line 1`,
		"name: a\nName: b":                "line 2: Name: given twice, in different case",
		"name: a\nservers: [{colour: 1}]": "line 2: servers[0].colour: unknown key",
		`"a\e[2J": 1`:                     `line 1: "a\x1b[2J": unknown key`,
		"slot: 1":                         "slot: misplaced key; did you mean servers[*].slot?",
		"servers: [{watts: 1}]":           "did you mean watts?",
		"watts: 1.5\non: maybe": `line 1: watts: want a whole number, not "1.5"; ` +
			`line 2: on: want true or false, not "maybe"`,
		"watts: 1.000":    "want a whole number",
		"watts: 1e30":     "want a whole number",
		"watts: .nan":     "want a whole number",
		"delay: 30":       "want a time such as 30ms",
		"name: [a]":       "name: want text, not this list",
		"tags: a":         "tags: want a list",
		"tags:\n- a\n-\n": "line 3: tags[1]: is empty",
		"<<: [1]":         "only keys with values can be merged",
	} {
		if _, err := decode(content); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", content, err, want)
		}
	}
	if _, err := decode("# nothing\n---\n"); !errors.Is(err, ErrEmpty) {
		t.Errorf("a file of comments: %v, want %v", err, ErrEmpty)
	}
}

func numbered(format string, count int) string {
	var text strings.Builder
	for i := range count {
		fmt.Fprintf(&text, format, i)
	}
	return text.String()
}

// costlyFiles are of at most 1 MiB. Those with no error wanted are valid.
func costlyFiles() map[string]struct{ content, want string } {
	repeat := strings.Repeat
	laughs := "a0: &a0 x\n"
	for i := range 30 {
		laughs += fmt.Sprintf("a%d: &a%d [*a%d, *a%d]\n", i+1, i+1, i, i)
	}
	return map[string]struct{ content, want string }{
		"aliases of a long text": {
			"name: &a " + repeat("x", 100_000) + "\ntags: [" + repeat("*a,", 40_000) + "]", "aliases expanded",
		},
		"aliases of aliases": {laughs, "aliases expanded"},
		"an alias of itself": {"tags: &a [*a]", "nested more than"},
		"merges": {
			"a: &a {" + numbered("k%d: 1,", 99) + "}\nb: {<<: [" + repeat("*a,", 40_000) + "]}", "aliases expanded",
		},
		"uses of a long tag": {
			"%TAG !a! " + repeat("x", 100_000) + "\n---\ntags: [" + repeat("!a!b 1,", 1000) + "]", "line 1: has a %TAG",
		},
		"a tag behind a comment": {"\n# \u2028\ufeff%TAG !a! x\n---\nname: a", "line 2: has a %TAG"},
		"items behind a comment": {"# \u2028tags:\u2028" + repeat("-\u2029", 240_000), "more than 50000"},
		"one key again":          {repeat("a: 1\n", 40_000), "given twice"},
		"many keys":              {numbered("k%d: 1\n", 40_000), "more than 100 keys"},
		"many errors":            {"servers:\n" + repeat("- a: 1\n", 24_000), "and 23990 more"},
		"many items":             {"tags: [" + repeat("a,", 500_000) + "]", "more than 50000"},
		"many bare keys":         {"{" + repeat("a,", 49_000) + "}", "given twice"},
		"deep":                   {"tags: " + repeat("[", 9000) + repeat("]", 9000), "nested more than"},
		"a long key":             {"? " + repeat("k", 1_000_000) + "\n: 1", "unknown key"},
		"a long value":           {"watts: " + repeat("9", 1_000_000), "want a whole number"},
		"a long anchor":          {"name: *" + repeat("a", 1_000_000), "unknown anchor"},
		"many documents":         {repeat("--- ~\n", 45_000) + "---\nname: a", ""},
		"many comments":          {repeat("#\n\n", 300_000) + "name: a", ""},
		"many lines":             {"notes: |\n" + repeat(" a\n", 300_000), ""},
	}
}

func BenchmarkCostlyFiles(b *testing.B) {
	for name, tc := range costlyFiles() {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				_, _ = decode(tc.content)
			}
		})
	}
}

func TestReadStopsAtTheLimit(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(file, make([]byte, 2048), 0o600); err != nil {
		t.Fatal(err)
	}
	if content, err := Read(file, 2048); err != nil || len(content) != 2048 {
		t.Errorf("at the limit: %d bytes and %v", len(content), err)
	}
	if _, err := Read(file, 1024); err == nil || !strings.Contains(err.Error(), "limit of 1 KiB") {
		t.Errorf("above the limit: %v", err)
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(clean)
	f.Add("a: &a {<<: [*a], ? b : !!int c}\n--- |\n\t“")
	f.Fuzz(func(t *testing.T, content string) {
		if _, err := decode(content); err != nil &&
			(len(err.Error()) > 2*maxErrors*maxErrorBytes || strings.ContainsFunc(err.Error(), isControl)) {
			t.Errorf("the error is too long, or not one line of text: %q", err)
		}
	})
}
