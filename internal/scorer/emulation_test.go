package scorer

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/spf13/pflag"
	"k8s.io/client-go/rest"
	cliflag "k8s.io/component-base/cli/flag"
)

// fakeAPIServer is one member of a control plane. With no minor it is down.
type fakeAPIServer struct {
	minor string
	// podGroups is the HTTP status of a list of them, or 0 if they are not served.
	podGroups int
}

func (s fakeAPIServer) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	const group = "/apis/scheduling.k8s.io/v1beta1"
	switch {
	case s.minor == "":
		w.WriteHeader(http.StatusServiceUnavailable)
	case r.URL.Path == "/version":
		fmt.Fprintf(w, `{"major": "1", "minor": %q}`, s.minor)
	case r.URL.Path == group && s.podGroups != 0:
		fmt.Fprint(w, `{"resources": [{"name": "podgroups"}]}`)
	case r.URL.Path == group+"/podgroups":
		w.WriteHeader(s.podGroups)
	default:
		w.WriteHeader(http.StatusNotFound)
	}
}

// followFakes starts a follower behind a load balancer, which gives each
// connection to the next of the servers that members returns for that survey.
func followFakes(t *testing.T, members func(survey int) []fakeAPIServer, args ...string) (*follower, *pflag.FlagSet) {
	t.Helper()
	type memberKey struct{}
	var connections atomic.Int64
	balancer := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		member, _ := r.Context().Value(memberKey{}).(fakeAPIServer) // ConnContext has set it.
		member.ServeHTTP(w, r)
	}))
	balancer.Config.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
		n := int(connections.Add(1) - 1)
		servers := members(n / surveyConnections)
		return context.WithValue(ctx, memberKey{}, servers[n%len(servers)])
	}
	balancer.EnableHTTP2 = true
	balancer.StartTLS()
	t.Cleanup(balancer.Close)

	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.StringSlice(emulatedVersionFlag, nil, "")
	flags.Var(cliflag.NewColonSeparatedMultimapStringStringAllowDefaultEmptyKey(new(map[string][]string)), featureGatesFlag, "")
	if err := flags.Parse(args); err != nil {
		t.Fatal(err)
	}
	plane, err := newControlPlane(&rest.Config{Host: balancer.URL, TLSClientConfig: rest.TLSClientConfig{Insecure: true}})
	if err != nil {
		t.Fatal(err)
	}
	f, err := followCluster(t.Context(), plane, flags)
	if err != nil {
		t.Fatal(err)
	}
	return f, flags
}

var (
	server136, server137 = fakeAPIServer{minor: "36"}, fakeAPIServer{minor: "37"}
	serverWithGangs      = fakeAPIServer{minor: "37", podGroups: http.StatusOK}
	serverDown           = fakeAPIServer{}
)

func TestFollowerSetsWhatNoFlagPins(t *testing.T) {
	const noRules = "DRADeviceTaintRules=false"
	for name, c := range map[string]struct {
		servers              []fakeAPIServer
		args, release, gates string
	}{
		"gangs":           {[]fakeAPIServer{serverWithGangs}, "", "1.37", ":" + noRules + ",:GenericWorkload=true"},
		"no gangs":        {[]fakeAPIServer{server137}, "", "1.37", ":" + noRules + ",:GenericWorkload=false"},
		"no right":        {[]fakeAPIServer{{"37", http.StatusForbidden}}, "", "1.37", ":" + noRules + ",:GenericWorkload=false"},
		"half upgraded":   {[]fakeAPIServer{serverWithGangs, server136, serverWithGangs}, "", "1.36", ""},
		"half with gangs": {[]fakeAPIServer{serverWithGangs, server137}, "", "1.37", ":" + noRules + ",:GenericWorkload=false"},
		"one is down":     {[]fakeAPIServer{serverDown, server136}, "", "1.36", ""},
		"pinned release":  {[]fakeAPIServer{serverWithGangs}, "--emulated-version=kube=1.35", "kube=1.35", ""},
		"pinned gate":     {[]fakeAPIServer{serverWithGangs}, "--feature-gates=kube:GenericWorkload=false", "1.37", "kube:" + noRules + ",kube:GenericWorkload=false"},
	} {
		t.Run(name, func(t *testing.T) {
			_, flags := followFakes(t, func(int) []fakeAPIServer { return c.servers }, strings.Fields(c.args)...)
			release := flags.Lookup(emulatedVersionFlag).Value.String()
			gates := strings.Join(slices.Sorted(strings.SplitSeq(flags.Lookup(featureGatesFlag).Value.String(), ",")), ",")
			if release != "["+c.release+"]" || gates != c.gates {
				t.Errorf("the flags became %s and %q, want %s and %q", release, gates, c.release, c.gates)
			}
		})
	}
}

func TestFollowerExitsOnlyForALastingChange(t *testing.T) {
	const surveys = 3 * confirmations
	type plane = []fakeAPIServer
	for name, c := range map[string]struct {
		start plane
		// later is repeated, one for each check.
		later []plane
		args  string
		exits bool
	}{
		"upgraded":         {plane{server136}, []plane{{server137}}, "", true},
		"gangs turned on":  {plane{server137}, []plane{{serverWithGangs}}, "", true},
		"gangs turned off": {plane{serverWithGangs}, []plane{{server137}}, "", true},
		"half upgraded":    {plane{server136}, []plane{{server137, server137, server136}}, "", false},
		"flapping":         {plane{server136}, []plane{{server137}, {server137}, {server136}}, "", false},
		"down":             {plane{serverWithGangs}, []plane{{serverDown}}, "", false},
		"lists fail":       {plane{serverWithGangs}, []plane{{{"37", http.StatusInternalServerError}}}, "", false},
		"past the newest":  {plane{server137}, []plane{{{minor: "38"}}}, "", false},
		"pinned release":   {plane{server136}, []plane{{serverWithGangs}}, "--emulated-version=1.36", false},
		"pinned gate":      {plane{server137}, []plane{{serverWithGangs}}, "--feature-gates=GenericWorkload=false", false},
	} {
		t.Run(name, func(t *testing.T) {
			ctx, enough := context.WithCancel(t.Context())
			defer enough()
			f, _ := followFakes(t, func(survey int) []fakeAPIServer {
				if survey == 0 {
					return c.start
				}
				if survey > surveys {
					enough()
				}
				return c.later[(survey-1)%len(c.later)]
			}, strings.Fields(c.args)...)
			f.awaitChange(ctx, time.Millisecond)
			if exited := ctx.Err() == nil; exited != c.exits {
				t.Errorf("it exited: %t, want %t", exited, c.exits)
			}
		})
	}
}
