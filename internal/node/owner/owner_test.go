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
	claim(t, d, Facts{Label: dra, OtherModeIdle: true}, Record{Owner: plugin})
	claim(t, p, Facts{Label: dra}, Record{Owner: plugin, Next: dra})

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
		return Facts{Label: dra, OtherModeIdle: free, Now: now}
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
	if got, err := p.Acquire(Facts{Label: plugin}); !errors.Is(err, record.ErrDamaged) || got.Owner != "" {
		t.Fatalf("got %+v and %v, want no owner and ErrDamaged", got, err)
	}
	claim(t, d, Facts{Label: plugin, OwnModeInUse: true}, Record{Owner: dra, Next: plugin})
}

// Each agent may have heard of any label, or of none.
func TestOnlyAReleaseChangesARunningOwner(t *testing.T) {
	random, dir := rand.New(rand.NewPCG(1, 2)), t.TempDir()
	agents := []*Candidate{newCandidate(t, dir, plugin), newCandidate(t, dir, dra)}
	var owner v1alpha1.Mode
	for range 300 {
		c := agents[random.IntN(2)]
		got, err := c.Acquire(Facts{
			Label: []v1alpha1.Mode{"", plugin,
				dra}[random.IntN(3)], OwnModeInUse: random.IntN(2) == 0, OtherModeIdle: random.IntN(2) == 0,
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
