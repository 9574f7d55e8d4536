package standin_test

import (
	"errors"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/test/standin"
)

const childVariable = "STANDIN_TEST_CHILD"

// inOwnProcess runs the test again in a child, because a process can load only
// one NVML. It reports whether this is the child. A privileged child has a mount
// namespace of its own.
func inOwnProcess(t *testing.T, privileged bool) bool {
	t.Helper()
	if os.Getenv(childVariable) != "" {
		return true
	}
	t.Parallel()
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), childVariable+"=1")
	if privileged {
		if os.Geteuid() != 0 {
			t.Skip("making device nodes needs root")
		}
		child.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	}
	if output, err := child.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	} else if strings.Contains(string(output), "--- SKIP") {
		t.Skipf("%s", output)
	}
	return false
}

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func newClient(t *testing.T, root standin.Root) *nvml.Client {
	t.Helper()
	client := nvml.New(nvml.NewHost(nvml.HostOptions{
		DriverRoot: string(root), HostDriverRoot: "/run/nvidia/driver", HookPath: "/opt/bin/nvidia-cdi-hook",
	}))
	t.Cleanup(func() { must(t, client.Close()) })
	return client
}

func discover(t *testing.T, client *nvml.Client) *gpu.Machine {
	t.Helper()
	machine, err := client.Discover(t.Context())
	must(t, err)
	return machine
}

func hostPaths(edits specs.ContainerEdits) []string {
	var paths []string
	for _, node := range edits.DeviceNodes {
		paths = append(paths, node.HostPath+":"+node.Path)
	}
	for _, mount := range edits.Mounts {
		if mount.HostPath != "/dev/null" {
			paths = append(paths, mount.HostPath+":"+mount.ContainerPath)
		}
	}
	slices.Sort(paths)
	return paths
}

func checkPaths(t *testing.T, edits specs.ContainerEdits, paths ...string) {
	t.Helper()
	var want []string
	for _, path := range paths {
		want = append(want, "/run/nvidia/driver"+path+":"+path)
	}
	if diff := cmp.Diff(want, hostPaths(edits)); diff != "" {
		t.Errorf("paths (-want +got):\n%s", diff)
	}
}

func TestOldDriver(t *testing.T) {
	if !inOwnProcess(t, false) {
		return
	}
	root := standin.Root(t.TempDir())
	must(t, root.Install(t.Context(), standin.Options{}), root.LoadModule(standin.Version))
	client := newClient(t, root)

	a100 := func(index, minor int, uuid, address string) gpu.GPU {
		pci, numaNode := nvml.NewHost(nvml.HostOptions{}).Locate(address)
		return gpu.GPU{
			Index: index, UUID: uuid, Minor: minor, Product: "NVIDIA A100-PCIE-40GB",
			Brand: "Nvidia", Architecture: "Ampere",
			ComputeCapability: gpu.Version{Major: 8}, MemoryBytes: 40 << 30, PCI: pci, NUMANode: numaNode,
		}
	}
	bridge := gpu.Link{PCIe: gpu.PCIeHostBridge, NVLinks: 12}
	want := &gpu.Machine{
		Driver:   gpu.Driver{Version: standin.Version, CUDA: gpu.Version{Major: 11, Minor: 4}},
		GPUs:     []gpu.GPU{a100(0, 1, standin.GPU0, "0000:fa:00.0"), a100(1, 0, standin.GPU1, "0000:fb:00.0")},
		Topology: gpu.Topology{{{}, bridge}, {bridge, {}}},
	}
	for _, when := range []string{"first", "after closing"} {
		if diff := cmp.Diff(want, discover(t, client)); diff != "" {
			t.Errorf("%s (-want +got):\n%s", when, diff)
		}
		must(t, root.RaiseXID(79))
		select {
		case event := <-client.Events():
			want := gpu.Event{Kind: gpu.EventXID, UUID: standin.GPU1, XID: 79, GPUInstanceID: gpu.WholeGPU}
			if event != want {
				t.Errorf("%s: event %+v, want %+v", when, event, want)
			}
		case <-time.After(time.Minute):
			t.Fatalf("%s: no event", when)
		}
		must(t, client.Close())
	}
	err := client.SetMIGMode(t.Context(), standin.GPU0, true)
	if err == nil || !strings.Contains(err.Error(), "does not support MIG") {
		t.Errorf("SetMIGMode without the MIG calls: %v", err)
	}
}

func TestDriverComesAndIsUpgraded(t *testing.T) {
	if !inOwnProcess(t, false) {
		return
	}
	root := standin.Root(t.TempDir())
	client := nvml.New(nvml.NewHost(nvml.HostOptions{Library: root.Path(standin.LibraryDir, "libnvidia-ml.so.1")}))
	const newer = "535.1.2"
	for _, step := range []struct {
		name string
		do   func() error
		want error
	}{
		{"nothing installed", func() error { return nil }, nvml.ErrNoDriver},
		{"no module", func() error { return root.Install(t.Context(), standin.Options{}) }, nvml.ErrNoDriver},
		{"another module", func() error { return root.LoadModule("460.1") }, nvml.ErrDriverMismatch},
		{"loaded", func() error { return root.LoadModule(standin.Version) }, nil},
		{"new files, old module",
			func() error { return root.Install(t.Context(), standin.Options{Version: newer}) }, nil},
		{"new module", func() error { return root.LoadModule(newer) }, nvml.ErrRestartRequired},
	} {
		must(t, client.Close(), step.do())
		_, err := client.Discover(t.Context())
		if !errors.Is(err, step.want) ||
			errors.Is(err, nvml.ErrRestartRequired) && !errors.Is(step.want, nvml.ErrRestartRequired) {
			t.Fatalf("%s: %v, want %v", step.name, err, step.want)
		}
	}
}

// fakeKernel shows the process a kernel with these character devices, which it
// lists in the file devices of dir.
func fakeKernel(t *testing.T, dir standin.Root, devices string) {
	t.Helper()
	must(t, os.MkdirAll(dir.Path("driver/nvidia-caps"), 0o755),
		os.WriteFile(dir.Path("devices"), []byte("Character devices:\n  1 mem\n"+devices), 0o644),
		os.WriteFile(dir.Path("driver/nvidia-caps/mig-minors"),
			[]byte("config 1\ngpu0/gi2/access 21\ngpu0/gi2/ci0/access 22\ngpu1/gi2/access 156\n"+
				"gpu1/gi2/ci0/access 157\n"), 0o644))
	for _, name := range []string{"devices", "driver"} {
		must(t, unix.Mount(dir.Path(name), "/proc/"+name, "", unix.MS_BIND, ""))
	}
}

func TestEdits(t *testing.T) {
	if !inOwnProcess(t, true) {
		return
	}
	root := standin.Root(t.TempDir())
	must(t, root.Build(t.Context()), root.MakeNodes("gdrdrv"))
	client := newClient(t, root)
	first := nvml.Device{GPU: discover(t, client).GPUs[0]}

	common, err := client.CommonEdits(t.Context())
	must(t, err)
	checkPaths(t, common, "/dev/nvidia-uvm", "/dev/nvidiactl", "/usr/bin/nvidia-smi",
		"/usr/lib64/libcuda.so."+standin.Version, "/usr/lib64/libnvidia-ml.so."+standin.Version)
	if !slices.Contains(common.Env, "NVIDIA_VISIBLE_DEVICES=void") || len(common.Hooks) == 0 {
		t.Errorf("environment %q and %d hooks", common.Env, len(common.Hooks))
	}
	device, err := client.DeviceEdits(t.Context(), first)
	must(t, err)
	checkPaths(t, device, "/dev/nvidia1")
	for _, hook := range slices.Concat(common.Hooks, device.Hooks) {
		if hook.Path != "/opt/bin/nvidia-cdi-hook" || strings.Contains(strings.Join(hook.Args, " "), string(root)) {
			t.Errorf("a hook has a path that is not the host's: %s %q", hook.Path, hook.Args)
		}
	}
	feature, err := client.FeatureEdits(t.Context(), nvml.FeatureGDRCopy)
	must(t, err)
	checkPaths(t, feature, "/dev/gdrdrv")

	nodes, err := client.DeviceNodes(first)
	must(t, err)
	if diff := cmp.Diff([]nvml.DeviceNode{
		{Path: "/dev/nvidiactl", HostPath: "/run/nvidia/driver/dev/nvidiactl"},
		{Path: "/dev/nvidia-uvm", HostPath: "/run/nvidia/driver/dev/nvidia-uvm"},
		{Path: "/dev/nvidia1", HostPath: "/run/nvidia/driver/dev/nvidia1"},
	}, append(client.ControlNodes(), nodes...)); diff != "" {
		t.Errorf("nodes (-want +got):\n%s", diff)
	}
}

func TestMissingNodesAreErrors(t *testing.T) {
	if !inOwnProcess(t, true) {
		return
	}
	root := standin.Root(t.TempDir())
	fakeKernel(t, root, "")
	must(t, root.Build(t.Context()), os.Remove(root.Path("dev/nvidia1")), os.Remove(root.Path("dev/nvidia-uvm")))
	client := newClient(t, root)
	gpus := discover(t, client).GPUs

	_, err := client.CommonEdits(t.Context())
	if err == nil || !strings.Contains(err.Error(), "/dev/nvidia-uvm is missing") {
		t.Errorf("CommonEdits: %v", err)
	}
	_, err = client.DeviceEdits(t.Context(), nvml.Device{GPU: gpus[0]})
	if err == nil || !strings.Contains(err.Error(), "/dev/nvidia1 is missing") {
		t.Errorf("DeviceEdits: %v", err)
	}
	must(t, root.MakeNodes("nvidia-uvm"))
	_, commonErr := client.CommonEdits(t.Context())
	_, otherErr := client.DeviceEdits(t.Context(), nvml.Device{GPU: gpus[1]})
	must(t, commonErr, otherErr)
}

// TestHardwareTests keeps the tests for real GPUs working where there are none.
func TestHardwareTests(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("making device nodes needs root")
	}
	t.Parallel()
	root := standin.Root(t.TempDir())
	must(t, root.Build(t.Context()), root.InstallCUDA(t.Context()))
	output, err := exec.CommandContext(t.Context(), "go", "test", "-v", "-count=1",
		"-vet=off", "-ldflags=-s -w", "../gpu", "-driver-root="+string(root)).CombinedOutput()
	if err != nil || strings.Contains(string(output), "SKIP") ||
		!strings.Contains(string(output), "--- PASS: TestPluginServesKubelet") {
		t.Errorf("%v\n%s", err, output)
	}
}

// installModprobe gives the root a modprobe that adds its module to fakeKernel's.
func installModprobe(t *testing.T, root standin.Root) {
	t.Helper()
	must(t, os.Mkdir(root.Path("sbin"), 0o755))
	compiler := exec.CommandContext(t.Context(), "cc", "-static", "-o", root.Path("sbin/modprobe"), "-x", "c", "-")
	compiler.Stdin = strings.NewReader("#include <stdio.h>\n" +
		`int main(int argc, char **argv) { return fprintf(fopen("/devices", "a"), "508 %s\n", argv[1]) < 0; }`)
	if output, err := compiler.CombinedOutput(); err != nil {
		t.Skipf("cannot link a static program: %v\n%s", err, output)
	}
}

func TestUVMAndMIGNodesAreCreated(t *testing.T) {
	if !inOwnProcess(t, true) {
		return
	}
	root := standin.Root(t.TempDir())
	fakeKernel(t, root, "195 nvidia-frontend\n511 nvidia-caps\n")
	installModprobe(t, root)
	must(t, root.Install(t.Context(), standin.Options{MIG: true}),
		root.LoadModule(standin.Version), root.MakeNodes("nvidia0", "nvidiactl"))
	client := newClient(t, root)
	parent := discover(t, client).GPUs[1]
	if diff := cmp.Diff([]gpu.MIGInstance{{
		UUID: standin.MIG, Profile: "3g.20gb", ProfileID: 9, Placement: gpu.Placement{Start: 4, Size: 4},
		GPUInstanceID: 2, GPUInstanceSlices: 3, ComputeInstanceSlices: 3,
		Resources: gpu.MIGResources{MemoryBytes: 19968 << 20, Multiprocessors: 42},
	}}, parent.MIG.Instances); diff != "" {
		t.Fatalf("instances (-want +got):\n%s", diff)
	}

	_, err := client.CommonEdits(t.Context())
	must(t, err)
	edits, err := client.DeviceEdits(t.Context(), nvml.Device{GPU: parent, MIG: &parent.MIG.Instances[0]})
	must(t, err)
	checkPaths(t, edits, "/dev/nvidia-caps/nvidia-cap21", "/dev/nvidia-caps/nvidia-cap22", "/dev/nvidia0")
	for name, want := range map[string]uint64{
		"nvidia-uvm": unix.Mkdev(508, 0), "nvidia-uvm-tools": unix.Mkdev(508, 1),
		"nvidia-caps/nvidia-cap22": unix.Mkdev(511, 22),
	} {
		var stat unix.Stat_t
		if err := unix.Stat(root.Path("dev", name), &stat); err != nil || stat.Rdev != want {
			t.Errorf("%s is device %d:%d (%v)", name, unix.Major(stat.Rdev), unix.Minor(stat.Rdev), err)
		}
	}
}

func TestEditsBesideALostGPU(t *testing.T) {
	if !inOwnProcess(t, true) {
		return
	}
	root, dev := standin.Root(t.TempDir()), standin.Root(t.TempDir())
	must(t, root.Install(t.Context(), standin.Options{MIG: true}), root.LoadModule(standin.Version),
		os.WriteFile(root.Path("lost"), []byte("2"), 0o644),
		os.Mkdir(dev.Path("dev"), 0o755), dev.MakeNodes("nvidia0", "nvidia1"))
	fakeKernel(t, standin.Root(t.TempDir()), "  1 nvidia-caps\n")
	// The device nodes are apart from the driver's files, as on GKE.
	client := nvml.New(nvml.NewHost(nvml.HostOptions{
		DriverRoot: string(root), HostDriverRoot: "/opt/nvidia",
		DevRoot: string(dev), HostDevRoot: "/run/nvidia/driver",
	}))
	defer func() { must(t, client.Close()) }()
	gpus := discover(t, client).GPUs

	whole, err := client.DeviceEdits(t.Context(), nvml.Device{GPU: gpus[0]})
	must(t, err)
	checkPaths(t, whole, "/dev/nvidia1")
	slice, err := client.DeviceEdits(t.Context(), nvml.Device{GPU: gpus[1], MIG: &gpus[1].MIG.Instances[0]})
	must(t, err)
	checkPaths(t, slice, "/dev/nvidia-caps/nvidia-cap21", "/dev/nvidia-caps/nvidia-cap22", "/dev/nvidia0")
}
