package why

import (
	"context"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// isQuotaError recognizes the errors of the ResourceQuota admission plugin.
func isQuotaError(message string) bool {
	return isQuotaExceeded(message) || strings.Contains(message, "failed quota: ")
}

func isQuotaExceeded(message string) bool { return strings.Contains(message, "exceeded quota: ") }

// quotaCause explains the refusal by a quota of some object, such as "its pods".
func (q *query) quotaCause(ctx context.Context, namespace, object, refusal string) Cause {
	_, rest, _ := strings.Cut(refusal, " quota: ")
	name, _, _ := strings.Cut(strings.ReplaceAll(rest, ":", ","), ",")
	c := causef(Quota, "The ResourceQuota %s stops %s being created.", name, object)
	if q.overview != nil {
		return c
	}
	c.detailf("The API server says: %s", refusal)
	quota, err := q.Client.Kube.CoreV1().ResourceQuotas(namespace).Get(ctx, name, metav1.GetOptions{})
	if !isMissing(err, name) && q.succeeded(quotas, err) {
		for _, resource := range slices.Sorted(maps.Keys(quota.Status.Hard)) {
			used, hard := quota.Status.Used[resource], quota.Status.Hard[resource]
			if strings.Contains(rest, string(resource)) {
				c.detailf("Now %s of %s %s are used.", &used, &hard, resource)
			}
		}
	}
	if strings.Contains(refusal, "must specify") {
		c.fix("Give each container the requests and limits that the quota counts", "")
	} else {
		c.fix("Ask for less, end other work in the namespace, or have the quota raised",
			q.Kubectl.In(namespace).Command("edit", "resourcequota", name))
	}
	return c
}
