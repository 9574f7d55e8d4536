package prepare

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/node/record"
	"github.com/gpupack/gpupack/pkg/gpu"
)

func TestReadsVersion1(t *testing.T) {
	n := newNode(t, twoH100s)
	n.must(os.CopyFS(n.path("state"), os.DirFS("testdata/v1")))
	n.start()
	want := []*Claim{{
		Ref:    Ref{Namespace: "team", Name: "old", UID: "uid-old"},
		BootID: "boot-1",
		Grants: []Grant{
			{
				Request: "share", Device: "gpu-1", Kind: catalog.WholeGPU, GPU: "GPU-b",
				ShareID: "share-1", MemoryBytes: 30 << 30,
			},
			{
				Request: "slice", Device: mig1g, Kind: catalog.OnDemandMIG, GPU: "GPU-a",
				MemoryBytes: 9984 << 20, ProfileID: 19, Start: 6, Size: 1,
			},
			{
				Request: "watch", Device: "gpu-2-mig-3g40gb-9-4", Kind: catalog.FixedMIG, GPU: "GPU-c", Admin: true,
				MemoryBytes: 40448 << 20, ProfileID: 9, Start: 4, Size: 4, FixedUUID: "MIG-c",
			},
		},
		Pods: []Ref{{Namespace: "team", Name: "job", UID: "uid-job"}},
	}}
	if diff := cmp.Diff(want, n.Snapshot().Claims); diff != "" {
		t.Errorf("claims (-want +got):\n%s", diff)
	}
	wantMarkers := map[marker]string{{gpu: "GPU-a"}: "", {"GPU-a", 19, gpu.Placement{Start: 6, Size: 1}}: "MIG-a"}
	if diff := cmp.Diff(wantMarkers, n.mig.state.markers.uuids); diff != "" {
		t.Errorf("markers (-want +got):\n%s", diff)
	}
}

func TestRebootMakesEverythingAgain(t *testing.T) {
	n := newNode(t, twoH100s)
	claims := []*resourceapi.ResourceClaim{claimFor("slice", mig2g), claimFor("share", "gpu-1=60Gi")}
	before := []container{n.prepare(claims[0]), n.prepare(claims[1])}
	n.reboot()
	n.wantLayout()
	if diff := cmp.Diff(before, []container{n.prepare(claims[0]), n.prepare(claims[1])}); diff != "" {
		t.Errorf("containers (-before +after):\n%s", diff)
	}
	n.wantLayout("0:mig", "0:2g.20gb@4")
	late := claimFor("late", "gpu-1=30Gi")
	n.wantRefusal(late, "more than")
	n.unprepare(append(claims, late)...)
	n.wantNothingLeft()
}

func (n *testNode) overwrite(pattern, content string) {
	n.t.Helper()
	paths, err := filepath.Glob(n.path(pattern))
	if err != nil || len(paths) == 0 {
		n.t.Fatalf("no file matches %s: %v", pattern, err)
	}
	for _, path := range paths {
		n.must(os.WriteFile(path, []byte(content), 0o600))
	}
}

func TestLostCheckpointsAreRebuilt(t *testing.T) {
	kubeletsClaims := []Ref{{Namespace: "team", Name: "slice"}, {Namespace: "team", Name: "share"}}
	tests := map[string]struct {
		// content replaces each checkpoint. With none, they are deleted.
		content *string
		// everything damages the specs and markers too.
		everything bool
		inUse      []Ref
	}{
		"empty":                {content: new("")},
		"cut short":            {content: new(`{"version": 1, "data": {"namesp`)},
		"valid but of nothing": {content: new(`{"version": 1, "data": {}}`)},
		"deleted":              {},
		"every file is noise":  {content: new("\x00\xff"), everything: true, inUse: kubeletsClaims},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, twoH100s)
			slice, share := claimFor("slice", mig1g), claimFor("share", "gpu-1=60Gi")
			conflicting := claimFor("conflicting", "gpu-1=30Gi")
			n.prepare(slice)
			n.prepare(share)
			layout, files := n.layout(), n.files()
			if test.content == nil {
				n.must(os.RemoveAll(n.path("state", "claims")))
			} else {
				n.overwrite("state/claims/*", *test.content)
			}
			if test.everything {
				n.overwrite("state/mig/*/*", *test.content)
				n.overwrite("cdi/*", *test.content)
			}

			n.apiErr = errors.New("the API server is away")
			n.start(test.inUse...)
			if test.content != nil {
				n.wantEvent("CheckpointDamaged")
			}
			n.wantRefusal(conflicting, "rebuild a lost checkpoint")
			n.start(test.inUse...)
			if diff := cmp.Diff([]string{"claim team/share", "claim team/slice"}, n.Snapshot().Busy); diff != "" {
				t.Errorf("busy before the rebuild (-want +got):\n%s", diff)
			}

			n.apiErr = nil
			n.wantRefusal(conflicting, "more than")
			n.unprepare(conflicting)
			n.observe()
			if diff := cmp.Diff(layout, n.layout()) + cmp.Diff(files, n.files()); diff != "" {
				t.Errorf("the node (-before +after):\n%s", diff)
			}
			n.unprepare(slice, share)
			n.wantNothingLeft()
		})
	}
}

func TestCheckpointOfANewerReleaseStopsTheDriver(t *testing.T) {
	n := newNode(t, twoH100s)
	n.prepare(claimFor("a", mig1g))
	opts, files := n.opts, n.files()
	n.stop()
	n.overwrite("state/claims/*", `{"version": 3, "data": {}}`)
	if _, err := Open(t.Context(), opts, nil); !errors.Is(err, record.ErrNewerVersion) {
		t.Errorf("got %v, want %v", err, record.ErrNewerVersion)
	}
	if diff := cmp.Diff(files, n.files()); diff != "" {
		t.Errorf("files (-before +after):\n%s", diff)
	}

	// The error advises to delete the file.
	n.must(os.RemoveAll(n.path("state", "claims")))
	n.start()
	n.wantRefusal(claimFor("b", mig1g), "exclusive")
}

func TestConfigIsKeptInTheCheckpoint(t *testing.T) {
	n := newNode(t, twoH100s)
	claim := claimFor("a", "gpu-1", mig1g)
	claim.Status.Allocation.Devices.Config = []configEntry{ofClaim(kindGPU, timeSlicing), ofClass(ofClaim(kindGPU, ""))}
	n.prepare(claim)
	want := []*Config{{Sharing: &Sharing{Strategy: "TimeSlicing", TimeSlicing: &TimeSlicing{Interval: "Default"}}}, nil}
	wantConfigs := func(when string) {
		t.Helper()
		grants := n.Snapshot().Claims[0].Grants
		if diff := cmp.Diff(want, []*Config{grants[0].Config, grants[1].Config}); diff != "" {
			t.Errorf("configs %s (-want +got):\n%s", when, diff)
		}
	}
	n.start()
	wantConfigs("after a restart")
	n.overwrite("state/claims/*", "")
	n.start()
	n.must(n.Rebuild(t.Context()))
	wantConfigs("after a rebuild")
}

func TestLostClaimsThatHaveEnded(t *testing.T) {
	n := newNode(t, twoH100s)
	unprepared, deleted := claimFor("unprepared", mig1g), claimFor("deleted", mig2g)
	n.prepare(unprepared)
	n.prepare(deleted)
	n.overwrite("state/claims/*", "")
	n.start()
	n.unprepare(unprepared)
	delete(n.api, deleted.Name)
	n.must(n.Rebuild(t.Context()))
	n.observe()
	n.wantNothingLeft()
}

func TestInterruptedWritesAreRemoved(t *testing.T) {
	n := newNode(t, twoH100s)
	others := "cdi/k8s.gpu.nvidia.com-claim_uid.yaml"
	for _, name := range []string{
		"state/claims/.uid.json123", "cdi/.gpupack.io-claim_uid.json123", "cdi/gpupack.io-claim_uid.json", others,
	} {
		n.must(os.WriteFile(n.path(name), []byte("{"), 0o600))
	}
	n.start()
	if diff := cmp.Diff([]string{others}, n.files()); diff != "" {
		t.Errorf("files (-want +got):\n%s", diff)
	}
}

func TestOrphansAreReleased(t *testing.T) {
	n := newNode(t, twoH100s)
	n.prepare(claimFor("before-reboot", "gpu-1=1Gi"))
	n.prepare(claimFor("moved", "gpu-1=1Gi"))
	n.reboot()
	n.api["moved"].Status.Allocation.Devices.Results[0].Pool = "another-node"
	for name, device := range map[string]string{"orphan": mig1g, "in-use": mig2g, "allocated": mig3g} {
		n.prepare(claimFor(name, device))
	}
	for _, name := range []string{"before-reboot", "orphan", "in-use"} {
		delete(n.api, name)
	}
	release := func(want ...string) {
		t.Helper()
		if err := n.ReleaseOrphans(t.Context(), []Ref{{Namespace: "team", Name: "in-use"}}); !errors.Is(err, n.apiErr) {
			t.Fatal(err)
		}
		if diff := cmp.Diff(want, n.Snapshot().Busy); diff != "" {
			t.Fatalf("claims (-want +got):\n%s", diff)
		}
	}

	// The containers of a force-deleted pod may still be running.
	release("claim team/allocated", "claim team/in-use", "claim team/orphan")
	n.clock.SetTime(n.clock.Now().Add(orphanGrace))
	n.apiErr = errors.New("the API server is away")
	release("claim team/allocated", "claim team/in-use", "claim team/orphan")
	n.apiErr = nil
	release("claim team/allocated", "claim team/in-use")
	n.wantEvent("OrphanReleased")
	n.wantLayout("0:mig", "0:2g.20gb@4", "0:3g.40gb@0")
}

func TestNoClaimIsReleasedWhileItsPodRuns(t *testing.T) {
	for name, release := range map[string]func(*testNode) error{
		"unprepared": func(n *testNode) error { return n.Unprepare(n.t.Context(), refOf(claimFor("held"))) },
		"allocated again": func(n *testNode) error {
			_, err := n.Prepare(n.t.Context(), claimFor("held", "gpu-1"))
			return err
		},
		"orphaned": func(n *testNode) error {
			n.must(n.ReleaseOrphans(n.t.Context(), nil))
			n.clock.SetTime(n.clock.Now().Add(orphanGrace))
			if n.must(n.ReleaseOrphans(n.t.Context(), nil)); len(n.Snapshot().Claims) > 0 {
				return ErrInUse
			}
			return nil
		},
		"lost": func(n *testNode) error {
			n.overwrite("state/claims/*", "")
			n.start()
			return n.Rebuild(n.t.Context())
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, twoH100s)
			n.prepare(claimFor("held", mig3g))
			delete(n.api, "held")
			n.running["held"] = true
			if err := release(n); !errors.Is(err, ErrInUse) {
				t.Fatalf("while its pod runs: got %v, want %v", err, ErrInUse)
			}
			n.wantRefusal(claimFor("next", mig3g), "")
			n.wantLayout("0:mig", "0:3g.40gb@0")

			n.running["held"] = false
			n.must(release(n))
			n.prepare(claimFor("next", mig3g))
		})
	}
}

func TestReusedNameDoesNotKeepAnOrphan(t *testing.T) {
	for _, lost := range []bool{false, true} {
		n := newNode(t, twoH100s)
		orphan, later := claimFor("job", "gpu-0"), claimFor("job", "gpu-1")
		later.UID = "uid-later"
		n.prepare(orphan)
		n.prepare(later)
		n.running["job"] = true
		if lost {
			n.overwrite("state/claims/*", "")
			n.start()
			_ = n.Rebuild(t.Context()) // The first try only finds the later claim.
		}
		for range 2 {
			n.must(n.ReleaseOrphans(t.Context(), []Ref{{Namespace: "team", Name: "job"}}))
			n.clock.SetTime(n.clock.Now().Add(orphanGrace))
		}
		n.prepare(claimFor("next", "gpu-0"))
	}
}
