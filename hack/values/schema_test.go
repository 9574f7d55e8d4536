package main

import (
	"encoding/json"
	"strings"
	"testing"
)

func TestSchemaOf(t *testing.T) {
	for values, want := range map[string]string{
		"a: x":                  `{"type":["string"]}`,
		`a: ""`:                 `{"if":{"enum":["",false,[],{}]},"else":{"type":["string","integer","null"]}}`,
		"a: {}  # no directive": `{"if":{"enum":["",false,[],{}]},"else":{"type":["object","null"]}}`,
		"a: {b: 1}": `{"type":["object"],"properties":{"b":{"type":["integer"]}},` +
			`"required":["b"],"additionalProperties":false}`,
		"a: on  # @enum on":        `{"if":{"enum":["ON","On"]},"else":{"enum":["on"]}}`,
		"a: null  # @enum on null": `{"if":{"enum":["",false,[],{},"ON","On"]},"else":{"enum":["on",null]}}`,
		"a:  # @optional\n  b: x": `{"type":["object","null"],"properties":{"b":{"type":["string"]}},` +
			`"required":["b"],"additionalProperties":false}`,
		"a:  # @type requiredPath": `{"type":["string"],"pattern":"^/"}`,
	} {
		root, err := schemaOf([]byte(values))
		if err != nil {
			t.Errorf("%q: %v", values, err)
			continue
		}
		root.finish()
		if got, err := json.Marshal(root.Properties["a"]); string(got) != want {
			t.Errorf("%q gave %s, %v; want %s", values, got, err, want)
		}
	}
}

func TestSchemaOfNamesTheFault(t *testing.T) {
	for values, want := range map[string]string{
		"a:\n  b: null":       "a: b: line 2: the default does not tell the type",
		"a: 1  # @type cuont": `a: hack/values/types.yaml has no type "cuont"`,
		"a: 1  # @tpye count": `a: line 1: want "@type NAME"`,
		"":                    "want a map",
	} {
		if _, err := schemaOf([]byte(values)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want %q", values, err, want)
		}
	}
}
