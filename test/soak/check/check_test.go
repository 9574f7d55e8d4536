package check

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/test/lab"
)

const gi = 1 << 30

// given is a pod, and what its container has.
type given struct {
	Ask

	gpus []int
	// instance is the ID of its MIG instance, if it is above zero.
	instance int
	told     int64
	// daemon is the MPS daemon that it reaches.
	daemon  string
	deleted bool
}

func limit(gpus ...int) given { return given{Ask: Ask{Limit: true, GPUs: len(gpus)}, gpus: gpus} }
func claim(gpu int) given     { return given{Ask: Ask{GPUs: 1}, gpus: []int{gpu}, told: 80 * gi} }

func share(gpu int, size int64) given {
	return given{Ask: Ask{ShareBytes: size * gi}, gpus: []int{gpu}, told: size * gi}
}

func mpsShare(percent int) given {
	return share(0, 1).with(func(g *given) { g.ComputePercent, g.daemon = percent, "first" })
}

func slice(instance int) given {
	return given{Ask: Ask{Profile: "1g.10gb"}, gpus: []int{2}, instance: instance}
}

func (g given) with(change func(*given)) given {
	change(&g)
	return g
}

func deleted(g *given) { g.deleted = true }
func common(g *given)  { g.SharedClaim = "common" }
func byLimit(g *given) { g.Limit = true }

// snapshotOf returns a node with two whole GPUs and one with two MIG instances.
func snapshotOf(pods ...given) *Snapshot {
	snapshot := &Snapshot{Node: "n", GPUs: []GPU{{MemoryBytes: 80 * gi}, {MemoryBytes: 80 * gi}, {
		MemoryBytes: 80 * gi, MIGEnabled: true,
		Instances: map[int]Instance{7: {"1g.10gb", "MIG-a"}, 8: {"1g.10gb", "MIG-b"}},
	}}}
	snapshot.Daemons = map[string]string{}
	for i, g := range pods {
		c := lab.Container{Node: "n", Pod: fmt.Sprint(i), ID: fmt.Sprint(i), Name: lab.MainContainer, GPUs: g.gpus}
		if g.told != 0 {
			c.Env = map[string]string{"GPUPACK_MEMORY_BYTES": fmt.Sprint(g.told)}
		}
		if g.daemon != "" {
			snapshot.Daemons[c.ID], c.Env["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = g.daemon, fmt.Sprint(g.ComputePercent)
		}
		if first := 3 + 2*135 + 9*g.instance; g.instance > 0 {
			c.Devices = []string{
				fmt.Sprint("/dev/nvidia-caps/nvidia-cap", first), fmt.Sprint("/dev/nvidia-caps/nvidia-cap", first+1),
			}
		}
		snapshot.Containers = append(snapshot.Containers, c)
	}
	return snapshot
}

func newChecker(pods ...given) (*Checker, *[]Invariant) {
	var found []Invariant
	c := New(func(err error) {
		violation, _ := errors.AsType[Violation](err)
		found = append(found, violation.Invariant)
	}, clocktesting.NewFakeClock(time.Now()))
	for i, g := range pods {
		c.Creating(fmt.Sprint(i), g.Ask, Terms{})
		if g.deleted {
			c.Deleting(fmt.Sprint(i))
		}
	}
	return c, &found
}

func wantCounts(t *testing.T, c *Checker, want Counts) {
	t.Helper()
	if diff := cmp.Diff(want, c.Counts(), cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("counts (-want +got):\n%s", diff)
	}
}

func wait(c *Checker, duration time.Duration) {
	if clock, ok := c.clock.(*clocktesting.FakeClock); ok {
		clock.Step(duration)
	}
}

func TestMPS(t *testing.T) {
	reaching := func(daemon string) given { return mpsShare(60).with(func(g *given) { g.daemon = daemon }) }
	for name, test := range map[string]struct {
		first, then []given
		want        []Invariant
	}{
		"compute that fills a GPU": {first: []given{mpsShare(60), mpsShare(40)}},
		"compute past capacity":    {first: []given{mpsShare(60), mpsShare(41)}, want: []Invariant{WithinCapacity}},
		"no daemon":                {first: []given{reaching("")}, want: []Invariant{AsAsked}},
		"another daemon": {
			first: []given{reaching("first")}, then: []given{reaching("second")}, want: []Invariant{Undisturbed},
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, found := newChecker(test.first...)
			c.Observe(snapshotOf(test.first...))
			if test.then != nil {
				c.Observe(snapshotOf(test.then...))
			}
			if diff := cmp.Diff(test.want, *found); diff != "" {
				t.Errorf("violations (-want +got):\n%s", diff)
			}
		})
	}
}

func TestOneLook(t *testing.T) {
	for name, test := range map[string]struct {
		pods []given
		want []Invariant
	}{
		"all apart":              {pods: []given{limit(0), claim(1), slice(7), slice(8)}},
		"shares that fill a GPU": {pods: []given{share(0, 50), share(0, 30)}},
		"one claim in two pods":  {pods: []given{claim(0).with(common), claim(0).with(common)}},
		"one share in two pods":  {pods: []given{share(0, 50).with(common), share(0, 50).with(common)}},
		"two limits":             {pods: []given{limit(0, 1), limit(1)}, want: []Invariant{Exclusive}},
		"a limit and a claim":    {pods: []given{limit(0), claim(0)}, want: []Invariant{Exclusive}},
		"a claim and a share":    {pods: []given{claim(0), share(0, 1)}, want: []Invariant{Exclusive}},
		"one slice twice":        {pods: []given{slice(7), slice(7)}, want: []Invariant{Exclusive}},
		"a slice and a share":    {pods: []given{slice(7), share(2, 1)}, want: []Invariant{AsAsked, Exclusive}},
		"shares past capacity": {
			pods: []given{share(0, 30), share(0, 30), share(0, 30)}, want: []Invariant{WithinCapacity},
		},
		"no GPU": {
			pods: []given{limit(0).with(func(g *given) { g.gpus = nil })}, want: []Invariant{AsAsked},
		},
		"another amount": {
			pods: []given{share(0, 30).with(func(g *given) { g.told = gi })}, want: []Invariant{AsAsked},
		},
		"another profile": {
			pods: []given{slice(7).with(func(g *given) { g.Profile = "3g.40gb" })}, want: []Invariant{AsAsked},
		},
		"an instance that is gone": {pods: []given{slice(9)}, want: []Invariant{AsAsked}},
		"a deleted limit":          {pods: []given{limit(0, 1).with(deleted), limit(0)}, want: []Invariant{Exclusive}},
		"a deleted slice": {
			pods: []given{slice(7).with(byLimit), slice(7).with(byLimit).with(deleted)}, want: []Invariant{Exclusive},
		},
		"a deleted claim": {pods: []given{claim(0).with(deleted), claim(0)}, want: []Invariant{Exclusive}},
	} {
		t.Run(name, func(t *testing.T) {
			c, found := newChecker(test.pods...)
			c.Observe(snapshotOf(test.pods...))
			c.Observe(snapshotOf(test.pods...))
			if diff := cmp.Diff(test.want, *found); diff != "" {
				t.Errorf("violations (-want +got):\n%s", diff)
			}
			wantCounts(t, c, Counts{Ran: len(test.pods)})
		})
	}
}

func TestWhatFollowsALook(t *testing.T) {
	pods := []given{limit(0), slice(7)}
	changed := func(change func(*Snapshot)) func(*Checker) {
		return func(c *Checker) {
			snapshot := snapshotOf(pods...)
			change(snapshot)
			c.Observe(snapshot)
		}
	}
	newPodOnGPU1 := func(c *Checker) {
		c.Creating("2", limit(1).Ask, Terms{})
		c.Observe(snapshotOf(append(pods, limit(1))...))
	}
	for name, test := range map[string]struct {
		then   func(*Checker)
		want   []Invariant
		counts Counts
	}{
		"a container ends": {
			then: func(c *Checker) { c.Observe(snapshotOf(pods[0])) }, want: []Invariant{Undisturbed},
		},
		"a container restarts": {
			then: changed(func(l *Snapshot) { l.Containers[0].ID = "new" }), want: []Invariant{Undisturbed},
		},
		"an instance is remade": {
			then: changed(func(l *Snapshot) { l.GPUs[2].Instances[7] = Instance{"1g.10gb", "MIG-c"} }),
			want: []Invariant{Undisturbed},
		},
		"a held GPU is sliced": {
			then: changed(func(l *Snapshot) { l.GPUs[0].MIGEnabled = true }), want: []Invariant{Undisturbed},
		},
		"a pod is deleted":         {then: func(c *Checker) { c.Deleting("1"); c.Observe(snapshotOf(pods[0])) }},
		"a node reboots":           {then: func(c *Checker) { c.PoweredOff("n"); c.Observe(snapshotOf()) }},
		"a working pod is evicted": {then: func(c *Checker) { c.Evicted("0") }, want: []Invariant{Undisturbed}},
		"a waiting pod is evicted": {
			then: func(c *Checker) { c.Creating("2", Ask{}, Terms{}); c.Evicted("2") }, counts: Counts{EvictedUnstarted: 1},
		},
		"a dead GPU's pod is evicted": {
			then: func(c *Checker) {
				c.Dying("n", 2)
				c.Observe(snapshotOf(pods...))
				c.Observe(snapshotOf(pods[0]))
				c.Evicted("1")
			},
			counts: Counts{EvictedForDeadGPU: 1},
		},
		"long after it was repaired": {
			then: func(c *Checker) {
				c.Dying("n", 2)
				c.Observe(snapshotOf(pods...))
				c.Repairing("n", 2)
				wait(c, reportDelay)
				c.Observe(snapshotOf(pods[0]))
			},
			want: []Invariant{Undisturbed},
		},
		"a held GPU fails": {then: func(c *Checker) { c.KnownUnhealthy("n", 0); c.Observe(snapshotOf(pods...)) }},
		"an unhealthy GPU goes out": {
			then: func(c *Checker) { c.KnownUnhealthy("n", 1); newPodOnGPU1(c) },
			want: []Invariant{NotSick}, counts: Counts{Ran: 1},
		},
		"a repaired GPU goes out": {
			then:   func(c *Checker) { c.KnownUnhealthy("n", 1); c.Repairing("n", 1); newPodOnGPU1(c) },
			counts: Counts{Ran: 1},
		},
		"another node's is unhealthy": {
			then: func(c *Checker) { c.KnownUnhealthy("m", 1); newPodOnGPU1(c) }, counts: Counts{Ran: 1},
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, found := newChecker(pods...)
			c.Observe(snapshotOf(pods...))
			test.then(c)
			if diff := cmp.Diff(test.want, *found); diff != "" {
				t.Errorf("violations (-want +got):\n%s", diff)
			}
			test.counts.Ran += len(pods)
			wantCounts(t, c, test.counts)
		})
	}
}

func withInit(g *given) { g.InitGPUs = 1 }

func TestWhatExcusesAFailedPod(t *testing.T) {
	for name, test := range map[string]struct {
		pod     given
		ran     bool
		fault   Fault
		node    string
		later   time.Duration
		message string
		excused bool
	}{
		"a reboot": {
			pod: limit(0), ran: true, fault: Reboot, node: "n", message: noHealthyDevices, excused: true,
		},
		"no fault":       {pod: limit(0), message: noHealthyDevices},
		"another node's": {pod: limit(0), fault: Reboot, node: "m", message: noHealthyDevices},
		"an old one": {
			pod: limit(0), fault: Reboot, node: "n", later: reportDelay, message: noHealthyDevices,
		},
		"another message": {
			pod: limit(0), fault: Reboot, node: "n", message: "allocate nvidia.com/gpu: unknown device",
		},
		"another fault's message": {pod: limit(0), fault: PluginKill, node: "n", message: tooFewDevices},
		"a claim":                 {pod: claim(0), fault: Reboot, node: "n", message: noHealthyDevices},
		"a limit that DRA served": {
			pod: claim(0).with(byLimit), ran: true, fault: Reboot, node: "n", message: notAllocatable,
		},
		"a new pod, and no plugin": {
			pod: limit(0), fault: PluginKill, node: "n", message: noHealthyDevices, excused: true,
		},
		"a running pod, and no plugin": {
			pod: limit(0), ran: true, fault: PluginKill, node: "n", message: noHealthyDevices,
		},
		"a new pod, and a broken GPU": {
			pod: limit(0), fault: BrokenGPU, node: "n", message: tooFewDevices, excused: true,
		},
		"an init container": {
			pod: limit(0).with(withInit), ran: true, fault: KubeletKill,
			node: "n", message: noHealthyDevices, excused: true,
		},
		"bound as the kubelet exits": {
			pod: limit(0), fault: KubeletKill, node: "n", message: tooFewDevices, excused: true,
		},
		"bound while it is away": {
			pod: limit(0), fault: KubeletKill, node: "n", later: time.Second, message: tooFewDevices,
		},
		"no init container": {
			pod: limit(0), ran: true, fault: KubeletKill, node: "n", message: noHealthyDevices,
		},
	} {
		t.Run(name, func(t *testing.T) {
			c, found := newChecker(test.pod)
			if test.ran {
				c.Observe(snapshotOf(test.pod))
			}
			c.Injecting(test.fault, test.node)()
			wait(c, test.later)
			c.Failed("0", "n", "Pod was rejected: "+test.message, c.clock.Now())
			counted := c.Counts().Failed[test.fault] == 1
			if counted != test.excused || (len(*found) == 0) != test.excused {
				t.Errorf("counted is %t with violations %v, but excused should be %t", counted, *found, test.excused)
			}
		})
	}
}

func TestABrokenGPUExcusesOnlyItsOwnResource(t *testing.T) {
	for prefix, excused := range map[string]bool{"nvidia.com/gpu": true, "nvidia.com/mig-": false} {
		c, found := newChecker(limit(0))
		c.BreakingGPU("n", prefix)()
		c.Failed("0", "n", tooFewDevices+" for nvidia.com/gpu", c.clock.Now())
		if (len(*found) == 0) != excused {
			t.Errorf("with a broken %s, the violations are %v", prefix, *found)
		}
	}
}

func TestAnEndAfterAKubeletRestartNeedsItsMessage(t *testing.T) {
	for _, explained := range []bool{true, false} {
		pod := limit(0).with(withInit)
		c, found := newChecker(pod)
		c.Observe(snapshotOf(pod))
		c.Injecting(KubeletKill, "n")()
		c.Observe(snapshotOf())
		if !c.Unexplained("0") {
			t.Fatal("the end needs no explanation")
		}
		if explained {
			c.Failed("0", "n", noHealthyDevices, c.clock.Now())
		}
		c.Deleting("0")
		if (len(*found) == 0) != explained {
			t.Errorf("explained is %t, and the violations are %v", explained, *found)
		}
	}
}

func TestRoom(t *testing.T) {
	pods := []given{share(0, 30), slice(7)}
	c, _ := newChecker(pods...)
	snapshot := snapshotOf(pods...)
	for name, test := range map[string]struct {
		ask         Ask
		plugin, dra int
	}{
		"a limit":        {limit(0).Ask, 1, 1},
		"a limit of two": {limit(0, 1).Ask, 0, 0},
		"an init of two": {Ask{Limit: true, GPUs: 1, InitGPUs: 2}, 0, 0},
		"a claim":        {claim(0).Ask, 0, 1},
		"a share":        {share(0, 25).Ask, 0, 2 + 3},
		"a MIG claim":    {slice(0).Ask, 0, 1 + 1},
		"a MIG limit":    {slice(0).with(byLimit).Ask, 1, 0},
	} {
		plugin, dra := c.Room(snapshot, test.ask, false), c.Room(snapshot, test.ask, true)
		if plugin != test.plugin || dra != test.dra {
			t.Errorf("%s: room for %d by the plugin and %d by DRA, want %d and %d",
				name, plugin, dra, test.plugin, test.dra)
		}
	}
}

func TestGPUOfAnEndedInitContainerIsNoRoom(t *testing.T) {
	pod := limit(0).with(func(g *given) { g.InitGPUs = 2 })
	c, _ := newChecker(pod)
	for _, ask := range []given{limit(0), share(0, 10), slice(0).with(func(g *given) { g.Profile = "2g.20gb" })} {
		if room := c.Room(snapshotOf(pod), ask.Ask, true); room != 0 {
			t.Errorf("room for %d of %+v, want none", room, ask.Ask)
		}
	}
}

func TestGrowth(t *testing.T) {
	before := Usage{"c", 50, 12, 40 << 20}
	for name, test := range map[string]struct {
		after Usage
		want  Invariant
	}{
		"a little of each": {Usage{"c", 52, 13, 44 << 20}, ""},
		"goroutines":       {Usage{"c", 60, 12, 40 << 20}, Flat},
		"files":            {Usage{"c", 50, 20, 40 << 20}, Flat},
		"memory":           {Usage{"c", 50, 12, 60 << 20}, Flat},
		"a restart":        {Usage{"d", 50, 12, 40 << 20}, NoCrash},
	} {
		err := Growth(map[string]Usage{"p": before}, map[string]Usage{"p": test.after})
		if violation, _ := errors.AsType[Violation](err); violation.Invariant != test.want {
			t.Errorf("%s: got %v, want %q", name, err, test.want)
		}
	}
}
