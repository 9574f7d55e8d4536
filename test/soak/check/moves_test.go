package check

import (
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

func TestMovesAndHolds(t *testing.T) {
	// move moves a pod that has run for long enough, for a job of priority 1.
	move := func(c *Checker, name string, ready ...string) {
		now := c.clock.Now()
		c.Moved(Move{Pod: name, ForJob: "waiting", Started: now.Add(-MinRunTime), Time: now, Ready: ready})
	}
	plain, budgeted := Terms{Job: "job"}, Terms{Job: "job", MinAvailable: 1}
	for name, test := range map[string]struct {
		// terms are those of the running pods 0 and 1.
		terms Terms
		then  func(*Checker)
		want  []Invariant
	}{
		"an equal priority": {Terms{Job: "job", Priority: 1}, func(c *Checker) { move(c, "0") }, nil},
		"a higher priority": {
			Terms{Job: "job", Priority: 2}, func(c *Checker) { move(c, "0") }, []Invariant{ProtectedStay},
		},
		"a protection": {
			Terms{Job: "job", Protection: InGang}, func(c *Checker) { move(c, "0") }, []Invariant{ProtectedStay},
		},
		"too young": {plain, func(c *Checker) {
			c.Moved(Move{Pod: "0", ForJob: "waiting", Started: c.clock.Now().Add(time.Millisecond - MinRunTime)})
		}, []Invariant{ProtectedStay}},

		"both under a budget": {budgeted, func(c *Checker) { move(c, "0"); move(c, "1") }, []Invariant{BudgetsKept}},
		"before the replacement runs": {budgeted, func(c *Checker) {
			move(c, "0")
			c.Creating("2", Ask{}, budgeted)
			move(c, "1")
		}, []Invariant{BudgetsKept}},
		"once it is Ready": {budgeted, func(c *Checker) {
			move(c, "0")
			c.Creating("2", Ask{}, budgeted)
			move(c, "1", "2")
		}, nil},
		"long after a preemption": {budgeted, func(c *Checker) {
			c.Preempted("0")
			wait(c, reportDelay)
			move(c, "1")
		}, []Invariant{BudgetsKept}},

		"the replacement": {plain, func(c *Checker) {
			move(c, "0")
			c.Creating("2", Ask{}, plain)
			wait(c, CoolDown-time.Millisecond)
			move(c, "2")
		}, []Invariant{CoolDownKept}},
		"after the cool-down": {plain, func(c *Checker) {
			move(c, "0")
			c.Creating("2", Ask{}, plain)
			wait(c, CoolDown)
			move(c, "2")
		}, nil},
		"what may replace a preempted pod": {plain, func(c *Checker) {
			move(c, "0")
			c.Preempted("1")
			c.Creating("2", Ask{}, plain)
			move(c, "2")
		}, nil},

		"preempted for an equal": {Terms{Priority: 1}, func(c *Checker) { c.Preempted("0") }, []Invariant{Undisturbed}},
		"a hold in its time": {plain, func(c *Checker) {
			c.Held("n", Hold{ID: "a"})
			wait(c, longestHold)
			c.Held("n", Hold{ID: "a"})
		}, nil},
		"a hold that stays": {plain, func(c *Checker) {
			c.Held("n", Hold{ID: "a"})
			wait(c, longestHold+time.Second)
			c.Held("n", Hold{ID: "a"})
		}, []Invariant{HoldsEnd}},
	} {
		t.Run(name, func(t *testing.T) {
			c, found := newChecker()
			c.Creating("0", limit(0).Ask, test.terms)
			c.Creating("1", limit(1).Ask, test.terms)
			c.Creating("waiting-a", Ask{}, Terms{Job: "waiting", Priority: 1, Preempts: true})
			c.Observe(snapshotOf(limit(0), limit(1)))
			test.then(c)
			if diff := cmp.Diff(test.want, *found); diff != "" {
				t.Errorf("violations (-want +got):\n%s", diff)
			}
		})
	}
}
