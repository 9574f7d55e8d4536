package nvml

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestProgramsComeFromTheDriverRoot(t *testing.T) {
	root, links := t.TempDir(), filepath.Join(t.TempDir(), "lib")
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	client := New(NewHost(HostOptions{DriverRoot: root, HostDriverRoot: "/run/nvidia/driver", LibraryLinks: links}))
	if _, err := client.Command(t.Context(), ProgramSMI); err == nil || !strings.Contains(err.Error(), "/run/nvidia/driver") {
		t.Errorf("with no driver: got %v, want the host's path named", err)
	}

	const script = "#!/bin/sh\necho $1 $PATH $LD_PRELOAD $LD_LIBRARY_PATH\n"
	for _, file := range []string{
		"usr/bin/nvidia-smi", "usr/bin/nvidia-cuda-mps-control",
		"usr/lib64/libnvidia-ml.so.1", "usr/lib64/libcuda.so.580.1", "usr/lib64/libc.so.6",
	} {
		must(os.MkdirAll(filepath.Join(root, filepath.Dir(file)), 0o755))
		must(os.WriteFile(filepath.Join(root, file), []byte(script), 0o755))
	}
	must(os.Symlink("/usr/lib64/libcuda.so.580.1", root+"/usr/lib64/libcuda.so.1"))
	for program, libraries := range map[Program]string{
		ProgramSMI: root + "/usr/lib64/libnvidia-ml.so.1", ProgramMPSControl: links,
	} {
		cmd, err := client.Command(t.Context(), program, "-x")
		must(err)
		got, err := Output(cmd)
		if want := "-x " + root + "/usr/bin " + libraries + "\n"; err != nil || got != want {
			t.Errorf("%s: got %q and %v, want %q", program, got, err, want)
		}
	}
	if target, err := os.Readlink(links + "/libcuda.so.1"); err != nil || target != root+"/usr/lib64/libcuda.so.580.1" {
		t.Errorf("libcuda leads to %q (%v), want the driver root's", target, err)
	}
	if _, err := os.Lstat(links + "/libc.so.6"); err == nil {
		t.Error("the host's C library is on the path")
	}
}
