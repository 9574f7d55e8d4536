package main

import (
	"encoding/json"
	"slices"
	"strings"
)

// blanks are what people write for "none", whatever the type. NVIDIA's templates
// take them all.
var blanks = []json.RawMessage{[]byte(`""`), []byte(`false`), []byte(`[]`), []byte(`{}`)}

// spellings lists the alternative spellings of a value, which are exempt from the rules of its type.
type spellings struct {
	Enum []json.RawMessage `json:"enum"`
}

func (s *schema) optional() bool {
	return slices.Contains(s.Type, "null") || slices.Contains(s.Enum, nil)
}

// keywords returns the words of an enum.
func (s *schema) keywords() []string {
	var words []string
	for _, word := range s.Enum {
		if word != nil {
			words = append(words, *word)
		}
	}
	return words
}

// allowSpellings lets an optional value be blank, and a keyword be in another
// letter case. Its own rules move under "else", so errors speak only of those.
func (s *schema) allowSpellings() {
	var also []json.RawMessage
	if s.optional() && !s.omissible {
		also = slices.Clone(blanks)
	}
	for _, word := range s.keywords() {
		lower := strings.ToLower(word)
		for _, spelling := range []string{lower, strings.ToUpper(word), strings.ToUpper(lower[:1]) + lower[1:]} {
			if spelling != word {
				also = append(also, []byte(`"`+spelling+`"`))
			}
		}
	}
	if len(also) > 0 {
		s.If, s.Else = &spellings{also}, &schema{Type: s.Type, Enum: s.Enum, Pattern: s.Pattern}
		s.Type, s.Enum, s.Pattern = nil, nil, ""
	}
}
