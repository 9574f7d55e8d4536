package prepare

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/internal/node/gpusettings"
	"github.com/gpupack/gpupack/internal/node/record"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
)

const (
	plainMPS = `, "sharing": {"strategy": "MPS"}`
	pipeEnv  = "CUDA_MPS_PIPE_DIRECTORY=/tmp/nvidia-mps"
)

func configured(claim *resourceapi.ResourceClaim, entries ...configEntry) *resourceapi.ResourceClaim {
	claim.Status.Allocation.Devices.Config = entries
	return claim
}

// supervise turns MPS on, and runs the node's supervisor, which outlives the driver.
func (n *testNode) supervise() *testNode {
	n.withMPS = true
	n.start()
	backend, err := sim.New(sim.Options{File: n.path("machine.yaml"), StateDir: n.dir, NodeName: nodeName})
	n.must(err)
	supervisor := &mps.Supervisor{
		StateDir: n.dir, NewDriver: func(mps.Host) (mps.Driver, error) { return nvml.New(backend), nil },
	}
	ended := make(chan struct{})
	go func() { defer close(ended); supervisor.Run(n.t.Context()) }()
	n.t.Cleanup(func() { <-ended })
	return n
}

// wantSettings takes the settings that are not the defaults, as in "0:Long".
func (n *testNode) wantSettings(want ...string) {
	n.t.Helper()
	changed, err := sim.ChangedSettings(n.dir)
	n.must(err)
	var got []string
	for _, g := range n.conditions.Inventory.Machine.GPUs {
		for _, setting := range changed[g.UUID] {
			got = append(got, fmt.Sprint(g.Index, ":", setting))
		}
	}
	if !slices.Equal(got, want) {
		n.t.Fatalf("the settings are %q, want %q", got, want)
	}
}

// wantDaemons takes what a new client of each daemon gets, as in "50% 1024M".
func (n *testNode) wantDaemons(want ...string) {
	n.t.Helper()
	var got []string
	for _, request := range n.mps.requests.List() {
		n.must(n.mps.requests.Await(n.t.Context(), request, time.Minute))
		reply, err := sim.MPSCommand(request.PipeDir(), "simulate_client 1 0\nsimulate_client_exit 1")
		n.must(err)
		got = append(got, strings.TrimSpace(reply))
	}
	if diff := cmp.Diff(want, got, cmpopts.SortSlices(strings.Compare)); diff != "" {
		n.t.Fatalf("daemons (-want +got):\n%s", diff)
	}
}

func (n *testNode) wantMPSEnv(c container, want ...string) {
	n.t.Helper()
	got := slices.DeleteFunc(c.Env, func(v string) bool { return !strings.HasPrefix(v, "CUDA_MPS_") })
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		n.t.Errorf("variables (-want +got):\n%s", diff)
	}
}

func TestMPSClaims(t *testing.T) {
	const machine = "model: H100-80GB\ncount: 2\ngpus: [{index: 1, uuid: GPU-00000000-0000-0000-0000-000000000001}]\n"
	limits := func(perDevice string) string {
		return withMPS(`"defaultActiveThreadPercentage": 50, "defaultPinnedDeviceMemoryLimit": "1.5Gi", ` +
			`"defaultPerDevicePinnedMemoryLimit": {` + perDevice + `}`)
	}
	exclusive := []string{"0:EXCLUSIVE_PROCESS", "1:EXCLUSIVE_PROCESS"}
	for name, tc := range map[string]struct {
		claim             *resourceapi.ResourceClaim
		daemons, settings []string
	}{
		"no limits": {configured(claimFor("a", "gpu-0"), ofClaim(kindGPU, plainMPS)), []string{"100% 0M"}, exclusive[:1]},
		"a limit by position": {
			configured(claimFor("a", "gpu-1", "gpu-0"), ofClaim(kindGPU, limits(`"0": "2Gi"`))),
			[]string{"50% 2048M 1536M"}, exclusive,
		},
		"a limit by UUID": {
			configured(claimFor("a", "gpu-0", "gpu-1"),
				ofClaim(kindGPU, limits(`"GPU-00000000-0000-0000-0000-000000000001": "100M"`))),
			[]string{"50% 1536M 95M"}, exclusive,
		},
		"a config for each request": {
			configured(claimFor("a", "gpu-0", "gpu-1"),
				ofClaim(kindGPU, longSlices, "request0"), ofClaim(kindGPU, limits(""), "request1")),
			[]string{"50% 1536M"}, []string{"0:Long", "1:EXCLUSIVE_PROCESS"},
		},
		"a MIG device":       {configured(claimFor("a", mig3g), ofClaim(kindMIG, limits(""))), []string{"50% 1536M"}, nil},
		"shares of two GPUs": {claimFor("a", "gpu-0=1Gi,30%", "gpu-1=2Gi,30%"), []string{"30% 1024M 2048M"}, nil},
		"admin access":       {configured(claimFor("a", "gpu-0!"), ofClaim(kindGPU, plainMPS)), nil, nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, machine).supervise()
			if c := n.prepare(tc.claim); slices.Contains(c.Env, pipeEnv) != (len(tc.daemons) > 0) {
				t.Errorf("the container has %q", c.Env)
			}
			n.wantDaemons(tc.daemons...)
			n.wantSettings(tc.settings...)
			n.unprepare(tc.claim)
			n.wantDaemons()
			n.wantSettings()
			n.wantNothingLeft()
		})
	}
}

func TestSharesOfAGPUUseOneDaemon(t *testing.T) {
	n := newNode(t, twoH100s).supervise()
	compute := claimFor("compute", "gpu-0=10Gi,30%")
	lowered := configured(claimFor("lowered", "gpu-0=10Gi,50%"),
		ofClaim(kindGPU, withMPS(`"defaultActiveThreadPercentage": 80, "defaultPinnedDeviceMemoryLimit": "4Gi"`)))
	n.wantMPSEnv(n.prepare(compute),
		pipeEnv, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=30", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=10240M")
	n.wantMPSEnv(n.prepare(lowered),
		pipeEnv, "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=50", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT=0=4096M")
	n.wantMPSEnv(n.prepare(claimFor("memory", "gpu-0=10Gi")))
	n.wantSettings()

	n.unprepare(compute)
	unlimited := fmt.Sprintf("100%% %dM", n.conditions.Inventory.Machine.GPUs[0].UsableBytes()>>20)
	n.wantDaemons(unlimited)
	replies, err := sim.MPSCommand(n.mps.requests.List()[0].PipeDir(), "simulate_client 1 1000\nsimulate_client 2 2000")
	if err != nil || strings.Count(replies, unlimited) != 2 {
		t.Errorf("two users get %q and %v", replies, err)
	}
	n.unprepare(lowered)
	n.wantDaemons()
}

func TestMPSMustBeTurnedOn(t *testing.T) {
	n := newNode(t, twoH100s).supervise()
	running := configured(claimFor("running", "gpu-1"), ofClaim(kindGPU, plainMPS))
	n.prepare(running)
	n.withMPS = false
	n.start()
	n.wantRefusal(configured(claimFor("late", "gpu-0"), ofClaim(kindGPU, plainMPS)), "draDriver.mps")
	n.wantMPSEnv(n.prepare(claimFor("counted", "gpu-0=10Gi,30%")))
	n.wantMPSEnv(n.prepare(running), pipeEnv)
	n.wantDaemons("100% 0M")
}

func TestSharingRefusals(t *testing.T) {
	n := newNode(t, twoH100s)
	n.withMPS = true
	n.start()
	const notWhole = `request "request0": sharing.timeSlicingConfig.interval: Invalid value: "Long"`
	n.wantRefusal(configured(claimFor("share", "gpu-0=10Gi"), ofClaim(kindGPU, longSlices)), notWhole)
	n.wantRefusal(configured(claimFor("slice", mig1g), ofClaim(kindMIG, longSlices)), notWhole)
	n.wantRefusal(
		configured(claimFor("stray", "gpu-0"), ofClaim(kindGPU, withMPS(`"defaultPerDevicePinnedMemoryLimit": {"1": "1Gi"}`))),
		`defaultPerDevicePinnedMemoryLimit: Invalid value: "1"`)

	ctx, cancel := context.WithTimeout(t.Context(), time.Second)
	defer cancel()
	_, err := n.Prepare(ctx, configured(claimFor("alone", "gpu-0"), ofClaim(kindGPU, plainMPS)))
	if !errors.Is(err, mps.ErrNoSupervisor) && !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("with no supervisor: got %v, want %v", err, mps.ErrNoSupervisor)
	}
	n.observe()
	n.wantDaemons()
	n.wantSettings()
	n.wantNothingLeft()
}

func TestTheNextClaimGetsNoEarlierSettings(t *testing.T) {
	n := newNode(t, twoH100s)
	first := configured(claimFor("first", "gpu-0"), ofClaim(kindGPU, longSlices))
	n.prepare(first)
	n.conditions.Hardware = nil
	n.observeAndWait()
	n.unprepare(first)
	n.wantSettings("0:Long")

	n.conditions.Hardware = stuckTimeSlice{n.hardware}
	n.observeAndWait()
	next := claimFor("next", "gpu-0=10Gi")
	n.wantRefusal(next, "it is stuck")
	if busy := n.Snapshot().Busy; len(busy) != 1 {
		t.Errorf("a handover would wait for %q, want the settings", busy)
	}
	n.conditions.Hardware = n.hardware
	n.observeAndWait()
	n.prepare(next)
	n.wantSettings()
}

func TestSettingsThatTheDriverForgetsAreSetAgain(t *testing.T) {
	n := newNode(t, twoH100s)
	n.prepare(configured(claimFor("a", "gpu-0"), ofClaim(kindGPU, longSlices)))
	n.conditions.Hardware = nil
	n.observeAndWait()
	n.must(n.hardware.SetTimeSlice(t.Context(), n.conditions.Inventory.Machine.GPUs[0].UUID, nvml.TimeSliceDefault))
	n.conditions.Hardware = n.hardware
	n.observeAndWait()
	n.wantSettings("0:Long")
}

func TestAWholeGPUStaysWholeUnderADriverThatReservesLess(t *testing.T) {
	exactly := func(name resourceapi.QualifiedName) *resourceapi.ExactDeviceRequest {
		amounts := map[resourceapi.QualifiedName]resource.Quantity{name: resource.MustParse("1")}
		return &resourceapi.ExactDeviceRequest{Capacity: &resourceapi.CapacityRequirements{Requests: amounts}}
	}
	alternatives := []resourceapi.DeviceSubRequest{{Name: "part", Capacity: exactly("memory").Capacity}, {Name: "all"}}
	for name, tc := range map[string]struct {
		exactly *resourceapi.ExactDeviceRequest
		request string
		whole   bool
	}{
		"no amount":                {&resourceapi.ExactDeviceRequest{}, "gpu", true},
		"only compute":             {exactly("gpupack.io/compute"), "gpu", true},
		"memory":                   {exactly("memory"), "gpu", false},
		"memory, with its domain":  {exactly("gpu.nvidia.com/memory"), "gpu", false},
		"an alternative with none": {nil, "gpu/all", true},
		"an alternative with some": {nil, "gpu/part", false},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, twoH100s)
			claim := configured(claimFor("a", "gpu-0=81000Mi"), ofClaim(kindGPU, longSlices))
			claim.Spec.Devices.Requests = []resourceapi.DeviceRequest{{Name: "gpu", Exactly: tc.exactly}}
			if tc.exactly == nil {
				claim.Spec.Devices.Requests[0].FirstAvailable = alternatives
			}
			claim.Status.Allocation.Devices.Results[0].Request = tc.request
			if !tc.whole {
				n.wantRefusal(claim, "it holds for a whole GPU")
				return
			}
			n.prepare(claim)
			n.start()
			n.wantRefusal(claimFor("beside", "gpu-0=50Mi"), "one of the two is exclusive")
		})
	}
}

type stuckTimeSlice struct{ Hardware }

func (stuckTimeSlice) SetTimeSlice(context.Context, string, nvml.TimeSlice) error {
	return errors.New("it is stuck")
}

func sharingClaim(name string) *resourceapi.ResourceClaim {
	return configured(claimFor(name, "gpu-0", "gpu-1"),
		ofClaim(kindGPU, longSlices, "request0"), ofClaim(kindGPU, plainMPS, "request1"))
}

func TestSharingSurvivesLostRecords(t *testing.T) {
	for name, tc := range map[string]struct {
		lost        string
		stillExists bool
	}{
		"the checkpoint":                         {"state/claims", true},
		"the checkpoint of a claim that is gone": {"state/claims", false},
		"every record":                           {"state settings mps/requests", true},
		"the request":                            {"mps/requests", true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, twoH100s).supervise()
			claim := sharingClaim("a")
			n.prepare(claim)
			n.running["a"] = true
			if !tc.stillExists {
				delete(n.api, "a")
			}
			n.stop()
			for dir := range strings.FieldsSeq(tc.lost) {
				n.must(os.RemoveAll(n.path(dir)))
			}
			n.start()
			if err := n.Rebuild(t.Context()); (err == nil) != tc.stillExists {
				t.Fatalf("rebuilding: %v", err)
			}
			n.observe()
			n.observe() // The claim's lock lets only one piece of background work through each time.
			n.wantDaemons("100% 0M")
			n.wantSettings("0:Long", "1:EXCLUSIVE_PROCESS")

			n.running["a"] = false
			n.unprepare(claim)
			n.observe()
			n.wantDaemons()
			n.wantSettings()
		})
	}
}

func TestOnlySharingKeepsTheLastReleaseFromReadingACheckpoint(t *testing.T) {
	n := newNode(t, "model: H100-80GB\ncount: 3\n").supervise()
	n.prepare(sharingClaim("shared"))
	n.prepare(claimFor("plain", "gpu-2=10Gi"))
	for uid, want := range map[types.UID]error{"uid-shared": record.ErrNewerVersion, "uid-plain": nil} {
		file := record.File[Claim]{Path: n.checkpoints.file(uid).Path, Version: plainCheckpointVersion}
		if _, err := file.Load(); !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", uid, err, want)
		}
	}
}

func TestReadsVersion2(t *testing.T) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("testdata/v2/claims")); err != nil {
		t.Fatal(err)
	}
	claims, err := checkpoints(dir).load(func(err error) { t.Error(err) })
	if err != nil || len(claims) != 1 {
		t.Fatalf("got %v and %v", claims, err)
	}
	want := []Grant{
		{
			Config: &Config{&Sharing{Strategy: strategyMPS, MPS: &MPSConfig{
				50, new(MemoryLimit("1Gi")), map[string]MemoryLimit{"0": "512Mi"}, true,
			}}},
			Settings: gpusettings.Settings{ComputeMode: nvml.ComputeExclusiveProcess},
			MPS:      &MPSClient{Daemon: "claim-uid-old-0", ThreadPercent: 50, MemoryMiB: 512, MultiUser: true},
		},
		{Settings: gpusettings.Settings{TimeSlice: "Long"}},
		{MPS: &MPSClient{Daemon: "shares-GPU-c", OfGPU: true, ThreadPercent: 30}},
	}
	ofVersion1 := cmpopts.IgnoreFields(Grant{}, "Request", "Device", "Kind", "GPU", "MemoryBytes")
	if diff := cmp.Diff(want, claims[0].Grants, ofVersion1); diff != "" {
		t.Errorf("grants (-want +got):\n%s", diff)
	}
}
