package scorer

import (
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/runtime"
	configv1 "k8s.io/kube-scheduler/config/v1"

	"github.com/gpupack/gpupack/pkg/allocator"
)

func TestParseArgs(t *testing.T) {
	const head = `"apiVersion": "gpupack.io/v1alpha1", "kind": "GPUPackArgs"`
	for name, test := range map[string]struct {
		json   string
		want   allocator.Policy
		faults []string
	}{
		"defaults":      {json: "{" + head + "}", want: allocator.BestFit},
		"policy":        {json: "{" + head + `, "policy": "lookahead"}`, want: allocator.Lookahead},
		"unknown field": {json: "{" + head + `, "Policy": "spread"}`, faults: []string{`unknown field "Policy"`}},
		"repeated field": {
			json:   "{" + head + `, "policy": "spread", "policy": "spread"}`,
			faults: []string{`duplicate field "policy"`},
		},
		"wrong type": {json: "{" + head + `, "policy": 3}`, faults: []string{"policy"}},
		"domain labels": {
			json:   "{" + head + `, "domainLabels": ["rack", "no key", "rack", "kubernetes.io/hostname"]}`,
			faults: []string{"domainLabels[1]: Invalid", "domainLabels[2]: Duplicate", "domainLabels[3]: Invalid"},
		},
		"every fault": {
			json:   `{"apiVersion": "gpupack.io/v2", "policy": "tight"}`,
			faults: []string{"args.apiVersion", "args.kind", "args.policy", "best-fit, lookahead or spread"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			got, err := parseArgs(&runtime.Unknown{Raw: []byte(test.json)})
			if test.faults == nil && (err != nil || got.policy != test.want) {
				t.Errorf("got %q and error %v, want %q", got.policy, err, test.want)
			}
			for _, fault := range test.faults {
				if err == nil || !strings.Contains(err.Error(), fault) {
					t.Errorf("error %v does not say %q", err, fault)
				}
			}
		})
	}
}

func TestProfileCanDisableGPUPack(t *testing.T) {
	plugins := &configv1.Plugins{MultiPoint: configv1.PluginSet{Disabled: []configv1.Plugin{{Name: PackName}}}}
	enablePlugins(plugins)
	if len(plugins.MultiPoint.Enabled) > 0 || len(plugins.MultiPoint.Disabled) > 1 {
		t.Errorf("plugins became %+v", plugins.MultiPoint)
	}
}
