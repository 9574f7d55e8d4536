package lab

import (
	"cmp"
	"context"
	"errors"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// labelLease names the namespace whose pods a node takes.
const labelLease = "lab.gpupack.io/lease"

// T is the part of testing.TB that an Env uses.
type T interface {
	Cleanup(f func())
	Context() context.Context
	Errorf(format string, args ...any)
	Failed() bool
	Fatalf(format string, args ...any)
	Helper()
	Logf(format string, args ...any)
	Name() string
}

// Skipper is a T that can be skipped.
type Skipper interface {
	T
	Skipf(format string, args ...any)
}

// Require ends a test for which [Start] returned an error. If the lab is
// unavailable it skips the test, unless CI is "true".
func Require(t Skipper, err error) {
	t.Helper()
	if errors.Is(err, ErrUnavailable) && os.Getenv("CI") != "true" {
		t.Skipf("%v", err)
	} else if err != nil {
		t.Fatalf("%v", err)
	}
}

// Env is one test's share of the lab: a namespace, and nodes that no other test
// has. Pods of the namespace run only on those nodes. A method that fails ends
// the test.
//
// When the test ends, the namespace goes, and so do cluster-wide objects made
// through the Env. Its nodes get back their taints, GPUNode spec and labels,
// apart from the agents', and whatever was stopped or upgraded is restored. A
// failed test logs the state of it all first.
type Env struct {
	*Lab
	T         T
	Namespace string
	// Plugin and DRA are the leased nodes of each mode.
	Plugin, DRA []*Node

	need Need
	undo *undo
	// failure is the first error that Must was given, here or in a copy. It is nil unless [Lab.Env] made the Env.
	failure *atomic.Pointer[error]
}

// undo records what an Env and its copies have changed outside their namespace, so that it can be restored.
type undo struct {
	sync.Mutex
	objects  []client.Object
	upgraded bool
}

// Env waits for the nodes that a test needs, and until each offers its GPUs.
func (l *Lab) Env(t T, need Need) *Env {
	t.Helper()
	ctx := t.Context()
	nodes, err := l.leases.acquire(ctx, need)
	if err != nil {
		t.Fatalf("%v", err)
	}
	e := &Env{
		Lab: l, T: t, Namespace: namespaceFor(t.Name()),
		Plugin: withMode(nodes, v1alpha1.ModeDevicePlugin), DRA: withMode(nodes, v1alpha1.ModeDRA),
		need: need, undo: &undo{}, failure: &atomic.Pointer[error]{},
	}
	t.Cleanup(func() {
		defer l.leases.release(nodes)
		ctx := context.WithoutCancel(ctx)
		if t.Failed() {
			t.Logf("State of the lab:\n%s", e.dump(ctx))
			// The state is long, and a log that is cut to its end would lack the cause.
			if err := e.failure.Load(); err != nil {
				t.Logf("The first error was: %v", *err)
			}
		}
		if err := e.release(ctx); err != nil {
			t.Errorf("cleaning up: %v", err)
		}
	})
	e.Must(e.open(ctx))
	return e
}

// With returns the same share of the lab for use in a subtest.
func (e *Env) With(t T) *Env {
	sub := *e
	sub.T = t
	return &sub
}

// Leased returns the test's nodes.
func (e *Env) Leased() []*Node { return slices.Concat(e.Plugin, e.DRA) }

// Must ends the test if err is not nil.
func (e *Env) Must(err error) {
	e.T.Helper()
	if err != nil {
		if e.failure != nil {
			e.failure.CompareAndSwap(nil, &err)
		}
		e.T.Fatalf("%v", err)
	}
}

// Eventually waits, as [Poll] does, until condition returns nil.
func (e *Env) Eventually(what string, condition func(context.Context) error) {
	e.T.Helper()
	e.Must(Poll(e.T.Context(), what, condition))
}

// Upgrade upgrades the release as [Lab.Upgrade] does, until the test ends.
func (e *Env) Upgrade(values string) {
	e.T.Helper()
	e.StartUpgrade(values)
	e.Must(e.WaitRollout(e.T.Context(), SystemNamespace))
}

// StartUpgrade is [Env.Upgrade] without the wait.
func (e *Env) StartUpgrade(values string) {
	e.T.Helper()
	if !e.need.Cluster {
		e.T.Fatalf("upgrading the release takes Need{Cluster: true}")
	}
	e.undo.Lock()
	e.undo.upgraded = true
	e.undo.Unlock()
	e.Must(e.Lab.StartUpgrade(e.T.Context(), values))
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

func namespaceFor(test string) string {
	name := notInName.ReplaceAllString(strings.ToLower(strings.TrimPrefix(test, "Test")), "-")
	return strings.TrimLeft(name[:min(len(name), 40)]+"-", "-") + rand.String(5)
}

func (e *Env) open(ctx context.Context) error {
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: e.Namespace}}
	if len(e.Leased()) > 0 && !e.need.Cluster {
		namespace.Annotations = map[string]string{
			"scheduler.alpha.kubernetes.io/node-selector": labelLease + "=" + e.Namespace,
		}
	}
	if err := e.Client.Create(ctx, namespace); err != nil {
		return err
	}
	// The API server refuses pods until the default ServiceAccount exists, and its controller may be slow to
	// create it.
	account := &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: e.Namespace, Name: "default"}}
	if err := client.IgnoreAlreadyExists(e.Client.Create(ctx, account)); err != nil {
		return err
	}
	return each(ctx, e.Leased(), func(n *Node, ctx context.Context) error {
		if err := n.waitKubelet(ctx); err != nil {
			return err
		}
		if err := n.lease(ctx, e.Namespace); err != nil {
			return err
		}
		return n.ReplaceMachine(ctx, cmp.Or(e.need.Machine, DefaultMachine))
	})
}

func (e *Env) release(ctx context.Context) error {
	if err := errors.Join(e.StartAPIServer(ctx), each(ctx, e.Leased(), (*Node).PowerOn)); err != nil {
		return err
	}
	errs := []error{e.emptyNamespace(ctx)}
	for _, object := range slices.Backward(e.undo.objects) {
		errs = append(errs, client.IgnoreNotFound(e.Client.Delete(ctx, object)))
	}
	errs = append(errs, each(ctx, e.Leased(), (*Node).restore))
	if e.undo.upgraded {
		errs = append(errs, e.Lab.Upgrade(ctx, ""))
	}
	return errors.Join(errs...)
}
