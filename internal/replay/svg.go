package replay

import (
	"bytes"
	"fmt"
	"math"
)

// The edges of the picture and of the plot in it.
const (
	svgWidth, svgHeight = 720, 400
	plotLeft, plotRight = 64, 696
	plotTop, plotBottom = 48, 344
)

// strokes has a line style for each policy. They can be told apart without colour vision, and in grey.
var strokes = map[Policy]string{
	Stock:     `stroke="#555555" stroke-dasharray="7 4"`,
	Spread:    `stroke="#cc79a7" stroke-dasharray="2 4"`,
	BestFit:   `stroke="#e69f00"`,
	Lookahead: `stroke="#0072b2"`,
}

// chart maps percentages to the plot.
type chart struct {
	bytes.Buffer
	firstDemand, lastDemand, leastAllocated int
}

// SVG draws allocation against demand, with a line for each policy.
func (r *PodReport) SVG() []byte {
	c := newChart(r.Results)
	title := fmt.Sprintf("%s, %s", plural(r.Nodes, "node"), plural(r.GPUs, "GPU"))
	if r.Seeds > 0 {
		title += ", mean of " + plural(r.Seeds, "seed")
	}
	c.linef(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %[1]d %[2]d" width="%[1]d" height="%[2]d" `+
		`role="img" font-family="sans-serif" font-size="13" fill="#222222">`, svgWidth, svgHeight)
	c.linef(`<title>GPUs allocated against GPUs asked for: %s</title>`, title)
	c.linef(`<rect width="100%%" height="100%%" fill="#ffffff"/>`)
	c.linef(`<text x="%d" y="28" font-size="16">GPUs allocated: %s</text>`, plotLeft, title)
	c.axes()
	for _, result := range r.Results {
		fmt.Fprintf(c, `<polyline fill="none" stroke-width="2.5" %s points="`, strokes[result.Policy])
		for demand := c.firstDemand; demand < len(result.Curve); demand++ {
			fmt.Fprintf(c, "%.1f,%.1f ", c.x(demand), c.y(result.Curve[demand]))
		}
		c.linef(`"/>`)
	}
	c.legend(r)
	c.linef(`</svg>`)
	return c.Bytes()
}

// newChart leaves out the start of a run that fills the cluster, where all
// policies place every pod.
func newChart(results []PodResult) *chart {
	const zoomFrom = 70
	last := len(results[0].Curve) - 1
	c := &chart{lastDemand: max((last+9)/10*10, 100)}
	if last >= 100 {
		c.firstDemand, c.leastAllocated = zoomFrom, zoomFrom
		for _, r := range results {
			c.leastAllocated = min(c.leastAllocated, int(math.Round(r.Curve[zoomFrom]))/10*10)
		}
	}
	return c
}

func (c *chart) linef(format string, args ...any) { fmt.Fprintf(c, format+"\n", args...) }

func (c *chart) x(demand int) float64 {
	return plotLeft + (plotRight-plotLeft)*float64(demand-c.firstDemand)/float64(c.lastDemand-c.firstDemand)
}

func (c *chart) y(allocated float64) float64 {
	return plotTop + (plotBottom-plotTop)*(100-allocated)/float64(100-c.leastAllocated)
}

func (c *chart) axes() {
	const grid = `<path d="M%.1f %.1f%s%d" stroke="#e0e0e0"/>`
	for demand := c.firstDemand; demand <= c.lastDemand; demand += 10 {
		c.linef(grid, c.x(demand), float64(plotTop), "V", plotBottom)
		c.linef(`<text x="%.1f" y="%d" text-anchor="middle">%d%%</text>`, c.x(demand), plotBottom+20, demand)
	}
	for allocated := c.leastAllocated; allocated <= 100; allocated += 10 {
		y := c.y(float64(allocated))
		c.linef(grid, float64(plotLeft), y, "H", plotRight)
		c.linef(`<text x="%d" y="%.1f" text-anchor="end">%d%%</text>`, plotLeft-8, y+4, allocated)
	}
	c.linef(`<text x="%d" y="%d" text-anchor="middle">GPUs asked for</text>`, (plotLeft+plotRight)/2, plotBottom+42)
}

func (c *chart) legend(r *PodReport) {
	const left, lineHeight = plotRight - 390, 20
	y := plotBottom - lineHeight*len(r.Results) - 18
	c.linef(`<rect x="%d" y="%d" width="390" height="%d" fill="#ffffff" fill-opacity="0.85"/>`,
		left-8, y-18, plotBottom-y+10)
	row := func(name, allocated, large string) {
		c.linef(`<text x="%d" y="%d">%s</text>`, left+40, y, name)
		c.linef(`<text x="%d" y="%d" text-anchor="end">%s</text>`, left+230, y, allocated)
		c.linef(`<text x="%d" y="%d" text-anchor="end">%s</text>`, left+372, y, large)
		y += lineHeight
	}
	if r.Seeds > 0 {
		row("", "allocated at 100%", "8-GPU pods placed")
	} else {
		row("", "allocated at the end", "8-GPU pods placed")
	}
	for _, result := range r.Results {
		c.linef(`<path d="M%d %dh32" stroke-width="2.5" %s/>`, left, y-4, strokes[result.Policy])
		large := "-"
		if result.LargePods.Arrived > 0 {
			large = fmt.Sprintf("%.0f%%", math.Floor(result.LargePods.Percent()))
		}
		row(string(result.Policy), fmt.Sprintf("%.1f%%", result.AllocatedPercent), large)
	}
}
