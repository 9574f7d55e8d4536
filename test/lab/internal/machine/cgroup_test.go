package machine

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/moby/sys/mountinfo"
)

func TestMatchHierarchies(t *testing.T) {
	for name, test := range map[string]struct {
		membership string
		mounts     []*mountinfo.Info
		want       []hierarchy
	}{
		"version 2": {
			membership: "0::/user.slice/session-1.scope\n",
			mounts:     []*mountinfo.Info{{Root: "/", Mountpoint: "/sys/fs/cgroup", FSType: "cgroup2"}},
			want: []hierarchy{
				{mountPoint: "/sys/fs/cgroup", origin: "/sys/fs/cgroup/user.slice/session-1.scope"},
			},
		},
		"hybrid, in a container": {
			membership: "3:cpuset:/\n2:cpu,cpuacct:/docker/1/job\n0::/\n",
			mounts: []*mountinfo.Info{
				{Root: "/", Mountpoint: "/sys/fs/cgroup/unified", FSType: "cgroup2"},
				{Root: "/", Mountpoint: "/sys/fs/cgroup/cpuset", FSType: "cgroup", VFSOptions: "rw,cpuset"},
				{
					Root: "/docker/1", Mountpoint: "/sys/fs/cgroup/cpu,cpuacct",
					FSType: "cgroup", VFSOptions: "rw,cpu,cpuacct",
				},
			},
			want: []hierarchy{
				{mountPoint: "/sys/fs/cgroup/cpuset", controllers: "cpuset", origin: "/sys/fs/cgroup/cpuset"},
				{
					mountPoint: "/sys/fs/cgroup/cpu,cpuacct", controllers: "cpu,cpuacct",
					origin: "/sys/fs/cgroup/cpu,cpuacct/job",
				},
				{mountPoint: "/sys/fs/cgroup/unified", origin: "/sys/fs/cgroup/unified"},
			},
		},
	} {
		t.Run(name, func(t *testing.T) {
			got := matchHierarchies(test.membership, test.mounts)
			if diff := cmp.Diff(test.want, got, cmp.AllowUnexported(hierarchy{})); diff != "" {
				t.Errorf("hierarchies (-want +got):\n%s", diff)
			}
		})
	}
}

func TestRemoveCgroupsRefusesOtherPaths(t *testing.T) {
	dir := t.TempDir()
	other := filepath.Join(dir, cgroupPrefix+"other")
	if err := os.Mkdir(other, 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(filepath.Join(dir, cgroupRecord), []byte(other+"\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if err := RemoveCgroups(dir); err == nil {
		t.Error("a record that names a plain folder was accepted")
	}
	if _, err := os.Stat(other); err != nil {
		t.Error(err)
	}
}
