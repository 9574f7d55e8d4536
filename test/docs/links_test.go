// Package docs checks that the manual points at things that exist.
package docs

import (
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpupack/gpupack/test/manual"
)

const checkout = "../.."

func TestLinksResolve(t *testing.T) {
	for _, page := range manual.All(t, checkout) {
		for _, link := range page.Links {
			target, err := url.Parse(link)
			if err != nil {
				t.Errorf("%s: %v", page.Path, err)
				continue
			}
			if target.IsAbs() {
				continue
			}
			file := page.Path
			if target.Path != "" {
				file = filepath.Join(filepath.Dir(page.Path), target.Path)
			}
			if _, err := os.Stat(file); err != nil {
				t.Errorf("%s links to %s, which does not exist", page.Path, link)
			} else if target.Fragment != "" && strings.HasSuffix(file, ".md") &&
				!manual.Read(t, file).Anchors[target.Fragment] {
				t.Errorf("%s links to %s, where there is no such heading", page.Path, link)
			}
		}
	}
}
