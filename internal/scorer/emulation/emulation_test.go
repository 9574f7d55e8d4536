package emulation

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
	apiversion "k8s.io/apimachinery/pkg/version"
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

// followFakes starts a Follower behind a load balancer, which gives each
// connection to the next of the servers that members returns for that probe.
func followFakes(t *testing.T, members func(probe int) []fakeAPIServer, args ...string) (*Follower, *pflag.FlagSet) {
	t.Helper()
	type memberKey struct{}
	var connections atomic.Int64
	balancer := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		member, _ := r.Context().Value(memberKey{}).(fakeAPIServer) // ConnContext has set it.
		member.ServeHTTP(w, r)
	}))
	balancer.Config.ConnContext = func(ctx context.Context, _ net.Conn) context.Context {
		n := int(connections.Add(1) - 1)
		servers := members(n / probeConnections)
		return context.WithValue(ctx, memberKey{}, servers[n%len(servers)])
	}
	balancer.EnableHTTP2 = true
	balancer.StartTLS()
	t.Cleanup(balancer.Close)

	flags := pflag.NewFlagSet("", pflag.ContinueOnError)
	flags.StringSlice(emulatedVersionFlag, nil, "")
	gates := cliflag.NewColonSeparatedMultimapStringStringAllowDefaultEmptyKey(new(map[string][]string))
	flags.Var(gates, featureGatesFlag, "")
	if err := flags.Parse(args); err != nil {
		t.Fatal(err)
	}
	config := &rest.Config{Host: balancer.URL, TLSClientConfig: rest.TLSClientConfig{Insecure: true}}
	f, err := Follow(t.Context(), config, flags)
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
	const noGangs = ":" + noRules + ",:GenericWorkload=false"
	for name, c := range map[string]struct {
		servers              []fakeAPIServer
		args, release, gates string
	}{
		"gangs":           {[]fakeAPIServer{serverWithGangs}, "", "1.37", ":" + noRules + ",:GenericWorkload=true"},
		"no gangs":        {[]fakeAPIServer{server137}, "", "1.37", noGangs},
		"no right":        {[]fakeAPIServer{{"37", http.StatusForbidden}}, "", "1.37", noGangs},
		"half upgraded":   {[]fakeAPIServer{serverWithGangs, server136, serverWithGangs}, "", "1.36", ""},
		"half with gangs": {[]fakeAPIServer{serverWithGangs, server137}, "", "1.37", noGangs},
		"one is down":     {[]fakeAPIServer{serverDown, server136}, "", "1.36", ""},
		"pinned release":  {[]fakeAPIServer{serverWithGangs}, "--emulated-version=kube=1.35", "kube=1.35", ""},
		"pinned gate": {
			[]fakeAPIServer{serverWithGangs}, "--feature-gates=kube:GenericWorkload=false",
			"1.37", "kube:" + noRules + ",kube:GenericWorkload=false",
		},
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
	const probes = 3 * confirmations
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
			f, _ := followFakes(t, func(probe int) []fakeAPIServer {
				if probe == 0 {
					return c.start
				}
				if probe > probes {
					enough()
				}
				return c.later[(probe-1)%len(c.later)]
			}, strings.Fields(c.args)...)
			f.WaitForChange(ctx, time.Millisecond)
			if exited := ctx.Err() == nil; exited != c.exits {
				t.Errorf("it exited: %t, want %t", exited, c.exits)
			}
		})
	}
}

func TestVersionToEmulate(t *testing.T) {
	for name, test := range map[string]struct {
		server apiversion.Info
		want   string
	}{
		"oldest":    {apiversion.Info{Major: "1", Minor: "34"}, "1.34"},
		"managed":   {apiversion.Info{Major: "1", Minor: "35+"}, "1.35"},
		"emulating": {apiversion.Info{Major: "1", Minor: "37", EmulationMajor: "1", EmulationMinor: "36"}, "1.36"},
		"newer":     {apiversion.Info{Major: "1", Minor: "38"}, "1.37"},
		"too old":   {apiversion.Info{Major: "1", Minor: "33"}, "needs 1.34 or later"},
		"unstamped": {apiversion.Info{}, "set --emulated-version"},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := versionToEmulate(&test.server)
			if err == nil && got.String() != test.want || err != nil && !strings.Contains(err.Error(), test.want) {
				t.Errorf("got %v and error %v, want %q", got, err, test.want)
			}
		})
	}
}
