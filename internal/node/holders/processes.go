package holders

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/types"
)

var (
	// podCgroup finds the UID in a pod's cgroup. The systemd driver writes its
	// dashes as underscores, and a static pod's has none.
	podCgroup = regexp.MustCompile(`(?m)[/-]pod([0-9a-f_-]{32,36})(?:[/.]|$)`)
	// terminationLog finds the pod's UID and the container's name in the source of
	// the one mount that the kubelet gives every container.
	terminationLog = regexp.MustCompile(
		`(?m)^\S+ \S+ \S+ \S*/([0-9a-f-]{32,36})/containers/([^/\s]+)/[0-9a-f]+(?://deleted)? `)
)

// ProcFS is where the host's /proc is mounted. Only files that every user may
// read are used.
type ProcFS string

func (root ProcFS) read(pid int, name string) (string, error) {
	content, err := os.ReadFile(filepath.Join(string(root), strconv.Itoa(pid), name))
	return string(content), err
}

// check says why the host's processes cannot be seen.
func (root ProcFS) check() error {
	if _, err := root.read(1, "cgroup"); err != nil {
		return err
	}
	if uid, _, _ := root.containerOf([]int{1}); uid != "" {
		return fmt.Errorf("%s shows only the processes of one container", root)
	}
	return nil
}

func podOf(cgroups string) types.UID {
	match := podCgroup.FindStringSubmatch(cgroups)
	if match == nil {
		return ""
	}
	return types.UID(strings.ReplaceAll(match[1], "_", "-"))
}

// containerOf names the container that the processes of one cgroup belong to. readable is false if
// no process's mounts can be read, as with one that is exiting and may still have its GPU open.
func (root ProcFS) containerOf(pids []int) (pod types.UID, name string, readable bool) {
	for _, pid := range pids {
		mounts, err := root.read(pid, "mountinfo")
		if err != nil {
			continue
		}
		if match := terminationLog.FindStringSubmatch(mounts); match != nil {
			return types.UID(match[1]), match[2], true
		}
		return "", "", true
	}
	return "", "", false
}

// cgroup is the processes of one container or sandbox, lowest ID first.
type cgroup struct {
	// paths is what each of them has in its file "cgroup".
	paths string
	pids  []int
}

// scan returns each pod's cgroups that have a process. Under containerd the
// sandbox's is among them, from before the first container is created until the
// last has ended, so a pod with none can start no container either.
func (root ProcFS) scan() map[types.UID][]cgroup {
	entries, _ := os.ReadDir(string(root)) // check reports a missing folder.
	byCgroup := map[string][]int{}
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		if err != nil {
			continue
		}
		// A zombie that nobody reaps still names the cgroup that has been removed.
		if cgroups, err := root.read(pid, "cgroup"); err == nil && !strings.HasSuffix(cgroups, " (deleted)\n") {
			byCgroup[cgroups] = append(byCgroup[cgroups], pid)
		}
	}
	pods := map[types.UID][]cgroup{}
	for paths, pids := range byCgroup {
		slices.Sort(pids)
		if uid := podOf(paths); uid != "" {
			pods[uid] = append(pods[uid], cgroup{paths, pids})
		}
	}
	if len(pods) > 0 {
		return pods
	}
	// A kubelet with cgroupsPerQOS off makes no cgroup for a pod.
	for paths, pids := range byCgroup {
		if uid, _, _ := root.containerOf(pids); uid != "" {
			pods[uid] = append(pods[uid], cgroup{paths, pids})
		}
	}
	return pods
}

// processes answers questions about one moment, with at most one scan.
type processes struct {
	root ProcFS
	// knownCgroups has a cgroup of each pod as of the last scan. While its first
	// process lives, no scan is needed to know that the pod runs.
	knownCgroups map[types.UID]cgroup
	scanned      map[types.UID][]cgroup
}

// of returns a pod's cgroups. The first call scans /proc.
func (p *processes) of(pod types.UID) []cgroup {
	if p.scanned == nil {
		p.scanned = p.root.scan()
		clear(p.knownCgroups)
		for uid, groups := range p.scanned {
			p.knownCgroups[uid] = groups[0]
		}
	}
	return p.scanned[pod]
}

func (p *processes) podRuns(pod types.UID) bool {
	if known, ok := p.knownCgroups[pod]; ok {
		if paths, _ := p.root.read(known.pids[0], "cgroup"); paths == known.paths {
			return true
		}
	}
	return len(p.of(pod)) > 0
}

// containerRuns reports whether a container has a process. A cgroup whose
// container cannot be identified counts as that container's.
func (p *processes) containerRuns(pod types.UID, container string) bool {
	return slices.ContainsFunc(p.of(pod), func(c cgroup) bool {
		_, name, readable := p.root.containerOf(c.pids)
		return name == container || !readable
	})
}
