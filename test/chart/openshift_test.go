package chart

import (
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	rbacv1 "k8s.io/api/rbac/v1"
	podsecurity "k8s.io/pod-security-admission/api"
	"k8s.io/pod-security-admission/policy"
)

const onOpenShift = "--api-versions=security.openshift.io/v1"

func TestOnlyAgentsOnOpenShiftMayBePrivileged(t *testing.T) {
	t.Parallel()
	usePrivileged := []rbacv1.PolicyRule{{
		APIGroups: []string{"security.openshift.io"}, Resources: []string{"securitycontextconstraints"},
		ResourceNames: []string{"privileged"}, Verbs: []string{"use"},
	}}
	openShift, elsewhere := render(t, "", onOpenShift), render(t, "")
	for component, want := range map[string][]rbacv1.PolicyRule{
		devicePlugin: usePrivileged, draDriver: usePrivileged, scheduler: nil,
	} {
		if diff := cmp.Diff(want, openShiftRules(t, openShift, component)); diff != "" {
			t.Errorf("the rights of %s (-want +got):\n%s", component, diff)
		}
		if rules := openShiftRules(t, elsewhere, component); rules != nil {
			t.Errorf("on another cluster %s has %v", component, rules)
		}
	}
}

func openShiftRules(t *testing.T, m manifest, component string) []rbacv1.PolicyRule {
	t.Helper()
	var role rbacv1.ClusterRole
	convert(t, m.find("ClusterRole", m.pod(t, component).Spec.ServiceAccountName), &role)
	var rules []rbacv1.PolicyRule
	for _, rule := range role.Rules {
		if slices.Contains(rule.APIGroups, "security.openshift.io") {
			rules = append(rules, rule)
		}
	}
	return rules
}

// OpenShift's restricted-v2 is the restricted Pod Security level, with a user
// that OpenShift chooses.
func TestSchedulerFitsOpenShiftsDefaultConstraint(t *testing.T) {
	t.Parallel()
	evaluator, err := policy.NewEvaluator(policy.DefaultChecks(), nil)
	if err != nil {
		t.Fatal(err)
	}
	restricted := podsecurity.LevelVersion{Level: podsecurity.LevelRestricted, Version: podsecurity.LatestVersion()}
	for name, tc := range map[string]struct {
		args      []string
		namesUser bool
	}{
		"OpenShift":                 {[]string{onOpenShift}, false},
		"OpenShift's own namespace": {[]string{onOpenShift, "--namespace=kube-system"}, true},
		"another cluster":           {nil, true},
	} {
		pod := render(t, "", tc.args...).pod(t, scheduler)
		got := pod.Spec.SecurityContext
		if (got.RunAsUser != nil) != tc.namesUser || (got.RunAsGroup != nil) != tc.namesUser {
			t.Errorf("%s: the security context is %v", name, got)
		}
		results := evaluator.EvaluatePod(restricted, &pod.ObjectMeta, &pod.Spec)
		if result := policy.AggregateCheckResults(results); !result.Allowed {
			t.Errorf("%s: %s", name, result.ForbiddenDetail())
		}
	}
}
