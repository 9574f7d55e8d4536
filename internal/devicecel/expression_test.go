package devicecel

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"testing"

	celgo "github.com/google/cel-go/cel"
	"github.com/google/cel-go/common/types/ref"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/dynamic-resource-allocation/cel"

	"github.com/gpupack/gpupack/internal/compact"
)

var features = cel.Features{EnableConsumableCapacity: true, EnableListTypeAttributes: true}

func compile(source string, options cel.Options) cel.CompilationResult {
	options.DisableCostEstimation = true
	return cel.GetCompiler(features).CompileCELExpression(source, options)
}

// generator makes devices and expressions from few words, so that they often meet.
type generator struct{ *rand.Rand }

func pick[T any](g generator, choices ...T) T { return choices[g.IntN(len(choices))] }

var (
	texts = []string{"", "a", "b", "x", "ab", "é", strings.Repeat("a", 40), strings.Repeat("b", 40), strings.Repeat("c", 60)}
	// No two of these are one attribute for either driver, as Kubernetes would take either at random.
	names = []resourceapi.QualifiedName{"a", "b", "gpu/c", "pci/a", "pci/d"}
)

func (g generator) attribute() resourceapi.DeviceAttribute {
	switch n := g.IntN(100); {
	case n < 70:
		return resourceapi.DeviceAttribute{StringValue: new(pick(g, texts...))}
	case n < 80:
		return resourceapi.DeviceAttribute{IntValue: new(g.Int64N(3))}
	case n < 85:
		return resourceapi.DeviceAttribute{BoolValue: new(g.IntN(2) == 0)}
	case n < 92:
		return resourceapi.DeviceAttribute{VersionValue: new(pick(g, "1.0.0", "2.0.0"))}
	default:
		return resourceapi.DeviceAttribute{StringValues: []string{pick(g, texts...), "a"}}
	}
}

func (g generator) slice() *resourceapi.ResourceSlice {
	slice := &resourceapi.ResourceSlice{Spec: resourceapi.ResourceSliceSpec{Driver: pick(g, "gpu", "gpu", "nic")}}
	for range 12 {
		d := resourceapi.Device{
			AllowMultipleAllocations: pick(g, nil, nil, new(true), new(false)),
			Attributes:               map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{},
			Capacity:                 map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{},
		}
		for _, name := range names {
			if g.IntN(5) > 0 {
				d.Attributes[name] = g.attribute()
			}
			if g.IntN(2) > 0 {
				d.Capacity[name] = resourceapi.DeviceCapacity{Value: resource.MustParse(pick(g, "1", "1Gi", "2Gi"))}
			}
		}
		if g.IntN(20) == 0 {
			d.Attributes["bad"] = pick(g, resourceapi.DeviceAttribute{}, resourceapi.DeviceAttribute{VersionValue: new("1")},
				resourceapi.DeviceAttribute{VersionValues: []string{"1.0.0", "x"}})
		}
		slice.Spec.Devices = append(slice.Spec.Devices, d)
	}
	return slice
}

// grammar has the ways to replace each word in capitals. The first must lead to an end.
var grammar = map[string][]string{
	"BOOL": {
		"TEST", "TEST", "TEST", "(BOOL && BOOL)", "(BOOL || BOOL)", "!(BOOL)", "(BOOL ? BOOL : BOOL)",
		"cel.bind(v, MAP, v.ID == TEXT || BOOL)", "cel.bind(v, ENTRY, v == TEXT || v == TEXT)",
		"cel.bind(v, ENTRY, v == TEXT || v.startsWith('a'))", "cel.bind(v, device, v.attributes.gpu.ID != TEXT)",
		"cel.bind(v, MAP, cel.bind(v, v.ID, v == TEXT))", "cel.bind(v, MAP, ['a'].exists(v, v == ENTRY) && has(v.ID))",
		"cel.bind(v, MAP, v).ID == TEXT", "cel.bind(v, ENTRY, true)", "[].all(v, BOOL)",
		"cel.bind(device, MAP, device.ID == TEXT)", "[1].all(device, .device.attributes.gpu.ID == TEXT)",
	},
	"TEST": {
		"ENTRY == TEXT", "ENTRY == TEXT", "TEXT != ENTRY", "ENTRY in [TEXT, TEXT]", "ENTRY in [TEXT, ENTRY]", "ENTRY in []",
		"ENTRY == ENTRY", "ENTRY.startsWith(TEXT)", "ENTRY.matches('^[ab]$')", "ENTRY < TEXT", "size(ENTRY) > 1", "ENTRY > 0",
		"dyn(ENTRY)", "TEXT in ENTRY", "ENTRY.includes(TEXT)", "ENTRY.isGreaterThan(semver('1.0.0'))", "int(ENTRY) == 1",
		"has(MAP.ID)", "'ID' in MAP", "MAP.?ID.orValue('a') == TEXT", "MAP[?'ID'].hasValue()", "size(MAP) > 2",
		"MAP.exists(k, k == 'ID')", "['a', 'b'].all(k, MAP[k] != TEXT)", "MAP == MAP", "{'k': ENTRY}.k == TEXT",
		"[MAP][0].ID == TEXT", "has(device.attributes.pci)", "DOMAIN in device.attributes", "size(device.capacity) > 1",
		"device.attributes[?DOMAIN].?ID.hasValue()", "[device][0].attributes.gpu.ID == TEXT", "has(device.driver)",
		"device.attributes.?gpu.ID == optional.of(TEXT)", "device.attributes[?DOMAIN].orValue({}) == MAP", "MAP.size() == 2",
		"device.driver == DOMAIN", "device.allowMultipleAllocations", "has(device.capacity[DOMAIN].ID)",
		"device.capacity[DOMAIN].ID.compareTo(quantity('1Gi')) >= 0", "!has(device.attributes.gpu.ID.x)", "no such syntax",
	},
	"ENTRY": {"MAP.ID", "MAP.ID", "MAP.ID", "MAP['ID']"},
	"MAP": {
		"device.attributes[DOMAIN]", "device.attributes[DOMAIN]", "device.attributes.gpu", "device.attributes[device.driver]",
		"device.attributes[ENTRY == TEXT ? 'gpu' : 'pci']",
	},
	"DOMAIN": {"'gpu'", "'gpu'", "'pci'", "'nic'"},
	"ID":     {"a", "a", "b", "c", "d"},
	"TEXT":   {"''", "'a'", "'b'", "'" + strings.Repeat("a", 40) + "'"},
}

var word = regexp.MustCompile(`[A-Z]{2,}`)

func (g generator) expand(text string, depth int) string {
	return word.ReplaceAllStringFunc(text, func(word string) string {
		if depth > 6 {
			return g.expand(grammar[word][0], depth)
		}
		return g.expand(pick(g, grammar[word]...), depth+1)
	})
}

func evaluateUpstream(ctx context.Context, c *cel.CompilationResult, driver string, d *resourceapi.Device) (bool, error) {
	if c.Error != nil {
		return false, c.Error
	}
	matches, _, err := c.DeviceMatches(ctx, cel.Device{
		Driver: driver, AllowMultipleAllocations: d.AllowMultipleAllocations, Attributes: d.Attributes, Capacity: d.Capacity,
	})
	return matches, err
}

func TestResultsAndErrorsAreThoseOfKubernetes(t *testing.T) {
	g := generator{rand.New(rand.NewPCG(1, 1))}
	outcomes := map[string]int{}
	for range 1000 {
		source, options := g.expand("BOOL", 0), cel.Options{}
		// The cost of a loop over a map depends on its order, which is random.
		if g.IntN(4) == 0 && !strings.Contains(source, ".exists(k") {
			options.CostLimit = new(4 + g.Uint64N(8))
		}
		compiled := compile(source, options)
		expression := New(compiled)
		for range 3 {
			slice, matcher := g.slice(), expression.NewMatcher()
			read := compact.Read(compact.Pack(slice))
			for i := range read.Devices {
				want, wantErr := evaluateUpstream(t.Context(), &compiled, slice.Spec.Driver, &slice.Spec.Devices[i])
				got, err := matcher.Matches(t.Context(), &read.Devices[i])
				if got != want || fmt.Sprint(err) != fmt.Sprint(wantErr) {
					t.Fatalf("%s\non %s of %s:\ngot %v, %v\nwant %v, %v",
						source, &slice.Spec.Devices[i], slice.Spec.Driver, got, err, want, wantErr)
				}
				outcomes[fmt.Sprintf("matches: %v, fails: %v", want, wantErr != nil)]++
			}
		}
	}
	for outcome, count := range outcomes {
		if len(outcomes) < 3 || count < 3000 {
			t.Errorf("the cases are lopsided: %d have %q, of %v", count, outcome, outcomes)
		}
	}
}

type countingProgram struct {
	celgo.Program
	runs int
}

func (p *countingProgram) ContextEval(ctx context.Context, input any) (ref.Val, *celgo.EvalDetails, error) {
	p.runs++
	return p.Program.ContextEval(ctx, input)
}

// gpus returns devices of two profiles, each with its own UUID.
func gpus(count int) []compact.Device {
	slice := &resourceapi.ResourceSlice{Spec: resourceapi.ResourceSliceSpec{Driver: "gpu"}}
	for i := range count {
		slice.Spec.Devices = append(slice.Spec.Devices, resourceapi.Device{
			Attributes: map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{
				"uuid": {StringValue: new(fmt.Sprintf("GPU-%04d", i))}, "profile": {StringValue: new(fmt.Sprint(i%2, "g"))},
			},
			Capacity: map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{"memory": {Value: resource.MustParse("1Gi")}},
		})
	}
	return compact.Read(slice).Devices
}

func TestDevicesThatLookAlikeAreEvaluatedOnce(t *testing.T) {
	devices := gpus(100)
	for source, want := range map[string]int{
		"device.driver == 'gpu'":                                                     1,
		"device.capacity['gpu'].memory.isLessThan(quantity('2Gi'))":                  1,
		"device.attributes['gpu'].profile.startsWith('1')":                           2,
		"device.attributes['gpu'].uuid in ['GPU-0007', 'GPU-0008']":                  3,
		"cel.bind(d, device.attributes.gpu, d.uuid != 'GPU-0007' && has(d.profile))": 2,
		"'gpu' in device.attributes && device.attributes['gpu'].size() > 1":          1,
		"device.attributes[?'gpu'].?profile.orValue('') == '1g'":                     2,
		"device.attributes['gpu'].uuid.endsWith('7')":                                100,
	} {
		compiled := compile(source, cel.Options{})
		program := &countingProgram{Program: compiled.Program}
		compiled.Program = program
		expression := New(compiled)
		for i := range devices {
			matcher := expression.NewMatcher()
			if _, err := matcher.Matches(t.Context(), &devices[i]); err != nil {
				t.Fatal(err)
			}
		}
		if program.runs != want {
			t.Errorf("%s ran %d times, want %d", source, program.runs, want)
		}
	}
}

func TestResultsTakeBoundedMemory(t *testing.T) {
	expression, devices := New(compile("device.attributes['gpu'].uuid.endsWith('7')", cel.Options{})), gpus(5000)
	matcher := expression.NewMatcher()
	for i := range devices {
		if got, err := matcher.Matches(t.Context(), &devices[i]); got != (i%10 == 7) || err != nil {
			t.Fatalf("device %d: got %v, %v", i, got, err)
		}
	}
	if len(expression.results) > len(devices)/2 {
		t.Errorf("%d results are kept", len(expression.results))
	}
}

func TestAnInterruptedEvaluationIsNotRemembered(t *testing.T) {
	matcher, device := New(compile("device.driver == 'gpu'", cel.Options{})).NewMatcher(), &gpus(1)[0]
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := matcher.Matches(ended, device); !errors.Is(err, context.Canceled) {
		t.Errorf("got the error %v after the context had ended", err)
	}
	if got, err := matcher.Matches(t.Context(), device); !got || err != nil {
		t.Errorf("then got %v, %v, want a match", got, err)
	}
}
