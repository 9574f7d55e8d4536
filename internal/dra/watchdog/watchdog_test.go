package watchdog

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"
	"k8s.io/klog/v2"
	testingclock "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/pkg/nvml"
)

const (
	gibibyte = 1 << 30
	gpuGiB   = 80
	gpuUUID  = "GPU-a"
)

// use is a process on the GPU.
type use struct {
	// pod is empty for a process of the host.
	pod, container string
	gib            float64
	startTime      string

	withheld, unlisted, mps bool
	identifyErr             error
}

// node is one GPU, its processes by PID, and a watchdog.
type node struct {
	*Watchdog
	record.EventRecorder
	t       *testing.T
	clock   *testingclock.FakeClock
	metrics *prometheus.Registry

	uses map[int]use
	// afterReading runs between the driver's answer and whatever follows.
	afterReading                 func()
	readErr, hostPIDErr, killErr error
	noMemory                     bool

	readings int
	killed   []int
	// actions has the calls that end processes, and events the Events as "reason kind/name: message".
	actions, events []string
}

func share(claim string, gib int64, pods ...string) Share {
	s := Share{Claim: Object{Namespace: "team", Name: claim, UID: types.UID("claim-" + claim)}, Bytes: gib * gibibyte}
	for _, pod := range pods {
		name, container, named := strings.Cut(pod, "/")
		user := User{Pod: Object{Namespace: "team", Name: name, UID: types.UID(name)}}
		if named {
			user.Containers = []string{container}
		}
		s.Users = append(s.Users, user)
	}
	return s
}

// halves gives the pods a and b half of the GPU each.
var halves = []Share{share("a", 40, "a"), share("b", 40, "b")}

func (n *node) start(t *testing.T, policy Policy, shares ...Share) *node {
	t.Helper()
	n.t, n.clock, n.metrics = t, testingclock.NewFakeClock(time.Now()), prometheus.NewPedanticRegistry()
	n.Watchdog = New(Options{
		Policy: policy, Host: n, Events: n, Node: &corev1.ObjectReference{Kind: "Node", Name: "node"},
		Metrics: n.metrics, Clock: n.clock, Changed: func() {},
		TerminateMPSClient: func(_ context.Context, gpu string, pid int) error {
			n.actions = append(n.actions, fmt.Sprint("terminate ", pid, " on ", gpu))
			return errors.New("no server")
		},
	})
	n.Watch(n, []GPU{{UUID: gpuUUID, Shares: shares}})
	return n
}

func (n *node) check(times int) {
	for range times {
		n.Check(klog.NewContext(n.t.Context(), klog.Logger{}))
		n.clock.Step(interval)
	}
}

func (n *node) Processes(context.Context, string) (nvml.ProcessList, error) {
	n.readings++
	list := nvml.ProcessList{Memory: &nvml.Memory{FreeBytes: gpuGiB * gibibyte}}
	for _, pid := range slices.Sorted(maps.Keys(n.uses)) {
		u := n.uses[pid]
		p := nvml.Process{PID: pid, MemoryBytes: new(int64(u.gib * gibibyte)), MPSClient: u.mps}
		list.Memory.UsedBytes += *p.MemoryBytes
		list.Memory.FreeBytes -= *p.MemoryBytes
		if u.withheld {
			p.MemoryBytes = nil
		}
		if !u.unlisted {
			list.Processes = append(list.Processes, p)
		}
	}
	if n.noMemory {
		list.Memory = nil
	}
	if n.afterReading != nil {
		n.afterReading()
	}
	return list, n.readErr
}

func (n *node) CheckHostPID() error { return n.hostPIDErr }
func (n *node) CheckKill() error    { return n.killErr }

func (n *node) Identify(pid int) (holders.Process, error) {
	u := n.uses[pid]
	return holders.Process{PID: pid, Pod: types.UID(u.pod), Container: u.container, StartTime: u.startTime}, u.identifyErr
}

func (n *node) Kill(p holders.Process) error {
	if n.killErr == nil {
		n.killed, n.actions = append(n.killed, p.PID), append(n.actions, fmt.Sprint("kill ", p.PID))
		delete(n.uses, p.PID)
	}
	return n.killErr
}

func (n *node) Event(object runtime.Object, _, reason, message string) {
	ref := object.(*corev1.ObjectReference)
	n.events = append(n.events, fmt.Sprintf("%s %s/%s: %s", reason, ref.Kind, ref.Name, message))
}

// subjects lists the Events without their messages.
func (n *node) subjects() (subjects []string) {
	for _, event := range n.events {
		subject, _, _ := strings.Cut(event, ":")
		subjects = append(subjects, subject)
	}
	return subjects
}

// series lists a metric's values, each after its labels' values.
func (n *node) series(name string) (series []string) {
	n.t.Helper()
	families, err := n.metrics.Gather()
	if err != nil {
		n.t.Fatal(err)
	}
	for _, family := range families {
		for _, m := range family.GetMetric() {
			var text string
			for _, label := range m.GetLabel() {
				text += label.GetValue() + " "
			}
			if family.GetName() == name {
				series = append(series, fmt.Sprintf("%s%.0f", text, m.GetGauge().GetValue()+m.GetCounter().GetValue()))
			}
		}
	}
	return series
}

func equal[T any](t *testing.T, what string, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

func TestVerdict(t *testing.T) {
	unreadable := errors.New("unreadable")
	for name, tc := range map[string]struct {
		shares   []Share
		uses     map[int]use
		noMemory bool
		// over lists the claims that get an Event, and protect and strict the PIDs that those policies kill.
		over            []string
		protect, strict []int
	}{
		"all of a share": {shares: halves, uses: map[int]use{1: {pod: "a", gib: 40}}},
		"an offender, a neighbour and a host process": {
			shares: halves, uses: map[int]use{1: {pod: "a", gib: 45}, 2: {pod: "b", gib: 10}, 3: {gib: 20}},
			over: []string{"a"}, protect: []int{1}, strict: []int{1},
		},
		"a lone overuser": {
			shares: halves[:1], uses: map[int]use{1: {pod: "a", gib: 79}}, over: []string{"a"}, strict: []int{1},
		},
		"room for the neighbour too": {
			shares: []Share{share("a", 10, "a"), share("b", 20, "b")}, uses: map[int]use{1: {pod: "a", gib: 60}},
			over: []string{"a"}, strict: []int{1},
		},
		"room for either neighbour, but not for both": {
			shares: []Share{share("a", 10, "a"), share("b", 20, "b"), share("c", 20, "c")},
			uses:   map[int]use{1: {pod: "a", gib: 50}}, over: []string{"a"}, protect: []int{1}, strict: []int{1},
		},
		"within the tolerance": {
			shares: halves, uses: map[int]use{1: {pod: "a", gib: 40.5}}, over: []string{"a"}, strict: []int{1},
		},
		"a host process and the MPS server take the promise": {
			shares: halves, uses: map[int]use{1: {pod: "a", gib: 10}, 2: {gib: 30}, 3: {pod: "mps-daemon", gib: 35}},
		},
		"the pods of a claim add up, and the smallest process that is enough goes": {
			shares: []Share{share("a", 40, "a1", "a2"), halves[1]},
			uses:   map[int]use{1: {pod: "a1", gib: 35}, 2: {pod: "a2", gib: 8}, 3: {pod: "a2", gib: 1}},
			over:   []string{"a"}, protect: []int{2}, strict: []int{2},
		},
		"no one process is enough": {
			shares: []Share{share("a", 10, "a"), share("b", 70, "b")},
			uses:   map[int]use{1: {pod: "a", gib: 9}, 2: {pod: "a", gib: 8}, 3: {pod: "a", gib: 5}},
			over:   []string{"a"}, protect: []int{1, 3}, strict: []int{1, 3},
		},
		"protect takes back only what the neighbour lacks": {
			shares: []Share{share("a", 10, "a"), share("b", 40, "b")},
			uses:   map[int]use{1: {pod: "a", gib: 38}, 2: {pod: "a", gib: 4}},
			over:   []string{"a"}, protect: []int{2}, strict: []int{1},
		},
		"the larger of two offenders is enough": {
			shares: []Share{share("a", 10, "a"), share("b", 10, "b"), share("c", 40, "c")},
			uses:   map[int]use{1: {pod: "a", gib: 15}, 2: {pod: "b", gib: 30}},
			over:   []string{"a", "b"}, protect: []int{2}, strict: []int{2, 1},
		},
		"a container with two claims has their sum": {
			shares: []Share{share("x", 20, "a/main"), share("y", 20, "a/main"), halves[1]},
			uses:   map[int]use{1: {pod: "a", container: "main", gib: 40}},
		},
		"and no more": {
			shares: []Share{share("x", 20, "a/main"), share("y", 20, "a/main"), halves[1]},
			uses:   map[int]use{1: {pod: "a", container: "main", gib: 41}},
			over:   []string{"x", "y"}, protect: []int{1}, strict: []int{1},
		},
		"containers with a claim each": {
			shares: []Share{share("x", 40, "a/one"), share("y", 40, "a/two")},
			uses:   map[int]use{1: {pod: "a", container: "one", gib: 50}, 2: {pod: "a", container: "two", gib: 11}},
			over:   []string{"x"}, protect: []int{1}, strict: []int{1},
		},
		"an unknown container has all of its pod's claims": {
			shares: []Share{share("x", 20, "a/one"), share("y", 20, "a/two"), halves[1]},
			uses:   map[int]use{1: {pod: "a", gib: 30}, 2: {pod: "a", container: "other", gib: 11}},
			over:   []string{"x", "y"}, protect: []int{2}, strict: []int{2},
		},
		"admin access beside a share": {
			shares: append([]Share{share("admin", 0, "a")}, halves...), uses: map[int]use{1: {pod: "a", gib: 60}},
		},
		"an unknown process": {shares: halves, uses: map[int]use{1: {pod: "a", gib: 60, identifyErr: unreadable}}},
		"an unknown process may be the neighbour's": {
			shares: []Share{share("a", 10, "a"), share("b", 40, "b")},
			uses:   map[int]use{1: {pod: "a", gib: 30}, 2: {pod: "b", gib: 40, identifyErr: unreadable}},
			over:   []string{"a"}, strict: []int{1},
		},
		"an unknown process of unknown size": {
			shares: halves, uses: map[int]use{1: {pod: "a", gib: 50}, 2: {withheld: true, identifyErr: unreadable}},
			over: []string{"a"}, strict: []int{1},
		},
		"the offender's size is withheld": {shares: halves, uses: map[int]use{1: {pod: "a", gib: 60, withheld: true}}},
		"the neighbour's size is withheld": {
			shares: []Share{share("a", 10, "a"), share("b", 40, "b")},
			uses:   map[int]use{1: {pod: "a", gib: 30}, 2: {pod: "b", gib: 40, withheld: true}},
			over:   []string{"a"}, strict: []int{1},
		},
		"free memory is unknown": {
			shares: halves, uses: map[int]use{1: {pod: "a", gib: 60}}, noMemory: true, over: []string{"a"}, strict: []int{1},
		},
	} {
		for policy, want := range map[Policy][]int{Protect: tc.protect, Strict: tc.strict, Report: nil} {
			t.Run(name+"/"+string(policy), func(t *testing.T) {
				n := (&node{uses: maps.Clone(tc.uses), noMemory: tc.noMemory}).start(t, policy, tc.shares...)
				n.check(1)
				var over []string
				for _, subject := range n.subjects() {
					if claim, ok := strings.CutPrefix(subject, ReasonExceeded+" ResourceClaim/"); ok {
						over = append(over, claim)
					}
				}
				equal(t, "reported at once", tc.over, over)
				n.check(lastingReadings - 2)
				equal(t, "killed before the excess has lasted", nil, n.killed)
				n.check(3 * lastingReadings)
				equal(t, "killed", want, n.killed)
			})
		}
	}
}

func offender() map[int]use { return map[int]use{1: {pod: "a", container: "main", gib: 50}} }

func TestEventsAndMetrics(t *testing.T) {
	n := (&node{uses: offender()}).start(t, Protect, halves...)
	n.check(1)
	equal(t, "excess", []string{"a team GPU-a 10737418240", "b team GPU-a 0"}, n.series("gpupack_share_excess_bytes"))
	equal(t, "kills at first", []string{"team 0"}, n.series("gpupack_share_kills_total"))
	n.check(lastingReadings)
	const use = "Claim a uses 51200Mi of GPU 0 (GPU-a) on node node, and has a share of 40960Mi. "
	const exceeded = use + "Its processes will be killed if they keep memory that another claim was promised"
	const killed = "Killed process 1 in container main of pod a, which had 51200Mi. " +
		use + "The excess took memory that another claim was promised"
	equal(t, "Events", []string{
		"GPUShareExceeded ResourceClaim/a: " + exceeded, "GPUShareExceeded Pod/a: " + exceeded,
		"GPUShareKilled Pod/a: " + killed, "GPUShareKilled ResourceClaim/a: " + killed,
	}, n.events)
	equal(t, "excess afterwards", []string{"a team GPU-a 0", "b team GPU-a 0"}, n.series("gpupack_share_excess_bytes"))
	equal(t, "kills", []string{"team 1"}, n.series("gpupack_share_kills_total"))
}

func TestBurstsAreNotKilledAndSeldomReported(t *testing.T) {
	n := (&node{}).start(t, Strict, halves...)
	for range 5 {
		n.uses = offender()
		n.check(lastingReadings - 1)
		n.uses = nil
		n.check(1)
	}
	equal(t, "killed", nil, n.killed)
	equal(t, "Events", 2, len(n.events))
	n.clock.Step(repeatAfter)
	n.uses = offender()
	n.check(1)
	equal(t, "Events, much later", 4, len(n.events))
}

func TestRestartedOffenderStartsAfresh(t *testing.T) {
	n := (&node{uses: offender()}).start(t, Protect, halves...)
	n.check(lastingReadings)
	n.uses[2] = use{pod: "a", gib: 50}
	n.check(lastingReadings - 1)
	equal(t, "killed at first", []int{1}, n.killed)
	n.check(1)
	equal(t, "killed", []int{1, 2}, n.killed)
}

func TestFailedReadings(t *testing.T) {
	n := (&node{uses: offender()}).start(t, Strict, halves...)
	n.check(lastingReadings - 1)
	n.readErr, n.events = nvml.ErrSkipped, nil
	n.check(maxFailures - 1)
	equal(t, "enforces after a few", true, n.Enforces(gpuUUID))
	equal(t, "excess", nil, n.series("gpupack_share_excess_bytes"))
	n.check(maxFailures)
	equal(t, "enforces after many", false, n.Enforces(gpuUUID))
	equal(t, "Events", []string{"WatchdogImpaired Node/node"}, n.subjects())

	n.readErr = nil
	n.check(lastingReadings - 1)
	equal(t, "killed for what was read before", nil, n.killed)
	equal(t, "note", "", n.Note())
	n.check(1)
	equal(t, "killed", []int{1}, n.killed)
}

func TestReusedPID(t *testing.T) {
	// Each time, the driver goes on listing the memory of a host process under the PID that pod a has got.
	reused := use{pod: "a", gib: 50, startTime: "later"}
	for name, reuse := range map[string]func(*node){
		"between two checks": func(n *node) {
			n.check(1)
			n.uses[1] = reused
		},
		"after the first had ended unseen": func(n *node) {
			n.uses[1] = use{gib: 50, identifyErr: fs.ErrNotExist}
			n.check(1)
			n.uses[1] = reused
		},
		"just after the first reading, and the driver then forgets it": func(n *node) {
			n.afterReading = func() { n.uses[1] = use{pod: "a", startTime: "later", unlisted: true} }
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := (&node{uses: map[int]use{1: {gib: 50}}}).start(t, Strict, halves...)
			reuse(n)
			n.check(3 * lastingReadings)
			equal(t, "killed", nil, n.killed)
			equal(t, "Events", nil, n.events)
		})
	}
}

func TestBlind(t *testing.T) {
	for want, n := range map[string]*node{
		"its pod needs hostPID":              {uses: offender(), hostPIDErr: errors.New("its pod needs hostPID")},
		"the driver lists no process":        {uses: map[int]use{1: {pod: "a", gib: 50, unlisted: true}}},
		"withholds the size of a process":    {uses: map[int]use{1: {pod: "a", gib: 50, withheld: true}}},
		"does not list this GPU's processes": {uses: offender(), readErr: nvml.ErrNoProcessList},
	} {
		t.Run(want, func(t *testing.T) {
			n.start(t, Strict, halves...).check(3 * lastingReadings)
			equal(t, "the note says "+want, true, strings.Contains(n.Note(), want))
			equal(t, "Events", []string{"WatchdogImpaired Node/node"}, n.subjects())
			equal(t, "metric", []string{"GPU-a 1"}, n.series("gpupack_watchdog_blind"))
			equal(t, "enforces", false, n.Enforces(gpuUUID))
			equal(t, "killed", nil, n.killed)
		})
	}
}

func TestCannotKill(t *testing.T) {
	n := (&node{uses: offender(), killErr: errors.New("no KILL")}).start(t, Protect, halves...)
	n.check(3 * lastingReadings)
	equal(t, "enforces", false, n.Enforces(gpuUUID))
	equal(t, "Events", []string{
		"GPUShareExceeded ResourceClaim/a", "GPUShareExceeded Pod/a",
		"WatchdogImpaired Node/node", "GPUShareKillFailed Node/node",
	}, n.subjects())

	n.start(t, Report, halves...).check(1)
	equal(t, "note of an agent that only reports", "", n.Note())
	equal(t, "it enforces", false, n.Enforces(gpuUUID))
}

func TestGPUWithoutSharesIsReadOnce(t *testing.T) {
	n := (&node{}).start(t, Protect, share("whole", 0, "a"))
	n.check(5)
	equal(t, "readings", 1, n.readings)
	equal(t, "metric", []string{"GPU-a 0"}, n.series("gpupack_watchdog_blind"))
}

func TestMPSClientIsTerminatedFirst(t *testing.T) {
	n := (&node{uses: map[int]use{1: {pod: "a", gib: 50, mps: true}, 2: {pod: "a", gib: 25}}}).start(t, Strict, halves...)
	n.check(lastingReadings)
	n.uses[3] = use{pod: "a", gib: 30}
	n.check(lastingReadings)
	equal(t, "actions", []string{"terminate 1 on GPU-a", "kill 1", "kill 2"}, n.actions)
}

func TestPolicyFlag(t *testing.T) {
	var p Policy
	if err := p.Set("strict"); err != nil || p != Strict {
		t.Errorf("got %q and %v", p, err)
	}
	if err := p.Set("kill"); err == nil || err.Error() != "want protect, report or strict" {
		t.Errorf("an unknown policy: got %v", err)
	}
}
