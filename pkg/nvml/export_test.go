package nvml

import "time"

// SetPollWait sets how long Discover and other calls wait for a slow driver.
func (c *Client) SetPollWait(wait time.Duration) {
	c.timing.poll, c.timing.firstPoll, c.timing.firstLinks, c.timing.stall = wait, wait, wait, wait
}

// SetSilenceLimit sets how long a GPU may be silent before it is lost.
func (c *Client) SetSilenceLimit(limit time.Duration) { c.timing.silence = limit }

// SetSampleInterval sets the pause between checks of single links.
func (c *Client) SetSampleInterval(interval time.Duration) { c.timing.sample = interval }
