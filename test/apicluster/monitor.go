package apicluster

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"time"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpupack/gpupack/test/lab"
)

// Monitor is a running scheduler that serves its metrics and profiles on loopback.
type Monitor struct {
	// Stop ends the scheduler, which otherwise runs until the test ends.
	Stop func() Usage

	cluster *Cluster
	pid     int
	address string
}

// Monitor starts a scheduler, and waits until it serves.
func (c *Cluster) Monitor(s Scheduler) *Monitor {
	c.tb.Helper()
	// Outgoing connections come from 127.0.0.1, where one could take the port before the scheduler has.
	listener, err := new(net.ListenConfig).Listen(c.tb.Context(), "tcp", "127.0.0.2:0")
	c.Must(err)
	m := &Monitor{cluster: c, address: listener.Addr().String()}
	c.Must(listener.Close())
	host, port, err := net.SplitHostPort(m.address)
	c.Must(err)
	s.Flags = slices.Concat(s.Flags, []string{"--bind-address=" + host, "--secure-port=" + port,
		"--authorization-always-allow-paths=/livez,/readyz,/metrics,/debug/pprof/*"})
	m.pid, m.Stop = c.start(s)
	c.Must(lab.Poll(c.tb.Context(), "the scheduler to serve", func(ctx context.Context) error {
		_, err := m.Get(ctx, "/livez")
		return err
	}))
	return m
}

// WaitReady returns a moment just before the scheduler had filled its caches, and began to schedule.
// It is zero if the scheduler was ready when first asked.
func (m *Monitor) WaitReady() time.Time {
	m.cluster.tb.Helper()
	var notYet time.Time
	isReady := func(ctx context.Context) (bool, error) {
		asked := time.Now()
		_, err := m.Get(ctx, "/readyz")
		if err != nil {
			notYet = asked
		}
		return err == nil, nil
	}
	m.cluster.Must(wait.PollUntilContextTimeout(m.cluster.tb.Context(), 20*time.Millisecond, time.Minute, true, isReady))
	return notYet
}

// CPU returns the CPU time that the scheduler has used so far.
func (m *Monitor) CPU() time.Duration {
	m.cluster.tb.Helper()
	used, err := cpuTime(m.pid)
	m.cluster.Must(err)
	return used
}

// WaitIdle reports whether the scheduler comes to rest within a time limit.
func (m *Monitor) WaitIdle(limit time.Duration) bool {
	m.cluster.tb.Helper()
	const period, idleCPU = 300 * time.Millisecond, 10 * time.Millisecond
	for deadline := time.Now().Add(limit); time.Now().Before(deadline); {
		before := m.CPU()
		time.Sleep(period)
		if m.CPU()-before < idleCPU {
			return true
		}
	}
	return false
}

// Attempts returns how many attempts to schedule a pod have ended, with any result.
func (m *Monitor) Attempts() int {
	m.cluster.tb.Helper()
	text, err := m.Get(m.cluster.tb.Context(), "/metrics")
	m.cluster.Must(err)
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	m.cluster.Must(err)
	attempts := 0
	for _, metric := range families["scheduler_schedule_attempts_total"].GetMetric() {
		attempts += int(metric.GetCounter().GetValue())
	}
	return attempts
}

// HeapProfile has the scheduler collect its garbage, and returns a profile of its heap.
func (m *Monitor) HeapProfile() []byte {
	m.cluster.tb.Helper()
	profile, err := m.Get(m.cluster.tb.Context(), "/debug/pprof/heap?gc=1")
	m.cluster.Must(err)
	return profile
}

// StartCPUProfile profiles the scheduler until stop is called.
func (m *Monitor) StartCPUProfile() (stop func() []byte) {
	m.cluster.tb.Helper()
	connection, err := m.send(m.cluster.tb.Context(), "/debug/pprof/profile?seconds=3600")
	m.cluster.Must(err)
	return func() []byte {
		m.cluster.tb.Helper()
		// The handler ends a profile early when it sees the client leave, and still writes it.
		m.cluster.Must(connection.CloseWrite())
		profile, err := receive(connection)
		m.cluster.Must(err)
		return profile
	}
}

// Get returns what the scheduler serves at a path.
func (m *Monitor) Get(ctx context.Context, path string) ([]byte, error) {
	connection, err := m.send(ctx, path)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { connection.Close() })()
	return receive(connection)
}

func (m *Monitor) send(ctx context.Context, path string) (*tls.Conn, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "https://"+m.address+path, nil)
	if err != nil {
		return nil, err
	}
	plain, err := new(net.Dialer).DialContext(ctx, "tcp", m.address)
	if err != nil {
		return nil, err
	}
	// The scheduler signs its own certificate.
	connection := tls.Client(plain, &tls.Config{InsecureSkipVerify: true})
	if err := errors.Join(connection.HandshakeContext(ctx), request.Write(connection)); err != nil {
		return nil, errors.Join(err, connection.Close())
	}
	return connection, nil
}

func receive(connection *tls.Conn) ([]byte, error) {
	defer connection.Close()
	response, err := http.ReadResponse(bufio.NewReader(connection), nil)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	if err == nil && response.StatusCode != http.StatusOK {
		err = fmt.Errorf("%s: %s", response.Status, body)
	}
	return body, err
}
