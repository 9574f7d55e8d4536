package soak

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

// metricsEndpoints has the scheme and port of each program.
var metricsEndpoints = map[string]struct{ scheme, port string }{
	lab.DevicePlugin: {"http", "9400"},
	lab.DRADriver:    {"http", "9400"},
	lab.TopoScorer:   {"https", "10259"},
}

// usage asks each process of gpupack what it holds.
func (s *soak) usage(ctx context.Context) (map[string]check.Usage, error) {
	all := map[string]check.Usage{}
	for _, n := range s.nodes {
		containers, err := n.Containers(ctx)
		if err != nil {
			return nil, err
		}
		for _, c := range containers {
			endpoint, ours := metricsEndpoints[c.Program]
			if !ours {
				continue
			}
			text, err := s.Kube.CoreV1().Pods(c.Namespace).
				ProxyGet(endpoint.scheme, c.Pod, endpoint.port, "metrics", nil).DoRaw(ctx)
			if err == nil {
				all[n.Name+"/"+c.Pod], err = parseUsage(c.ID, string(text))
			}
			if err != nil {
				return nil, fmt.Errorf("metrics of %s: %w", c.Pod, err)
			}
		}
	}
	return all, nil
}

func parseUsage(container, metrics string) (check.Usage, error) {
	var errs []error
	gauge := func(name string) int {
		_, rest, _ := strings.Cut(metrics, "\n"+name+" ")
		text, _, _ := strings.Cut(rest, "\n")
		value, err := strconv.ParseFloat(text, 64)
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", name, err))
		}
		return int(value)
	}
	usage := check.Usage{
		Container:   container,
		Goroutines:  gauge("go_goroutines"),
		Files:       gauge("process_open_fds"),
		MemoryBytes: gauge("process_resident_memory_bytes"),
	}
	return usage, errors.Join(errs...)
}
