package sampler

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/renameio/v2"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/node/holders"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/usage"
	"github.com/gpupack/gpupack/pkg/nvml"
	"github.com/gpupack/gpupack/pkg/nvml/sim"
	"github.com/gpupack/gpupack/test/fakenode"
)

const (
	interval  = 15 * time.Second
	idleAfter = 2 * time.Minute
	gpuUUID   = "GPU-0"
)

// The processes of a test node. Pod a has two.
const (
	pidA, pidA2, pidB, pidHost, pidMPSServer = 11, 12, 21, 31, 41
)

var podNumbers = map[string]int{"a": 1, "b": 2}

// testNode is a sampler on one simulated GPU, with a fake /proc and a fake clock.
type testNode struct {
	*Sampler
	t       *testing.T
	proc    *fakenode.Node
	clock   *clocktesting.FakeClock
	client  *nvml.Client
	file    string
	holders []v1alpha1.Holder
	pods    []holders.Pod
	end     map[int]func()
}

func newTestNode(t *testing.T, gpuKeys string, holderNames ...string) *testNode {
	t.Helper()
	n := &testNode{
		t: t, proc: fakenode.New(t, t.TempDir()), file: filepath.Join(t.TempDir(), "machine.yaml"), end: map[int]func(){},
		clock: clocktesting.NewFakeClock(time.Date(2026, 1, 1, 0, 0, 0, 5e8, time.UTC)),
	}
	for pid, pod := range map[int]string{pidA: "a", pidA2: "a", pidB: "b", pidHost: "", pidMPSServer: ""} {
		n.proc.SetNextPID(pid)
		if pod == "" {
			n.end[pid] = n.proc.Spawn("0::/system.slice\n", "")
		} else {
			n.end[pid] = n.proc.Run(fakenode.UID(podNumbers[pod]), "main")
		}
	}
	comm := filepath.Join(n.proc.ProcRoot, strconv.Itoa(pidMPSServer), "comm")
	must(t, os.WriteFile(comm, []byte("nvidia-cuda-mps\n"), 0o600))
	for _, name := range holderNames {
		n.holders = append(n.holders, v1alpha1.Holder{Namespace: "team", Name: name, UID: fakenode.UID(podNumbers[name])})
	}
	n.setGPU(gpuKeys)
	backend, err := sim.New(sim.Options{File: n.file, ProcRoot: n.proc.ProcRoot, OnError: func(err error) { t.Error(err) }})
	must(t, err)
	n.client = nvml.New(backend)
	t.Cleanup(func() { must(t, n.client.Close()) })
	n.restart(nil)
	return n
}

// restart replaces the sampler with that of a new process, which finds the given GPUNode.
func (n *testNode) restart(published []v1alpha1.GPUStatus) {
	opts := Options{Interval: interval, IdleAfter: idleAfter, DCGMNames: true}
	n.Sampler = New(opts, "node", holders.ProcFS(n.proc.ProcRoot), n.clock)
	n.Start(published)
}

func (n *testNode) setGPU(keys string) {
	n.t.Helper()
	text := fmt.Sprintf("model: H100-80GB\ncount: 1\ngpus: [{index: 0, uuid: %s, minor: 3, %s}]\n", gpuUUID, keys)
	must(n.t, renameio.WriteFile(n.file, []byte(text), 0o600))
}

// hideProcesses takes hostPID from the agent.
func (n *testNode) hideProcesses() {
	must(n.t, os.WriteFile(filepath.Join(n.proc.ProcRoot, "self", "status"), []byte("NSpid:\t9\t1\n"), 0o600))
}

// running writes the key "processes" for pairs of a PID and its utilization. Each has 1 GiB.
func running(pairs ...int) string {
	var entries []string
	for i := 0; i < len(pairs); i += 2 {
		entries = append(entries, fmt.Sprintf("{pid: %d, memoryMiB: 1024, utilization: %d}", pairs[i], pairs[i+1]))
	}
	return "processes: [" + strings.Join(entries, ", ") + "]"
}

// reconcile does what the agent does, and returns the GPU's status.
func (n *testNode) reconcile() v1alpha1.GPUStatus {
	n.t.Helper()
	machine, err := n.client.Discover(n.t.Context())
	must(n.t, err)
	status := &v1alpha1.GPUNodeStatus{DriverVersion: machine.Driver.Version, GPUs: schema.GPUStatuses(machine)}
	g := &status.GPUs[0]
	g.UsedOutsideKubernetes = n.UsedOutside().Has(gpuUUID)
	if g.MIGEnabled {
		for i := range n.holders {
			g.MIGDevices[i].Holders = n.holders[i : i+1]
		}
	} else {
		g.Holders = n.holders
	}
	n.MarkIdle(status)
	n.Observe(&Node{Hardware: n.client, Machine: machine, Status: status, Pods: n.pods})
	return *g
}

// sampleFor takes a sample at every interval, and returns the GPU's status at the end.
func (n *testNode) sampleFor(length time.Duration) v1alpha1.GPUStatus {
	n.t.Helper()
	n.reconcile()
	for range length / interval {
		n.clock.Step(interval)
		n.takeSample(n.t.Context())
	}
	return n.reconcile()
}

func get(t *testing.T, handler http.Handler) *httptest.ResponseRecorder {
	t.Helper()
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil))
	return response
}

func (n *testNode) report() (report usage.Report) {
	n.t.Helper()
	must(n.t, json.Unmarshal(get(n.t, n).Body.Bytes(), &report))
	return report
}

// metrics returns the series whose names have a prefix, as they are scraped.
func (n *testNode) metrics(prefix string) (lines []string) {
	n.t.Helper()
	registry := prometheus.NewPedanticRegistry()
	must(n.t, registry.Register(n))
	response := get(n.t, promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	equal(n.t, "status of the scrape", http.StatusOK, response.Code)
	for line := range strings.Lines(response.Body.String()) {
		if strings.HasPrefix(line, prefix) {
			lines = append(lines, strings.TrimSpace(line))
		}
	}
	return lines
}

func idleHolders(g v1alpha1.GPUStatus) string {
	var names []string
	for _, device := range schema.Devices(&g) {
		for _, h := range device.Holders {
			if !h.IdleSince.IsZero() {
				names = append(names, h.Name)
			}
		}
	}
	return strings.Join(names, " ")
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T any](t *testing.T, what string, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}
