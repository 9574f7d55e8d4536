package owner

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/record"
)

const (
	plugin = v1alpha1.ModeDevicePlugin
	dra    = v1alpha1.ModeDRA
)

func newCandidate(t *testing.T, dir string, mode v1alpha1.Mode) *Candidate {
	t.Helper()
	c, err := New(dir, mode)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func claim(t *testing.T, c *Candidate, facts Facts, want Record) {
	t.Helper()
	facts.Default = plugin
	if got, err := c.Acquire(facts); err != nil || got != want {
		t.Fatalf("%s with %+v: got %+v and %v, want %+v", c.mode, facts, got, err, want)
	}
}

func TestHandoverWithTheAPIServerAway(t *testing.T) {
	dir := t.TempDir()
	p, d := newCandidate(t, dir, plugin), newCandidate(t, dir, dra)
	free := Facts{OtherModeIdle: true}
	claim(t, d, free, Record{})
	claim(t, p, free, Record{Owner: plugin})
	claim(t, d, Facts{Asked: dra, OtherModeIdle: true}, Record{Owner: plugin})
	claim(t, p, Facts{Asked: dra}, Record{Owner: plugin, Next: dra})

	claim(t, newCandidate(t, dir, plugin), free, Record{Owner: plugin, Next: dra})
	if err := p.Release(dra); err != nil {
		t.Fatal(err)
	}
	claim(t, p, free, Record{Next: dra})
	claim(t, d, Facts{}, Record{Next: dra})
	claim(t, d, free, Record{Owner: dra})
	claim(t, p, free, Record{Owner: dra})
}

func TestAnUninstalledOwnerLosesTheNode(t *testing.T) {
	dir, now := t.TempDir(), time.Now()
	p, d := newCandidate(t, dir, plugin), newCandidate(t, dir, dra)
	later := func(free bool) Facts {
		now = now.Add(abandonedAfter)
		return Facts{Asked: dra, OtherModeIdle: free, Now: now}
	}
	claim(t, p, Facts{OtherModeIdle: true}, Record{Owner: plugin})
	claim(t, d, later(true), Record{Owner: plugin})
	claim(t, d, later(true), Record{Owner: plugin})
	if err := p.Close(); err != nil {
		t.Fatal(err)
	}
	claim(t, d, later(true), Record{Owner: plugin})
	claim(t, d, later(false), Record{Owner: plugin})
	claim(t, d, later(true), Record{Owner: dra})
}

func TestADamagedRecordGoesToTheAgentWithPods(t *testing.T) {
	dir := t.TempDir()
	p, d := newCandidate(t, dir, plugin), newCandidate(t, dir, dra)
	if err := os.WriteFile(p.file.Path, []byte("{"), 0o600); err != nil {
		t.Fatal(err)
	}
	if got, err := p.Acquire(Facts{Asked: plugin}); !errors.Is(err, record.ErrDamaged) || got.Owner != "" {
		t.Fatalf("got %+v and %v, want no owner and ErrDamaged", got, err)
	}
	claim(t, d, Facts{Asked: plugin, OwnModeInUse: true}, Record{Owner: dra, Next: plugin})
}

// Each agent may have heard of any label, or of none.
func TestOnlyAReleaseChangesARunningOwner(t *testing.T) {
	random, dir := rand.New(rand.NewPCG(1, 2)), t.TempDir()
	agents := []*Candidate{newCandidate(t, dir, plugin), newCandidate(t, dir, dra)}
	var owner v1alpha1.Mode
	for range 300 {
		c := agents[random.IntN(2)]
		got, err := c.Acquire(Facts{
			Asked: []v1alpha1.Mode{"", plugin,
				dra}[random.IntN(3)], OwnModeInUse: random.IntN(2) == 0, OtherModeIdle: random.IntN(2) == 0,
			Default: agents[random.IntN(2)].mode,
		})
		if err != nil || owner != "" && got.Owner != owner {
			t.Fatalf("got %+v and %v while %s owned the node", got, err, owner)
		}
		owner = got.Owner
		if owner == c.mode && got.Next != "" && random.IntN(2) == 0 {
			owner = ""
			if err := c.Release(got.Next); err != nil {
				t.Fatal(err)
			}
		}
	}
}

func TestReleasedRecordOpensWhole(t *testing.T) {
	dir := t.TempDir()
	fixture, err := os.ReadFile("testdata/owner-v1.json")
	if err := errors.Join(err, os.WriteFile(filepath.Join(dir, "owner.json"), fixture, 0o600)); err != nil {
		t.Fatal(err)
	}
	claim(t, newCandidate(t, dir, dra), Facts{}, Record{Owner: plugin, Next: dra})
}

func wantDefault(t *testing.T, c *Candidate, own v1alpha1.Mode, now time.Time, want v1alpha1.Mode) {
	t.Helper()
	if got, err := c.AgreeOnDefault(own, now); err != nil || got != want {
		t.Fatalf("%s with the default %s: got %q and %v, want %q", c.mode, own, got, err, want)
	}
}

func TestOnlyAnUninstalledAgentIsNotWaitedFor(t *testing.T) {
	dir, now := t.TempDir(), time.Now()
	p, d := newCandidate(t, dir, plugin), newCandidate(t, dir, dra)
	// A process that records no default, as a released one, is waited for too.
	wantDefault(t, d, dra, now, "")
	now = now.Add(abandonedAfter)
	wantDefault(t, d, dra, now, "")
	wantDefault(t, p, plugin, now, "")
	if err := p.Close(); err != nil {
		t.Fatal(err)
	}
	wantDefault(t, d, dra, now, "")
	wantDefault(t, d, dra, now.Add(abandonedAfter-time.Second), "")
	wantDefault(t, d, dra, now.Add(abandonedAfter), dra)
}

func TestStoredDefaultsOpenWhole(t *testing.T) {
	dir := t.TempDir()
	fixture, err := os.ReadFile("testdata/default-mode-v1.json")
	if err := errors.Join(err, os.WriteFile(filepath.Join(dir, "default-mode.json"), fixture, 0o600)); err != nil {
		t.Fatal(err)
	}
	p, d := newCandidate(t, dir, plugin), newCandidate(t, dir, dra)
	wantDefault(t, p, plugin, time.Now(), dra)
	wantDefault(t, d, plugin, time.Now(), plugin)
}
