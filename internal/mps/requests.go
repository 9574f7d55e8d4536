package mps

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/api/v1alpha1"
)

// ReasonIncident is the reason of the Events that tell of [Requests.NewIncidents].
const ReasonIncident = "MPSDaemonFailed"

const awaitInterval = 25 * time.Millisecond

// ErrNoSupervisor means that no supervisor runs a daemon.
var ErrNoSupervisor = errors.New("no mps-supervisor pod has taken it up on this node")

// Requests is one agent's side of the files. It is safe for concurrent use, but
// calls that change one daemon's request must not overlap.
type Requests struct {
	store store
	owner v1alpha1.Mode

	mutex sync.Mutex
	// reported has, by name, the count of incidents that NewIncidents last saw.
	reported map[string]int
}

// NewRequests returns the requests of an agent, given the state folder that it shares with the supervisor.
func NewRequests(stateDir string, owner v1alpha1.Mode) *Requests {
	return &Requests{store: storeIn(stateDir), owner: owner}
}

// Get returns nil if the agent has no such request. A damaged one counts as none, so that it is made again.
func (q *Requests) Get(name string) *Request {
	if request, err := q.store.request(name).Load(); err == nil && request.Owner == q.owner {
		return &request
	}
	return nil
}

// List returns the agent's requests.
func (q *Requests) List() (requests []*Request) {
	for _, name := range q.store.names(requestsDir) {
		if request := q.Get(name); request != nil {
			requests = append(requests, request)
		}
	}
	return requests
}

// Ask makes a request unless it stands already, and returns it with its ID and owner.
func (q *Requests) Ask(ctx context.Context, request Request) (*Request, error) {
	request.ID, request.Owner = rand.Text(), q.owner
	if standing := q.Get(request.Name); standing != nil && standing.sameDaemon(&request) {
		if standing.Host == request.Host {
			return standing, nil
		}
		request.ID = standing.ID // The driver has moved, which matters only to the daemon's next start.
	}
	err := request.validate()
	if err == nil {
		err = q.store.create()
	}
	if err == nil {
		err = q.store.request(request.Name).Save(request)
	}
	if err != nil {
		return nil, fmt.Errorf("ask for an MPS daemon: %w", err)
	}
	klog.FromContext(ctx).V(2).Info("Asked for an MPS daemon", "daemon", request.Name)
	return &request, nil
}

// Withdraw removes a request. The daemon ends when no container has its pipe folder.
func (q *Requests) Withdraw(ctx context.Context, name string) error {
	if err := removeFile(q.store.request(name).Path); err != nil {
		return err
	}
	klog.FromContext(ctx).V(2).Info("Withdrew the request for an MPS daemon", "daemon", name)
	return nil
}

// Status returns what a living supervisor says of a daemon.
func (q *Requests) Status(name string) (Status, error) {
	if !q.store.isLocked(name, lockStatus) {
		return Status{}, ErrNoSupervisor
	}
	return q.store.status(name).Load()
}

// Check says why a container that started now would not be a client of the request's daemon, under its limits.
func (q *Requests) Check(request *Request) error {
	status, err := q.Status(request.Name)
	switch {
	case err != nil:
	case status.Request.ID != request.ID:
		err = errors.New("it still runs as it was asked for earlier")
	case !status.Ready:
		err = errors.New(status.Message)
	default:
		return nil
	}
	return fmt.Errorf("the MPS daemon is not ready: %w", err)
}

// Await waits until Check passes, and otherwise returns its last error.
func (q *Requests) Await(ctx context.Context, request *Request, timeout time.Duration) (err error) {
	_ = wait.PollUntilContextTimeout(ctx, awaitInterval, timeout, true, func(context.Context) (bool, error) {
		err = q.Check(request)
		return err == nil, nil
	})
	return err
}

// Runs reports whether a supervisor has a daemon, as it may for a while after its request is withdrawn.
func (q *Requests) Runs(name string) bool { return q.store.isLocked(name, lockDaemon) }

// AwaitEnd waits for a withdrawn daemon to end, unless it is asked for again.
func (q *Requests) AwaitEnd(ctx context.Context, name string, timeout time.Duration) {
	_ = wait.PollUntilContextTimeout(ctx, awaitInterval, timeout, true, func(context.Context) (bool, error) {
		return !q.Runs(name) || q.Get(name) != nil, nil
	})
}

// ReadyFile returns a host file that exists while a daemon is ready. A container that mounts
// it cannot start at other times, even if nobody is asked, as when it restarts.
func (q *Requests) ReadyFile(name string) string { return q.store.path(readyDir, name) }

// ClearAbandoned removes the ReadyFile of each daemon whose supervisor has died.
func (q *Requests) ClearAbandoned() (err error) {
	for _, name := range q.store.names(statusDir) {
		if !q.Runs(name) {
			err = errors.Join(err, removeFile(q.ReadyFile(name)))
		}
	}
	return err
}

// Statuses returns what was last said of each of the agent's daemons, even by a supervisor that has died.
func (q *Requests) Statuses() (statuses []Status) {
	for _, name := range q.store.names(statusDir) {
		if status, err := q.store.status(name).Load(); err == nil && status.Request.Owner == q.owner {
			statuses = append(statuses, status)
		}
	}
	return statuses
}

// NewIncidents returns, by name, the latest incident of each daemon that has had one since the last call.
func (q *Requests) NewIncidents() map[string]string {
	q.mutex.Lock()
	defer q.mutex.Unlock()
	incidents, counts := map[string]string{}, map[string]int{}
	for _, status := range q.Statuses() {
		name := status.Request.Name
		if counts[name] = status.Incidents; status.Incidents > q.reported[name] {
			incidents[name] = status.LastIncident
		}
	}
	q.reported = counts
	return incidents
}

// TerminateClient has the server of a process end its work on a device, after which the process can be killed
// without harm to the other clients. It does nothing for a process that is no client. pid is the host's.
func (q *Requests) TerminateClient(ctx context.Context, driver Driver, uuid string, pid int) (err error) {
	for _, request := range q.List() {
		if request.Device(uuid) != nil {
			err = errors.Join(err, control{driver, request}.terminateClient(ctx, pid))
		}
	}
	return err
}
