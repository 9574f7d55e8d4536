package containerruntime

import (
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/gpupack/gpupack/internal/config"
)

const (
	shimCommand = "/usr/bin/containerd-shim-runc-v2 -namespace k8s.io -id abc -address /var/run/c.sock"
	runc        = `"runc": {"runtimeType": "io.containerd.runc.v2", "options": {"BinaryName": ""}}`
	packaged    = `"nvidia": {"runtimeType": "io.containerd.runc.v2",
		"options": {"BinaryName": "/usr/bin/nvidia-container-runtime"}}`
	operators = `"nvidia": {"options": {"BinaryName": "/opt/toolkit/nvidia-container-runtime.cdi"}}`
	refusing  = acceptVariableKey + " = false\n"
)

// node is a /proc in which our parent has a root of its own.
type node struct {
	t    *testing.T
	proc string
	Inspector
}

func newNode(t *testing.T, parentCommand string, files map[string]string) *node {
	t.Helper()
	// A test's own folder would be too long for a socket.
	proc, err := os.MkdirTemp("", "proc") //nolint:usetesting // See above.
	n := &node{t: t, proc: proc}
	n.must(err)
	t.Cleanup(func() { n.must(os.RemoveAll(proc)) })
	n.write(filepath.Join(proc, "self/status"), "Name:\tdevice-plugin\nPid:\t8\nPPid:\t7\n")
	n.write(filepath.Join(proc, "7/cmdline"), strings.ReplaceAll(parentCommand, " ", "\x00")+"\x00")
	n.must(os.MkdirAll(n.path("run/cdi"), 0o755), os.Mkdir(n.path("var"), 0o755), os.Symlink("/run", n.path("var/run")))
	for name, content := range files {
		n.write(n.path(name), content)
	}
	return n
}

func (n *node) must(errs ...error) {
	n.t.Helper()
	if err := errors.Join(errs...); err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) path(name string) string { return filepath.Join(n.proc, "7/root", name) }

func (n *node) write(file, content string) {
	n.t.Helper()
	n.must(os.MkdirAll(filepath.Dir(file), 0o755), os.WriteFile(file, []byte(content), 0o755))
}

func (n *node) inspect() *Runtime { return n.Inspect(n.t.Context(), n.proc) }

func (n *node) check(strategies ...config.ListStrategy) *Problem {
	return n.inspect().CheckStrategies(strategies, false, n.path("run/cdi"))
}

// containerd answers as the sources of 1.7.28, 2.3.6 and 2.4.2 do. The lab runs the last two.
type containerd struct {
	runtimeapi.UnimplementedRuntimeServiceServer
	version, config string
	asked           atomic.Int32
	stop            func()
}

func (c *containerd) Version(context.Context, *runtimeapi.VersionRequest) (*runtimeapi.VersionResponse, error) {
	return &runtimeapi.VersionResponse{RuntimeVersion: c.version}, nil
}

func (c *containerd) Status(_ context.Context, request *runtimeapi.StatusRequest) (*runtimeapi.StatusResponse, error) {
	c.asked.Add(1)
	if !request.GetVerbose() {
		return &runtimeapi.StatusResponse{}, nil
	}
	return &runtimeapi.StatusResponse{Info: map[string]string{"config": c.config}}, nil
}

func (n *node) start(version, config string) *containerd {
	n.t.Helper()
	listener, err := net.Listen("unix", n.path("run/c.sock"))
	n.must(err)
	server := grpc.NewServer()
	c := &containerd{version: version, config: config, stop: server.Stop}
	runtimeapi.RegisterRuntimeServiceServer(server, c)
	go func() { _ = server.Serve(listener) }()
	n.t.Cleanup(server.Stop)
	return c
}

func configOf(settings, defaultHandler string, handlers ...string) string {
	return "{" + settings + `"containerd": {"defaultRuntimeName": "` + defaultHandler +
		`", "runtimes": {` + strings.Join(handlers, ",") + "}}}"
}

// wantProblem takes "" for none, or else the reason and a part of the message.
func wantProblem(t *testing.T, got *Problem, want string) {
	t.Helper()
	reason, text, _ := strings.Cut(want, ": ")
	if (got == nil) != (want == "") || got != nil && (got.Reason != reason || !strings.Contains(got.Message, text)) {
		t.Errorf("got the problem %+v, want %q", got, want)
	}
}

func TestCDIEnabled(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct{ version, config, want string }{
		"1.6": {"1.6.20~ds1", configOf("", "runc", runc), "CDIDisabled: has no CDI"},
		"1.7 by default": {
			"v1.7.28", configOf(`"enableCDI": false,`, "runc", runc),
			`CDIDisabled: [plugins."io.containerd.grpc.v1.cri"]`,
		},
		"1.7 with CDI on": {"v1.7.28", configOf(`"enableCDI": true,`, "runc", runc), ""},
		"2.1 with CDI off": {
			"v2.1.4-k3s1", configOf(`"enableCDI": false,`, "runc", runc),
			`CDIDisabled: [plugins."io.containerd.cri.v1.runtime"]`,
		},
		"2.4, with no setting": {"v2.4.2", configOf("", "runc", runc), ""},
		"an unknown format":    {"1.99", `{"cri": {}}`, ""},
		"no JSON":              {"1.7.0", "", ""},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, shimCommand, nil)
			n.start(test.version, test.config)
			wantProblem(t, n.check(config.ListCDICRI), test.want)
		})
	}
}

func TestContainerdIsQueriedOncePerRestart(t *testing.T) {
	t.Parallel()
	n := newNode(t, shimCommand, nil)
	first := n.start("2.0.0", configOf(`"enableCDI": false,`, "runc", runc))
	n.inspect()
	n.inspect()
	first.stop()
	wantProblem(t, n.check(config.ListCDICRI), "CDIDisabled: ")
	if asked := first.asked.Load(); asked != 1 {
		t.Errorf("it was asked %d times", asked)
	}
	n.start("2.0.0", configOf(`"enableCDI": true,`, "runc", runc))
	// A restart takes longer than a tick of the file system's clock.
	later := n.socket.ModTime().Add(queryTimeout)
	n.must(os.Chtimes(n.path("run/c.sock"), later, later))
	wantProblem(t, n.check(config.ListCDICRI), "")
}

func TestNoProblemWithoutEvidence(t *testing.T) {
	t.Parallel()
	for name, parent := range map[string]string{
		"CRI-O":     "/usr/bin/conmon -b /run/containers",
		"Docker":    strings.Replace(shimCommand, "k8s.io", "moby", 1),
		"a shell":   "bash -address /run/c.sock -namespace k8s.io",
		"no answer": strings.Replace(shimCommand, "c.sock", "other.sock", 1),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, parent, nil)
			// This one did not start us, so its config is of no account.
			n.start("1.7.28", configOf(`"enableCDI": false, "cdiSpecDirs": [],`, "runc", runc))
			wantProblem(t, n.check(config.ListCDICRI), "")
			wantProblem(t, n.check(config.ListEnvVar), "")
			if got := n.inspect().Isolation(); got.Status != metav1.ConditionUnknown || got.Message == "" {
				t.Errorf("got %+v, want it unknown, and why", got)
			}
		})
	}
}

func TestSpecDir(t *testing.T) {
	t.Parallel()
	n := newNode(t, shimCommand, map[string]string{"/var/cdi/spec.json": ""})
	n.start("2.4.2", configOf(`"cdiSpecDirs": ["/etc/cdi", "/var/run/cdi"],`, "runc", runc))
	wantProblem(t, n.check(config.ListCDICRI), "")
	wantProblem(t, n.inspect().CheckStrategies(config.ListStrategies{config.ListCDICRI}, false, n.path("var/cdi")),
		`CDISpecsNotRead: ["/etc/cdi" "/var/run/cdi"]`)
}

func TestNVIDIARuntime(t *testing.T) {
	t.Parallel()
	const operatorsFile = "/opt/toolkit/" + operatorConfig
	annotated := strings.Replace(packaged, "{", `{"PodAnnotations": ["cdi.k8s.io/*"], `, 1)
	for name, test := range map[string]struct {
		config string
		files  map[string]string
		// isolation is the condition, and variable and mounts the problem with that request.
		isolation, variable, mounts string
	}{
		"installed, but no handler": {
			configOf("", "runc", runc), map[string]string{packagedConfig: ""},
			"True NoNVIDIARuntime: ", "DeviceListIgnored: no handler", "DeviceListIgnored: no handler",
		},
		"a wrapper that may hide it": {
			configOf("", "wrapped", runc,
				`"wrapped": {"runtimeType": "io.containerd.runc.v2", "options": {"BinaryName": "shimpei"}}`), nil,
			"Unknown RuntimeNotInspected: wrapped", "", "",
		},
		"the default handler, with no config": {
			configOf("", "nvidia", runc, packaged), nil,
			"False VariableAccepted: any pod", "", "",
		},
		"through a RuntimeClass": {
			configOf("", "runc", runc, packaged), map[string]string{packagedConfig: "#" + refusing},
			"False VariableAccepted: = false at the top of " + packagedConfig,
			"", "DeviceListIgnored: " + packagedConfig,
		},
		"mounts only": {
			configOf("", "nvidia", packaged), map[string]string{
				packagedConfig: refusing + "accept-nvidia-visible-devices-as-volume-mounts = true",
			},
			"True VariableRefused: ", "DeviceListIgnored: " + packagedConfig, "",
		},
		"the GPU Operator's, with the fix in the wrong file": {
			configOf("", "nvidia", operators), map[string]string{packagedConfig: refusing, operatorsFile: ""},
			"False VariableAccepted: toolkit.env, from which it writes " + operatorsFile,
			"", "DeviceListIgnored: " + operatorsFile,
		},
		"pods' annotations are passed on": {
			configOf("", "nvidia", annotated), map[string]string{packagedConfig: refusing},
			"False AnnotationsAccepted: pod_annotations", "DeviceListIgnored: ", "DeviceListIgnored: ",
		},
		"a damaged config": {
			configOf("", "nvidia", packaged), map[string]string{packagedConfig: "[["},
			"Unknown RuntimeNotInspected: " + packagedConfig, "", "",
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNode(t, shimCommand, test.files)
			n.start("2.4.2", test.config)
			got := n.inspect().Isolation()
			wantProblem(t, &Problem{string(got.Status) + " " + got.Reason, got.Message}, test.isolation)
			wantProblem(t, n.check(config.ListEnvVar), test.variable)
			wantProblem(t, n.check(config.ListVolumeMounts), test.mounts)
		})
	}
}

func TestIsolationUnderCRIO(t *testing.T) {
	t.Parallel()
	file := filepath.Join(operatorDir, operatorConfig)
	got := newNode(t, "conmon", map[string]string{file: ""}).inspect().Isolation()
	if got.Status != metav1.ConditionFalse || !strings.Contains(got.Message, file) {
		t.Errorf("got %+v, want a warning that names %s", got, file)
	}
}

func TestStrategiesThatWorkWithCDIOff(t *testing.T) {
	t.Parallel()
	with, without := newNode(t, shimCommand, map[string]string{packagedConfig: ""}), newNode(t, shimCommand, nil)
	with.start("1.7.28", configOf(`"enableCDI": false,`, "nvidia", runc, packaged))
	without.start("1.7.28", configOf(`"enableCDI": false,`, "runc", runc))

	wantProblem(t, with.check(config.ListCDICRI), "CDIDisabled: ")
	wantProblem(t, with.check(config.ListCDIAnnotations), "")
	wantProblem(t, with.check(config.ListCDICRI, config.ListEnvVar), "")
	wantProblem(t, without.check(config.ListCDIAnnotations), "CDIDisabled: ")
	wantProblem(t, without.check(config.ListCDICRI, config.ListEnvVar), "CDIDisabled: ")
	wantProblem(t, without.inspect().CheckStrategies(config.ListStrategies{config.ListEnvVar}, true, ""), "")
	wantProblem(t, without.inspect().CheckStrategies(config.ListStrategies{config.ListCDICRI}, true, ""),
		"CDIDisabled: ")
}
