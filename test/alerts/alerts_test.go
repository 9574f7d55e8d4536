// Package alerts tests the chart's alert rules, and the manual's queries, with promtool.
package alerts

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/gpupack/gpupack/test/manual"
)

const (
	cases = "testdata/alerts.yaml"
	page  = "../../docs/monitoring.md"
)

func TestAlertsFireWhenTheyShould(t *testing.T) {
	alertNames(t) // Reading the rules makes a change to them void a cached result.
	runPromtool(t, cases)
}

func TestDocumentedQueriesCountGPUHours(t *testing.T) {
	text := readFile(t, "testdata/gpu-hours.yaml")
	for _, block := range manual.Read(t, page).Under(t, "GPU-hours", "promql") {
		for query := range strings.SplitSeq(block, "\n\n") {
			comment, _, _ := strings.Cut(query, "\n")
			placeholder := "expr: " + strconv.Quote(comment)
			if !strings.Contains(text, placeholder) {
				t.Errorf("no case has the query %q", query)
			}
			text = strings.Replace(text, placeholder, "expr: "+strconv.Quote(query), 1)
		}
	}
	// A case that the page lacks keeps its comment, which promtool refuses as a query.
	filled := filepath.Join(t.TempDir(), "gpu-hours.yaml")
	if err := os.WriteFile(filled, []byte(text), 0o600); err != nil {
		t.Fatal(err)
	}
	runPromtool(t, filled)
}

func runPromtool(t *testing.T, file string) {
	t.Helper()
	if _, err := exec.LookPath("promtool"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("promtool is not in PATH: run make test-unit")
	}
	if out, err := exec.CommandContext(t.Context(), "promtool", "test", "rules", file).CombinedOutput(); err != nil {
		t.Errorf("promtool: %v\n%s", err, out)
	}
}

func TestEveryAlertIsTestedAndDocumented(t *testing.T) {
	for _, path := range []string{cases, page} {
		text := readFile(t, path)
		for _, name := range alertNames(t) {
			if !strings.Contains(text, name) {
				t.Errorf("%s lacks %s", path, name)
			}
		}
	}
}

func alertNames(t *testing.T) []string {
	t.Helper()
	files, err := filepath.Glob("../../deployments/helm/gpupack/monitoring/*-alerts.yaml")
	if err != nil || len(files) == 0 {
		t.Fatalf("found no rules: %v", err)
	}
	var names []string
	for _, file := range files {
		for _, found := range regexp.MustCompile(`- alert: (\w+)`).FindAllStringSubmatch(readFile(t, file), -1) {
			names = append(names, found[1])
		}
	}
	return names
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}
