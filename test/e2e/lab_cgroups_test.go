package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gpupack/gpupack/test/lab"
)

func TestLabCgroupsNameTheNodeAndThePod(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{Plugin: 1})
	c := e.Run("job")
	proc, err := e.Plugin[0].Path(t.Context(), "/proc")
	e.Must(err)
	files, err := filepath.Glob(filepath.Join(proc, "[0-9]*", "cgroup"))
	e.Must(err)

	want := "/" + c.Node + "/kubepods/burstable/pod" + string(c.PodUID) + "/"
	var processes int
	for _, file := range files {
		// Other processes come and go.
		if text, err := os.ReadFile(file); err == nil && strings.Contains(string(text), want) {
			processes++
		}
	}
	if processes != 2 {
		t.Errorf("%d processes are in %s, want the container's and the sandbox's", processes, want)
	}
}
