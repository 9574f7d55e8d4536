package placement_test

import (
	"fmt"
	"strings"
	"testing"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func TestQuantitiesOutOfRange(t *testing.T) {
	const accepted, outOfRange, computed = "<nil>", "is out of range", "must be a literal"
	atLeast := func(text string) objects.Request {
		return objects.GPUs(1, "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity("+text+")) >= 0")
	}
	selecting := func(expression string) *resourceapi.ResourceClaim { return claim(objects.GPUs(1, expression)) }
	deriving := claim(objects.GPUs(1))
	deriving.Spec.Devices.Requests[0].Exactly.DerivedAttributes = []resourceapi.DeviceDerivedAttribute{
		{Name: "derived/size", Expression: "quantity('1e2000000000').asInteger()"},
	}
	for name, test := range map[string]struct {
		claim *resourceapi.ResourceClaim
		want  string
	}{
		"share":                  {claim(objects.Share("30Gi")), accepted},
		"endless share":          {claim(objects.Share("1e2000000000")), outOfRange},
		"selector":               {claim(atLeast("'40Gi'")), accepted},
		"selector with exponent": {claim(atLeast("'4e010'")), accepted},
		"attribute":              {claim(atLeast("device.attributes['example.com'].size")), accepted},
		"literal in a binding": {
			selecting("cel.bind(least, quantity('1Gi'), least.isLessThan(quantity('2Gi')))"), accepted,
		},
		"UUID like an exponent":   {selecting("'1e200000' == device.attributes['gpu.nvidia.com'].uuid"), accepted},
		"only in a text":          {selecting(`device.driver != "quantity('1e2000000000')"`), accepted},
		"endless in a selector":   {claim(atLeast("'1e2000000000'")), outOfRange},
		"tiny in a selector":      {claim(atLeast(` "1.5E-2000000000"`)), outOfRange},
		"escaped":                 {claim(atLeast(`'1\x652000000000'`)), outOfRange},
		"only parsed":             {selecting("isQuantity('1e-2000000000')"), outOfRange},
		"called by its full name": {selecting(".isQuantity('1e-2000000000')"), outOfRange},
		"in a second alternative": {firstAvailable(objects.GPUs(1), atLeast("'1e2000000000'")), outOfRange},
		"in a derived attribute":  {deriving, "derivedAttributes[0] " + outOfRange},
		"from pieces":             {claim(atLeast("'1e' + '2000000000'")), computed},
		"from a list":             {claim(atLeast("['1e2000000000'][0]")), computed},
		"from a loop":             {selecting("['1e2000000000'].all(text, isQuantity(text))"), computed},
		"from another device": {
			selecting("cel.bind(device, {'size': '1e2000000000'}, isQuantity(device.size))"), computed,
		},
	} {
		t.Run(name, func(t *testing.T) {
			n := newDRANode(t, "model: H100-80GB\ncount: 1\n")
			for _, round := range []string{"at first", "from the cache"} {
				err := n.resolver(store{claim: test.claim}).Request(t.Context(), pod("p", lab.Claim("c"))).Invalid()
				if !strings.Contains(fmt.Sprint(err), test.want) {
					t.Errorf("%s the fault is %v, want %s", round, err, test.want)
				}
			}
		})
	}
}
