package prepare

import (
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/go-logr/logr/funcr"
	"github.com/google/go-cmp/cmp"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/klog/v2"
)

// These make TestDriverProcess the driver of a test in its parent process.
var (
	driverDir      = flag.String("driver.dir", "", "the node's directory")
	driverDevices  = flag.String("driver.devices", "", "the devices to prepare and then unprepare")
	driverSharing  = flag.Bool("driver.sharing", false, "whether to give the devices sharingConfigs")
	driverKillAt   = flag.Int("driver.kill-at", 0, "the step after which the process is killed")
	driverFileSize = flag.Int64("driver.file-size", -1, "how large a file fits on the disk")
)

// crashMachine has a GPU to slice beside a bystander, one that must change mode,
// one to share, one that must leave MIG mode, and a fixed instance.
const crashMachine = "model: H100-80GB\ncount: 5\ngpus: [{index: 3, mig: []}, {index: 4, mig: [3g.40gb@4]}]\n"

// sharingConfigs has a time slice for a claim's first device, and MPS for the others.
var sharingConfigs = []configEntry{
	ofClaim(kindGPU, plainMPS), ofClaim(kindMIG, plainMPS), ofClaim(kindGPU, longSlices, "request0"),
}

func TestDriverProcess(t *testing.T) {
	if *driverDir == "" {
		t.Skip("It runs only as the child process of the crash tests.")
	}
	n := nodeIn(t, *driverDir)
	n.withMPS = *driverSharing
	n.start()
	if size := *driverFileSize; size >= 0 {
		n.must(syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: uint64(size), Max: uint64(size)}))
	}
	steps := 0
	ctx := klog.NewContext(t.Context(), funcr.New(func(_, line string) {
		fmt.Println(line)
		steps++
		if steps == *driverKillAt {
			n.must(syscall.Kill(os.Getpid(), syscall.SIGKILL))
			select {}
		}
	}, funcr.Options{Verbosity: 4}))
	claim := claimFor("interrupted", strings.Fields(*driverDevices)...)
	if *driverSharing {
		claim = configured(claim, sharingConfigs...)
	}
	if _, err := n.Prepare(ctx, claim); err != nil {
		fmt.Println("refused:", err)
		return
	}
	n.must(n.Unprepare(ctx, refOf(claim)))
}

// crashCase is a node with two bystanders, and a claim that goes wrong on it.
type crashCase struct {
	*testNode

	bystanders []*resourceapi.ResourceClaim
	devices    []string
	claim      *resourceapi.ResourceClaim
	layout     map[string]string
	files      []string
}

func newCrashCase(t *testing.T, seed uint64) *crashCase {
	t.Helper()
	random := rand.New(rand.NewPCG(seed, 0))
	oneOf := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	c := &crashCase{testNode: newNode(t, crashMachine)}
	c.bystanders = []*resourceapi.ResourceClaim{claimFor("slice", mig1g), claimFor("share", "gpu-2=30Gi")}
	c.devices = []string{
		oneOf(mig2g, mig3g, "gpu-0-mig-1g10gb-me-20-0"),
		oneOf("gpu-1-mig-7g80gb-0-0", "gpu-1-mig-4g40gb-5-0"),
		oneOf("gpu-2=40Gi", "gpu-3"),
		oneOf("gpu-4-mig-3g40gb-9-4", "gpu-4-mig-2g20gb-14-0"),
	}
	random.Shuffle(len(c.devices), func(i, j int) { c.devices[i], c.devices[j] = c.devices[j], c.devices[i] })
	c.claim = claimFor("interrupted", c.devices...)
	for _, claim := range c.bystanders {
		c.prepare(claim)
	}
	c.layout, c.files = c.essentialLayout(), c.testNode.files()
	return c
}

// essentialLayout leaves out the mode of GPU 3, which a claim may switch for good.
func (c *crashCase) essentialLayout() map[string]string {
	layout := c.testNode.layout()
	delete(layout, "3:mig")
	return layout
}

// runDriver replaces the driver by another process until that ends.
func (c *crashCase) runDriver(argument string) (output string, killed bool) {
	c.t.Helper()
	c.stop()
	out, err := exec.CommandContext(c.t.Context(), os.Args[0], "-test.run=^TestDriverProcess$",
		"-driver.dir="+c.dir, "-driver.devices="+strings.Join(c.devices, " "),
		fmt.Sprint("-driver.sharing=", len(c.claim.Status.Allocation.Devices.Config) > 0), argument).CombinedOutput()
	exit, _ := errors.AsType[*exec.ExitError](err)
	killed = exit != nil && !exit.Exited()
	if err != nil && !killed {
		c.t.Fatalf("%v:\n%s", err, out)
	}
	c.t.Logf("the driver logged:\n%s", out)
	c.start()
	return string(out), killed
}

func (c *crashCase) prepareClaim() {
	c.t.Helper()
	got := c.prepare(c.claim)
	for _, device := range c.devices {
		if node := "/dev/nvidia" + device[len("gpu-"):][:1]; !slices.Contains(got.Devices, node) {
			c.t.Errorf("the container has %v, want %s", got.Devices, node)
		}
	}
}

func (c *crashCase) wantOnlyBystanders() {
	c.t.Helper()
	if diff := cmp.Diff(c.layout, c.essentialLayout()) + cmp.Diff(c.files, c.testNode.files()); diff != "" {
		c.t.Fatalf("the node (-before +after):\n%s", diff)
	}
	c.wantRefusal(claimFor("conflicting", mig1g), "exclusive")
}

// afterCrash is what the kubelet may do next.
var afterCrash = map[string]func(*crashCase){
	"unprepare": func(c *crashCase) {
		c.unprepare(c.claim)
		c.wantOnlyBystanders()
	},
	"prepare again": func(c *crashCase) {
		c.prepareClaim()
		c.unprepare(c.claim)
		c.wantOnlyBystanders()
	},
	"reboot": func(c *crashCase) {
		c.reboot()
		c.prepareClaim()
		c.prepare(c.bystanders[0])
		c.unprepare(append(c.bystanders, c.claim)...)
		layout, files := c.essentialLayout(), c.testNode.files()
		if len(layout) != len([]string{"4:mig", "4:3g.40gb@4"}) || len(files) > 0 {
			c.t.Errorf("left over: %v and %v", layout, files)
		}
	},
}

func TestKillAtEveryStep(t *testing.T) {
	for seed := range uint64(2) {
		for name, next := range afterCrash {
			t.Run(fmt.Sprintf("seed %d/%s", seed, name), func(t *testing.T) {
				t.Parallel()
				steps := 0
				for killed := true; killed && !t.Failed(); steps++ {
					t.Run(fmt.Sprint("step ", steps+1), func(t *testing.T) {
						c := newCrashCase(t, seed)
						_, killed = c.runDriver(fmt.Sprint("-driver.kill-at=", steps+1))
						next(c)
					})
				}
				if steps < 20 {
					t.Errorf("there were only %d steps to kill at", steps)
				}
			})
		}
	}
}

func TestKillAtEveryStepOfSharing(t *testing.T) {
	for name, next := range afterCrash {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			steps := 0
			for killed := true; killed && !t.Failed(); steps++ {
				t.Run(fmt.Sprint("step ", steps+1), func(t *testing.T) {
					c := newCrashCase(t, 0)
					c.supervise()
					c.devices = []string{"gpu-1", "gpu-3", "gpu-2=10Gi"}
					c.claim = configured(claimFor("interrupted", c.devices...), sharingConfigs...)
					_, killed = c.runDriver(fmt.Sprint("-driver.kill-at=", steps+1))
					next(c)
					c.wantSettings()
					c.wantDaemons()
				})
			}
			if steps < 14 {
				t.Errorf("there were only %d steps to kill at", steps)
			}
		})
	}
}

// A limit on the size of files makes writes stop part of the way, as on a full
// disk. The checkpoint, the simulator's state and the spec each fail in turn.
func TestFullDisk(t *testing.T) {
	refusals := 0
	for size := 0; ; size += 250 {
		c := newCrashCase(t, 0)
		output, _ := c.runDriver(fmt.Sprint("-driver.file-size=", size))
		if !strings.Contains(output, "refused:") {
			break
		}
		refusals++
		if diff := cmp.Diff([]string{"claim team/share", "claim team/slice"}, c.Snapshot().Busy); diff != "" {
			t.Fatalf("busy with room for %d bytes (-want +got):\n%s", size, diff)
		}
		afterCrash["prepare again"](c)
	}
	if refusals < 3 {
		t.Errorf("only %d writes failed", refusals)
	}
}
