package chart

import (
	"fmt"
	"strings"
	"testing"

	resourceapi "k8s.io/api/resource/v1"

	"github.com/gpupack/gpupack/internal/schema"
)

func TestDRAServesLimitsWhereThatIsSafe(t *testing.T) {
	t.Parallel()
	const admission = " --api-versions=admissionregistration.k8s.io/"
	for args, want := range map[string]bool{
		"--kube-version=v1.36.0-eks-113cf36":        true,
		"--set-string=draDriver.extendedResources=": true,

		"--kube-version=1.35.2" + admission + "v1beta1/MutatingAdmissionPolicy": false,
		"--kube-version=1.37.0" + admission + "v1/ValidatingAdmissionPolicy":    false,

		"--set=scheduler.enabled=false":                          false,
		"--set=scheduler.routing.enabled=false":                  false,
		"--set=scheduler.routing.namespaces={a}":                 false,
		"--set=scheduler.featureGates.DRAExtendedResource=false": false,
		"--set-string=draDriver.extendedResources=false":         false,

		"--kube-version=1.34.3 --set=draDriver.extendedResources=true,scheduler.enabled=false": true,
	} {
		t.Run(args, func(t *testing.T) {
			t.Parallel()
			var class resourceapi.DeviceClass
			convert(t, render(t, "", strings.Fields(args)...).find("DeviceClass", schema.ClassGPU), &class)
			if got := class.Spec.ExtendedResourceName != nil; got != want {
				t.Errorf("the class serves limits: %t, want %t", got, want)
			}
		})
	}
}

func TestEnforcement(t *testing.T) {
	t.Parallel()
	for policy, want := range map[string]string{"protect": "[KILL]", "strict": "[KILL]", "report": "[]"} {
		m := render(t, "{simulate: {enabled: true}, draDriver: {enforcement: "+policy+"}}")
		wantArgs(t, m.pod(t, "dra-driver"), "--enforcement="+policy)
		for agent, want := range map[string]string{"dra-driver": want, "device-plugin": "[]"} {
			if got := fmt.Sprint(m.pod(t, agent).Spec.Containers[0].SecurityContext.Capabilities.Add); got != want {
				t.Errorf("under %s, the simulated %s has the capabilities %s, want %s", policy, agent, got, want)
			}
		}
	}
	wantArgs(t, render(t, "").pod(t, "dra-driver"), "--enforcement=protect")
	wantRefusal(t, "draDriver: {enforcement: kill}", "/draDriver/enforcement", "'protect'")
}

func TestDefaultMode(t *testing.T) {
	t.Parallel()
	m := render(t, "defaultMode: DRA")
	for _, agent := range agents {
		wantArgs(t, m.pod(t, agent), "--default-mode=dra")
	}
	wantAll(t, notes(t, "{defaultMode: dra, devicePlugin: {enabled: false}}"), "Try a GPU pod", "claims and limits")
	wantAll(t, notes(t, "{defaultMode: dra, draDriver: {deviceClasses: false}}"), "WARNING: Nodes without the label")
	wantRefusal(t, "{defaultMode: dra, draDriver: {enabled: false}}", "defaultMode: ", "draDriver.enabled")
	wantRefusal(t, "defaultMode: plugin", "/defaultMode", "'device-plugin'")
}
