package maintenance

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/evict"
)

const (
	drainPollInterval = 2 * time.Second
	// mostFailures is how often in a row the API server may refuse a pod's eviction,
	// other than for a budget, before the drain gives up on it.
	mostFailures = 3
)

// drain empties some GPUs of a node.
type drain struct {
	*Node
	gpus    []GPU
	force   bool
	evictor *evict.Evictor
	// last has the latest result for each pod, and failures how often in a row that was an error.
	last     map[types.UID]evict.Result
	failures map[types.UID]int
}

func (n *Node) newDrain(selection Selection, force bool) (*drain, error) {
	gpus, err := n.choose(selection, false)
	return &drain{
		Node: n, gpus: gpus, force: force, evictor: evict.New(n.Client.Kube, evict.Options{Component: "kubectl-gpu"}),
		last: map[types.UID]evict.Result{}, failures: map[types.UID]int{},
	}, err
}

func (d *drain) request(h *holder) evict.Request {
	return evict.Request{
		Pod: h.pod, Reason: "Drain", EvenIfBare: d.force,
		Message: fmt.Sprintf("GPU %s of node %s is being drained", screen.Ranges(h.indexes), d.name),
	}
}

// explain says why a pod is not evicted.
func explain(h *holder, outcome evict.Outcome) string {
	if outcome.Result == evict.NoController && !metav1.HasAnnotation(h.pod.ObjectMeta, corev1.MirrorPodAnnotationKey) {
		return outcome.Detail + " (use --force to override)"
	}
	return outcome.Detail
}

// PlanDrain prints what Drain would do now, and changes nothing. With force, it
// evicts the pods that have no controller too.
func (n *Node) PlanDrain(ctx context.Context, selection Selection, force bool) error {
	d, err := n.newDrain(selection, force)
	if err != nil {
		return err
	}
	holders, err := n.readHolders(ctx, d.gpus)
	if err != nil {
		return err
	}
	for _, g := range d.gpus {
		n.report(g.String(), already(g.entryIn(&n.object.Spec).Cordoned, "cordoned"), "(dry run)")
	}
	for _, h := range holders {
		held := ""
		if len(h.indexes) > 0 {
			held = " on GPU " + screen.Ranges(h.indexes)
		}
		n.say("%s%s %s", h.name, held, d.predict(ctx, h))
	}
	if len(holders) == 0 {
		n.say("There is no pod to evict.")
	}
	n.say("Nothing was changed. Add --yes to drain.")
	return nil
}

func (d *drain) predict(ctx context.Context, h *holder) string {
	if h.pod == nil {
		return "would be waited for: " + h.note
	}
	switch outcome := d.evictor.Check(ctx, d.request(h)); outcome.Result {
	case evict.Evicted:
		return "would be evicted"
	case evict.Gone:
		return "would be waited for: it is terminating"
	case evict.Budget:
		return "would be waited for: " + outcome.Detail
	default:
		return "would stay: " + explain(h, outcome)
	}
}

// Drain cordons some GPUs, evicts their holders, and waits until they have none.
func (n *Node) Drain(ctx context.Context, selection Selection, force bool) error {
	d, err := n.newDrain(selection, force)
	if err != nil {
		return err
	}
	// A lack of rights should show before anything is changed.
	if _, err := n.readHolders(ctx, d.gpus); err != nil {
		return err
	}
	if err := n.cordon(ctx, d.gpus); err != nil {
		return err
	}
	// The evictor's log would repeat what is printed here.
	if err := d.empty(klog.NewContext(ctx, klog.Logger{})); err != nil {
		return err
	}
	for _, g := range d.gpus {
		n.report(g.String(), "drained")
	}
	return nil
}

// empty reads the holders anew in each round, since a pod can have been on its
// way when the GPUs were cordoned.
func (d *drain) empty(ctx context.Context) error {
	var obstacles []string
	err := wait.PollUntilContextCancel(ctx, drainPollInterval, true, func(ctx context.Context) (bool, error) {
		found, hopeful := d.round(ctx)
		if ctx.Err() != nil {
			return false, ctx.Err()
		}
		obstacles = found
		return !hopeful, nil
	})
	if err == nil && len(obstacles) == 0 {
		return nil
	}
	headline := "the GPUs are not drained"
	if err != nil {
		headline = "timed out; " + headline
	}
	return errors.New(strings.Join(append([]string{headline}, obstacles...), "\n  "))
}

// round evicts what it can. It returns what is still in the way, and whether
// waiting could remove any of that.
func (d *drain) round(ctx context.Context) (obstacles []string, hopeful bool) {
	holders, err := d.readHolders(ctx, d.gpus)
	if err != nil {
		return []string{err.Error()}, true
	}
	if i := slices.IndexFunc(d.gpus, func(g GPU) bool { return !g.entryIn(&d.object.Spec).Cordoned }); i >= 0 {
		return []string{d.gpus[i].String() + " has been uncordoned meanwhile"}, false
	}
	for _, h := range holders {
		why, mayLeave := h.note, true
		if h.pod != nil {
			why, mayLeave = d.evict(ctx, h)
		}
		obstacles, hopeful = append(obstacles, h.name+": "+why), hopeful || mayLeave
	}
	return obstacles, hopeful
}

// evict returns why the pod is still there, and whether that may change.
func (d *drain) evict(ctx context.Context, h *holder) (why string, mayLeave bool) {
	outcome, uid := d.evictor.Evict(ctx, d.request(h)), h.pod.UID
	isNews := outcome.Result != d.last[uid] && ctx.Err() == nil
	d.last[uid] = outcome.Result
	if outcome.Result != evict.Failed {
		delete(d.failures, uid)
	}
	switch outcome.Result {
	case evict.Evicted:
		d.say("%s evicted", h.name)
		return "it is terminating", true
	case evict.Gone:
		return "it is terminating", true
	case evict.Failed:
		d.failures[uid]++
		mayLeave = d.failures[uid] < mostFailures
	default:
		mayLeave = outcome.Result == evict.Budget
	}
	switch why = explain(h, outcome); {
	case isNews && mayLeave:
		d.warn("cannot evict %s yet, and will try again: %s", h.name, why)
	case isNews:
		d.warn("cannot evict %s: %s", h.name, why)
	}
	return why, mayLeave
}
