// Package nvmltest holds what tests ask of NVML beyond a client's calls.
package nvmltest

import (
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	gonvml "github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/go-nvml/pkg/nvml/mock"

	"github.com/gpupack/gpupack/pkg/nvml"
)

// proxies lists the interfaces whose calls are timed. go-nvml's mocks have a
// function field for each method, so no call can be forgotten. An event set is
// left out, since waiting is its purpose.
var proxies = map[reflect.Type]reflect.Type{
	reflect.TypeFor[gonvml.Interface]():       reflect.TypeFor[mock.Interface](),
	reflect.TypeFor[gonvml.Device]():          reflect.TypeFor[mock.Device](),
	reflect.TypeFor[gonvml.GpuInstance]():     reflect.TypeFor[mock.GpuInstance](),
	reflect.TypeFor[gonvml.ComputeInstance](): reflect.TypeFor[mock.ComputeInstance](),
}

// Timed is a backend that records how long each NVML call takes.
type Timed struct {
	nvml.Backend

	mu        sync.Mutex
	durations map[string][]time.Duration
	// A handle always gets the same proxy, so that handles can still be compared.
	proxyOf  map[handle]reflect.Value
	handleOf map[uintptr]reflect.Value
}

// handle is a value of one of the interfaces in proxies.
type handle struct {
	kind  reflect.Type
	value any
}

// Timing is how long the calls of one method took.
type Timing struct {
	// Call is go-nvml's name, such as Device.GetUUID.
	Call                   string
	Count                  int
	Median, Longest, Total time.Duration
}

// NewTimed wraps a backend.
func NewTimed(backend nvml.Backend) *Timed {
	return &Timed{
		Backend: backend, durations: map[string][]time.Duration{},
		proxyOf: map[handle]reflect.Value{}, handleOf: map[uintptr]reflect.Value{},
	}
}

// Open counts as the call Init, which it makes.
func (t *Timed) Open() (gonvml.Interface, error) {
	start := time.Now()
	lib, err := t.Backend.Open()
	t.record("Init", time.Since(start))
	if err != nil {
		return nil, err
	}
	return t.proxy(reflect.ValueOf(&lib).Elem()).Interface().(gonvml.Interface), nil
}

// Take returns the timings since the last Take, by name.
func (t *Timed) Take() []Timing {
	t.mu.Lock()
	defer t.mu.Unlock()
	var timings []Timing
	for _, call := range slices.Sorted(maps.Keys(t.durations)) {
		sorted := slices.Sorted(slices.Values(t.durations[call]))
		timing := Timing{Call: call, Count: len(sorted), Median: sorted[len(sorted)/2], Longest: sorted[len(sorted)-1]}
		for _, duration := range sorted {
			timing.Total += duration
		}
		timings = append(timings, timing)
	}
	clear(t.durations)
	return timings
}

func (t *Timed) record(call string, duration time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.durations[call] = append(t.durations[call], duration)
}

// proxy returns a timed stand-in for a handle or a list of them, and any other value as it is.
func (t *Timed) proxy(value reflect.Value) reflect.Value {
	if value.Kind() == reflect.Slice && proxies[value.Type().Elem()] != nil {
		list := reflect.MakeSlice(value.Type(), 0, value.Len())
		for _, element := range value.Seq2() {
			list = reflect.Append(list, t.proxy(element))
		}
		return list
	}
	if proxies[value.Type()] == nil || value.IsNil() {
		return value
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	key := handle{value.Type(), value.Interface()}
	if proxy, ok := t.proxyOf[key]; ok {
		return proxy
	}
	proxy := reflect.New(proxies[value.Type()])
	for method := range value.Type().Methods() {
		call := strings.TrimPrefix(value.Type().Name()+"."+method.Name, "Interface.")
		proxy.Elem().FieldByName(method.Name + "Func").Set(t.timed(call, value.Method(method.Index)))
	}
	t.proxyOf[key], t.handleOf[proxy.Pointer()] = proxy, value
	return proxy
}

func (t *Timed) timed(call string, method reflect.Value) reflect.Value {
	return reflect.MakeFunc(method.Type(), func(args []reflect.Value) []reflect.Value {
		for i := range args {
			args[i] = t.original(args[i])
		}
		start := time.Now()
		results := method.Call(args)
		t.record(call, time.Since(start))
		for i := range results {
			results[i] = t.proxy(results[i])
		}
		return results
	})
}

// original undoes proxy, since NVML knows only its own handles.
func (t *Timed) original(value reflect.Value) reflect.Value {
	if proxies[value.Type()] == nil || value.Elem().Kind() != reflect.Pointer {
		return value
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if original, ok := t.handleOf[value.Elem().Pointer()]; ok {
		return original
	}
	return value
}
