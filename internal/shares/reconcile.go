package shares

import (
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/cache"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	"k8s.io/klog/v2"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/internal/workload"
)

const (
	// keepUnused is how long a template outlives its last pod, so that the next pod's claim is made at the first try.
	keepUnused = time.Hour
	// warnInterval keeps each new replica from causing an Event about all the others.
	warnInterval = 5 * time.Minute
)

func (c *Controller) reconcile(ctx context.Context, key cache.ObjectName) error {
	existing, pods := c.template(key), c.podsOf(key)
	if len(pods) == 0 && existing != nil {
		return c.expire(ctx, key, existing)
	}
	delete(c.unusedSince, key)
	if len(pods) == 0 {
		return nil
	}
	share, _ := workload.ParseShare(key.Name) // No other names are queued.
	devices, err := claimFor(share, pods, c.sharedGPUs())
	if err != nil {
		// Only a change of the slices or the pods can help, and that queues the key again.
		if existing == nil {
			c.warn(pods, key.Name, err)
		}
		return nil
	}
	wanted := &resourceapi.ResourceClaimTemplate{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: key.Namespace, Name: key.Name, Labels: map[string]string{"app.kubernetes.io/managed-by": Component},
		},
		Spec: resourceapi.ResourceClaimTemplateSpec{Spec: resourceapi.ResourceClaimSpec{Devices: devices}},
	}
	if existing == nil {
		return c.create(ctx, wanted, pods)
	}
	switch isCurrent, err := c.isCurrent(ctx, existing, wanted); {
	case err != nil:
		return err
	case !isCurrent:
		// A template's spec is immutable. The deletion queues the key again.
		return c.delete(ctx, existing)
	case share.MemoryBytes == 0:
		return c.deleteOutdatedClaims(ctx, existing, pods)
	}
	return nil
}

func (c *Controller) create(ctx context.Context, template *resourceapi.ResourceClaimTemplate, pods []*corev1.Pod) error {
	_, err := c.client.ResourceV1().ResourceClaimTemplates(template.Namespace).Create(ctx, template, metav1.CreateOptions{})
	switch {
	case err == nil:
		klog.FromContext(ctx).V(2).Info("Created a share's template", "template", klog.KObj(template))
	case apierrors.IsAlreadyExists(err), apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause):
		return nil
	default:
		c.warn(pods, template.Name, err)
	}
	return err
}

// isCurrent reports whether creating the wanted template would give the existing one. That may hold although they
// differ, since the API server drops the fields of disabled features and other admission policies may add some.
func (c *Controller) isCurrent(ctx context.Context, existing, wanted *resourceapi.ResourceClaimTemplate) (bool, error) {
	if equality.Semantic.DeepEqual(&existing.Spec, &wanted.Spec) {
		return true, nil
	}
	trial := wanted.DeepCopy()
	trial.Name += "-trial"
	stored, err := c.client.ResourceV1().ResourceClaimTemplates(trial.Namespace).
		Create(ctx, trial, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	return err == nil && equality.Semantic.DeepEqual(&existing.Spec, &stored.Spec), err
}

// deleteOutdatedClaims has Kubernetes make the claims of waiting pods again if their template was replaced, so that
// a fraction can go to a size of GPU that the cluster has gained since.
func (c *Controller) deleteOutdatedClaims(
	ctx context.Context, template *resourceapi.ResourceClaimTemplate, pods []*corev1.Pod,
) error {
	var errs []error
	for _, pod := range slices.DeleteFunc(pods, hasNode) {
		for reference, share := range workload.Shares(&pod.Spec) {
			name, _, _ := resourceclaim.Name(pod, reference) // Nil until the claim is made.
			if name == nil || share.Template != template.Name {
				continue
			}
			claim, err := c.claims.ResourceClaims(pod.Namespace).Get(*name)
			if err != nil || claim.Status.Allocation != nil || len(claim.Finalizers) > 0 ||
				slices.EqualFunc(claim.Spec.Devices.Requests, template.Spec.Spec.Devices.Requests, sameSizes) {
				continue
			}
			// The version keeps a claim that the scheduler has just begun to allocate.
			options := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &claim.ResourceVersion}}
			errs = append(errs, ignoreGone(c.client.ResourceV1().ResourceClaims(pod.Namespace).Delete(ctx, *name, options)))
		}
	}
	return errors.Join(errs...)
}

// sameSizes compares only the names of alternatives, since other admission policies may change the rest of a claim.
func sameSizes(a, b resourceapi.DeviceRequest) bool {
	return slices.EqualFunc(a.FirstAvailable, b.FirstAvailable, func(a, b resourceapi.DeviceSubRequest) bool {
		return a.Name == b.Name
	})
}

// expire deletes a template once it has long been unused. A new leader starts the count again.
func (c *Controller) expire(ctx context.Context, key cache.ObjectName, template *resourceapi.ResourceClaimTemplate) error {
	if _, known := c.unusedSince[key]; !known {
		c.unusedSince[key] = c.clock.Now()
	}
	if left := keepUnused - c.clock.Since(c.unusedSince[key]); left > 0 {
		c.queue.AddAfter(key, left)
		return nil
	}
	return c.delete(ctx, template)
}

func (c *Controller) delete(ctx context.Context, template *resourceapi.ResourceClaimTemplate) error {
	klog.FromContext(ctx).V(2).Info("Deleting a share's template", "template", klog.KObj(template))
	options := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(template.UID))}
	return ignoreGone(c.client.ResourceV1().ResourceClaimTemplates(template.Namespace).Delete(ctx, template.Name, options))
}

func (c *Controller) warn(pods []*corev1.Pod, template string, err error) {
	for _, pod := range pods {
		if _, isWarned := c.warned.Get(pod.UID); !isWarned && !hasNode(pod) {
			c.warned.Set(pod.UID, nil, warnInterval)
			c.events.Eventf(pod, corev1.EventTypeWarning, schema.ReasonShareTemplateFailed,
				"Cannot create the ResourceClaimTemplate %s: %v", template, err)
		}
	}
}

func hasNode(pod *corev1.Pod) bool { return pod.Spec.NodeName != "" }

// ignoreGone drops the error of a deletion whose object has gone or changed.
func ignoreGone(err error) error {
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return nil
	}
	return err
}
