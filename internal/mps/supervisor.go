package mps

import (
	"context"
	"os"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"
)

// pollInterval is how often a supervisor reads the requests.
const pollInterval = 200 * time.Millisecond

// Supervisor runs a daemon for each request. Several may run on a node, as during an
// update of their pod: each daemon belongs to one, and goes to another when that lets it go.
type Supervisor struct {
	// StateDir is the agents' state folder.
	StateDir string
	// NewDriver returns the driver that a request names.
	NewDriver func(Host) (Driver, error)
	// ProcRoot is where the host's /proc is mounted. It shows which containers are a daemon's clients.
	// If it is empty, no daemon waits for its clients.
	ProcRoot string
	// Mount makes a daemon's folders file systems of their own, and gives it its clients'
	// shared memory. That takes root, and only simulated GPUs can do without.
	Mount bool

	// folders keeps two daemons from both mounting a folder that they share.
	folders sync.Mutex
}

// Run supervises until the context ends. It then takes up no new daemon, and returns
// when the last container of those that it has is gone.
func (s *Supervisor) Run(ctx context.Context) {
	var (
		files   = storeIn(s.StateDir)
		daemons sync.WaitGroup
	)
	defer daemons.Wait()
	wait.UntilWithContext(ctx, func(ctx context.Context) {
		// A status without a request is that of a daemon whose supervisor died before it could clean up.
		for _, name := range slices.Concat(files.names(requestsDir), files.names(statusDir)) {
			if files.isLocked(name, lockDaemon) {
				continue
			}
			lock, err := os.OpenFile(files.lockFile(), os.O_CREATE|os.O_RDWR, 0o600)
			if err != nil {
				klog.FromContext(ctx).Error(err, "Cannot take up an MPS daemon", "daemon", name)
				continue
			}
			if tryLock(lock, name, lockDaemon) != nil { // Another supervisor was quicker.
				_ = lock.Close()
				continue
			}
			daemons.Go(func() {
				defer lock.Close()
				d := &daemon{Supervisor: s, store: files, name: name, lock: lock}
				d.supervise(klog.NewContext(ctx, klog.FromContext(ctx).WithValues("daemon", name)))
			})
		}
	}, pollInterval)
}
