package chart

import (
	"encoding/json"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
)

func TestPluginSurgesByDefault(t *testing.T) {
	t.Parallel()
	rolling := func(fields string) string { return `{"type":"RollingUpdate","rollingUpdate":{` + fields + `}}` }
	surge := rolling(`"maxUnavailable":0,"maxSurge":1`)
	for values, want := range map[string]string{
		"":                     surge,
		"updateStrategy: null": surge,
		"updateStrategy: {rollingUpdate: {maxSurge: 10%}}":     rolling(`"maxUnavailable":0,"maxSurge":"10%"`),
		"updateStrategy: {rollingUpdate: {maxSurge: 0}}":       rolling(`"maxSurge":0`),
		"updateStrategy: {rollingUpdate: {maxUnavailable: 2}}": rolling(`"maxUnavailable":2`),
		"updateStrategy: {type: OnDelete}":                     `{"type":"OnDelete"}`,
		"devicePlugin: {enableHostNetwork: true}":              `{"type":"RollingUpdate"}`,
	} {
		var set appsv1.DaemonSet
		convert(t, render(t, values).find("DaemonSet", "gpupack-"+devicePlugin), &set)
		if got, err := json.Marshal(set.Spec.UpdateStrategy); err != nil || string(got) != want {
			t.Errorf("%q gives %s and %v, want %s", values, got, err, want)
		}
	}
	wantRefusal(t, "updateStrategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 10%}}",
		"both maxSurge and maxUnavailable")
	wantRefusal(t, "{devicePlugin: {enableHostNetwork: true}, updateStrategy: {rollingUpdate: {maxSurge: 1}}}",
		"maxSurge must be 0")
}
