package cli

import (
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/term"
)

// progressLine shows how far a long command is. On a terminal it rewrites one
// line, and in a log it adds a line now and then. A quick command shows nothing.
type progressLine struct {
	out      io.Writer
	terminal bool
	now      func() time.Time

	mu          sync.Mutex
	start, last time.Time
}

func newProgressLine(out io.Writer, now func() time.Time) *progressLine {
	file, ok := out.(*os.File)
	start := now()
	return &progressLine{out: out, terminal: ok && term.IsTerminal(int(file.Fd())), now: now, start: start, last: start}
}

const eraseLine = "\r\x1b[K"

func (p *progressLine) update(done, total int) {
	interval, prefix, suffix := 5*time.Second, "", "\n"
	if p.terminal {
		interval, prefix, suffix = 250*time.Millisecond, eraseLine, ""
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	now := p.now()
	if now.Sub(p.last) < interval {
		return
	}
	p.last = now
	fmt.Fprintf(p.out, "%sReplaying: %d%% after %s%s",
		prefix, 100*done/total, now.Sub(p.start).Round(time.Second), suffix)
}

func (p *progressLine) finish() {
	if p.terminal && p.last != p.start {
		fmt.Fprint(p.out, eraseLine)
	}
}
