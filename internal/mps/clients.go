package mps

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// containerGap is how long the kubelet may take to start a pod's next container.
const containerGap = 5 * time.Second

// clientFinder looks for the containers that were given a daemon. It goes by their mounts and not by
// the daemon's own list, because a container that has yet to use CUDA will need the daemon too.
type clientFinder struct {
	procRoot string
	// lastPID is the process that was last found. While it lives, no search is needed.
	lastPID  string
	lastSeen time.Time
}

// justLeft reports whether another container may follow the last, as after an init container. It would
// fail to start during a handover, and its pod with it if that does not restart.
func (f *clientFinder) justLeft() bool { return time.Since(f.lastSeen) < containerGap }

func (f *clientFinder) exist(request *Request) bool {
	var pipe unix.Stat_t
	if f.procRoot == "" || request.ID == "" || unix.Stat(request.PipeDir(), &pipe) != nil {
		return false
	}
	device := fmt.Sprintf("%d:%d", unix.Major(pipe.Dev), unix.Minor(pipe.Dev))
	if f.lastPID != "" && f.hasMount(f.lastPID, device, request.ContainerPipeDir()) {
		f.lastSeen = time.Now()
		return true
	}
	entries, _ := os.ReadDir(f.procRoot) // The supervisor has checked the folder at its start.
	for _, entry := range entries {
		if _, err := strconv.Atoi(entry.Name()); err == nil && f.hasMount(entry.Name(), device, request.ContainerPipeDir()) {
			f.lastPID, f.lastSeen = entry.Name(), time.Now()
			return true
		}
	}
	return false
}

func (f *clientFinder) hasMount(pid, device, target string) bool {
	mounts, _ := os.ReadFile(filepath.Join(f.procRoot, pid, "mountinfo")) // The process may have ended.
	for line := range strings.Lines(string(mounts)) {
		if !strings.Contains(line, target) {
			continue
		}
		// The fields are the mount's ID, its parent's, the device, the root and the mount point.
		if fields := strings.Fields(line); len(fields) > 4 && fields[2] == device && fields[4] == target {
			return true
		}
	}
	return false
}
