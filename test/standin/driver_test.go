package standin_test

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/test/standin"
)

// names reports whether the common edits have a file or a node.
func names(t *testing.T, client *nvml.Client, path string) bool {
	t.Helper()
	common, err := client.CommonEdits(t.Context())
	must(t, err, client.CheckEdits(common))
	return slices.Contains(hostPaths(common), "/run/nvidia/driver"+path+":"+path)
}

func TestEditsFollowTheFilesWhileNVMLIsOpen(t *testing.T) {
	if !inOwnProcess(t, true) {
		return
	}
	root := standin.Root(t.TempDir())
	must(t, root.Build(t.Context()))
	client := newClient(t, root)
	discover(t, client)
	for path, add := range map[string]func() error{
		standin.PersistencedSocket: root.StartPersistenced,
		"/dev/nvidia-modeset":      func() error { return root.MakeNodes("nvidia-modeset") },
		standin.LibraryDir + "/libnvidia-sandboxutils.so." + standin.Version: func() error {
			return root.InstallSandboxUtils(t.Context())
		},
	} {
		before := names(t, client, path)
		must(t, add())
		added := names(t, client, path)
		must(t, os.Remove(root.Path(path)))
		if removed := names(t, client, path); before || !added || removed {
			t.Errorf("%s is named before it exists: %t, while it does: %t, and afterwards: %t",
				path, before, added, removed)
		}
	}

	// Loaded again, the module has another major number.
	old, err := client.CommonEdits(t.Context())
	uvm := root.Path("dev/nvidia-uvm")
	must(t, err, os.Remove(uvm), unix.Mknod(uvm, unix.S_IFCHR|0o666, int(unix.Mkdev(508, 0))))
	if err := client.CheckEdits(old); err == nil || !names(t, client, "/dev/nvidia-uvm") {
		t.Errorf("the edits with the old numbers of nvidia-uvm: got %v, want them refused and replaced", err)
	}
}

func TestDriverChangesWhileNVMLIsOpen(t *testing.T) {
	if !inOwnProcess(t, true) {
		return
	}
	root := standin.Root(t.TempDir())
	must(t, root.Build(t.Context()))
	client := newClient(t, root)
	discover(t, client)
	libraries, away := root.Path(standin.LibraryDir), root.Path("away")
	for _, step := range []struct {
		name string
		do   func() error
		want error
	}{
		{"at first", func() error { return nil }, nil},
		{"a driver container stops", func() error { return os.Rename(libraries, away) }, nvml.ErrNoDriver},
		{"it returns", func() error { return os.Rename(away, libraries) }, nil},
		{"an upgrade", func() error { return root.Upgrade(t.Context(), "535.1.2") }, nvml.ErrDriverMismatch},
		{"its rollback", func() error { return root.Upgrade(t.Context(), standin.Version) }, nil},
	} {
		must(t, step.do())
		if _, err := client.CommonEdits(t.Context()); !errors.Is(err, step.want) {
			t.Errorf("%s: CommonEdits: %v, want %v", step.name, err, step.want)
		}
		if err := client.CheckLibrary(); !errors.Is(err, step.want) {
			t.Errorf("%s: CheckLibrary: %v, want %v", step.name, err, step.want)
		}
	}
	must(t, os.Remove(root.Path(standin.LibraryDir, "libcuda.so."+standin.Version)))
	if _, err := client.CommonEdits(t.Context()); err == nil || !strings.Contains(err.Error(), "libcuda") {
		t.Errorf("without libcuda: got %v, want it named", err)
	}
}

func TestGPUNodeIsCreated(t *testing.T) {
	if !inOwnProcess(t, true) {
		return
	}
	root := standin.Root(t.TempDir())
	fakeKernel(t, root, "195 nvidia\n")
	must(t, root.Build(t.Context()), os.Mkdir(root.Path("driver/nvidia"), 0o755))
	client := newClient(t, root)
	first := nvml.Device{GPU: discover(t, client).GPUs[0]}
	for _, test := range []struct {
		params, refusal string
		mode            fs.FileMode
		group           uint32
	}{
		{params: "", mode: 0o666},
		{
			params: "ModifyDeviceFiles: 1\nDeviceFileUID: 0\nDeviceFileGID: 44\nDeviceFileMode: 432\n",
			mode:   0o660, group: 44,
		},
		{params: "ModifyDeviceFiles: 0\n", refusal: "NVreg_ModifyDeviceFiles=0"},
	} {
		must(t, os.Remove(root.Path("dev/nvidia1")),
			os.WriteFile(root.Path("driver/nvidia/params"), []byte(test.params), 0o644))
		edits, err := client.DeviceEdits(t.Context(), first)
		if test.refusal != "" {
			if err == nil || !strings.Contains(err.Error(), test.refusal) {
				t.Errorf("with %q: got %v, want a refusal that names the parameter", test.params, err)
			}
			continue
		}
		info, statErr := os.Stat(root.Path("dev/nvidia1"))
		must(t, err, statErr)
		checkPaths(t, edits, "/dev/nvidia1")
		stat := info.Sys().(*syscall.Stat_t)
		if stat.Rdev != unix.Mkdev(195, 1) || stat.Gid != test.group || info.Mode().Perm() != test.mode {
			t.Errorf("with %q: the node is %d:%d with mode %v and group %d",
				test.params, unix.Major(stat.Rdev), unix.Minor(stat.Rdev), info.Mode(), stat.Gid)
		}
	}
}

func TestSandboxUtilsStayOutUnlessAskedFor(t *testing.T) {
	if !inOwnProcess(t, true) {
		return
	}
	root := standin.Root(t.TempDir())
	must(t, root.Build(t.Context()), root.InstallSandboxUtils(t.Context()))
	for _, flags := range [][]string{nil, {"enable-nvsandboxutils"}} {
		client := nvml.New(nvml.NewHost(nvml.HostOptions{DriverRoot: string(root), CDIFeatureFlags: flags}))
		_, err := client.CommonEdits(t.Context())
		must(t, err)
		if _, err := os.Stat(root.Path(standin.SandboxUtilsMark)); (err == nil) != (flags != nil) {
			t.Errorf("with the flags %q, the library was started: %t", flags, err == nil)
		}
	}
}

// moveLibraries gives a driver the layout of another system.
func moveLibraries(t *testing.T, root standin.Root, dir string) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(root.Path(dir)), 0o755), os.Rename(root.Path(standin.LibraryDir), root.Path(dir)))
}

func TestLibraryFoldersOfOtherSystems(t *testing.T) {
	t.Parallel()
	for system, dir := range map[string]string{
		"Talos":                  "/usr/local/glibc/usr/lib",
		"Bottlerocket":           "/x86_64-bottlerocket-linux-gnu/sys-root/usr/lib",
		"BottlerocketBefore2026": "/aarch64-bottlerocket-linux-gnu/sys-root/usr/lib/nvidia/tesla",
	} {
		t.Run(system, func(t *testing.T) {
			if !inOwnProcess(t, true) {
				return
			}
			root := standin.Root(t.TempDir())
			must(t, root.Build(t.Context()))
			moveLibraries(t, root, dir)
			client := newClient(t, root)
			_, err := client.DeviceEdits(t.Context(), nvml.Device{GPU: discover(t, client).GPUs[0]})
			must(t, err, client.CheckLibrary())
			if !names(t, client, dir+"/libcuda.so."+standin.Version) {
				t.Errorf("containers do not get libcuda from %s", dir)
			}
		})
	}
}

func TestWSLIsRefusedByName(t *testing.T) {
	if !inOwnProcess(t, true) {
		return
	}
	root := standin.Root(t.TempDir())
	must(t, root.MakeNodes("dxg"))
	client := newClient(t, root)
	if _, err := client.Discover(t.Context()); errors.Is(err, nvml.ErrUnsupported) {
		t.Errorf("with another vendor's GPU: %v, want it treated as any machine without the driver", err)
	}
	must(t, root.Install(t.Context(), standin.Options{}), root.LoadModule(standin.Version))
	moveLibraries(t, root, "/usr/lib/wsl/lib")
	_, err := client.Discover(t.Context())
	if !errors.Is(err, nvml.ErrUnsupported) || !strings.Contains(err.Error(), "WSL") || !client.HasGPUs() {
		t.Errorf("got %v, want a refusal that names WSL", err)
	}
}

func TestIMEXChannelOfTheHost(t *testing.T) {
	if !inOwnProcess(t, true) {
		return
	}
	root := standin.Root(t.TempDir())
	must(t, root.Build(t.Context()))
	client := newClient(t, root)
	if node, exists := client.IMEXChannel(0); exists {
		t.Errorf("found %v, which the driver has not made", node)
	}
	must(t, root.MakeNodes("nvidia-caps-imex-channels/channel0"))
	const path = "/dev/nvidia-caps-imex-channels/channel0"
	if node, _ := client.IMEXChannel(0); node != (nvml.DeviceNode{Path: path, HostPath: "/run/nvidia/driver" + path}) {
		t.Errorf("the channel is %+v", node)
	}
}
