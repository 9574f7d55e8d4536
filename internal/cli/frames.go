package cli

import (
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/gpupack/gpupack/internal/cli/screen"
)

// frameWriter writes the answers of --watch that differ from the one before.
type frameWriter struct {
	out    io.Writer
	format *format
	last   string
}

func (w *frameWriter) show(a answer) error {
	frame, err := w.format.render(w.out, a)
	if err != nil || frame == w.last {
		return err
	}
	first := w.last == ""
	w.last = frame
	switch width, height, terminal := terminalSize(w.out); {
	case terminal && w.format.isText():
		frame = clearScreen + crop(frame, width, height)
	case *w.format == formatYAML:
		frame = "---\n" + frame
	case !first && w.format.isText():
		frame = "\n" + frame
	}
	_, err = io.WriteString(w.out, frame)
	return err
}

const clearScreen = "\x1b[H\x1b[2J"

// crop keeps the top of a frame from scrolling off the terminal.
func crop(frame string, width, height int) string {
	lines := slices.Collect(strings.Lines(frame))
	rows := 0
	for i, line := range lines {
		// The notice and the cursor take a row each.
		rows += screen.Rows(line, width)
		if rows > height-2 && (i < len(lines)-1 || rows >= height) {
			return strings.Join(lines[:i], "") + fmt.Sprintf("(%s not shown)\n", screen.Count(len(lines)-i, "line"))
		}
	}
	return frame
}
