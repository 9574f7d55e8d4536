package evict

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/lru"
)

// A workload whose pods keep meeting the same end loses workloadBurst of them at
// once, and then one in each workloadInterval.
const (
	workloadBurst       = 10
	workloadInterval    = 5 * time.Minute
	rememberedWorkloads = 1 << 10
)

// limits bounds the rate of evictions. Only one that succeeds counts, so that a
// pod behind its budget cannot use up the others' turns.
type limits struct {
	// perMinute is zero if there is no limit.
	perMinute int
	// recent has the times of the last minute's evictions. A token bucket would let
	// twice the limit through in its first minute.
	recent []time.Time
	// byWorkload has a limiter for each controller's UID.
	byWorkload *lru.Cache
}

func newLimits(perMinute int) *limits {
	return &limits{perMinute: perMinute, byWorkload: lru.New(rememberedWorkloads)}
}

// reached describes the limit that forbids the request at present, or returns "".
func (l *limits) reached(r Request, now time.Time) string {
	l.recent = slices.DeleteFunc(l.recent, func(at time.Time) bool { return now.Sub(at) >= time.Minute })
	if l.perMinute > 0 && len(l.recent) >= l.perMinute {
		return fmt.Sprintf("the limit of %d evictions a minute is reached", l.perMinute)
	}
	if workload := l.ofWorkload(r); workload != nil && workload.TokensAt(now) < 1 {
		return fmt.Sprintf("its workload has had too many pods replaced, and now gets one eviction in %.0f minutes", workloadInterval.Minutes())
	}
	return ""
}

func (l *limits) spend(r Request, now time.Time) {
	l.recent = append(l.recent, now)
	if workload := l.ofWorkload(r); workload != nil {
		workload.AllowN(now, 1)
	}
}

func (l *limits) ofWorkload(r Request) *rate.Limiter {
	owner := metav1.GetControllerOfNoCopy(r.Pod)
	if owner == nil || !r.MayRecur {
		return nil
	}
	cached, _ := l.byWorkload.Get(owner.UID) // Nil when absent.
	limiter, known := cached.(*rate.Limiter)
	if !known {
		limiter = rate.NewLimiter(rate.Every(workloadInterval), workloadBurst)
		l.byWorkload.Add(owner.UID, limiter)
	}
	return limiter
}
