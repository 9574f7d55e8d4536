package check

import "time"

// The settings that the soak gives the scheduler.
const (
	MoveTimeout    = 20 * time.Second
	ReserveTimeout = 20 * time.Second
)

// longestHold allows for a few of those timeouts, one for each victim, and then for
// the minute by which a hold outlives a leader that is killed.
const longestHold = 3 * time.Minute

// Hold is what the soak reads of a Node's annotation.
type Hold struct {
	ID       string `json:"id"`
	Reason   string `json:"reason"`
	Priority int32  `json:"priority"`
	For      struct {
		Name string `json:"name"`
	} `json:"for"`
}

// Held is called whenever a node is seen to have a hold.
func (c *Checker) Held(node string, h Hold) {
	c.mu.Lock()
	defer c.mu.Unlock()
	since, seen := c.heldSince[h.ID]
	switch {
	case !seen:
		c.heldSince[h.ID] = c.clock.Now()
		c.counts.Holds[h.Reason]++
	case c.clock.Since(since) > longestHold:
		c.violated(HoldsEnd, "%s has the hold %s for %s after more than %s", node, h.ID, h.For.Name, longestHold)
	}
}
