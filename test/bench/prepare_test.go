package bench

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	drapb "k8s.io/kubelet/pkg/apis/dra/v1"

	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// prepareLimit bounds the median. With 200 claims prepared, so does twice the
// median with none.
const prepareLimit = 20 * time.Millisecond

// BenchmarkPrepare calls the DRA driver's pod as the kubelet does, so each call
// includes gRPC, reading the claim from the API server, and a synced checkpoint.
func BenchmarkPrepare(b *testing.B) {
	cluster, err := lab.Start(b.Context(), lab.Options{})
	lab.Require(b, err)
	b.Cleanup(func() {
		if err := cluster.Stop(context.Background()); err != nil {
			b.Error(err)
		}
	})
	e := cluster.Env(b, lab.Need{DRA: 1})
	socket, err := e.DRA[0].Path(b.Context(), "/var/lib/kubelet/plugins/gpupack.io/dra.sock")
	e.Must(err)
	conn, err := node.Dial(socket)
	e.Must(err)
	defer func() { e.Must(conn.Close()) }()
	driver := preparer{Env: e, plugin: drapb.NewDRAPluginClient(conn)}

	kinds := []struct {
		name  string
		claim *drapb.Claim
	}{
		{"gpu", driver.allocate("gpu", "gpu-0", "")},
		{"share", driver.allocate("share", "gpu-1", "1Gi")},
		// On an idle GPU, so each call also switches MIG mode.
		{"mig", driver.allocate("mig", "gpu-0-mig-1g10gb-19-6", "")},
	}
	var others []*drapb.Claim
	limits := map[string]time.Duration{}
	for _, count := range []int{0, 200} {
		for i := len(others); i < count; i++ {
			others = append(others, driver.allocate(fmt.Sprint("other-", i), fmt.Sprint("gpu-", 1+i%7), "1Gi"))
			driver.prepare(others[i])
		}
		for _, kind := range kinds {
			b.Run(fmt.Sprintf("%s/prepared=%d", kind.name, count), func(b *testing.B) {
				median := preparer{Env: e.With(b), plugin: driver.plugin}.measure(b, kind.claim)
				if limit := cmp.Or(limits[kind.name], prepareLimit); median > limit {
					b.Errorf("the median is %v, want at most %v", median, limit)
				}
				if count == 0 {
					limits[kind.name] = min(2*median, prepareLimit)
				}
			})
		}
	}
	driver.unprepare(others...)
}

type preparer struct {
	*lab.Env

	plugin drapb.DRAPluginClient
}

// measure returns the median time of Prepare.
func (p preparer) measure(b *testing.B, claim *drapb.Claim) time.Duration {
	b.Helper()
	var prepares, unprepares []time.Duration
	for b.Loop() {
		start := time.Now()
		p.prepare(claim)
		prepared := time.Now()
		p.unprepare(claim)
		prepares, unprepares = append(prepares, prepared.Sub(start)), append(unprepares, time.Since(prepared))
	}
	percentile := func(times []time.Duration, percent int) float64 {
		slices.Sort(times)
		return times[len(times)*percent/100].Seconds() * 1000
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(percentile(prepares, 50), "prepare-p50-ms")
	b.ReportMetric(percentile(prepares, 99), "prepare-p99-ms")
	b.ReportMetric(percentile(unprepares, 50), "unprepare-p50-ms")
	return prepares[len(prepares)/2]
}

// allocate creates a claim that has a device, or that much of its memory.
func (p preparer) allocate(name, device, memory string) *drapb.Claim {
	request := objects.GPUs(1)
	if memory != "" {
		request = objects.Share(memory)
	}
	claim := objects.Claim(name, request)
	p.Create(claim)
	objects.Allocate(claim, lab.NewPod(name, objects.BoundTo(p.DRA[0].Name)), device, memory)
	claim.Status.ReservedFor = nil // The pod does not exist.
	p.Must(p.Client.Status().Update(p.T.Context(), claim))
	return &drapb.Claim{Namespace: claim.Namespace, Name: claim.Name, Uid: string(claim.UID)}
}

func (p preparer) prepare(claim *drapb.Claim) {
	response, err := p.plugin.NodePrepareResources(p.T.Context(),
		&drapb.NodePrepareResourcesRequest{Claims: []*drapb.Claim{claim}})
	p.Must(err)
	if result := response.GetClaims()[claim.GetUid()]; len(result.GetDevices()) != 1 {
		p.T.Fatalf("preparing %s: %v", claim.GetName(), result)
	}
}

func (p preparer) unprepare(claims ...*drapb.Claim) {
	response, err := p.plugin.NodeUnprepareResources(p.T.Context(),
		&drapb.NodeUnprepareResourcesRequest{Claims: claims})
	p.Must(err)
	for _, result := range response.GetClaims() {
		if result.GetError() != "" {
			p.T.Fatalf("unpreparing: %s", result.GetError())
		}
	}
}
