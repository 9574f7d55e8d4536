package mps

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"time"

	"k8s.io/klog/v2"
)

const (
	// probeInterval is how often a ready daemon's limits are read back, and retryInterval how often another's are.
	probeInterval = 10 * time.Second
	retryInterval = time.Second
	// socketInterval is how often a new daemon is looked at until it listens.
	socketInterval = 20 * time.Millisecond
	// silenceLimit is how long a daemon may not answer before it is replaced. That ends its clients, so it is long.
	silenceLimit = time.Minute
	// maxRestartDelay bounds the pause before a daemon that keeps ending is started again.
	maxRestartDelay = 30 * time.Second
)

var errStarting = errors.New("it is starting")

// daemon is the supervision of one control daemon. It belongs to one goroutine.
type daemon struct {
	*Supervisor

	store store
	name  string
	lock  *os.File

	// status.Request has no ID until there is a request to serve. published is what the file has.
	status, published Status
	clients           clientFinder

	// process is nil while no daemon runs.
	process *process
	// configured is set once the process has been given its limits.
	configured   bool
	silentSince  time.Time
	nextProbe    time.Time
	nextStart    time.Time
	restartDelay time.Duration
}

// supervise returns when the daemon is no longer needed, or is left to another supervisor.
func (d *daemon) supervise(untilSignal context.Context) {
	ctx := context.WithoutCancel(untilSignal)
	d.clients.procRoot = d.ProcRoot
	d.inherit(ctx)
	for {
		wanted, err := d.store.request(d.name).Load()
		if err != nil { // It is damaged, or of a newer release. Either way the daemon may still be needed.
			wanted = d.status.Request
		}
		current, leaving := &d.status.Request, untilSignal.Err() != nil
		same := wanted.sameDaemon(current)
		if same {
			*current = wanted
		}
		if (leaving || !same || current.ID == "") && !d.isNeeded(same) {
			withdrawn := wanted.ID == "" && err == nil
			d.stop(ctx)
			if withdrawn || wanted.folder() != current.folder() {
				d.cleanUp(ctx)
			}
			if leaving || wanted.ID == "" {
				return
			}
			d.status.Request, d.nextStart, d.restartDelay = wanted, time.Time{}, 0
		}
		d.keepRunning(ctx)
		d.publish(ctx)
		d.pause()
	}
}

// isNeeded reports whether a container has the daemon or, if that is still asked for, may be about to.
func (d *daemon) isNeeded(askedFor bool) bool {
	return d.clients.exist(&d.status.Request) || askedFor && d.clients.justLeft()
}

// inherit continues from the status that an earlier supervisor left.
func (d *daemon) inherit(ctx context.Context) {
	file := d.store.status(d.name)
	var err error
	if d.status, err = file.Load(); err != nil {
		// It describes a process that has ended, so even a newer release's may go.
		klog.FromContext(ctx).Error(errors.Join(err, removeFile(file.Path)), "Discarding an MPS daemon's status")
	}
	// After a reboot the folders are gone too, and there is nothing to report.
	if _, err := os.Stat(d.status.Request.PipeDir()); err == nil && d.status.PID != 0 {
		d.noteIncident(ctx, errors.New("it ended with its supervisor, and is started again"))
	}
	d.status.PID = 0
	d.setReady(errStarting)
}

func (d *daemon) pause() {
	if d.process == nil {
		time.Sleep(pollInterval)
		return
	}
	interval := pollInterval
	if !d.configured {
		interval = socketInterval
	}
	select {
	case <-d.process.ended:
	case <-time.After(interval):
	}
}

func (d *daemon) keepRunning(ctx context.Context) {
	if d.process != nil && !d.process.runs() {
		d.fail(ctx, fmt.Errorf("it ended, and is started again: %w", d.process.err))
	}
	switch now := time.Now(); {
	case d.process == nil && !now.Before(d.nextStart):
		// The status comes first, so that the next supervisor knows of the folders.
		d.publish(ctx)
		if err := d.start(ctx); err != nil {
			d.fail(ctx, fmt.Errorf("it cannot start: %w", err))
		}
	case d.process != nil && !now.Before(d.nextProbe):
		d.probe(ctx)
		if time.Since(d.silentSince) > silenceLimit {
			d.process.kill()
			d.fail(ctx, fmt.Errorf("it is started again, after %s without an answer", silenceLimit))
		}
	}
}

func (d *daemon) start(ctx context.Context) error {
	request := d.status.Request
	driver, err := d.NewDriver(request.Host)
	if err != nil {
		return err
	}
	d.folders.Lock()
	err = makeFolders(&request, d.Mount)
	d.folders.Unlock()
	if err != nil {
		return err
	}
	if d.process, err = startProcess(ctx, control{driver, &request}, d.Mount); err != nil {
		return err
	}
	d.status.PID, d.configured = d.process.pid, false
	d.silentSince, d.nextProbe = time.Now(), time.Time{}
	klog.FromContext(ctx).Info("Started an MPS daemon", "pid", d.process.pid)
	return nil
}

// fail reports that there is no daemon, and sets when to start one. The first restart is immediate.
func (d *daemon) fail(ctx context.Context, err error) {
	if d.process != nil && time.Since(d.process.started) > 2*maxRestartDelay {
		d.restartDelay = 0
	}
	d.process, d.status.PID, d.nextStart = nil, 0, time.Now().Add(d.restartDelay)
	d.restartDelay = min(max(2*d.restartDelay, retryInterval), maxRestartDelay)
	d.noteIncident(ctx, err)
	d.setReady(err)
}

func (d *daemon) probe(ctx context.Context) {
	if _, err := os.Lstat(filepath.Join(d.status.Request.PipeDir(), "control")); err != nil && !d.configured {
		return
	}
	err := d.enforceLimits(ctx)
	// A daemon that cannot be asked, as while a driver container restarts, may well be serving its clients.
	if !errors.Is(err, errSilent) {
		d.silentSince = time.Now()
	}
	d.setReady(err)
	d.nextProbe = time.Now().Add(retryInterval)
	if err == nil {
		d.nextProbe = time.Now().Add(probeInterval)
	}
	trimLogs(&d.status.Request)
}

// enforceLimits gives the daemon and its servers the request's limits, if they do not have them.
func (d *daemon) enforceLimits(ctx context.Context) error {
	daemon := d.process.control
	if !d.configured {
		if err := daemon.setDefaults(ctx); err != nil {
			return err
		}
		d.configured = true
	}
	servers, err := daemon.checkDefaults(ctx)
	if errors.Is(err, errOtherLimits) {
		if d.status.Ready {
			d.noteIncident(ctx, errors.New("its limits were changed, and are set back"))
		}
		if err = daemon.setDefaults(ctx); err == nil {
			servers, err = daemon.checkDefaults(ctx)
		}
	}
	for _, server := range servers {
		err = errors.Join(err, daemon.limitServer(ctx, server))
	}
	return err
}

func (d *daemon) stop(ctx context.Context) {
	d.setReady(errStarting)
	d.publish(ctx)
	if d.process != nil {
		d.process.stop(ctx)
		d.process, d.status.PID = nil, 0
		d.publish(ctx)
		klog.FromContext(ctx).Info("Stopped an MPS daemon")
	}
}

// cleanUp removes what a stopped daemon leaves.
func (d *daemon) cleanUp(ctx context.Context) {
	var err error
	if d.status.Request.ID != "" {
		err = removeFolders(&d.status.Request, d.Mount)
	}
	if err := errors.Join(err, removeFile(d.store.status(d.name).Path)); err != nil {
		klog.FromContext(ctx).Error(err, "Cannot clean up after an MPS daemon")
	}
	d.published = Status{}
}

func (d *daemon) setReady(err error) {
	d.status.Ready, d.status.Message = err == nil, ""
	if err != nil {
		d.status.Message = err.Error()
	}
}

func (d *daemon) noteIncident(ctx context.Context, err error) {
	klog.FromContext(ctx).Error(err, "An MPS daemon has failed")
	d.status.Incidents++
	d.status.LastIncident = err.Error()
}

// publish brings the files in line with the status. The next call retries what fails.
func (d *daemon) publish(ctx context.Context) {
	if d.status.Request.ID == "" {
		return
	}
	// The agent too removes the ready file, if it finds no supervisor, so that is looked at every time.
	ready := d.store.path(readyDir, d.name)
	var err error
	if !d.status.Ready {
		err = removeFile(ready)
	} else if _, statErr := os.Stat(ready); statErr != nil {
		err = os.WriteFile(ready, nil, 0o444)
	}
	if !reflect.DeepEqual(d.status, d.published) {
		if err = errors.Join(err, d.store.status(d.name).Save(d.status)); err == nil {
			d.published, err = d.status, tryLock(d.lock, d.name, lockStatus)
		} else {
			// A status that is out of date must not be believed.
			err = errors.Join(err, unlock(d.lock, d.name, lockStatus))
			d.published = Status{}
		}
	}
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot publish an MPS daemon's status")
	}
}
