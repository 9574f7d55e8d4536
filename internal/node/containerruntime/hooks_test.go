package containerruntime

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"tags.cncf.io/container-device-interface/specs-go"
)

func hookOf(path string, words ...string) []*specs.Hook {
	return []*specs.Hook{{Path: path, Args: append([]string{filepath.Base(path)}, words...)}}
}

// hostRuntime sees this machine's files.
func hostRuntime(t *testing.T) *Runtime {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("chroot needs root")
	}
	return &Runtime{root: "/"}
}

func compile(t *testing.T, source string, args ...string) {
	t.Helper()
	compiler := exec.CommandContext(t.Context(), "cc", append([]string{"-x", "c", "-", "-x", "none"}, args...)...)
	compiler.Stdin = strings.NewReader(source)
	if output, err := compiler.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}

func TestHooksThatCannotRun(t *testing.T) {
	t.Parallel()
	r, dir := hostRuntime(t), t.TempDir()
	write := func(name, content string, mode os.FileMode) {
		// This process must not have the file open for writing while another test forks.
		install := exec.CommandContext(t.Context(), "sh", "-c", `cat >"$0"`, filepath.Join(dir, name))
		install.Stdin = strings.NewReader(content)
		(&node{t: t}).must(install.Run(), os.Chmod(filepath.Join(dir, name), mode))
	}
	// Before toolkit 1.18, a command that it did not know was an error.
	write("old", "#!/bin/sh\n[ \"$1 $2\" = 'update-ldcache --help' ] || { echo \"No help topic for '$1'\"; exit 3; }",
		0o755)
	write("confined", "#!/bin/sh\necho 'libc.so.6: cannot open shared object file: Permission denied' >&2; exit 127",
		0o755)
	write("text", "#!/bin/sh\n", 0o644)
	write("foreign", "\x7fELF", 0o755)
	write("no-loader", "#!/lib/absent.so\n", 0o755)
	// A program that was linked against a newer version of a library than the node has.
	library := func(version string) {
		write("versions", version+" { global: f; };", 0o644)
		compile(t, "int f(void) { return 0; }", "-shared",
			"-Wl,--version-script="+dir+"/versions", "-o", dir+"/libc-like.so")
	}
	library("GLIBC_99")
	compile(t, "int f(void); int main(void) { return f(); }", dir+"/libc-like.so", "-o", dir+"/new")
	library("GLIBC_1")

	for _, test := range []struct{ program, command, want string }{
		{"old", "update-ldcache", ""},
		{"old", "update-application-profile", "CDIHookFailed: No help topic for 'update-application-profile'"},
		{"new", "update-ldcache", "CDIHookFailed: `GLIBC_99' not found"},
		{"confined", "update-ldcache", ""},
		{"text", "update-ldcache", "CDIHookFailed: not an executable file"},
		{"foreign", "update-ldcache", "CDIHookFailed: no program for this kind of machine"},
		{"no-loader", "update-ldcache", "CDIHookFailed: lacks its dynamic loader"},
		{"absent", "update-ldcache", "CDIHookMissing: cdi.nvidiaHookPath"},
	} {
		hooks := hookOf(filepath.Join(dir, test.program), test.command, "--folder", "/usr/lib64")
		wantProblem(t, new(HookChecker).Check(t.Context(), r, hooks), test.want)
		wantProblem(t, new(HookChecker).Check(t.Context(), &Runtime{unknown: os.ErrPermission}, hooks), "")
	}

	write("counted", "#!/bin/sh\necho >>\"$0.runs\"", 0o755)
	var checker HookChecker
	for range 3 {
		wantProblem(t, checker.Check(t.Context(), r, hookOf(dir+"/counted", "update-ldcache")), "")
	}
	if runs, err := os.ReadFile(dir + "/counted.runs"); len(runs) != 1 {
		t.Errorf("a hook that works ran %d times (%v), want once", len(runs), err)
	}
	(&node{t: t}).must(os.Rename(dir+"/new", dir+"/counted"))
	wantProblem(t, checker.Check(t.Context(), r, hookOf(dir+"/counted", "update-ldcache")), "CDIHookFailed: GLIBC_99")
}

func TestNVIDIAsHookPassesOverWhatItDoesNotKnow(t *testing.T) {
	t.Parallel()
	r := hostRuntime(t)
	path, err := exec.LookPath("nvidia-cdi-hook")
	if err != nil {
		t.Skip("nvidia-cdi-hook is not on the PATH; `make tools` builds it")
	}
	for _, command := range []string{"update-ldcache", "apply-cuda-memory-limits", "of-a-later-release"} {
		wantProblem(t, new(HookChecker).Check(t.Context(), r, hookOf(path, command, "--flag")), "")
	}
}
