package why

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/pkg/allocator"
)

// The search for the fewest pods is a covering problem, so its work is bounded.
// A plan costs about as much as planCost steps.
const (
	searchBudget = 2_000_000
	planCost     = 500
)

// amounts has thousandths of a GPU, and then each of the pod's other requests.
type amounts []int64

// tenant is a pod that could leave, with what that would free.
type tenant struct {
	pod   *corev1.Pod
	frees amounts
}

// clearing is the search on one node.
type clearing struct {
	*candidate
	// tenants has the smallest first, so that the least work is disturbed.
	tenants []tenant
	// deficit is the least that must be freed, and most the most that one frees.
	deficit, most amounts
	// least is a number of tenants below which none will do.
	least int
}

type roomSearch struct {
	*survey
	budget int
}

// offerRoom adds the fewest pods whose leaving would let the pod run.
func (s *survey) offerRoom(ctx context.Context, c *Cause, nodes []*candidate) {
	if s.overview != nil {
		return
	}
	search := roomSearch{s, searchBudget}
	if c.Room = search.run(ctx, nodes); c.Room == nil {
		return
	}
	action := fmt.Sprintf("It would fit on %s if %s left", c.Room.Node, screen.Some(c.Room.Pods, 2*mostNamed))
	if len(c.Room.Pods) > 1 && c.Room.Fewest {
		action += fmt.Sprintf("; no fewer than %d pods would do", len(c.Room.Pods))
	}
	c.Fixes = slices.Insert(c.Fixes, 0, repair.Fix{Action: action})
}

func (s *roomSearch) run(ctx context.Context, nodes []*candidate) *Room {
	var clearings []*clearing
	for _, n := range nodes {
		if c := s.newClearing(n); c.least <= len(c.tenants) {
			clearings = append(clearings, c)
		}
	}
	slices.SortStableFunc(clearings, func(a, b *clearing) int {
		return cmp.Or(cmp.Compare(a.least, b.least), cmp.Compare(a.deficit[0], b.deficit[0]))
	})
	// Where even an empty node would not do, no subset is tried.
	possible := map[*clearing]bool{}
	isPossible := func(c *clearing) bool {
		if _, known := possible[c]; !known {
			possible[c] = s.fitsWithout(ctx, c, c.tenants)
		}
		return possible[c]
	}
	first := slices.IndexFunc(clearings, isPossible)
	if first < 0 {
		return nil
	}
	s.budget = searchBudget
	fallback := s.pare(ctx, clearings[first])
	for size := clearings[first].least; size <= len(fallback); size++ {
		for _, c := range clearings[first:] {
			if s.budget <= 0 {
				return roomOf(clearings[first], fallback, size == len(fallback))
			}
			if c.least > size || !isPossible(c) {
				continue
			}
			if leaving := s.choose(ctx, c, nil, c.tenants, size); leaving != nil {
				return roomOf(c, leaving, true)
			}
		}
	}
	return roomOf(clearings[first], fallback, true)
}

func roomOf(c *clearing, leaving []tenant, fewest bool) *Room {
	room := &Room{Node: c.Name, Fewest: fewest}
	for _, t := range leaving {
		room.Pods = append(room.Pods, podName(t.pod))
	}
	slices.Sort(room.Pods)
	return room
}

func (s *roomSearch) newClearing(n *candidate) *clearing {
	c := &clearing{candidate: n, deficit: amounts{0}}
	for _, supply := range n.supplies {
		if supply.Whole {
			// One pod's leaving can free a whole GPU of which it holds little.
			c.deficit[0] = max(c.deficit[0], int64(supply.Needed-supply.Free)*allocator.Whole)
		}
	}
	for _, name := range n.lacks {
		c.deficit = append(c.deficit, s.requests[name]-n.left[name])
	}
	holdings := n.Holdings()
	for _, pod := range n.Pods {
		t := tenant{pod, amounts{touchedBy(pod, holdings) * allocator.Whole}}
		for _, name := range n.lacks {
			t.frees = append(t.frees, requestOf(pod, name))
		}
		if slices.Max(t.frees) > 0 && !cluster.IsTiedToNode(pod) {
			c.tenants = append(c.tenants, t)
		}
	}
	slices.SortStableFunc(c.tenants, func(a, b tenant) int { return slices.Compare(a.frees, b.frees) })

	c.least, c.most = 1, make(amounts, len(c.deficit))
	for i, deficit := range c.deficit {
		freed := make([]int64, len(c.tenants))
		for j, t := range c.tenants {
			freed[j], c.most[i] = t.frees[i], max(c.most[i], t.frees[i])
		}
		slices.Sort(freed)
		count := 0
		for ; deficit > 0 && count < len(freed); count++ {
			deficit -= freed[len(freed)-1-count]
		}
		if deficit > 0 {
			count++
		}
		c.least = max(c.least, count)
	}
	return c
}

// touchedBy counts the devices of which a pod holds any part.
func touchedBy(pod *corev1.Pod, holdings []snapshot.Holding) int64 {
	var count int64
	for i := range holdings {
		if holdings[i].Is(pod) {
			count++
		}
	}
	return count
}

// choose completes a set with that many more of the rest, or returns nil.
func (s *roomSearch) choose(ctx context.Context, c *clearing, chosen, rest []tenant, more int) []tenant {
	if s.budget--; s.budget <= 0 || !c.couldCover(chosen, more) {
		return nil
	}
	if more == 0 {
		if s.fitsWithout(ctx, c, chosen) {
			return chosen
		}
		return nil
	}
	for i := 0; i+more <= len(rest); i++ {
		if found := s.choose(ctx, c, append(chosen, rest[i]), rest[i+1:], more-1); found != nil {
			return found
		}
	}
	return nil
}

func (c *clearing) couldCover(chosen []tenant, more int) bool {
	for i, deficit := range c.deficit {
		for _, t := range chosen {
			deficit -= t.frees[i]
		}
		if deficit > int64(more)*c.most[i] {
			return false
		}
	}
	return true
}

// pare starts from all tenants, and lets each stay that can, the smallest first.
func (s *roomSearch) pare(ctx context.Context, c *clearing) []tenant {
	leaving := c.tenants
	for i := 0; i < len(leaving); {
		if fewer := slices.Delete(slices.Clone(leaving), i, i+1); s.fitsWithout(ctx, c, fewer) {
			leaving = fewer
		} else {
			i++
		}
	}
	return leaving
}

func (s *roomSearch) fitsWithout(ctx context.Context, c *clearing, leaving []tenant) bool {
	if !c.couldCover(leaving, 0) {
		return false
	}
	s.budget -= planCost
	pods := make([]*corev1.Pod, len(leaving))
	for i, t := range leaving {
		pods[i] = t.pod
	}
	return c.Without(pods...).Plan(ctx, s.demand, cluster.Strategy{}).Verdict == cluster.Fits
}
