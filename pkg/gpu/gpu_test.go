package gpu

import "testing"

func TestParseLink(t *testing.T) {
	for cell, want := range map[string]Link{
		"NV1": {NVLinks: 1}, "nv18": {NVLinks: 18}, "NV255": {NVLinks: 255},
		"PSB": {PCIe: PCIeSameBoard}, "PIX": {PCIe: PCIeSingleBridge}, "PXB": {PCIe: PCIeSeveralBridges},
		"PHB": {PCIe: PCIeHostBridge}, "node": {PCIe: PCIeNUMANode},
		"SYS": {PCIe: PCIeSystem}, "SOC": {PCIe: PCIeSystem},
		"N/A": {},
	} {
		got, err := ParseLink(cell)
		if err != nil || got != want {
			t.Errorf("ParseLink(%q) = %+v, %v, want %+v", cell, got, err, want)
		}
		if again, err := ParseLink(got.String()); err != nil || again != got {
			t.Errorf("%q is written as %q, which reads as %+v, %v", cell, got, again, err)
		}
	}
	for _, cell := range []string{"", "X", "NV", "NV0", "NV256", "NV-1", "NV+1", "NV4SYS"} {
		if got, err := ParseLink(cell); err == nil {
			t.Errorf("ParseLink(%q) = %+v, want an error", cell, got)
		}
	}
}

func TestTopology(t *testing.T) {
	link := Link{PCIe: PCIeSystem, NVLinks: 2}
	topology := NewTopology(3)
	topology.Connect(0, 2, link)
	for pair, want := range map[[2]int]Link{{0, 2}: link, {2, 0}: link, {0, 1}: {}, {0, 3}: {}, {-1, 0}: {}} {
		if got := topology.Between(pair[0], pair[1]); got != want {
			t.Errorf("Between%v = %+v, want %+v", pair, got, want)
		}
	}
	if got := Topology(nil).Between(0, 1); got != (Link{}) {
		t.Errorf("a nil topology has the link %+v", got)
	}
}

func TestPlacementOverlaps(t *testing.T) {
	middle := Placement{Start: 2, Size: 2}
	for other, want := range map[Placement]bool{
		{0, 2}: false, {4, 4}: false, {3, 1}: true, {0, 8}: true, {1, 2}: true,
	} {
		if middle.Overlaps(other) != want || other.Overlaps(middle) != want {
			t.Errorf("%+v and %+v: want overlap %t", middle, other, want)
		}
	}
}

func TestFind(t *testing.T) {
	machine := Machine{GPUs: []GPU{{Index: 0, Lost: true}, {Index: 1, UUID: "GPU-b"}}}
	if g, ok := machine.Find("GPU-b"); !ok || g.Index != 1 {
		t.Errorf("found GPU %d, %t", g.Index, ok)
	}
	for _, uuid := range []string{"GPU-c", ""} {
		if g, ok := machine.Find(uuid); ok {
			t.Errorf("Find(%q) found GPU %d", uuid, g.Index)
		}
	}
}
