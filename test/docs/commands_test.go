package docs

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/gpupack/gpupack/test/manual"
)

var (
	makeCommand  = regexp.MustCompile(`(?m)^(?:\$ )?make((?: [a-z][a-z-]*)+)(?: |$)`)
	makeTarget   = regexp.MustCompile(`(?m)^([a-z][a-z-]*):`)
	checkoutPath = regexp.MustCompile(
		`(?:^|[\s=])(?:\./)?((?:api|cmd|deployments|docs|hack|internal|pkg|test)/[\w./*-]*[\w*])`)
	testName   = regexp.MustCompile(`\b(?:Test|Fuzz)[A-Z]\w*`)
	fuzzTarget = regexp.MustCompile(`(?m)^func (Fuzz\w+)\(`)
)

// code returns a page's commands and its code within text.
func code(page *manual.Page) []string {
	texts := slices.Clone(page.Spans)
	for _, block := range page.Blocks {
		if block.Language == "sh" || block.Language == "console" {
			texts = append(texts, block.Text)
		}
	}
	return texts
}

func TestMakeTargetsExist(t *testing.T) {
	makefiles := concatenate(t, func(path string) bool { return path == "Makefile" || filepath.Ext(path) == ".mk" })
	targets := map[string]bool{}
	for _, match := range makeTarget.FindAllStringSubmatch(makefiles, -1) {
		targets[match[1]] = true
	}
	for _, page := range manual.All(t, checkout) {
		for _, match := range makeCommand.FindAllStringSubmatch(strings.Join(code(page), "\n"), -1) {
			for target := range strings.FieldsSeq(match[1]) {
				if !targets[target] {
					t.Errorf("%s says make %s, which is no target", page.Path, target)
				}
			}
		}
	}
}

func TestNamedFilesExist(t *testing.T) {
	for _, page := range manual.All(t, checkout) {
		for _, match := range checkoutPath.FindAllStringSubmatch(strings.Join(code(page), "\n"), -1) {
			if files, _ := filepath.Glob(filepath.Join(checkout, match[1])); len(files) == 0 {
				t.Errorf("%s names %s, which does not exist", page.Path, match[1])
			}
		}
	}
}

func TestEveryExampleIsInATest(t *testing.T) {
	tests := concatenate(t, func(path string) bool {
		return isTestFile(path) || strings.HasPrefix(path, "test/scenario/")
	})
	examples, _ := filepath.Glob(checkout + "/deployments/examples/*.yaml")
	if len(examples) == 0 {
		t.Fatal("there are no examples")
	}
	for _, example := range examples {
		if !strings.Contains(tests, filepath.Base(example)+`"`) {
			t.Errorf("no test names %s", example)
		}
	}
}

func TestNamedTestsExist(t *testing.T) {
	tests := concatenate(t, isTestFile)
	for _, page := range manual.All(t, checkout) {
		for _, name := range testName.FindAllString(strings.Join(code(page), "\n"), -1) {
			if !strings.Contains(tests, "\nfunc "+name+"(") {
				t.Errorf("%s names %s, which does not exist", page.Path, name)
			}
		}
	}
}

func TestEveryFuzzTargetIsListed(t *testing.T) {
	page := manual.Read(t, checkout+"/docs/security.md")
	for _, match := range fuzzTarget.FindAllStringSubmatch(concatenate(t, isTestFile), -1) {
		if !slices.Contains(page.Spans, match[1]) {
			t.Errorf("%s lacks %s", page.Path, match[1])
		}
	}
}

func isTestFile(path string) bool { return strings.HasSuffix(path, "_test.go") }

// concatenate returns the text of the checkout's files that are wanted.
func concatenate(t *testing.T, wanted func(path string) bool) string {
	t.Helper()
	var all []byte
	root := os.DirFS(checkout)
	err := fs.WalkDir(root, ".", func(path string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && len(path) > 1 && path[0] == '.':
			return fs.SkipDir
		case entry.IsDir() || !wanted(path):
			return nil
		}
		text, err := fs.ReadFile(root, path)
		all = append(all, text...)
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return string(all)
}
