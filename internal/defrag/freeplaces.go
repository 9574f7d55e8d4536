package defrag

import (
	"cmp"
	"slices"

	"github.com/gpupack/gpupack/internal/placement"
)

// maxComparedPlaces is how many of the fullest nodes the quick search plans a replacement on.
const maxComparedPlaces = 8

// freePlaces returns nodes that a replacement fits as they are, the best first.
func (s *search) freePlaces(d *demand) []*site {
	var sites []*site
	for _, site := range s.sites {
		if mayHaveRoom(site, d) {
			sites = append(sites, site)
		}
	}
	s.steps -= len(s.sites)/4 + 2*len(sites)
	only := s.onlySiteOfReplicas(d)
	byPreference := func(a, b *site) int {
		switch {
		case a == only || b == only:
			return compareBools(a == only, b == only)
		case s.prefer != nil:
			return s.prefer(a, b)
		}
		return 0
	}
	slices.SortFunc(sites, func(a, b *site) int {
		return cmp.Or(byPreference(a, b), a.state.freeShare-b.state.freeShare, a.index-b.index)
	})
	filter, plans := s.peerFilterOf(d), map[*site]*placement.Plan{}
	places := sites[:0]
	for _, site := range sites {
		if len(places) == maxComparedPlaces && !s.thorough {
			break
		}
		if plan := s.planOn(site.state, d); plan != nil && s.allows(site, d) && filter.allows(site.base.Object) {
			places, plans[site] = append(places, site), plan
		}
	}
	slices.SortStableFunc(places, func(a, b *site) int {
		pa, pb := plans[a], plans[b]
		return cmp.Or(compareBools(pa.BesideReplica, pb.BesideReplica), byPreference(a, b), pa.Compare(pb))
	})
	return places
}

// onlySiteOfReplicas returns the node that has all other pods of a replica's owner, or nil. The
// scheduler keeps a service on a second node where it can, and so does a move.
func (s *search) onlySiteOfReplicas(d *demand) *site {
	if d.owner == "" {
		return nil
	}
	sites := slices.Clip(s.replicaSites()[d.owner])
	for _, p := range s.placed {
		sites = append(sites, p.site)
	}
	var only *site
	for _, site := range sites {
		if site == only || !site.state.hasReplica(d.owner) {
			continue
		}
		if only != nil {
			return nil
		}
		only = site
	}
	return only
}

// mayHaveRoom is a quick test for a replacement, which most nodes of a busy cluster fail.
func mayHaveRoom(site *site, d *demand) bool {
	return !site.closed && (d.victim.size.share == 0 || site.state.freeShare > 0 || site.state.Counted)
}

func (s *search) fitsElsewhere(r *resident) bool {
	fits, known := s.hasRoom[r]
	if !known {
		fits = slices.ContainsFunc(s.sites, func(other *site) bool {
			return other != r.site && s.fitsAsItIs(other, r.replacement())
		})
		s.hasRoom[r] = fits
	}
	return fits
}

func (s *search) fitsAsItIs(site *site, d *demand) bool {
	return mayHaveRoom(site, d) && s.planOn(site.state, d) != nil && s.allows(site, d)
}
