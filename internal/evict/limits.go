package evict

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/time/rate"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/lru"
)

// If a workload's replacement pods keep being evicted, workloadBurst of them may go at once, and then
// one per workloadInterval.
const (
	workloadBurst       = 10
	workloadInterval    = 5 * time.Minute
	maxTrackedWorkloads = 1 << 10
)

// limits bounds the rate of evictions. Only successful evictions count, so that retries for a pod that
// its budget protects cannot starve other pods.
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
	return &limits{perMinute: perMinute, byWorkload: lru.New(maxTrackedWorkloads)}
}

// exceeded describes the limit that the request would exceed now, or returns "".
func (l *limits) exceeded(r Request, now time.Time) string {
	l.recent = slices.DeleteFunc(l.recent, func(at time.Time) bool { return now.Sub(at) >= time.Minute })
	if l.perMinute > 0 && len(l.recent) >= l.perMinute {
		return fmt.Sprintf("the limit of %d evictions a minute is reached", l.perMinute)
	}
	if workload := l.ofWorkload(r); workload != nil && workload.TokensAt(now) < 1 {
		return fmt.Sprintf("its workload has had too many pods replaced, so it is limited to one eviction "+
			"every %.0f minutes", workloadInterval.Minutes())
	}
	return ""
}

func (l *limits) record(r Request, now time.Time) {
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
