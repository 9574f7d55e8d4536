package sim

import (
	"cmp"
	"errors"
	"strings"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"go.yaml.in/yaml/v3"
)

const (
	// The defaults are far below the times of hardware, to keep tests quick.
	defaultCallLatency = 10 * time.Microsecond
	defaultLinkLatency = 100 * time.Microsecond

	// pollInterval is how often a call that waits looks at the machine file.
	pollInterval = 50 * time.Millisecond
	// shortestSleep is about the resolution of timers.
	shortestSleep = time.Millisecond
)

// duration is written as Go writes one, such as 30ms.
type duration time.Duration

func (d *duration) UnmarshalYAML(node *yaml.Node) error {
	parsed, err := time.ParseDuration(strings.ToLower(strings.TrimSpace(node.Value)))
	if err != nil || parsed < 0 {
		return errors.New("want a length of time, such as 30ms")
	}
	*d = duration(parsed)
	return nil
}

// latencySpec is the machine file's latency key.
type latencySpec struct {
	Call   *duration `yaml:"call,omitempty"`
	Link   *duration `yaml:"link,omitempty"`
	System *duration `yaml:"system,omitempty"`
}

// latency is how long a call takes: about one GPU, about one of its NVLinks, or
// about the machine.
type latency struct {
	call, link, system time.Duration
}

func (s latencySpec) withDefaults() latency {
	call := cmp.Or(s.Call, new(duration(defaultCallLatency)))
	return latency{
		call:   time.Duration(*call),
		link:   time.Duration(*cmp.Or(s.Link, new(duration(defaultLinkLatency)))),
		system: time.Duration(*cmp.Or(s.System, call)),
	}
}

func (m *machine) callLatency(slot int) time.Duration {
	if own := m.conditions[slot].Latency; own != nil {
		return time.Duration(*own)
	}
	return m.latency.call
}

func (m *machine) hangs(slot int) bool {
	return m.conditions[slot].Hung && !m.conditions[slot].Lost && !m.cards[slot].removed
}

// delay sleeps for as long as the machine file says, even if that changes
// meanwhile. The caller holds the simulator's lock, as for waitWhile.
func (l *library) delay(length func(*machine) time.Duration) {
	for start := time.Now(); l.status() == gonvml.SUCCESS; {
		left := length(l.sim.machine) - time.Since(start)
		if left <= 0 {
			return
		}
		l.sim.sleep(min(left, pollInterval))
		if left > pollInterval {
			l.refresh()
		}
	}
}

// waitWhile blocks until the machine file no longer meets a condition, or the
// library has no driver under it.
func (l *library) waitWhile(condition func(*machine) bool) gonvml.Return {
	for l.status() == gonvml.SUCCESS && condition(l.sim.machine) {
		l.sim.sleep(pollInterval)
		l.refresh()
	}
	return l.status()
}

// sleep releases the simulator's lock while it waits, so that other calls can run.
func (s *simulator) sleep(length time.Duration) {
	s.mu.Unlock()
	defer s.mu.Lock()
	end := time.Now().Add(length)
	if length >= shortestSleep {
		time.Sleep(length)
	}
	for time.Now().Before(end) {
		// This spins, because a timer would round microseconds up to a millisecond.
	}
}
