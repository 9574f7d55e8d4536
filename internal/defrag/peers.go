package defrag

import (
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/placement"
)

// This file follows the scheduler's filters InterPodAffinity and PodTopologySpread.

// peerFilter says on which nodes a pod may go, given where the other pods are.
type peerFilter struct {
	forbidden sets.Set[domain]
	// required has, for some node labels, the only values that will do. A nil set stands for any value.
	required []requiredDomains
}

type requiredDomains struct {
	key    string
	values sets.Set[string]
}

// allows is true of any node if the filter is nil.
func (f *peerFilter) allows(node *corev1.Node) bool {
	if f == nil {
		return true
	}
	for _, r := range f.required {
		if value, set := node.Labels[r.key]; !set || r.values != nil && !r.values.Has(value) {
			return false
		}
	}
	if len(f.forbidden) > 0 {
		for key, value := range node.Labels {
			if f.forbidden.Has(domain{key, value}) {
				return false
			}
		}
	}
	return true
}

func affinityTerms(pod *corev1.Pod) []corev1.PodAffinityTerm {
	if a := pod.Spec.Affinity; a != nil && a.PodAffinity != nil {
		return a.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	}
	return nil
}

func antiAffinityTerms(pod *corev1.Pod) []corev1.PodAffinityTerm {
	if a := pod.Spec.Affinity; a != nil && a.PodAntiAffinity != nil {
		return a.PodAntiAffinity.RequiredDuringSchedulingIgnoredDuringExecution
	}
	return nil
}

func avoidsPods(pod *corev1.Pod) bool { return len(antiAffinityTerms(pod)) > 0 }

func mustSpread(c corev1.TopologySpreadConstraint) bool {
	return c.WhenUnsatisfiable == corev1.DoNotSchedule
}

func hasPeerRules(pod *corev1.Pod) bool {
	return avoidsPods(pod) || len(affinityTerms(pod)) > 0 ||
		slices.ContainsFunc(pod.Spec.TopologySpreadConstraints, mustSpread)
}

// podTerm is a term of affinity or anti-affinity with its selector parsed.
type podTerm struct {
	key        string
	selector   labels.Selector
	namespaces []string
	// inAll is set if it covers all namespaces. The labels of namespaces are not read, so one that
	// selects by them is inSome.
	inAll, inSome bool
}

func parseTerms(pod *corev1.Pod, terms []corev1.PodAffinityTerm) []podTerm {
	parsed := make([]podTerm, len(terms))
	for i, term := range terms {
		t := &parsed[i]
		t.key, t.selector, t.namespaces = term.TopologyKey, parseSelector(term.LabelSelector), term.Namespaces
		if s := term.NamespaceSelector; s != nil {
			t.inSome, t.inAll = true, len(s.MatchLabels) == 0 && len(s.MatchExpressions) == 0
		} else if len(t.namespaces) == 0 {
			t.namespaces = []string{pod.Namespace}
		}
	}
	return parsed
}

func parseSelector(selector *metav1.LabelSelector) labels.Selector {
	parsed, err := metav1.LabelSelectorAsSelector(selector)
	if err != nil {
		return labels.Nothing()
	}
	return parsed
}

func (t *podTerm) mayMatch(pod *corev1.Pod) bool {
	return (t.inSome || slices.Contains(t.namespaces, pod.Namespace)) && t.selector.Matches(labels.Set(pod.Labels))
}

func (t *podTerm) surelyMatches(pod *corev1.Pod) bool {
	return (t.inAll || slices.Contains(t.namespaces, pod.Namespace)) && t.selector.Matches(labels.Set(pod.Labels))
}

func (w *world) antiTermsOf(pod *corev1.Pod) []podTerm {
	if !avoidsPods(pod) {
		return nil
	}
	if w.terms[pod.Spec.Affinity] == nil {
		w.terms[pod.Spec.Affinity] = parseTerms(pod, antiAffinityTerms(pod))
	}
	return w.terms[pod.Spec.Affinity]
}

// others yields each pod that is on a node on paper, apart from the one being placed.
func (w *world) others(d *demand, visit func(*corev1.Pod, *corev1.Node)) {
	for _, s := range w.sites {
		w.steps -= len(s.state.Pods)
		for _, pod := range s.state.Pods {
			if pod != d.pod {
				visit(pod, s.base.Object)
			}
		}
	}
}

// peerFilterOf returns nil if no rule applies.
func (w *world) peerFilterOf(d *demand) *peerFilter {
	if !d.rules.hasPeerRules && !w.hasAvoiders {
		return nil
	}
	f, own := &peerFilter{forbidden: sets.New[domain]()}, w.antiTermsOf(d.pod)
	forbid := func(terms []podTerm, pod *corev1.Pod, node *corev1.Node) {
		for i := range terms {
			if !terms[i].mayMatch(pod) {
				continue
			}
			if value, set := node.Labels[terms[i].key]; set {
				f.forbidden.Insert(domain{terms[i].key, value})
			}
		}
	}
	w.others(d, func(other *corev1.Pod, node *corev1.Node) {
		forbid(own, other, node)
		forbid(w.antiTermsOf(other), d.pod, node)
	})
	f.required = w.domainsByAffinity(d)
	for _, constraint := range d.pod.Spec.TopologySpreadConstraints {
		if mustSpread(constraint) {
			f.required = append(f.required, w.domainsBySpread(d, &constraint))
		}
	}
	return f
}

// domainsByAffinity counts only the pods that match all terms, as the scheduler does.
func (w *world) domainsByAffinity(d *demand) []requiredDomains {
	terms := parseTerms(d.pod, affinityTerms(d.pod))
	if len(terms) == 0 {
		return nil
	}
	matchesAll := func(pod *corev1.Pod, match func(*podTerm, *corev1.Pod) bool) bool {
		return !slices.ContainsFunc(terms, func(t podTerm) bool { return !match(&t, pod) })
	}
	required, isFirst := make([]requiredDomains, len(terms)), matchesAll(d.pod, (*podTerm).surelyMatches)
	for i := range terms {
		required[i] = requiredDomains{terms[i].key, sets.New[string]()}
	}
	w.others(d, func(other *corev1.Pod, node *corev1.Node) {
		isFirst = isFirst && !matchesAll(other, (*podTerm).mayMatch)
		if !matchesAll(other, (*podTerm).surelyMatches) {
			return
		}
		for _, r := range required {
			if value, set := node.Labels[r.key]; set {
				r.values.Insert(value)
			}
		}
	})
	// The first of some pods that want each other may go anywhere.
	for i := range required {
		if isFirst {
			required[i].values = nil
		}
	}
	return required
}

func (w *world) domainsBySpread(d *demand, c *corev1.TopologySpreadConstraint) requiredDomains {
	selector := parseSelector(c.LabelSelector)
	for _, key := range c.MatchLabelKeys {
		if value, set := d.pod.Labels[key]; set {
			same, _ := labels.SelectorFromSet(labels.Set{key: value}).Requirements()
			selector = selector.Add(same...)
		}
	}
	counts := map[string]int{}
	for _, s := range w.sites {
		if node := s.base.Object; countsForSpread(d, c, node) {
			w.steps -= len(s.state.Pods)
			counts[node.Labels[c.TopologyKey]] += countSelected(s.state.Pods, d.pod, selector)
		}
	}
	least := math.MaxInt
	for _, count := range counts {
		least = min(least, count)
	}
	if len(counts) < int(ptr.Deref(c.MinDomains, 1)) {
		least = 0
	}
	if selector.Matches(labels.Set(d.pod.Labels)) {
		least--
	}
	required := requiredDomains{c.TopologyKey, sets.New[string]()}
	for value, count := range counts {
		if count-least <= int(c.MaxSkew) {
			required.values.Insert(value)
		}
	}
	return required
}

func countsForSpread(d *demand, c *corev1.TopologySpreadConstraint, node *corev1.Node) bool {
	lacksLabel := func(other corev1.TopologySpreadConstraint) bool {
		return mustSpread(other) && !metav1.HasLabel(node.ObjectMeta, other.TopologyKey)
	}
	const honor, ignore = corev1.NodeInclusionPolicyHonor, corev1.NodeInclusionPolicyIgnore
	return !slices.ContainsFunc(d.pod.Spec.TopologySpreadConstraints, lacksLabel) &&
		(ptr.Deref(c.NodeAffinityPolicy, honor) == ignore || d.rules.selects(node)) &&
		(ptr.Deref(c.NodeTaintsPolicy, ignore) == ignore || placement.UntoleratedTaint(node, d.rules.tolerations) == nil)
}

// countSelected counts a pod's fellows. To the scheduler, an empty selector selects none of them.
func countSelected(pods []*corev1.Pod, self *corev1.Pod, selector labels.Selector) int {
	count := 0
	for _, pod := range pods {
		if pod != self && pod.Namespace == self.Namespace && pod.DeletionTimestamp == nil &&
			!selector.Empty() && selector.Matches(labels.Set(pod.Labels)) {
			count++
		}
	}
	return count
}
