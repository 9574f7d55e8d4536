package nvml_test

import (
	"testing"

	"github.com/gpupack/gpupack/pkg/gpu"
)

func TestXIDs(t *testing.T) {
	t.Parallel()
	const mig = "mig: [3g.40gb, 1g.10gb], "
	n := newNode(t, h100s(mig))
	g := n.discover().GPUs[1]

	n.edit(h100s(mig + "xids: [13, 13]"))
	equal(t, "repeated XID", []gpu.Event{xidEvent(g.UUID, 13), xidEvent(g.UUID, 13)}, []gpu.Event{n.next(), n.next()})

	n.edit(h100s(mig + "xids: [13, 13, {xid: 94, instance: 1}]"))
	equal(t, "XID of one instance",
		gpu.Event{Kind: gpu.EventXID, UUID: g.UUID, XID: 94, GPUInstanceID: g.MIG.Instances[1].GPUInstanceID}, n.next())

	n.edit(h100s(mig + "xids: [13, 79], lost: true"))
	equal(t, "XID of a lost GPU", xidEvent(g.UUID, 79), n.next())

	must(t, n.Close())
	n.edit(h100s(mig + "xids: [13, 79, 48]"))
	n = n.process()
	n.discover()
	equal(t, "after a restart, only the new XID", xidEvent(g.UUID, 48), n.next())
}

func TestResetEvidence(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		before, after string
		reset         bool
	}{
		"XIDs emptied":           {h100s("xids: [79]"), h100s("xids: []"), true},
		"XIDs emptied, old":      {h100s("xids: [79]") + "driver: old", h100s("") + "driver: old", true},
		"ECC count fell":         {h100s("uncorrectableECC: 2"), h100s(""), true},
		"reset no longer needed": {h100s("recovery: reset"), h100s(""), true},
		"XID replaced":           {h100s("xids: [79]"), h100s("xids: [48]"), false},
		"answers again":          {h100s("lost: true"), h100s(""), false},
		"ECC count rose":         {h100s("uncorrectableECC: 2"), h100s("uncorrectableECC: 3"), false},
		"ECC unreadable":         {h100s("uncorrectableECC: 2"), h100s("unsupported: [ecc]"), false},
		"recovery unreadable":    {h100s("recovery: reset"), h100s("unsupported: [recovery]"), false},
		"drain finished":         {h100s("recovery: drain-p2p"), h100s(""), false},
	} {
		for how, closed := range map[string]bool{"open": false, "closed": true} {
			t.Run(name+" while "+how, func(t *testing.T) {
				t.Parallel()
				n := newNode(t, tc.before)
				n.discover()
				if closed {
					must(t, n.Close())
				}
				n.edit(tc.after)
				uuid := n.discover().GPUs[1].UUID
				n.discover()
				must(t, n.Close())

				var want []gpu.Event
				if tc.reset {
					want = append(want, resetEvent(uuid))
				}
				equal(t, "resets", want, queuedResets(n))
			})
		}
	}
}

func TestResetEvidenceWithoutPersistence(t *testing.T) {
	t.Parallel()
	const faulty = "xids: [48], uncorrectableECC: 2"
	off := func(settings string) string { return h100s(settings) + "persistenceMode: false" }
	for name, tc := range map[string]struct {
		before, after string
		closed, reset bool
	}{
		"NVML closed and opened":        {before: off(faulty), after: off(faulty), closed: true},
		"persistence ended meanwhile":   {before: h100s(faulty), after: off(faulty), closed: true},
		"persistence began meanwhile":   {before: off(faulty), after: h100s(""), closed: true},
		"reset meanwhile, with no sign": {before: off(faulty), after: off(""), closed: true},
		"reset that the driver wanted": {
			before: off(faulty + ", recovery: reset"), after: off(""), closed: true, reset: true,
		},
		"counts fell while it was open": {before: off(faulty), after: off(""), reset: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, tc.before)
			n.discover()
			if tc.closed {
				must(t, n.Close())
			}
			n.edit(tc.after)
			n.discover()
			n.discover()
			must(t, n.Close())
			equal(t, "a reset was seen", tc.reset, len(queuedResets(n)) > 0)
		})
	}
}

func queuedResets(n *node) []gpu.Event {
	var resets []gpu.Event
	for len(n.Events()) > 0 {
		if event := <-n.Events(); event.Kind == gpu.EventReset {
			resets = append(resets, event)
		}
	}
	return resets
}

func TestResetComesBeforeTheNextXID(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("xids: [79]"))
	uuid := n.discover().GPUs[1].UUID
	equal(t, "fault", xidEvent(uuid, 79), n.next())

	// Another process sees the reset, which this one may miss.
	other := n.process()
	n.edit(h100s(""))
	other.discover()
	must(t, other.Close())
	n.edit(h100s("xids: [48]"))
	equal(t, "events", []gpu.Event{resetEvent(uuid), xidEvent(uuid, 48)}, []gpu.Event{n.next(), n.next()})
}

func TestResetBetweenProcesses(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("xids: [79]"))
	uuid := n.discover().GPUs[1].UUID
	mark := n.ResetMark(uuid)
	must(t, n.Close())
	restart := func() []gpu.Event {
		next := n.process()
		next.RestoreResetMark(uuid, mark)
		next.discover()
		must(t, next.Close())
		return queuedResets(next)
	}
	equal(t, "a restart alone", nil, restart())
	n.edit(h100s(""))
	equal(t, "a reset in between", []gpu.Event{resetEvent(uuid)}, restart())
}
