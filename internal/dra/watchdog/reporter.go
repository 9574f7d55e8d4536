package watchdog

import (
	"context"
	"fmt"
	"maps"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
)

// The reasons of the watchdog's Events.
const (
	ReasonExceeded   = "GPUShareExceeded"
	ReasonKilled     = "GPUShareKilled"
	ReasonKillFailed = "GPUShareKillFailed"
	ReasonImpaired   = "WatchdogImpaired"
)

// repeatAfter is how long an Event about a state is not repeated, whether the state lasts or comes and goes.
const repeatAfter = 10 * time.Minute

// reporter records Events and counts them. An Event goes to a tenant, so it names no other tenant's objects.
type reporter struct {
	opts  *Options
	kills *prometheus.CounterVec
	// note is the last that impaired was given.
	note string

	mutex    sync.Mutex
	recorded map[eventKey]time.Time
}

type eventKey struct {
	object      types.UID
	gpu, reason string
}

func newReporter(opts *Options) *reporter {
	return &reporter{
		opts: opts, recorded: map[eventKey]time.Time{},
		kills: promauto.With(opts.Metrics).NewCounterVec(prometheus.CounterOpts{
			Name: "gpupack_share_kills_total", Help: "Processes that the watchdog has killed for overrunning a share.",
		}, []string{"tenant_namespace"}),
	}
}

// isDue reports whether an Event is to be recorded now, and notes that it has been.
func (r *reporter) isDue(key eventKey) bool {
	r.mutex.Lock()
	defer r.mutex.Unlock()
	maps.DeleteFunc(r.recorded, func(_ eventKey, at time.Time) bool { return r.opts.Clock.Since(at) >= repeatAfter })
	_, recent := r.recorded[key]
	if !recent {
		r.recorded[key] = r.opts.Clock.Now()
	}
	return !recent
}

var consequences = map[Policy]string{
	Protect: "Its processes will be killed if they keep memory that another claim was promised",
	Strict:  "Its processes will be killed if that lasts",
	Report:  "Other claims on the GPU may run out of memory",
}

// observed reports an account if it is over its share.
func (r *reporter) observed(ctx context.Context, g GPU, a *account) {
	if !a.unlimited {
		// The series must exist before the first kill for a rate to show it.
		r.kills.WithLabelValues(a.claims[0].Namespace)
	}
	if a.excess() == 0 {
		return
	}
	var objects []*corev1.ObjectReference
	for _, claim := range a.claims {
		objects = append(objects, claimReference(claim))
	}
	for _, c := range a.consumers {
		objects = append(objects, podReference(c.pod))
	}
	for _, object := range objects {
		if r.isDue(eventKey{object: object.UID, gpu: g.UUID, reason: ReasonExceeded}) {
			r.warn(ctx, object, ReasonExceeded, r.describe(g, a)+". "+consequences[r.opts.Policy])
		}
	}
}

func (r *reporter) killed(ctx context.Context, g GPU, a *account, victim consumer) {
	r.kills.WithLabelValues(victim.pod.Namespace).Inc()
	where, why := "pod "+victim.pod.Name, "The excess took memory that another claim was promised"
	if victim.Container != "" {
		where = fmt.Sprintf("container %s of %s", victim.Container, where)
	}
	if r.opts.Policy == Strict {
		why = "The node allows no lasting excess"
	}
	message := fmt.Sprintf("Killed process %d in %s, which had %s. %s. %s",
		victim.PID, where, mebibytes(victim.bytes), r.describe(g, a), why)
	r.warn(ctx, podReference(victim.pod), ReasonKilled, message)
	for _, claim := range a.claims {
		r.warn(ctx, claimReference(claim), ReasonKilled, message)
	}
}

func (r *reporter) killFailed(ctx context.Context, g GPU, victim consumer, err error) {
	if r.isDue(eventKey{object: victim.pod.UID, gpu: g.UUID, reason: ReasonKillFailed}) {
		r.warn(ctx, r.opts.Node, ReasonKillFailed,
			fmt.Sprintf("Pod %s/%s stays over its share of %s: %v", victim.pod.Namespace, victim.pod.Name, g, err))
	}
}

// impaired reports the watchdog's Note when that changes.
func (r *reporter) impaired(ctx context.Context, note string) {
	if note != r.note && note != "" {
		r.warn(ctx, r.opts.Node, ReasonImpaired, "A memory share can be overrun, as "+note)
	}
	r.note = note
}

func (r *reporter) warn(ctx context.Context, object *corev1.ObjectReference, reason, message string) {
	klog.FromContext(ctx).Info("The watchdog recorded an Event",
		"kind", object.Kind, "object", klog.KRef(object.Namespace, object.Name), "reason", reason, "message", message)
	r.opts.Events.Event(object, corev1.EventTypeWarning, reason, message)
}

func (r *reporter) describe(g GPU, a *account) string {
	names := make([]string, len(a.claims))
	for i, claim := range a.claims {
		names[i] = claim.Name
	}
	return fmt.Sprintf("Claim %s uses %s of %s on node %s, and has a share of %s",
		strings.Join(names, " with claim "), mebibytes(a.usedBytes), g, r.opts.Node.Name, mebibytes(a.shareBytes))
}

// mebibytes rounds up, so that no excess reads as none.
func mebibytes(bytes int64) string { return fmt.Sprintf("%dMi", (bytes+1<<20-1)>>20) }

func podReference(pod Object) *corev1.ObjectReference {
	return &corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}
}

func claimReference(claim Object) *corev1.ObjectReference {
	return &corev1.ObjectReference{
		APIVersion: resourceapi.SchemeGroupVersion.String(), Kind: "ResourceClaim",
		Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID,
	}
}
