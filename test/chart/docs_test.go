package chart

import (
	"regexp"
	"strings"
	"testing"

	"github.com/gpupack/gpupack/test/manual"
)

// A block of YAML counts as chart values if its first key is one.
func TestDocumentedValuesRender(t *testing.T) {
	t.Parallel()
	defaults, firstKey := readFile(t, chartDir+"/values.yaml"), regexp.MustCompile(`(?m)^\w+:`)
	found := 0
	for _, page := range manual.All(t, "../..") {
		for _, block := range page.Blocks {
			key := firstKey.FindString(block.Text)
			if block.Language == "yaml" && key != "" && strings.Contains(defaults, "\n"+key) {
				found++
				if _, err := template(t, block.Text); err != nil {
					t.Errorf("%s, under %q: %v", page.Path, block.Heading, err)
				}
			}
		}
	}
	if found == 0 {
		t.Error("the docs show no values")
	}
}
