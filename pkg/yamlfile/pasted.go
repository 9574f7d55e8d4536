package yamlfile

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/unicode/runenames"
)

var (
	comment     = regexp.MustCompile(`(^|[ \t])#.*`)
	blockHeader = regexp.MustCompile(`(^|\s)[|>][-+0-9]*\s*$`)
	// prose matches the typography that a name may have on purpose, and the joiners of emoji.
	prose = regexp.MustCompile(`\pL’\pL|[\pL\pN] \p{Pd} |[\p{So}\p{Sk}][\x{200d}\x{fe0f}]+`)
)

// checkCharacters refuses what web pages, chats and word processors put in
// pasted text. YAML would take it for part of a key or a value, and then fail
// on another line or not at all. Comments and block scalars may have any text.
func checkCharacters(text string) error {
	const outside = -1
	number, blockIndent := 0, outside
	for line := range strings.SplitSeq(text, "\n") {
		number++
		if i := strings.IndexFunc(line, isControl); i >= 0 {
			return pastedError(number, line[i:])
		}
		content := strings.TrimLeft(line, " ")
		indent := len(line) - len(content)
		if content == "" || content[0] == '#' || blockIndent != outside && indent > blockIndent {
			continue
		}
		if strings.HasPrefix(content, "```") || strings.HasPrefix(content, "~~~") {
			return fmt.Errorf("line %d: has a Markdown fence; remove the line", number)
		}
		if strings.HasPrefix(strings.TrimSpace(content), "// ") {
			return fmt.Errorf("line %d: a comment begins with #, not //", number)
		}
		content = prose.ReplaceAllString(comment.ReplaceAllString(content, ""), " ")
		if i := strings.IndexFunc(content, isPasted); i >= 0 {
			return pastedError(number, content[i:])
		}
		blockIndent = outside
		if blockHeader.MatchString(content) {
			blockIndent = indent
		}
	}
	return nil
}

func isControl(r rune) bool { return r != '\t' && unicode.IsControl(r) }

// IsInvisible reports whether a character takes no room on the screen, as a
// zero-width space or a mark of writing direction.
func IsInvisible(r rune) bool {
	return unicode.In(r, unicode.Cf, unicode.Variation_Selector, unicode.Other_Default_Ignorable_Code_Point)
}

// isPasted reports whether a character cannot be seen, or passes for one of YAML's marks.
func isPasted(r rune) bool {
	return r >= utf8.RuneSelf &&
		(IsInvisible(r) || unicode.In(r, unicode.White_Space, unicode.Quotation_Mark, unicode.Dash) ||
			strings.ContainsRune("•∗＊：，＃［］｛｝\ufffd", r))
}

// pastedError is about the first character of rest.
func pastedError(line int, rest string) error {
	r, _ := utf8.DecodeRuneInString(rest)
	name, advice := strings.ToLower(runenames.Name(r)), "type a plain character in its place"
	switch {
	case r == utf8.RuneError:
		return fmt.Errorf("line %d: has a byte that is not UTF-8; save the file as UTF-8", line)
	case isControl(r):
		name, advice = "control character", "remove it"
	case r == '\ufeff':
		name, advice = "byte order mark", "remove it"
	case IsInvisible(r):
		advice = "remove it"
	}
	return fmt.Errorf("line %d: has a pasted %s (%U); %s", line, name, r, advice)
}

var syntaxError = regexp.MustCompile(`^yaml: (?:line (\d+): )?`)

// explainSyntax adds to the parser's error the line that it is about, and the
// commonest causes.
func explainSyntax(err error, text string) error {
	message := shorten(syntaxError.ReplaceAllString(err.Error(), ""))
	if strings.HasPrefix(message, "unknown anchor") || strings.Contains(message, "alphabetic or numeric") {
		message += "; a value that begins with * needs quotes"
	}
	if strings.Contains(message, "could not find expected ':'") {
		message += "; every line of a text or matrix must be indented"
	}
	blamed := 0
	if match := syntaxError.FindStringSubmatch(err.Error()); match != nil {
		blamed, _ = strconv.Atoi(match[1]) // The parser leaves out line 1.
	}
	explained, number := errors.New(message), 0
	for line := range strings.Lines(text) {
		number++
		// The parser may blame the line before a tab, on which the last value began.
		if number >= blamed && strings.HasPrefix(strings.TrimLeft(line, " -"), "\t") &&
			(number == max(blamed, 1) || strings.Contains(message, "tab character")) {
			return fmt.Errorf("line %d: has a tab in the indentation; YAML takes only spaces", number)
		}
		if number == blamed {
			explained = fmt.Errorf("line %d, %.60q: %s", number, strings.TrimSpace(line), message)
		}
	}
	return explained
}
