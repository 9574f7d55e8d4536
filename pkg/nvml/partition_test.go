package nvml_test

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
)

// Profile IDs of the A100 and H100.
const (
	id1g   = 19
	id1gME = 20
	id2g   = 14
	id3g   = 9
)

func at(start, size int) gpu.Placement { return gpu.Placement{Start: start, Size: size} }

func layout(g gpu.GPU) []string {
	var instances []string
	for _, instance := range g.MIG.Instances {
		instances = append(instances, fmt.Sprintf("%s@%d", instance.Profile, instance.Placement.Start))
	}
	return instances
}

func (n *node) create(uuid string, profile int, placement gpu.Placement) gpu.MIGInstance {
	n.t.Helper()
	instance, err := n.CreateMIG(n.t.Context(), uuid, profile, placement)
	must(n.t, err)
	return instance
}

func TestProfiles(t *testing.T) {
	t.Parallel()
	for model, want := range map[string]string{
		"A30":       "1g.6gb×4 1g.6gb+me×4 2g.12gb×2 2g.12gb+me×2 4g.24gb×1",
		"A100-40GB": "1g.5gb×7 1g.5gb+me×7 1g.10gb×4 2g.10gb×3 3g.20gb×2 4g.20gb×1 7g.40gb×1",
		"H100-80GB": "1g.10gb×7 1g.10gb+me×7 1g.20gb×4 2g.20gb×3 3g.40gb×2 4g.40gb×1 7g.80gb×1",
		"H200":      "1g.18gb×7 1g.18gb+me×7 1g.35gb×4 2g.35gb×3 3g.71gb×2 4g.71gb×1 7g.141gb×1",
		"B200":      "1g.23gb×7 1g.23gb+me×7 1g.45gb×4 2g.45gb×3 3g.90gb×2 4g.90gb×1 7g.180gb×1",
	} {
		t.Run(model, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, "{count: 1, gpus: [{index: 0, mig: []}], model: "+model+"}")
			g := n.discover().GPUs[0]
			var got []string
			for _, profile := range g.MIG.Profiles {
				got = append(got, fmt.Sprintf("%s×%d", profile.Name, len(profile.Placements)))
				for _, placement := range profile.Placements {
					instance := n.create(g.UUID, profile.ID, placement)
					equal(t, "name of the instance", profile.Name, instance.Profile)
					equal(t, "resources of "+profile.Name, profile.Resources, instance.Resources)
					must(t, n.DestroyMIG(t.Context(), g.UUID, profile.ID, placement))
				}
			}
			equal(t, "profiles and placements", want, strings.Join(got, " "))
		})
	}
}

func TestReadMIG(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("mig: [3g.40gb@4]"))
	uuid := n.discover().GPUs[1].UUID
	n.process().create(uuid, id1g, at(0, 1))
	mig, err := n.ReadMIG(t.Context(), uuid)
	must(t, err)
	equal(t, "MIG state", n.discover().GPUs[1].MIG, mig)

	n.edit(h100s("mig: [3g.40gb@4], lost: true"))
	if _, err := n.ReadMIG(t.Context(), uuid); err == nil {
		t.Error("read a GPU that is lost")
	}
}

func TestCreateAndDestroyMIG(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s(""))
	uuid := n.discover().GPUs[1].UUID
	if _, err := n.CreateMIG(t.Context(), uuid, id3g, at(4, 4)); err == nil {
		t.Error("made an instance outside MIG mode")
	}
	must(t, n.DestroyMIG(t.Context(), uuid, id3g, at(4, 4)), n.SetMIGMode(t.Context(), uuid, true))

	large, small := n.create(uuid, id3g, at(4, 4)), n.create(uuid, id1gME, at(0, 1))
	equal(t, "created again", large, n.create(uuid, id3g, at(4, 4)))
	for name, refused := range map[string]struct {
		uuid      string
		profile   int
		placement gpu.Placement
	}{
		"overlap":         {uuid, id2g, at(4, 2)},
		"second +me":      {uuid, id1gME, at(1, 1)},
		"wrong placement": {uuid, id2g, at(1, 2)},
		"unknown profile": {uuid, 99, at(1, 1)},
		"unknown GPU":     {"GPU-none", id1g, at(1, 1)},
	} {
		if _, err := n.CreateMIG(t.Context(), refused.uuid, refused.profile, refused.placement); err == nil {
			t.Errorf("%s was not refused", name)
		}
	}
	equal(t, "instances", []gpu.MIGInstance{large, small}, n.discover().GPUs[1].MIG.Instances)
	equal(t, "as another process sees them", n.discover().GPUs, n.process().discover().GPUs)

	if err := n.SetMIGMode(t.Context(), uuid, false); !errors.Is(err, nvml.ErrInUse) {
		t.Errorf("leaving MIG mode with instances: %v", err)
	}
	equal(t, "pending mode after a refusal", true, n.discover().GPUs[1].MIG.PendingEnabled)
	n.edit(h100s("busy: true"))
	if err := n.DestroyMIG(t.Context(), uuid, id3g, at(4, 4)); !errors.Is(err, nvml.ErrInUse) {
		t.Errorf("destroying a busy instance: %v", err)
	}
	n.edit(h100s(""))

	// The last has the place of one instance and the profile of none.
	must(t, n.DestroyMIG(t.Context(), uuid, id3g, at(4, 4)), n.DestroyMIG(t.Context(), uuid, id3g, at(4, 4)),
		n.DestroyMIG(t.Context(), uuid, id1g, at(0, 1)))
	equal(t, "what is left", []gpu.MIGInstance{small}, n.discover().GPUs[1].MIG.Instances)
	must(t, n.DestroyMIG(t.Context(), uuid, id1gME, at(0, 1)), n.SetMIGMode(t.Context(), uuid, false))
	equal(t, "mode", false, n.discover().GPUs[1].MIG.Enabled)
}

func TestHalfMadeInstances(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("mig: []"))
	lib, err := n.backend().Open()
	must(t, err)
	handle, _ := lib.DeviceGetHandleByIndex(1)
	for _, start := range []uint32{0, 4} {
		_, code := handle.CreateGpuInstanceWithPlacement(&gonvml.GpuInstanceProfileInfo{Id: id3g},
			&gonvml.GpuInstancePlacement{Start: start, Size: 4})
		equal(t, "result", gonvml.SUCCESS, code)
	}
	g := n.discover().GPUs[1]
	equal(t, "devices", nil, layout(g))
	for profile, want := range map[int]bool{id3g: true, id2g: false} {
		found, err := n.HasMIG(t.Context(), g.UUID, profile, at(0, 4))
		must(t, err)
		equal(t, "found without a compute instance", want, found)
	}

	n.create(g.UUID, id3g, at(0, 4))
	must(t, n.DestroyMIG(t.Context(), g.UUID, id3g, at(4, 4)))
	n.create(g.UUID, id2g, at(4, 2))
	equal(t, "devices", []string{"3g.40gb@0", "2g.20gb@4"}, layout(n.discover().GPUs[1]))
}

func TestSplitInstance(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("mig: [1c.3g.40gb@4, 2c.3g.40gb@4]"))
	uuid := n.discover().GPUs[1].UUID
	if _, err := n.CreateMIG(t.Context(), uuid, id3g, at(4, 4)); err == nil || !strings.Contains(err.Error(), "split") {
		t.Errorf("CreateMIG: %v", err)
	}
	must(t, n.DestroyMIG(t.Context(), uuid, id3g, at(4, 4)))
	equal(t, "devices", nil, layout(n.discover().GPUs[1]))
}

func TestAmpereNeedsAReset(t *testing.T) {
	t.Parallel()
	a100 := func(xids string) string {
		return "{model: A100-40GB, count: 1, gpus: [{index: 0, xids: [" + xids + "]}]}"
	}
	n := newNode(t, a100("13"))
	uuid := n.discover().GPUs[0].UUID
	if err := n.SetMIGMode(t.Context(), uuid, true); !errors.Is(err, nvml.ErrResetRequired) {
		t.Errorf("SetMIGMode: %v", err)
	}
	mig := n.discover().GPUs[0].MIG
	equal(t, "enabled, pending, needs reset", []bool{false, true, true}, []bool{
		mig.Enabled, mig.PendingEnabled, mig.ModeChangeNeedsReset,
	})
	n.edit(a100(""))
	equal(t, "enabled after the reset", true, n.discover().GPUs[0].MIG.Enabled)
}

func TestWhatOutlivesAReboot(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("mig: [3g.40gb]")+"bootID: first")
	before := n.discover()
	must(t, n.SetMIGMode(t.Context(), before.GPUs[0].UUID, true))
	n.create(before.GPUs[0].UUID, id1g, at(0, 1))
	n.create(before.GPUs[1].UUID, id1g, at(6, 1))
	must(t, n.Close())
	equal(t, "after a restart", []string{"3g.40gb@0", "1g.10gb@6"}, layout(n.process().discover().GPUs[1]))

	n.edit(h100s("mig: [3g.40gb]") + "bootID: second")
	equal(t, "after a reboot", before, n.discover())
	id, err := n.BootID()
	must(t, err)
	equal(t, "boot ID", "second", id)

	n.create(before.GPUs[1].UUID, id1g, at(6, 1))
	n.edit(h100s("mig: [2g.20gb]") + "bootID: second")
	equal(t, "after a new list", []string{"2g.20gb@0"}, layout(n.discover().GPUs[1]))
}

func TestProcessesRaceForSlices(t *testing.T) {
	t.Parallel()
	n := newNode(t, h100s("mig: []"))
	uuid := n.discover().GPUs[1].UUID
	var racers sync.WaitGroup
	for start := range 7 {
		client := n.process()
		racers.Go(func() {
			for range 3 {
				_, createErr := client.CreateMIG(t.Context(), uuid, id1g, at(start, 1))
				_, discoverErr := n.Discover(t.Context())
				if err := errors.Join(createErr, discoverErr, n.Close(),
					n.DestroyMIG(t.Context(), uuid, id1g, at(start, 1))); err != nil {
					t.Error(err)
				}
			}
			if _, err := client.CreateMIG(t.Context(), uuid, id1g, at(start, 1)); err != nil {
				t.Error(err)
			}
		})
	}
	racers.Wait()
	equal(t, "instances", 7, len(n.discover().GPUs[1].MIG.Instances))
}

func BenchmarkCreateAndDestroyMIG(b *testing.B) {
	n := newNode(b, "{model: H100-80GB, count: 8, gpus: [{index: 0, mig: []}]}")
	uuid := n.discover().GPUs[0].UUID
	for b.Loop() {
		n.create(uuid, id3g, at(4, 4))
		must(b, n.DestroyMIG(b.Context(), uuid, id3g, at(4, 4)))
	}
}
