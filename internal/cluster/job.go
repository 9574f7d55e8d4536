package cluster

import (
	"cmp"
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"
)

// Job is pods that belong together.
type Job struct {
	// Waiting has those that are yet to be placed. The next is among the first.
	Waiting []Members
	// Placed has the nodes of the others.
	Placed []*corev1.Node
	// Admits, if set, has the last word on where the next pod can go. It is
	// asked only about domains that would otherwise do.
	Admits func(*Host) bool
}

// Host is a node that a job could use.
type Host struct {
	Object *corev1.Node
	Node   *Node
	// Plan is the next pod's. It ranks the nodes that hold a whole job.
	Plan Plan
}

// Size counts the waiting pods.
func (j *Job) Size() int {
	size := 0
	for _, members := range j.Waiting {
		size += members.Count
	}
	return size
}

// Begun returns the values that a label has on the nodes of the placed pods.
func (j *Job) Begun(key string) sets.Set[string] {
	values := sets.New[string]()
	for _, node := range j.Placed {
		if value, set := node.Labels[key]; set {
			values.Insert(value)
		}
	}
	return values
}

// Room counts the waiting pods that some nodes would hold.
func (j *Job) Room(ctx context.Context, hosts []*Host) int {
	held, _ := newTrial(j).run(ctx, hosts, j.Admits)
	return held
}

// DomainsWithRoom returns the values of a node label whose nodes would hold all
// waiting pods.
func (j *Job) DomainsWithRoom(ctx context.Context, hosts []*Host, key string) sets.Set[string] {
	values, t := sets.New[string](), newTrial(j)
	for _, d := range split(hosts, []string{key}) {
		if d.name.key == key && t.holdsAll(ctx, d.hosts) {
			values.Insert(d.name.value)
		}
	}
	return values
}

// Arrange places the waiting pods on paper, the largest first, except that those like
// the next one come after turn other kinds. For each kind of pod, choose is told how
// many each host has room for, and returns how many each gets.
func (j *Job) Arrange(ctx context.Context, hosts []*Host, turn int, choose func(kind *Members, room []int) []int) {
	kinds := newTrial(j).kinds
	at := slices.IndexFunc(kinds, func(kind memberKind) bool { return kind.next })
	next := kinds[at]
	kinds = slices.Insert(slices.Delete(kinds, at, at+1), turn, next)

	left := make([]*Node, len(hosts))
	for i, host := range hosts {
		left[i] = host.Node
	}
	for _, kind := range kinds {
		room := make([]int, len(hosts))
		for i, host := range hosts {
			room[i] = kind.roomOn(ctx, host, left[i], kind.Count)
			if room[i] > 0 && kind.next && j.Admits != nil && !j.Admits(host) {
				room[i] = 0
			}
		}
		for i, count := range choose(kind.Members, room) {
			left[i], _ = left[i].fill(ctx, kind.Demand, count)
		}
	}
}

// Together returns the nodes on which the next pod keeps the job in the tightest
// domain that holds all of it. A domain is one node, or the nodes that have one
// value of a label; keys lists the labels, tightest first.
func (j *Job) Together(ctx context.Context, hosts []*Host, keys []string) []*Host {
	t := newTrial(j)
	level := 0
	for ; level <= len(keys); level++ {
		domains := j.candidates(hosts, keys[:level])
		if i := slices.IndexFunc(domains, func(d *domain) bool { return t.holdsAll(ctx, d.hosts) }); i >= 0 {
			hosts = domains[i].hosts
			break
		}
	}
	// Unlike pods fit only in some arrangements, so they follow the trial's.
	if len(j.Waiting) > 1 && level <= len(keys) {
		_, hosts = t.run(ctx, hosts, j.Admits)
	}
	// A job that must span domains fills those that it has begun. Among single
	// nodes the policy knows better, as it sees their links.
	for level--; level > 0 && len(j.Placed) > 0; level-- {
		unlabelled := func(host *Host) bool { return domainOf(host.Object, keys[:level]).key == "" }
		if near := slices.DeleteFunc(j.near(hosts, keys[:level]), unlabelled); t.holdsNext(ctx, near) {
			hosts = near
		}
	}
	return hosts
}

// candidates returns the domains that have all placed pods, the fullest first.
func (j *Job) candidates(hosts []*Host, keys []string) []*domain {
	if len(j.Placed) > 0 {
		if len(j.placedIn(keys)) > 1 {
			return nil
		}
		return []*domain{{hosts: j.near(hosts, keys)}}
	}
	domains := split(hosts, keys)
	slices.SortFunc(domains, func(a, b *domain) int {
		if len(keys) == 0 {
			return cmp.Or(a.hosts[0].Plan.Compare(&b.hosts[0].Plan), cmp.Compare(a.name.value, b.name.value))
		}
		return cmp.Or(cmp.Compare(a.idle, b.idle), cmp.Compare(a.name.value, b.name.value))
	})
	return domains
}

func (j *Job) placedIn(keys []string) sets.Set[domainName] {
	names := sets.New[domainName]()
	for _, node := range j.Placed {
		names.Insert(domainOf(node, keys))
	}
	return names
}

// near returns the nodes that share a domain with a placed pod.
func (j *Job) near(hosts []*Host, keys []string) []*Host {
	var near []*Host
	names := j.placedIn(keys)
	for _, host := range hosts {
		if names.Has(domainOf(host.Object, keys)) {
			near = append(near, host)
		}
	}
	return near
}

// domainName is a label, or with no key the name of a node.
type domainName struct{ key, value string }

type domain struct {
	name  domainName
	hosts []*Host
	idle  int
}

// domainOf goes by the widest of the labels that the node has.
func domainOf(node *corev1.Node, keys []string) domainName {
	for _, key := range slices.Backward(keys) {
		if value, set := node.Labels[key]; set {
			return domainName{key, value}
		}
	}
	return domainName{value: node.Name}
}

func split(hosts []*Host, keys []string) []*domain {
	var domains []*domain
	byName := map[domainName]*domain{}
	for _, host := range hosts {
		name := domainOf(host.Object, keys)
		d := byName[name]
		if d == nil {
			d = &domain{name: name}
			byName[name], domains = d, append(domains, d)
		}
		d.hosts, d.idle = append(d.hosts, host), d.idle+host.Node.free.FreeShare()
	}
	return domains
}
