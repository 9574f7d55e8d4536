package watchdog

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"github.com/gpupack/gpupack/internal/node/holders"
)

const (
	// lastingReadings is how many readings in a row make an excess, or a blindness, a lasting one.
	lastingReadings = 3
	// toleranceBytes is the excess that Protect always allows. It is about the size of a CUDA context,
	// which frameworks leave out of their own limits.
	toleranceBytes = 512 << 20
)

// consumer is a known process of a pod that has a share.
type consumer struct {
	holders.Process
	pod       Object
	bytes     int64
	mpsClient bool
}

// account is a share and its use. Shares that one process draws on are one
// account, since nothing tells which of them a byte belongs to.
type account struct {
	claims []Object
	// consumers leaves out the processes whose size the driver withholds.
	consumers             []consumer
	shareBytes, usedBytes int64
	// unlimited is set if one of the claims is held to no size.
	unlimited bool
	// understated is set if usedBytes lacks a process's size.
	understated bool
}

func (a *account) excess() int64 {
	if a.unlimited {
		return 0
	}
	return max(a.usedBytes-a.shareBytes, 0)
}

// promised is what the account is known to have yet to take.
func (a *account) promised() int64 {
	if a.unlimited || a.understated {
		return 0
	}
	return max(a.shareBytes-a.usedBytes, 0)
}

func (a *account) absorb(other *account) {
	a.claims, a.consumers = append(a.claims, other.claims...), append(a.consumers, other.consumers...)
	a.shareBytes, a.usedBytes = a.shareBytes+other.shareBytes, a.usedBytes+other.usedBytes
	a.unlimited, a.understated = a.unlimited || other.unlimited, a.understated || other.understated
}

// balance is a reading, summed by account.
type balance struct {
	accounts []*account
	// shortfall is by how much the GPU's free memory is known to fall short of what the accounts are promised.
	shortfall int64
}

func newBalance(g GPU, r reading) balance {
	byShare := make([]*account, len(g.Shares))
	for i, share := range g.Shares {
		byShare[i] = &account{claims: []Object{share.Claim}, shareBytes: share.Bytes, unlimited: share.Bytes == 0}
	}
	var unknownBytes int64
	measurable := r.memory != nil
	for _, p := range r.processes {
		switch {
		case p.identity != nil:
			charge(g, byShare, p)
		case p.MemoryBytes != nil:
			unknownBytes += *p.MemoryBytes
		default:
			measurable = false
		}
	}
	var b balance
	var promised int64
	for _, a := range byShare {
		if !slices.Contains(b.accounts, a) {
			b.accounts, promised = append(b.accounts, a), promised+a.promised()
		}
	}
	if measurable {
		// An unknown process may be one of those that the promise is to, or be about to free its memory.
		b.shortfall = max(promised-unknownBytes-r.memory.FreeBytes, 0)
	}
	return b
}

// charge adds a known process to the account of its shares, which it first makes one.
func charge(g GPU, byShare []*account, p process) {
	pod, shares := g.sharesOf(*p.identity)
	if len(shares) == 0 {
		return
	}
	a := byShare[shares[0]]
	for _, share := range shares {
		if other := byShare[share]; other != a {
			a.absorb(other)
			for i := range byShare {
				if byShare[i] == other {
					byShare[i] = a
				}
			}
		}
	}
	if p.MemoryBytes == nil {
		a.understated = true
		return
	}
	a.usedBytes += *p.MemoryBytes
	a.consumers = append(a.consumers, consumer{Process: *p.identity, pod: pod, bytes: *p.MemoryBytes, mpsClient: p.MPSClient})
}

// mustFree returns how much of its memory an account has to give up, if its excess lasts.
func (p Policy) mustFree(a *account, shortfall int64) int64 {
	switch {
	case p == Strict:
		return a.excess()
	case p == Protect && a.excess() > toleranceBytes:
		return min(a.excess(), shortfall)
	}
	return 0
}

// verdict says which processes of an account are to be stopped.
type verdict struct {
	account *account
	victims []consumer
}

// judge gives verdicts on the successive balances of one GPU.
type judge struct {
	// offenses counts, by claim, the readings in a row in which its account had to give up memory.
	offenses map[types.UID]int
}

func (j *judge) decide(policy Policy, b balance) []verdict {
	offenses := map[types.UID]int{}
	var offenders []*account
	for _, a := range b.accounts {
		if policy.mustFree(a, b.shortfall) == 0 {
			continue
		}
		lasting := true
		for _, claim := range a.claims {
			offenses[claim.UID] = j.offenses[claim.UID] + 1
			lasting = lasting && offenses[claim.UID] >= lastingReadings
		}
		if lasting {
			offenders = append(offenders, a)
		}
	}
	j.offenses = offenses

	// The largest excess goes first, which may spare the others.
	slices.SortStableFunc(offenders, func(a, b *account) int { return cmp.Compare(b.excess(), a.excess()) })
	var verdicts []verdict
	for _, a := range offenders {
		if victims, freed := selectVictims(a.consumers, policy.mustFree(a, b.shortfall)); len(victims) > 0 {
			verdicts = append(verdicts, verdict{account: a, victims: victims})
			// What it frees of its own share is promised to it again.
			b.shortfall -= min(freed, a.excess())
		}
	}
	if len(verdicts) > 0 {
		j.offenses = nil // The driver takes a moment to free the memory, in which the others must not be blamed.
	}
	return verdicts
}

// selectVictims returns the fewest processes that free the needed bytes: the largest, until one is
// enough, and then the smallest that is.
func selectVictims(consumers []consumer, needed int64) (victims []consumer, freed int64) {
	left := slices.SortedFunc(slices.Values(consumers), func(a, b consumer) int {
		return cmp.Or(cmp.Compare(a.bytes, b.bytes), cmp.Compare(b.PID, a.PID))
	})
	for freed < needed && len(left) > 0 {
		i := slices.IndexFunc(left, func(c consumer) bool { return freed+c.bytes >= needed })
		if i < 0 {
			i = len(left) - 1
		}
		victims, freed = append(victims, left[i]), freed+left[i].bytes
		left = slices.Delete(left, i, i+1)
	}
	return victims, freed
}
