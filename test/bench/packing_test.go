package bench

import (
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/gpupack/gpupack/internal/replay"
)

const packingSeeds = 10

type packingFloor struct{ allocated, largePlaced float64 }

var packingFloors = map[string]map[replay.Policy]packingFloor{
	"default":     {replay.BestFit: {allocated: 94.2}, replay.Lookahead: {95.7, 99}},
	"multigpu50":  {replay.BestFit: {allocated: 96.1}, replay.Lookahead: {97.3, 99}},
	"gpushare100": {replay.BestFit: {allocated: 85.7}, replay.Lookahead: {allocated: 87.2}},
	"gpuspec33":   {replay.BestFit: {93, 95}, replay.Lookahead: {92.5, 92}},
	"cpu250":      {replay.BestFit: {allocated: 93.8}, replay.Lookahead: {94.3, 99}},
}

// BenchmarkPacking runs the protocol of Weng et al. on each list of the openb
// trace that the data folder has, and fails if a policy falls below its floor,
// or best-fit below stock.
func BenchmarkPacking(b *testing.B) {
	nodes := openbNodes(b)
	files, err := filepath.Glob(dataFile(b, "openb", "openb_pod_list_*.csv"))
	if err != nil || len(files) == 0 {
		b.Fatalf("found no list of pods in %s: %v", dataFile(b, "openb"), err)
	}
	for _, file := range files {
		list := strings.TrimSuffix(strings.TrimPrefix(filepath.Base(file), "openb_pod_list_"), ".csv")
		results := packingResults{}
		for _, policy := range replay.Policies() {
			b.Run(list+"/"+string(policy), func(b *testing.B) {
				result, floor := runProtocol(b, nodes, openbPods(b, list), policy), packingFloors[list][policy]
				results.add(b, policy, result)
				if result.AllocatedPercent < floor.allocated {
					b.Errorf("%.2f%% allocated, want at least %v%%", result.AllocatedPercent, floor.allocated)
				}
				if result.LargePods.Percent() < floor.largePlaced {
					b.Errorf("%v 8-GPU pods placed, want at least %v%%", result.LargePods, floor.largePlaced)
				}
			})
		}
	}
}

// packingResults has one workload's results so far. A filter on benchmarks may leave out any.
type packingResults map[replay.Policy]replay.PodResult

// add fails if best-fit does worse than stock, which runs before it.
func (r packingResults) add(b *testing.B, policy replay.Policy, result replay.PodResult) {
	b.Helper()
	r[policy] = result
	if policy != replay.BestFit {
		return
	}
	stock := r[replay.Stock]
	if result.AllocatedPercent < stock.AllocatedPercent {
		b.Errorf("%.2f%% allocated, want at least stock's %.2f%%", result.AllocatedPercent, stock.AllocatedPercent)
	}
	if result.LargePods.Placed < stock.LargePods.Placed {
		b.Errorf("%v 8-GPU pods placed, want at least stock's %v", result.LargePods, stock.LargePods)
	}
}

// BenchmarkHeldOut runs the protocol on workloads that lookahead's weights were not chosen
// on. It fails if best-fit allocates less than stock, or lookahead less than best-fit.
func BenchmarkHeldOut(b *testing.B) {
	nodes := openbNodes(b)
	for _, test := range []struct {
		name  string
		nodes []replay.Node
		pods  []replay.Pod
	}{
		{"default+multigpu50", nodes, blend(b, "default", "multigpu50")},
		{"default+gpushare100", nodes, blend(b, "default", "gpushare100")},
		{"default+gpuspec33", nodes, blend(b, "default", "gpuspec33")},
		{"gpuspec33+multigpu50", nodes, blend(b, "gpuspec33", "multigpu50")},
		{"cpu250+gpushare100", nodes, blend(b, "cpu250", "gpushare100")},
		{"gpu-pods-only", nodes,
			slices.DeleteFunc(blend(b, "default"), func(p replay.Pod) bool { return p.GPUs == 0 })},
		{"120-nodes", sample(nodes, 120), blend(b, "default")},
	} {
		results := packingResults{}
		for _, policy := range []replay.Policy{replay.Stock, replay.BestFit, replay.Lookahead} {
			b.Run(test.name+"/"+string(policy), func(b *testing.B) {
				results.add(b, policy, runProtocol(b, test.nodes, test.pods, policy))
				got, bestFit := results[policy].AllocatedPercent, results[replay.BestFit].AllocatedPercent
				if got < bestFit {
					b.Errorf("%.2f%% allocated, want at least best-fit's %.2f%%", got, bestFit)
				}
			})
		}
	}
}

// BenchmarkNamedModels varies how many pods name models, which they name, and what the cluster
// has. It fails if best-fit does worse than stock.
func BenchmarkNamedModels(b *testing.B) {
	nodes, unnamed, named := openbNodes(b), openbPods(b, "default"), openbPods(b, "gpuspec33")
	t4s := slices.DeleteFunc(slices.Clone(nodes), func(n replay.Node) bool { return n.Model != "T4" })
	for _, test := range []struct {
		name  string
		nodes []replay.Node
		pods  []replay.Pod
	}{
		{"5%-name-models", nodes, withModels(named, 1-5.0/33)},
		{"10%-name-models", nodes, withModels(named, 1-10.0/33)},
		{"25%-name-models", nodes, withModels(named, 1-25.0/33)},
		{"8%-name-V100", nodes, withModels(unnamed, 0.08, "V100M16", "V100M32")},
		{"40%-name-G2", nodes, withModels(unnamed, 0.4, "G2")},
		{"120-nodes", sample(nodes, 120), named},
		{"mostly-T4", slices.Concat(sample(nodes, 200), t4s), named},
	} {
		results := packingResults{}
		for _, policy := range []replay.Policy{replay.Stock, replay.BestFit} {
			b.Run(test.name+"/"+string(policy), func(b *testing.B) {
				results.add(b, policy, runProtocol(b, test.nodes, test.pods, policy))
			})
		}
	}
}

// withModels returns a list in which a random part of the pods allow these models, or with none any.
func withModels(pods []replay.Pod, part float64, models ...string) []replay.Pod {
	random := rand.New(rand.NewPCG(uint64(len(pods)), 0))
	pods = slices.Clone(pods)
	for i := range pods {
		if pods[i].GPUs > 0 && random.Float64() < part {
			pods[i].Models = models
		}
	}
	return pods
}

// blend draws a new list, in equal parts from the named ones.
func blend(b *testing.B, lists ...string) []replay.Pod {
	b.Helper()
	const size = 8000
	var pods []replay.Pod
	for _, list := range lists {
		pods = append(pods, sample(openbPods(b, list), size/len(lists))...)
	}
	return pods
}

func sample[T any](from []T, count int) []T {
	random := rand.New(rand.NewPCG(uint64(len(from)), uint64(count)))
	drawn := make([]T, count)
	for i := range drawn {
		drawn[i] = from[random.IntN(len(from))]
	}
	return drawn
}

func runProtocol(b *testing.B, nodes []replay.Node, pods []replay.Pod, policy replay.Policy) replay.PodResult {
	b.Helper()
	var result replay.PodResult
	for b.Loop() {
		comparison := replay.Comparison{Nodes: nodes, Policies: []replay.Policy{policy}}
		report, err := comparison.Protocol(b.Context(), pods, packingSeeds)
		if err != nil {
			b.Fatal(err)
		}
		result = report.Results[0]
	}
	b.ReportMetric(result.AllocatedPercent, "%allocated")
	b.ReportMetric(slices.Min(result.AllocatedBySeed), "%allocated-worst-seed")
	b.ReportMetric(result.Pods.Percent(), "%pods-placed")
	if result.LargePods.Arrived > 0 {
		b.ReportMetric(result.LargePods.Percent(), "%8-GPU-placed")
	}
	return result
}
