package check

import (
	"slices"
	"strings"
	"time"
)

// reportDelay is how long after a fault's end the soak may still learn of a pod that the fault made
// fail. The API server may be down meanwhile, and a kubelet retries its report only every ten seconds.
const reportDelay = 30 * time.Second

// watchDelay is how long the scheduler may take to learn of a fault.
const watchDelay = 500 * time.Millisecond

// Fault is a kind of injected fault for which a kubelet may fail a device plugin's pod.
type Fault string

// The faults that excuse a failed pod. None of them excuses a pod with a claim.
const (
	Reboot      Fault = "a reboot"
	KubeletKill Fault = "a kubelet's kill"
	PluginKill  Fault = "a device plugin's kill"
	BrokenGPU   Fault = "a GPU's failure"
)

// What the kubelet says when it does not admit a pod.
const (
	noHealthyDevices   = "no healthy devices present"
	unregistered       = "cannot allocate unregistered device"
	noLongerHealthy    = "previously allocated devices are no longer healthy"
	tooFewDevices      = "requested number of devices unavailable"
	notAllocatable     = "Node didn't have enough resource: nvidia.com/"
	pluginDisconnected = "rpc error: code = Unavailable"
)

// excuse says which pods may fail after a fault, and with which messages.
type excuse struct {
	messages []string
	// evenIfStarted, if set, covers some pods that have run.
	evenIfStarted func(*pod) bool
	// ifBoundBefore has further messages, for a pod that was bound before the scheduler could know.
	ifBoundBefore []string
}

var excuses = map[Fault]excuse{
	// The kubelet admits its pods again before the plugin, itself a pod, has registered.
	Reboot: {
		messages:      []string{noHealthyDevices, unregistered, notAllocatable},
		evenIfStarted: func(*pod) bool { return true },
	},
	// A restarted kubelet admits its pods again, and skips the check for healthy devices only for running
	// containers.
	KubeletKill: {
		messages:      []string{noHealthyDevices, notAllocatable},
		evenIfStarted: func(p *pod) bool { return p.InitGPUs > 0 },
		// It also counts the devices of ended pods as in use, until it has admitted the other pods.
		ifBoundBefore: []string{tooFewDevices},
	},
	// These two faults fail pods that were bound before the scheduler could know of them.
	PluginKill: {messages: []string{noHealthyDevices, pluginDisconnected}},
	BrokenGPU:  {messages: []string{tooFewDevices, noHealthyDevices, noLongerHealthy}},
}

// injection is one fault on one node. It has no end while it is being injected.
type injection struct {
	fault Fault
	node  string
	// resource is text that the kubelet's message must have, if the fault hit only one resource.
	resource     string
	began, ended time.Time
}

// Injecting is called before a fault, and the function that it returns after it.
func (c *Checker) Injecting(fault Fault, node string) (done func()) {
	return c.inject(&injection{fault: fault, node: node})
}

// BreakingGPU is [Checker.Injecting] for a GPU whose resources start with a prefix.
func (c *Checker) BreakingGPU(node, resourcePrefix string) (done func()) {
	return c.inject(&injection{fault: BrokenGPU, node: node, resource: resourcePrefix})
}

func (c *Checker) inject(i *injection) (done func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i.began = c.clock.Now()
	c.injections = append(c.injections, i)
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		i.ended = c.clock.Now()
	}
}

// suspects lists the recent faults that could have made a pod fail, the latest first.
func (c *Checker) suspects(p *pod, node string) []*injection {
	var faults []*injection
	for _, i := range slices.Backward(c.injections) {
		recent := i.node == node && (i.ended.IsZero() || c.clock.Since(i.ended) < reportDelay)
		covers := excuses[i.fault].evenIfStarted
		if recent && p.Limit && !p.byDRA && (!p.ran || covers != nil && covers(p)) {
			faults = append(faults, i)
		}
	}
	return faults
}

func (i *injection) explains(message string, bound time.Time) bool {
	says := func(text string) bool { return strings.Contains(message, text) }
	known := excuses[i.fault].messages
	if bound.Before(i.began.Add(watchDelay)) {
		known = slices.Concat(known, excuses[i.fault].ifBoundBefore)
	}
	return says(i.resource) && slices.ContainsFunc(known, says)
}

// Failed is called for a pod that a kubelet has not admitted.
func (c *Checker) Failed(name, node, message string, bound time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	p := c.pods[name]
	p.unexplained = ""
	c.lose(p, loss{})
	for _, i := range c.suspects(p, node) {
		if i.explains(message, bound) {
			c.counts.Failed[i.fault]++
			return
		}
	}
	c.violated(NoPodLost, "no fault explains why the kubelet of %s failed pod %s: %s", node, name, message)
}

// Unexplained reports whether a pod's container has ended just after its kubelet's
// restart. A kubelet that refuses a running pod does not always mark it as failed, so
// the caller must find what it said, and call [Checker.Failed].
func (c *Checker) Unexplained(name string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.pods[name].unexplained != ""
}

// Evicted is called for a pod that is terminating, though the soak has not deleted it.
func (c *Checker) Evicted(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch p := c.pods[name]; {
	case c.hadDeadGPU(p):
		c.counts.EvictedForDeadGPU++
	case c.isRunning(name):
		c.violated(Undisturbed, "pod %s was evicted, though its GPU works", name)
	default:
		c.counts.EvictedUnstarted++
	}
	c.lose(c.pods[name], loss{})
}

// Hangs reports whether a pod was running on a dead GPU in the last snapshot.
func (c *Checker) Hangs(name string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for node, holders := range c.running {
		for _, h := range holders {
			if h.Pod == name && slices.ContainsFunc(h.GPUs, func(gpu int) bool { return c.dead[nodeGPU{node, gpu}] }) {
				return true
			}
		}
	}
	return false
}

func (c *Checker) hadDeadGPU(p *pod) bool { return c.clock.Since(p.lastOnDeadGPU) < reportDelay }

// judgeEnd checks a container that was running in the last snapshot, and has since ended.
func (c *Checker) judgeEnd(h holder) {
	switch {
	case h.pod.ending, c.hadDeadGPU(h.pod):
	case slices.ContainsFunc(c.suspects(h.pod, h.Node), func(i *injection) bool { return i.fault == KubeletKill }):
		h.pod.unexplained = h.String()
	default:
		c.violated(Undisturbed, "the container of %s ended", h)
	}
}
