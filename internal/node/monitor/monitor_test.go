package monitor

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	clocktesting "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

func TestLivenessFailsOnlyWhenReconcilesStop(t *testing.T) {
	clock := clocktesting.NewFakeClock(time.Now())
	m := New(v1alpha1.ModeDRA, clock)
	want := func(when string, status int) {
		t.Helper()
		response := httptest.NewRecorder()
		m.Handler(false).ServeHTTP(response,
			httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/healthz", nil))
		if response.Code != status {
			t.Errorf("%s: /healthz answers %d %q, want %d", when, response.Code, response.Body, status)
		}
	}
	clock.Step(stuckAfter - time.Second)
	want("during a slow reconcile", http.StatusOK)
	clock.Step(time.Second)
	want("when it is stuck", http.StatusServiceUnavailable)
	m.Set(metav1.Condition{Status: metav1.ConditionFalse, Reason: v1alpha1.ReasonNoDriver}, nil)
	want("after a reconcile that found a problem", http.StatusOK)
}
