package apicluster

import (
	"context"
	"testing"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// StartApart is [Start] in a folder of the test's own. Parallel tests then need
// not take turns, but the control plane's logs go when the test ends.
func StartApart(tb testing.TB) *Cluster {
	tb.Helper()
	l, err := lab.Start(tb.Context(), lab.Options{ControlPlaneOnly: true, Dir: tb.TempDir()})
	lab.Require(tb, err)
	c := &Cluster{l, tb}
	tb.Cleanup(func() { c.Must(l.Stop(context.Background())) })
	c.Create(AsObjects(objects.Classes())...)
	return c
}
