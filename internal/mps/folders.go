package mps

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const (
	// Tenants write to both folders, and the daemon runs as root. Its pipe folder
	// follows no link, or a tenant could have it write to any file.
	sharedMemoryFlags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	pipeFlags         = sharedMemoryFlags | unix.MS_NOSYMFOLLOW

	// maxLogBytes bounds each log, which grows with every probe and every client.
	maxLogBytes = 1 << 20
)

// makeFolders readies a daemon's folders. Running containers have them mounted, so they are kept if they exist.
func makeFolders(request *Request, mount bool) error {
	pipe, shm := request.PipeDir(), request.SharedMemoryDir()
	for _, dir := range []string{pipe, shm, request.logDir()} {
		// A server runs as its client's user.
		if err := os.MkdirAll(dir, 0o755); err != nil {
			return err
		}
	}
	if mount {
		// In the host's /run, a tenant could use up the room that the container runtime needs.
		err := errors.Join(
			mountTmpfs(pipe, pipeFlags, "mode=755,size=1m,nr_inodes=1k"),
			mountTmpfs(shm, sharedMemoryFlags, "mode=1777,size=50%"))
		if err != nil {
			return err
		}
	}
	// An earlier daemon's socket would look like this one's.
	entries, err := os.ReadDir(pipe)
	for _, entry := range entries {
		err = errors.Join(err, os.RemoveAll(filepath.Join(pipe, entry.Name())))
	}
	return err
}

func mountTmpfs(dir string, flags uintptr, options string) error {
	if isMountPoint(dir) {
		return nil
	}
	if _, err := os.Stat("/sys/fs/selinux/enforce"); err == nil {
		options += `,context="system_u:object_r:container_file_t:s0"`
	}
	if err := unix.Mount("mps", dir, "tmpfs", flags, options); err != nil {
		return fmt.Errorf("mount %s: %w", dir, err)
	}
	return nil
}

func isMountPoint(dir string) bool {
	var own, parent unix.Stat_t
	return unix.Stat(dir, &own) == nil && unix.Stat(filepath.Dir(dir), &parent) == nil && own.Dev != parent.Dev
}

// removeFolders leaves the shared memory of the device plugin's daemons, which they all use.
func removeFolders(request *Request, mounted bool) error {
	entries, _ := os.ReadDir(request.folder()) // RemoveAll reports what matters.
	for _, entry := range entries {
		if dir := filepath.Join(request.folder(), entry.Name()); mounted && isMountPoint(dir) {
			if err := unix.Unmount(dir, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
				return fmt.Errorf("unmount %s: %w", dir, err)
			}
		}
	}
	return os.RemoveAll(request.folder())
}

// enterDaemonMounts gives the calling thread mounts of its own, with the node's devices and the clients' shared memory.
func enterDaemonMounts(request *Request) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w", err)
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("keep the daemon's mounts from the host: %w", err)
	}
	// The container's own /dev lacks the nodes that were made after it started, such as a new MIG device's.
	dev := filepath.Join("/", request.Host.DevRoot, "dev")
	if _, err := os.Stat(filepath.Join(dev, "nvidiactl")); err == nil && dev != "/dev" {
		if err := bind(dev, "/dev"); err != nil {
			return err
		}
	}
	return bind(request.SharedMemoryDir(), SharedMemoryPath)
}

func bind(source, target string) error {
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("mount %s on %s: %w", source, target, err)
	}
	return nil
}

func trimLogs(request *Request) {
	entries, _ := os.ReadDir(request.logDir()) // Logs are not worth an error.
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && info.Mode().IsRegular() && info.Size() > maxLogBytes {
			_ = os.Truncate(filepath.Join(request.logDir(), entry.Name()), 0)
		}
	}
}
