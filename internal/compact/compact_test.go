package compact_test

import (
	"bufio"
	"bytes"
	"fmt"
	"testing"

	"github.com/google/go-cmp/cmp"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	apivalidation "k8s.io/apimachinery/pkg/api/validation"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"sigs.k8s.io/randfill"

	"github.com/gpupack/gpupack/internal/compact"
	"github.com/gpupack/gpupack/test/objects"
)

// samples has the driver's own slices, and some in which any field of the API may be set.
func samples(tb testing.TB) []*resourceapi.ResourceSlice {
	tb.Helper()
	all := objects.Slices("node", objects.Machine(tb, objects.Switched), true)
	filler := randfill.NewWithSeed(1).NilChance(0.3).NumElements(1, 3).Funcs(
		func(q *resource.Quantity, c randfill.Continue) {
			*q = *resource.NewQuantity(c.Int63n(5)<<20, resource.BinarySI)
		},
		func(t *metav1.Time, c randfill.Continue) { *t = metav1.Unix(1+c.Int63n(1<<30), 0) },
	)
	for i := range 100 {
		slice := &resourceapi.ResourceSlice{ObjectMeta: metav1.ObjectMeta{Name: fmt.Sprint("random-", i)}}
		filler.Fill(&slice.Spec)
		filler.Fill(&slice.Annotations)
		all = append(all, slice)
	}
	return all
}

func encodeList(tb testing.TB, slices []*resourceapi.ResourceSlice) []byte {
	tb.Helper()
	list := resourceapi.ResourceSliceList{ListMeta: metav1.ListMeta{ResourceVersion: "1"}}
	for _, slice := range slices {
		list.Items = append(list.Items, *slice)
	}
	encoded, err := runtime.Encode(protobuf.NewSerializer(nil, nil), &list)
	if err != nil {
		tb.Fatal(err)
	}
	return encoded
}

func decode(encoded []byte) ([]*resourceapi.ResourceSlice, error) {
	return compact.Decode(bufio.NewReader(bytes.NewReader(encoded)))
}

func assertSame(t *testing.T, what string, want, got *resourceapi.ResourceSlice) {
	t.Helper()
	if !equality.Semantic.DeepEqual(want, got) {
		t.Fatalf("%s of %s (-want +got):\n%s", what, want.Name, cmp.Diff(want, got))
	}
}

func TestNothingIsLost(t *testing.T) {
	all := samples(t)
	decoded, err := decode(encodeList(t, all))
	if err != nil || len(decoded) != len(all) {
		t.Fatalf("decoded %d of %d slices: %v", len(decoded), len(all), err)
	}
	for i, slice := range all {
		want, packed := slice.DeepCopy(), compact.Pack(slice)
		assertSame(t, "the input of Pack", want, slice)
		assertSame(t, "Pack and Unpack", want, compact.Unpack(packed))
		assertSame(t, "Decode", packed, decoded[i])
		// An informer may transform an object twice.
		if compact.Pack(packed) != packed {
			t.Errorf("%s was packed again", slice.Name)
		}
	}
}

func TestQueriesAgreeWithTheAPI(t *testing.T) {
	for _, slice := range samples(t) {
		for _, read := range []*compact.Slice{compact.Read(slice), compact.Read(compact.Pack(slice))} {
			got := slice.DeepCopy()
			for i := range read.Devices {
				d, api := &read.Devices[i], &got.Spec.Devices[i]
				api.Name, api.Taints = d.Name, d.Taints
				for name := range api.Attributes {
					api.Attributes[name], _ = d.Attribute(name)
				}
				for name := range api.Capacity {
					api.Capacity[name], _ = d.Capacity(name)
				}
				if d.ConsumesCounters() != (len(api.ConsumesCounters) > 0) {
					t.Errorf("ConsumesCounters is wrong for %+v", api)
				}
			}
			assertSame(t, "the queries", slice, got)
		}
	}
}

func TestNodesShareTheirProperties(t *testing.T) {
	machine := objects.Machine(t, objects.Switched)
	a := compact.Read(compact.Pack(objects.Slices("a", machine, true)[0]))
	b := compact.Read(compact.Pack(objects.Slices("b", machine, true)[0]))
	if a.Properties[0] != b.Properties[0] {
		t.Errorf("each node has its own %s", a.Properties[0].Name)
	}
}

func TestNoDriverCanPublishAPackedSlice(t *testing.T) {
	packed := compact.Pack(objects.NICSlice("node"))
	if len(apivalidation.ValidateAnnotations(packed.Annotations, field.NewPath("annotations"))) == 0 {
		t.Errorf("an API server would accept %q", packed.Annotations)
	}
}

func TestDecodeRefusesDamagedLists(t *testing.T) {
	valid := encodeList(t, []*resourceapi.ResourceSlice{objects.NICSlice("a"), objects.NICSlice("b")})
	// The list itself starts after the prefix and its empty type, and two empty strings follow it.
	for size := 11; size < len(valid)-4; size++ {
		if decoded, err := decode(valid[:size]); err == nil || decoded != nil {
			t.Errorf("%d of %d bytes: got %d slices and the error %v", size, len(valid), len(decoded), err)
		}
	}
	valid = encodeList(t, objects.Slices("node", objects.Machine(t, objects.Pairs), false))
	if _, err := decode(bytes.ReplaceAll(valid, []byte("1Mi"), []byte("one"))); err == nil {
		t.Error("a bad quantity was accepted")
	}
}
