package mps

import (
	"errors"
	"fmt"
	"hash/fnv"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gpupack/gpupack/internal/node/record"
)

// The folders of a store, each with a file for a daemon.
const (
	requestsDir = "requests"
	statusDir   = "status"
	// readyDir has an empty file while the daemon is ready.
	readyDir = "ready"
)

// store is the folder through which agents and supervisors talk.
type store string

func storeIn(stateDir string) store { return store(filepath.Join(stateDir, "mps")) }

func (s store) create() (err error) {
	for _, dir := range []string{requestsDir, statusDir, readyDir} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(string(s), dir), 0o700))
	}
	return err
}

func (s store) path(dir, name string) string {
	return filepath.Join(string(s), dir, url.PathEscape(name))
}

func (s store) request(name string) record.File[Request] {
	return record.File[Request]{
		Path: s.path(requestsDir, name) + ".json", Version: 1,
		Validate: func(r Request) error { return r.validateFor(name) },
	}
}

func (s store) status(name string) record.File[Status] {
	return record.File[Status]{
		Path: s.path(statusDir, name) + ".json", Version: 1,
		Validate: func(s Status) error { return s.Request.validateFor(name) },
	}
}

func (r Request) validateFor(name string) error {
	if r.Name != name {
		return fmt.Errorf("it is not about the daemon %s", name)
	}
	return r.validate()
}

// names lists the daemons that have a record in a folder.
func (s store) names(dir string) (names []string) {
	entries, _ := os.ReadDir(filepath.Join(string(s), dir)) // It does not exist before the first request.
	for _, entry := range entries {
		escaped, isRecord := strings.CutSuffix(entry.Name(), ".json")
		if name, err := url.PathUnescape(escaped); isRecord && err == nil && word.MatchString(name) {
			names = append(names, name)
		}
	}
	return names
}

func removeFile(path string) error {
	if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// A supervisor holds two locks for each of its daemons, which the kernel releases if it dies. Each
// is one byte of a file that is never removed. Unlike flock, such a lock can be seen without taking it.
type lockKind int64

const (
	// lockDaemon keeps a second supervisor from running the daemon.
	lockDaemon lockKind = iota
	// lockStatus is taken once the supervisor has replaced its predecessor's Status.
	lockStatus
)

func (s store) lockFile() string { return filepath.Join(string(s), "locks") }

func lockOf(name string, kind lockKind) *unix.Flock_t {
	hash := fnv.New64a()
	_, _ = hash.Write([]byte(name))
	return &unix.Flock_t{Type: unix.F_WRLCK, Start: int64(hash.Sum64()>>3)*2 + int64(kind), Len: 1}
}

// tryLock takes a lock until the file is closed.
func tryLock(file *os.File, name string, kind lockKind) error {
	return unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, lockOf(name, kind))
}

func unlock(file *os.File, name string, kind lockKind) error {
	lock := lockOf(name, kind)
	lock.Type = unix.F_UNLCK
	return unix.FcntlFlock(file.Fd(), unix.F_OFD_SETLK, lock)
}

func (s store) isLocked(name string, kind lockKind) bool {
	file, err := os.Open(s.lockFile())
	if err != nil {
		return false
	}
	defer file.Close()
	lock := lockOf(name, kind)
	return unix.FcntlFlock(file.Fd(), unix.F_OFD_GETLK, lock) == nil && lock.Type != unix.F_UNLCK
}
