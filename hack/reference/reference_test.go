package main

import (
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"
	"github.com/spf13/pflag"

	"github.com/gpupack/gpupack/internal/config"
)

func TestValues(t *testing.T) {
	var p page
	err := p.values([]byte(`
# The <name>,
# or a|b.
name: ""
# A group.
group:
  # One value.
  resources:
    requests: {cpu: 10m}
  inner:
    # A heading.

    # A list.
    list: [a, b]
`))
	if err != nil {
		t.Fatal(err)
	}
	want := strings.ReplaceAll(`| Value | Default | Meaning |
|---|---|---|
| 'name' | '""' | The \<name>, or a\|b. |

## group

A group.

| Value | Default | Meaning |
|---|---|---|
| 'group.resources' | '{requests: {cpu: 10m}}' | One value. |
| 'group.inner.list' | '[a, b]' | A list. |
`, "'", "`")
	if diff := cmp.Diff(want, p.String()); diff != "" {
		t.Errorf("page (-want +got):\n%s", diff)
	}
}

func TestAValueNeedsAComment(t *testing.T) {
	err := new(page).values([]byte("group:\n  # Described.\n  a: 1\n  b: 2\n"))
	if err == nil || !strings.Contains(err.Error(), "line 4: group.b needs a comment") {
		t.Errorf("got the error %v, want the key and its line", err)
	}
}

func TestMetrics(t *testing.T) {
	source := fstest.MapFS{
		"good/a.go": {Data: []byte(`package a
			var _ = prometheus.NewDesc("gpupack_c_total", "Two " + "parts.", []string{"x"}, nil)
			var _ = metrics.NewHistogramVec(&metrics.HistogramOpts{Name: "gpupack_b", Help: "B."}, []string{"y"})
			func f() { factory.NewGauge(prometheus.GaugeOpts{Name: "gpupack_a", Help: "A.",
				ConstLabels: prometheus.Labels{"z": z}}).Set(1) }`)},
		"good/a_test.go": {Data: []byte(`package a; const name = "gpupack_a"`)},
		"bad/a.go":       {Data: []byte(`package a; const name = "gpupack_a"`)},
	}
	got, err := metricRows(source, []string{"good"})
	if err != nil {
		t.Fatal(err)
	}
	want := [][]string{
		{"`gpupack_a`", "gauge", "`z`", "A."},
		{"`gpupack_b`", "histogram", "`y`", "B."},
		{"`gpupack_c_total`", "counter", "`x`", "Two parts."},
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("rows (-want +got):\n%s", diff)
	}
	if _, err := metricRows(source, []string{"bad"}); err == nil || !strings.Contains(err.Error(), "bad/a.go:1") {
		t.Errorf("got the error %v, want the place of the name that was not read", err)
	}
}

func TestFlagRow(t *testing.T) {
	t.Setenv("HOME", "/home/someone")
	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.StringP("cache", "c", "/home/someone/.kube/cache", "A `folder` for caches.")
	config.BindEnv(flags, "cache", "CACHE", "OLD_CACHE")
	want := []string{"`-c`, `--cache folder`, `$CACHE`, `$OLD_CACHE`", "`~/.kube/cache`", "A folder for caches."}
	if diff := cmp.Diff(want, flagRow(flags.Lookup("cache"))); diff != "" {
		t.Errorf("row (-want +got):\n%s", diff)
	}
}
