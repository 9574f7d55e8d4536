package standin

import (
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"
)

//go:embed driver/caps.c
var capsSource string

// Cap is one call that limited a cgroup's GPU memory.
type Cap struct {
	GPU, Cgroup string
	Soft, Hard  uint64
	// Process names one that the cgroup had at that moment, or is "-".
	Process string
}

// Caps lists the caps that have been set, oldest first.
func (r Root) Caps() ([]Cap, error) {
	content, err := os.ReadFile(r.Path("caps"))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	var caps []Cap
	for line := range strings.Lines(string(content)) {
		var c Cap
		if _, err := fmt.Sscan(line, &c.GPU, &c.Cgroup, &c.Soft, &c.Hard, &c.Process); err != nil {
			return nil, err
		}
		caps = append(caps, c)
	}
	return caps, nil
}

// RefuseCaps has the calls for caps answer NOT_SUPPORTED, or work again.
func (r Root) RefuseCaps(refuse bool) error {
	if !refuse {
		return os.Remove(r.Path("refuse-caps"))
	}
	return os.WriteFile(r.Path("refuse-caps"), []byte("yes"), 0o644)
}
