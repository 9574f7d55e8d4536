package evict

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/prometheus/client_golang/prometheus/testutil"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	testingclock "k8s.io/utils/clock/testing"

	"github.com/gpupack/gpupack/internal/schema"
)

var start = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// server stands for the API server, since client-go's fake has no REST client.
type server struct {
	*Evictor
	t     *testing.T
	clock *testingclock.FakeClock

	mutex     sync.Mutex
	refusal   *apierrors.StatusError
	evictions []policyv1.Eviction
	events    []corev1.Event
}

const (
	// storedUID is that of every pod which the server is asked for, but one.
	storedUID = "stored"
	// terminating is the name and UID of that one.
	terminating = "terminating"
)

func newServer(t *testing.T, opts Options) *server {
	t.Helper()
	s := &server{t: t, clock: testingclock.NewFakeClock(start)}
	listener := httptest.NewServer(s)
	t.Cleanup(listener.Close)
	opts.Clock = s.clock
	config := &rest.Config{
		Host: listener.URL, QPS: -1, ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON},
	}
	s.Evictor = New(kubernetes.NewForConfigOrDie(config), opts)
	return s
}

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	var answer any = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: storedUID}}
	var err error
	switch {
	case strings.HasSuffix(r.URL.Path, "/pods/"+terminating):
		answer = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: terminating, DeletionTimestamp: new(metav1.NewTime(start))}}
	case strings.HasSuffix(r.URL.Path, "/events"):
		var event corev1.Event
		err = json.NewDecoder(r.Body).Decode(&event)
		s.events, answer = append(s.events, event), &event
	case strings.HasSuffix(r.URL.Path, "/eviction"):
		var eviction policyv1.Eviction
		err = json.NewDecoder(r.Body).Decode(&eviction)
		s.evictions = append(s.evictions, eviction)
		if s.refusal != nil {
			status := s.refusal.Status()
			status.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Status"}
			w.Header().Set("Retry-After", "10")
			w.WriteHeader(int(status.Code))
			answer = status
		}
	}
	if err == nil {
		err = json.NewEncoder(w).Encode(answer)
	}
	if err != nil {
		s.t.Error(err)
	}
}

func (s *server) want(want Result, r Request) {
	s.t.Helper()
	if got := s.Evict(s.t.Context(), r); got.Result != want {
		s.t.Errorf("evicting %s: got %+v, want %s", r.Pod.Name, got, want)
	}
}

func (s *server) wantEvents(want ...string) {
	s.t.Helper()
	var got []string
	for _, event := range s.events {
		got = append(got, event.Reason)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		s.t.Errorf("Events (-want +got):\n%s", diff)
	}
}

func request(name string) Request {
	return Request{Reason: "Test", Message: "it must go", Pod: &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "tenant", Name: name, UID: types.UID(name),
			OwnerReferences: []metav1.OwnerReference{{Kind: "ReplicaSet", UID: "owner", Controller: new(true)}},
		},
		Status: corev1.PodStatus{StartTime: new(metav1.NewTime(start.Add(-time.Hour)))},
	}}
}

func budgetRefusal() *apierrors.StatusError {
	err := apierrors.NewTooManyRequests("no", 10)
	err.ErrStatus.Details.Causes = []metav1.StatusCause{{Type: policyv1.DisruptionBudgetCause, Message: "it needs 2"}}
	return err
}

func TestAGracePeriodIsOnlyEverShortened(t *testing.T) {
	for _, test := range []struct {
		own, most int64
		want      *int64
	}{{own: 600}, {own: 30, most: 60}, {own: 600, most: 60, want: new(int64(60))}} {
		s, r := newServer(t, Options{}), request("pod")
		r.Pod.Spec.TerminationGracePeriodSeconds, r.MaxGraceSeconds = &test.own, test.most
		s.want(Evicted, r)
		if diff := cmp.Diff(test.want, s.evictions[0].DeleteOptions.GracePeriodSeconds); diff != "" {
			t.Errorf("%d seconds, and at most %d (-want +got):\n%s", test.own, test.most, diff)
		}
	}
}

func TestWhichPodsAreEvicted(t *testing.T) {
	annotated := func(key, value string) func(*Request) {
		return func(r *Request) { r.Pod.Annotations = map[string]string{key: value} }
	}
	for name, test := range map[string]struct {
		change func(*Request)
		want   Result
	}{
		"controlled":       {func(*Request) {}, Evicted},
		"terminating":      {func(r *Request) { r.Pod.DeletionTimestamp = new(metav1.NewTime(start)) }, Gone},
		"bare":             {func(r *Request) { r.Pod.OwnerReferences = nil }, NoController},
		"merely owned":     {func(r *Request) { r.Pod.OwnerReferences[0].Controller = nil }, NoController},
		"bare, but wanted": {func(r *Request) { r.Pod.OwnerReferences, r.EvenIfBare = nil, true }, Evicted},
		"static": {func(r *Request) {
			annotated(corev1.MirrorPodAnnotationKey, "hash")(r)
			r.EvenIfBare = true
		}, NoController},
		"ours":                    {annotated(schema.AnnotationDoNotEvict, "true"), OptedOut},
		"ours, false":             {annotated(schema.AnnotationDoNotEvict, " False"), Evicted},
		"ours, unreadable":        {annotated(schema.AnnotationDoNotEvict, "please"), OptedOut},
		"ours has no duration":    {annotated(schema.AnnotationDoNotEvict, "1m"), OptedOut},
		"the autoscaler's":        {annotated(annotationSafeToEvict, "false"), OptedOut},
		"the autoscaler's, true":  {annotated(annotationSafeToEvict, "true"), Evicted},
		"Karpenter's":             {annotated(annotationDoNotDisrupt, "true"), OptedOut},
		"Karpenter's old one":     {annotated(annotationDoNotEvict, "true"), OptedOut},
		"Karpenter's, for longer": {annotated(annotationDoNotDisrupt, "2h"), OptedOut},
		"Karpenter's, expired":    {annotated(annotationDoNotDisrupt, "30m"), Evicted},
		"Karpenter's, negative":   {annotated(annotationDoNotDisrupt, "-5m"), OptedOut},
		"the descheduler's":       {annotated(annotationPreferNoEviction, ""), OptedOut},
	} {
		t.Run(name, func(t *testing.T) {
			s, r := newServer(t, Options{}), request("pod")
			test.change(&r)
			s.want(test.want, r)
			if sent := len(s.evictions) > 0; sent != (test.want == Evicted) {
				t.Errorf("the server got %v", s.evictions)
			}
		})
	}
}

func TestAPIServerErrors(t *testing.T) {
	conflict := apierrors.NewConflict(corev1.Resource("pods"), "pod", nil)
	timeout := apierrors.NewTimeoutError("too slow", 0)
	for name, test := range map[string]struct {
		pod     string
		refusal *apierrors.StatusError
		want    Result
	}{
		"deleted":                 {"pod", apierrors.NewNotFound(corev1.Resource("pods"), "pod"), Gone},
		"replaced":                {"pod", conflict, Gone},
		"changed meanwhile":       {storedUID, conflict, Failed},
		"deleted meanwhile":       {terminating, conflict, Gone},
		"budget":                  {"pod", budgetRefusal(), Budget},
		"the server too busy":     {"pod", apierrors.NewTooManyRequests("busy", 10), Failed},
		"timed out, and not done": {storedUID, timeout, Failed},
		"timed out, but done":     {terminating, timeout, Evicted},
		"timed out, and replaced": {"pod", timeout, Evicted},
		"forbidden":               {"pod", apierrors.NewForbidden(corev1.Resource("pods"), "pod", nil), Failed},
	} {
		t.Run(name, func(t *testing.T) {
			s := newServer(t, Options{})
			s.refusal = test.refusal
			s.want(test.want, request(test.pod))
			if len(s.evictions) != 1 || *s.evictions[0].DeleteOptions.Preconditions.UID != types.UID(test.pod) {
				t.Errorf("the server got %v, want one eviction with the pod's UID", s.evictions)
			}
		})
	}
}

func TestEachResultIsReportedOnce(t *testing.T) {
	s, r := newServer(t, Options{}), request("pod")
	for range 2 {
		s.refusal = budgetRefusal()
		s.want(Budget, r)
		s.refusal = apierrors.NewTooManyRequests("busy", 10)
		s.want(Failed, r)
	}
	s.refusal = nil
	s.want(Evicted, r)
	s.want(Gone, r)
	s.wantEvents(EventNotEvicted, EventNotEvicted, EventEvicted)
	if event := s.events[0]; event.InvolvedObject.UID != r.Pod.UID || !strings.Contains(event.Message, "it needs 2") {
		t.Errorf("the first Event is %v", event)
	}
	for _, result := range []Result{Budget, Failed, Evicted} {
		if got := testutil.ToFloat64(s.Evictor.evictions.WithLabelValues(r.Reason, string(result))); got != 1 {
			t.Errorf("%s was counted %v times", result, got)
		}
	}
}

func TestCheckAndDryRunChangeNothing(t *testing.T) {
	s := newServer(t, Options{DryRun: true})
	if got := s.Check(t.Context(), request("pod")); got.Result != Evicted {
		t.Errorf("Check says %+v", got)
	}
	s.wantEvents()
	s.want(DryRun, request("pod"))
	s.want(DryRun, request("pod"))
	s.wantEvents(EventDryRun)
	for _, eviction := range s.evictions {
		if len(eviction.DeleteOptions.DryRun) == 0 {
			t.Errorf("%v is no dry run", eviction)
		}
	}
}

func TestNoMinuteHasMoreThanTheLimit(t *testing.T) {
	s := newServer(t, Options{PerMinute: 2})
	s.refusal = budgetRefusal()
	s.want(Budget, request("uses-no-turn"))
	s.refusal = nil
	s.want(Evicted, request("a"))
	s.clock.Step(10 * time.Second)
	s.want(Evicted, request("b"))
	s.clock.Step(49 * time.Second)
	s.want(RateLimited, request("c"))
	s.clock.Step(time.Second)
	s.want(Evicted, request("c"))
	s.want(RateLimited, request("d"))
}

func TestAWorkloadCannotLoop(t *testing.T) {
	s := newServer(t, Options{})
	recurring := func(name string, owner types.UID) Request {
		r := request(name)
		r.MayRecur, r.Pod.OwnerReferences[0].UID = true, owner
		return r
	}
	for i := range workloadBurst {
		s.want(Evicted, recurring(fmt.Sprint("pod-", i), "owner"))
	}
	s.want(RateLimited, recurring("next", "owner"))
	s.want(Evicted, recurring("of-another", "other"))
	s.want(Evicted, request("for-another-cause"))
	s.clock.Step(workloadInterval + time.Second)
	s.want(Evicted, recurring("next", "owner"))
	s.want(RateLimited, recurring("last", "owner"))
}
