package soak

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

// longestOutage bounds how long a kubelet, a node or the API server is left off.
const longestOutage = 4 * time.Second

type fault struct {
	name   string
	inject func(*soak, *rand.Rand)
}

// mild faults leave gpupack's processes running, in the same roles.
var mild = []fault{
	{"kill a kubelet", (*soak).killKubelet},
	{"break a GPU", (*soak).breakGPU},
	{"force-delete pods", (*soak).forceDelete},
}

var harsh = []fault{
	{"kill a device plugin", func(s *soak, random *rand.Rand) {
		s.killAgent(pick(random, s.Plugin), lab.DevicePlugin)
	}},
	{"kill a DRA driver", func(s *soak, random *rand.Rand) { s.killAgent(pick(random, s.DRA), lab.DRADriver) }},
	{"kill the scheduler's leader", (*soak).killLeader},
	{"kill the API server", (*soak).killAPIServer},
	{"reboot a node", func(s *soak, random *rand.Rand) {
		s.reboot(pick(random, s.nodes), upTo(random, longestOutage))
	}},
	{"damage state files", (*soak).damageState},
	{"change a node's mode", (*soak).changeMode},
	{"upgrade the chart", (*soak).upgrade},
}

// dealtFault has a seed of its own, so that what one fault finds on the cluster
// does not change the choices of the next.
type dealtFault struct {
	fault

	seed uint64
}

// deal returns n faults in random order. Every kind occurs once before any kind repeats.
func deal(random *rand.Rand, deck []fault, n int) []dealtFault {
	var dealt []dealtFault
	for len(dealt) < n {
		for _, i := range random.Perm(len(deck)) {
			dealt = append(dealt, dealtFault{deck[i], random.Uint64()})
		}
	}
	return dealt[:n]
}

func pick[T any](random *rand.Rand, among []T) T { return among[random.IntN(len(among))] }

func (s *soak) killAgent(target *lab.Node, program string) {
	n := s.nodes[slices.Index(s.Leased(), target)]
	s.logf("  on %s", n.Name)
	if program == lab.DevicePlugin {
		defer s.checker.Injecting(check.PluginKill, n.Name)()
	}
	s.Must(n.signal(s.T.Context(), program, "KILL"))
}

func (s *soak) killKubelet(random *rand.Rand) {
	s.restartKubelet(pick(random, s.nodes), upTo(random, longestOutage))
}

func (s *soak) restartKubelet(n *node, outage time.Duration) {
	s.logf("  on %s", n.Name)
	defer s.checker.Injecting(check.KubeletKill, n.Name)()
	s.Must(n.StopKubelet(s.T.Context()))
	time.Sleep(outage)
	s.Must(n.StartKubelet(s.T.Context()))
}

func (s *soak) killAPIServer(random *rand.Rand) {
	s.Must(s.StopAPIServer(s.T.Context()))
	time.Sleep(upTo(random, longestOutage))
	s.Must(s.StartAPIServer(s.T.Context()))
}

func (s *soak) killLeader(*rand.Rand) {
	s.waitFor("a leader to kill", func(ctx context.Context) error {
		var lease coordinationv1.Lease
		err := s.Client.Get(ctx, client.ObjectKey{Namespace: lab.SystemNamespace, Name: lab.Release + "-scheduler"}, &lease)
		if err != nil {
			return err
		}
		holder := ptr.Deref(lease.Spec.HolderIdentity, "")
		for _, n := range s.nodes {
			containers, _ := n.Containers(ctx) // A node that is off has none.
			for _, c := range containers {
				if c.Program == lab.TopoScorer && strings.HasPrefix(holder, c.Pod+"_") {
					return n.Signal(ctx, c, "KILL")
				}
			}
		}
		return fmt.Errorf("%q holds the lease, and is not running", holder)
	})
}

func (s *soak) reboot(n *node, outage time.Duration) {
	s.logf("  %s", n.Name)
	defer s.checker.Injecting(check.Reboot, n.Name)()
	s.Must(n.powerOff(s.T.Context()))
	for _, g := range slices.Clone(s.unhealthy) {
		if g.node == n && g.defect == xid {
			s.repair(g)
		}
	}
	time.Sleep(outage)
	s.Must(n.PowerOn(s.T.Context()))
}

// forceDelete force-deletes the running jobs that are slow to stop, so that their GPUs are offered again
// while their processes still have them.
func (s *soak) forceDelete(*rand.Rand) {
	s.waitFor("a job to force-delete", func(context.Context) error {
		n := s.load.forceDelete()
		if n == 0 {
			return errors.New("none that is slow to stop is running")
		}
		s.logf("  of %d jobs", n)
		return nil
	})
}

// changeMode switches a node to its other mode, or back. Only one node is switched at a time, so that
// every job still has a node that can run it.
func (s *soak) changeMode(random *rand.Rand) {
	if s.switched != nil {
		s.switchBack()
		return
	}
	s.switched = pick(random, s.nodes)
	other := v1alpha1.ModeDRA
	if s.switched.Mode == other {
		other = v1alpha1.ModeDevicePlugin
	}
	s.setMode(s.switched, other)
}

func (s *soak) switchBack() {
	s.setMode(s.switched, s.switched.Mode)
	s.switched = nil
}

func (s *soak) setMode(n *node, mode v1alpha1.Mode) {
	s.logf("  %s to %s", n.Name, mode)
	s.Must(n.SetLabel(s.T.Context(), schema.LabelMode, string(mode)))
}

// upgrade replaces every pod of gpupack, and changes the scheduler's policy.
func (s *soak) upgrade(random *rand.Rand) {
	annotations := fmt.Sprintf("{revision: r%d}", random.Uint32())
	policy := pick(random, []string{"best-fit", "lookahead", "spread"})
	s.logf("  to policy %s", policy)
	s.Must(s.Lab.StartUpgrade(s.T.Context(),
		fmt.Sprintf("{podAnnotations: %s, scheduler: {podAnnotations: %[1]s, policy: %s}}", annotations, policy)))
}

// damageState harms about half of a node's state files. Its agents then die
// without a chance to write them again from memory.
func (s *soak) damageState(random *rand.Rand) {
	ctx, n := s.T.Context(), pick(random, s.nodes)
	signalAgents := func(signal string) {
		s.Must(errors.Join(n.signal(ctx, lab.DevicePlugin, signal), n.signal(ctx, lab.DRADriver, signal)))
	}
	defer s.checker.Injecting(check.PluginKill, n.Name)()
	signalAgents("STOP")
	defer signalAgents("KILL")
	files, err := n.files(ctx, stateDir+"/owner.json", stateDir+"/health.json", stateDir+"/instructions.json",
		stateDir+"/default-mode.json", stateDir+"/holders-*.json", checkpoints, markers, "/run/cdi/*.json")
	s.Must(err)
	for _, file := range files {
		if random.IntN(2) == 0 {
			continue
		}
		harm := pick(random, harms)
		// Markers are not deleted: by design, the driver treats a MIG instance without one as somebody else's.
		if harm.name == "deleted" && filepath.Ext(file) != ".json" {
			continue
		}
		s.logf("  %s on %s: %s", filepath.Base(file), n.Name, harm.name)
		if err := harm.do(file); !errors.Is(err, fs.ErrNotExist) {
			s.Must(err)
		}
	}
}

var harms = []struct {
	name string
	do   func(file string) error
}{
	{"deleted", os.Remove},
	{"emptied", func(file string) error { return os.Truncate(file, 0) }},
	{"cut short", func(file string) error { return os.Truncate(file, 20) }},
	{"overwritten", func(file string) error { return os.WriteFile(file, []byte("\x00\xff{]"), 0o600) }},
}
