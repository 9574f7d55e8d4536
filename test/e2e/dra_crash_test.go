package e2e

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	drapb "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
	"github.com/gpupack/gpupack/test/lab"
)

// The driver's binary runs against an API server, and the test calls it as the
// kubelet would, because a pod's process cannot be stopped at an exact step.
func TestDRAKilledAtEveryStep(t *testing.T) {
	t.Parallel()
	// The default folder is held for long by the tests that use package apicluster.
	cluster, err := lab.Start(t.Context(), lab.Options{ControlPlaneOnly: true, Dir: t.TempDir()})
	lab.Require(t, err)
	t.Cleanup(func() {
		if err := cluster.Stop(context.WithoutCancel(t.Context())); err != nil {
			t.Error(err)
		}
	})
	d := newLoneDriver(cluster.Env(t, lab.Need{}), t.TempDir())
	d.start(nil)
	d.Must(d.prepare(d.allocate("bystander", "gpu-0-mig-3g40gb-9-0")))
	before := d.holdings()

	random := rand.New(rand.NewPCG(4, 0))
	for step := 1; ; step++ {
		// One instance goes beside the bystander's, and one changes its GPU's mode.
		victim := d.allocate(fmt.Sprint("victim-", step),
			fmt.Sprint("gpu-0-mig-1g10gb-19-", 4+random.IntN(3)), fmt.Sprint("gpu-1-mig-2g20gb-14-", 2*random.IntN(3)))
		if d.dieAfterStep(step, victim) == nil {
			const steps = 10 + 8 // Of Prepare and of Unprepare.
			if step <= steps {
				t.Errorf("the driver died at only %d steps, want %d", step-1, steps)
			}
			return
		}
		d.start(nil)
		if random.IntN(2) == 0 {
			d.Must(d.prepare(victim))
			// A checkpoint, a spec, and two instances and a mode with a marker each.
			if got := d.holdings(); len(got) != len(before)+2+2*3 {
				t.Fatalf("prepared again after step %d, the node has %q", step, got)
			}
		}
		d.Must(d.unprepare(victim))
		if diff := cmp.Diff(before, d.holdings()); diff != "" {
			t.Fatalf("the node (-before +after step %d):\n%s", step, diff)
		}
	}
}

const loneNode = "lone"

// loneDriver is the DRA driver as a process of the test.
type loneDriver struct {
	*lab.Env

	root    string
	process *exec.Cmd
}

func newLoneDriver(e *lab.Env, root string) *loneDriver {
	d := &loneDriver{Env: e, root: root}
	e.Must(os.WriteFile(d.machineFile(), []byte("model: H100-80GB\ncount: 2\n"), 0o600))
	e.Create(&corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name: loneNode, Labels: map[string]string{schema.LabelMode: string(v1alpha1.ModeDRA)},
	}})
	e.T.Cleanup(d.kill)
	return d
}

func (d *loneDriver) machineFile() string { return filepath.Join(d.root, "machine.yaml") }

func (d *loneDriver) kill() {
	if d.process != nil {
		_ = d.process.Process.Kill() // It may have died already.
		_ = d.process.Wait()
	}
}

func (d *loneDriver) start(log *os.File) {
	d.kill()
	d.process = exec.CommandContext(d.T.Context(), d.Repo(".lab/build/bin/dra-driver"),
		"--dynamic-mig", "--vmodule=ledger=4", "--kubelet-root="+d.root, "--simulate="+d.machineFile(),
		"--node-name="+loneNode, "--kubeconfig="+d.Kubeconfig())
	if log != nil {
		d.process.Stderr = log
	}
	d.Must(d.process.Start())
}

// dieAfterStep prepares and unprepares a claim in a process that dies after the
// given step, and returns nil if there are fewer.
//
// The driver logs each step. Its log is a pipe that holds one line, so it cannot
// run ahead, and once the pipe is closed the next line kills it with SIGPIPE.
func (d *loneDriver) dieAfterStep(step int, claim *drapb.Claim) error {
	var pipe [2]int
	d.Must(unix.Pipe2(pipe[:], unix.O_DIRECT|unix.O_CLOEXEC))
	_, err := unix.FcntlInt(uintptr(pipe[0]), unix.F_SETPIPE_SZ, os.Getpagesize())
	d.Must(err)
	reader, writer := os.NewFile(uintptr(pipe[0]), "reader"), os.NewFile(uintptr(pipe[1]), "writer")
	d.start(writer)
	d.Must(writer.Close())

	awaitLine := func() {
		d.Eventually("the driver to log a line", func(context.Context) error {
			if n, err := unix.Poll([]unix.PollFd{{Fd: int32(pipe[0]), Events: unix.POLLIN}}, 1000); n < 1 {
				return errors.Join(errors.New("it is silent"), err)
			}
			return nil
		})
	}
	readLine := func() string {
		awaitLine()
		line := make([]byte, os.Getpagesize())
		n, err := reader.Read(line)
		d.Must(err)
		return string(line[:n])
	}
	for log := ""; !strings.Contains(log, "DRA features") || !strings.Contains(log, "NotRegistered"); {
		log += readLine()
	}

	if step == 1 {
		d.Must(reader.Close())
		return d.prepare(claim)
	}
	result := make(chan error, 1)
	go func() {
		if err := d.prepare(claim); err != nil {
			result <- err
			return
		}
		result <- d.unprepare(claim)
	}()
	for range step - 2 {
		readLine()
	}
	awaitLine()
	d.Must(reader.Close())
	return <-result
}

func (d *loneDriver) allocate(name string, devices ...string) *drapb.Claim {
	claim := &resourceapi.ResourceClaim{ObjectMeta: metav1.ObjectMeta{Name: name}}
	claim.Spec.Devices.Requests = []resourceapi.DeviceRequest{
		{Name: "gpu", Exactly: &resourceapi.ExactDeviceRequest{DeviceClassName: schema.ClassMIG}},
	}
	d.Create(claim)
	claim.Status.Allocation = &resourceapi.AllocationResult{}
	for _, device := range devices {
		claim.Status.Allocation.Devices.Results = append(claim.Status.Allocation.Devices.Results,
			resourceapi.DeviceRequestAllocationResult{
				Request: "gpu", Driver: schema.DriverName, Pool: loneNode, Device: device,
			})
	}
	d.Must(d.Client.Status().Update(d.T.Context(), claim))
	return &drapb.Claim{Namespace: claim.Namespace, Name: claim.Name, Uid: string(claim.UID)}
}

// call waits for the driver's socket, and returns the error of one claim.
func (d *loneDriver) call(send func(drapb.DRAPluginClient) (string, error)) error {
	var conn *grpc.ClientConn
	err := lab.Poll(d.T.Context(), "the driver's socket", func(ctx context.Context) (err error) {
		if conn, err = node.Dial(filepath.Join(d.root, "plugins", "gpupack.io", "dra.sock")); err != nil {
			return err
		}
		_, err = drapb.NewDRAPluginClient(conn).NodeUnprepareResources(ctx, &drapb.NodeUnprepareResourcesRequest{})
		if err != nil {
			return errors.Join(err, conn.Close())
		}
		return nil
	})
	if err != nil {
		return err
	}
	message, err := send(drapb.NewDRAPluginClient(conn))
	if message != "" {
		err = errors.New(message)
	}
	return errors.Join(err, conn.Close())
}

func (d *loneDriver) prepare(claim *drapb.Claim) error {
	return d.call(func(plugin drapb.DRAPluginClient) (string, error) {
		response, err := plugin.NodePrepareResources(d.T.Context(),
			&drapb.NodePrepareResourcesRequest{Claims: []*drapb.Claim{claim}})
		return response.GetClaims()[claim.GetUid()].GetError(), err
	})
}

func (d *loneDriver) unprepare(claim *drapb.Claim) error {
	return d.call(func(plugin drapb.DRAPluginClient) (string, error) {
		response, err := plugin.NodeUnprepareResources(d.T.Context(),
			&drapb.NodeUnprepareResourcesRequest{Claims: []*drapb.Claim{claim}})
		return response.GetClaims()[claim.GetUid()].GetError(), err
	})
}

// holdings lists the driver's files, the GPUs in MIG mode and the instances' UUIDs.
func (d *loneDriver) holdings() []string {
	var all []string
	for _, pattern := range []string{"gpupack/dra/claims/*", "gpupack/dra/mig/*/*", "cdi/*"} {
		files, err := fs.Glob(os.DirFS(d.root), pattern)
		d.Must(err)
		all = append(all, files...)
	}
	backend, err := sim.New(sim.Options{
		File: d.machineFile(), StateDir: filepath.Join(d.root, "gpupack"), NodeName: loneNode,
	})
	d.Must(err)
	hardware := nvml.New(backend)
	machine, err := hardware.Discover(d.T.Context())
	d.Must(errors.Join(err, hardware.Close()))
	for _, g := range machine.GPUs {
		if g.MIG.Enabled {
			all = append(all, g.UUID)
		}
		for _, instance := range g.MIG.Instances {
			all = append(all, instance.UUID)
		}
	}
	slices.Sort(all)
	return all
}
