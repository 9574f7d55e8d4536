package allocator

import (
	"cmp"
	"encoding/binary"
	"slices"
)

const (
	// maxShapes bounds a Mix's memory. The rarest shape is dropped for a new one.
	maxShapes = 512
	// halfLife is the number of requests after which older ones count half.
	halfLife = 16384

	// A forecast is stale once pods have asked for 1/staleDivisor of the GPUs that were free
	// when it was made. It serves at least minRequests pods, and at most maxRequests.
	staleDivisor = 24
	minRequests  = 32
	maxRequests  = 512
)

// Mix counts the shapes of the requests seen so far, in bounded memory. A shape is
// a request's CPU, memory, number of GPUs, share and models. The zero value is an
// empty mix. It is not safe for concurrent use.
type Mix struct {
	shapes map[string]*shape
	seen   int

	// requestsSince and gpusUntilStale are reset by each forecast, and say when the next is due.
	requestsSince, gpusUntilStale int
}

type shape struct {
	key     string
	request Request
	weight  float64
}

// Observe adds one pod's request. It reports whether a new Forecast is due:
// after 1, 2, 4... requests, and then every 32 to 512, the more often the fewer
// GPUs are free.
func (m *Mix) Observe(r *Request) (stale bool) {
	if len(r.Slots) > 0 || r.MIG {
		return false // A forecast is about whole and shared GPUs only.
	}
	request := Request{CPU: r.CPU, Memory: r.Memory}
	if count := r.gpuCount(); count > 0 {
		request.GPUs, request.Share, request.ShareBytes = []int{count}, r.Share, r.ShareBytes
		request.Models = slices.Compact(slices.Sorted(slices.Values(r.Models)))
	}
	key := shapeKey(&request)
	if m.shapes[key] == nil {
		m.makeRoom()
		m.shapes[key] = &shape{key: key, request: request}
	}
	m.shapes[key].weight++

	m.seen++
	if m.seen%halfLife == 0 {
		for _, s := range m.shapes {
			s.weight /= 2
		}
	}
	m.requestsSince++
	m.gpusUntilStale -= r.gpuCount()
	return m.seen&(m.seen-1) == 0 || m.requestsSince >= maxRequests ||
		m.requestsSince >= minRequests && m.gpusUntilStale < 0
}

// shapeKey identifies a shape, and orders those of equal weight so that forecasts are deterministic.
func shapeKey(r *Request) string {
	key := make([]byte, 0, 64)
	for _, n := range [...]int64{
		r.CPU, r.Memory, int64(r.Share), r.ShareBytes, int64(len(r.GPUs)), int64(len(r.Models)), int64(r.gpuCount()),
	} {
		key = binary.AppendVarint(key, n)
	}
	for _, model := range r.Models {
		key = append(binary.AppendVarint(key, int64(len(model))), model...)
	}
	return string(key)
}

// makeRoom drops the rarest shape if the mix is full.
func (m *Mix) makeRoom() {
	if m.shapes == nil {
		m.shapes = map[string]*shape{}
	}
	if len(m.shapes) < maxShapes {
		return
	}
	var rarest *shape
	for _, s := range m.shapes {
		if rarest == nil || mostCommonFirst(s, rarest) > 0 {
			rarest = s
		}
	}
	delete(m.shapes, rarest.key)
}

func mostCommonFirst(a, b *shape) int {
	return cmp.Or(cmp.Compare(b.weight, a.weight), cmp.Compare(a.key, b.key))
}
