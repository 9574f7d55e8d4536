package emulation

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net"
	"net/http"
	"path"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	apiversion "k8s.io/apimachinery/pkg/version"
	"k8s.io/client-go/discovery"
	"k8s.io/client-go/rest"
)

const (
	probeTimeout = 30 * time.Second
	// probeConnections is enough for a probe to meet the last old API server of
	// three 96 times in 100, if a load balancer picks among them at random.
	probeConnections = 8
)

// controlPlane reads the versions and APIs of the API servers, which differ during an upgrade.
type controlPlane struct {
	http   *http.Client
	client rest.Interface
}

func newControlPlane(config *rest.Config) (*controlPlane, error) {
	config = rest.CopyConfig(config)
	config.QPS, config.WarningHandler = -1, rest.NoWarnings{}
	// Without a dialer of its own, the client would share the connection of the
	// scheduler's watches, and so always reach the same server. Under HTTP/2 a
	// connection is not yet idle, and so cannot be closed, when its answer is read.
	config.Dial, config.NextProtos = (&net.Dialer{}).DialContext, []string{"http/1.1"}
	httpClient, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("finding the cluster: %w", err)
	}
	client, err := discovery.NewDiscoveryClientForConfigAndClient(config, httpClient)
	if err != nil {
		return nil, fmt.Errorf("finding the cluster: %w", err)
	}
	return &controlPlane{http: httpClient, client: client.RESTClient()}, nil
}

// probe queries over several connections. It returns the version that each found,
// and why the scheduler cannot read each gated API that any of them could not.
// It fails only if no server answers.
func (c *controlPlane) probe(ctx context.Context) ([]*apiversion.Info, unusableAPIs, error) {
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	var (
		servers []*apiversion.Info
		failure error
	)
	unusable := unusableAPIs{}
	for range probeConnections {
		server, reasons, err := c.query(ctx, unusable)
		if err != nil {
			failure = err
			continue
		}
		servers = append(servers, server)
		maps.Copy(unusable, reasons)
	}
	if len(servers) == 0 {
		return nil, nil, failure
	}
	return servers, unusable, nil
}

// query uses one new connection. It leaves out the APIs that are known to be unusable.
func (c *controlPlane) query(ctx context.Context, known unusableAPIs) (*apiversion.Info, unusableAPIs, error) {
	defer utilnet.CloseIdleConnectionsFor(c.http.Transport)
	server, err := getJSON[apiversion.Info](ctx, c.client, "/version")
	if err != nil {
		return nil, nil, fmt.Errorf("asking the API server for its version: %w", err)
	}
	unusable := unusableAPIs{}
	for _, api := range gatedAPIs {
		if known[api.gate] != nil {
			continue
		}
		name := api.resource.Resource + " of " + api.resource.GroupVersion().String()
		switch err := c.tryList(ctx, api); {
		case apierrors.IsNotFound(err):
			unusable[api.gate] = fmt.Errorf("the cluster does not serve %s", name)
		case apierrors.IsForbidden(err):
			unusable[api.gate] = fmt.Errorf("the scheduler may not list %s: %w", name, err)
		case err != nil:
			return nil, nil, fmt.Errorf("asking the API server for %s: %w", name, err)
		}
	}
	return server, unusable, nil
}

// tryList looks in discovery first, since kube-scheduler's own role is forbidden
// what the cluster does not serve.
func (c *controlPlane) tryList(ctx context.Context, api gatedAPI) error {
	group := path.Join("/apis", api.resource.Group, api.resource.Version)
	served, err := getJSON[metav1.APIResourceList](ctx, c.client, group)
	if err != nil {
		return err
	}
	isWanted := func(r metav1.APIResource) bool { return r.Name == api.resource.Resource }
	if !slices.ContainsFunc(served.APIResources, isWanted) {
		return apierrors.NewNotFound(api.resource.GroupResource(), "")
	}
	return c.client.Get().AbsPath(group, api.resource.Resource).Param("limit", "1").Do(ctx).Error()
}

func getJSON[T any](ctx context.Context, client rest.Interface, path string) (*T, error) {
	body, err := client.Get().AbsPath(path).Do(ctx).Raw()
	if err != nil {
		return nil, err
	}
	var value T
	return &value, json.Unmarshal(body, &value)
}
