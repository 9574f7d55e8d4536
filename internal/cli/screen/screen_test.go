package screen

import (
	"os/exec"
	"strings"
	"testing"
)

func TestColourIsTheOnlyControlSequence(t *testing.T) {
	for colour, want := range map[bool]string{
		false: `a\x1b[2J\n` + "\n", true: "\x1b[31m" + `a\x1b[2J\n` + "\x1b[0m\n",
	} {
		page := Page{Width: 80, Colour: colour}
		page.Line(0, Span{"a\x1b[2J\n", Red})
		if page.String() != want {
			t.Errorf("with colour %t: got %q, want %q", colour, &page, want)
		}
	}
}

func TestLayout(t *testing.T) {
	page := Page{Width: 16}
	page.Gap()
	page.Item(1, "words are wrapped but-never-ever-broken")
	page.Gap()
	page.Gap()
	table := Table{Header: []string{"NAME", "B", "SPARE"}, Optional: 1}
	table.Add("longer-é", "1", "x")
	page.Table(0, table)
	page.Flow(Cells("one", "two three", "four")...)
	page.Gap()
	const want = ` words are
   wrapped
   but-never-ever-broken

NAME      B
longer-é  1
one   two three
four
`
	if page.String() != want {
		t.Errorf("got:\n%s\nwant:\n%s", &page, want)
	}
}

func TestRanges(t *testing.T) {
	if got := Ranges([]int{0, 1, 2, 4, 6, 7}); got != "0-2,4,6-7" {
		t.Errorf("got %s", got)
	}
}

func TestCommandSurvivesAShell(t *testing.T) {
	words := []string{"plain", "", "two words", `it's {"a":"$HOME"}`, "`id`;*", "~", "#"}
	output, err := exec.CommandContext(t.Context(), "sh",
		"-c", Command(append([]string{"printf", "%s|"}, words...)...)).Output()
	if want := strings.Join(words, "|") + "|"; err != nil || string(output) != want {
		t.Errorf("got %q, %v, want %q", output, err, want)
	}
}
