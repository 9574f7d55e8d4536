package shares

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes/fake"
	clienttesting "k8s.io/client-go/testing"
	"k8s.io/utils/clock"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/pkg/gpu"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	namespace = "team"
	tenGi     = "gpupack-share-10240mi"
	half      = "gpupack-share-500000ppm"
)

// cluster runs the controller on a fake API server, in a synctest bubble.
type cluster struct {
	*fake.Clientset
	t *testing.T
	// admit stands for the API server's admission of a template.
	admit func(*resourceapi.ResourceClaimTemplate) error
}

func inCluster(t *testing.T, test func(*cluster)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		c := &cluster{Clientset: fake.NewSimpleClientset(), t: t,
			admit: func(*resourceapi.ResourceClaimTemplate) error { return nil }}
		c.PrependReactor("create", "resourceclaimtemplates", func(action clienttesting.Action) (bool, runtime.Object, error) {
			create := action.(clienttesting.CreateActionImpl)
			err := c.admit(create.Object.(*resourceapi.ResourceClaimTemplate))
			return err != nil || len(create.CreateOptions.DryRun) > 0, create.Object, err
		})
		factory := informers.NewSharedInformerFactory(c, 0)
		controller, err := NewController(c, factory, clock.RealClock{})
		c.must(err)
		ctx, cancel := context.WithCancel(t.Context())
		defer factory.Shutdown()
		defer cancel()
		factory.StartWithContext(ctx)
		go controller.Run(ctx)
		c.pass(time.Second)
		test(c)
	})
}

func (c *cluster) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c *cluster) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (c *cluster) add(object runtime.Object) {
	c.t.Helper()
	c.must(c.Tracker().Add(object))
	c.pass(2 * settleTime)
}

// addPod adds a pod whose claim has the pod's name.
func (c *cluster) addPod(name, template string) {
	pod := lab.NewPod(name, lab.ClaimTemplate(template))
	pod.Namespace = namespace
	pod.Status.ResourceClaimStatuses = []corev1.PodResourceClaimStatus{{Name: template, ResourceClaimName: &name}}
	c.add(pod)
}

func (c *cluster) addNode(name string, machine *gpu.Machine) {
	for _, slice := range objects.Slices(name, machine, false) {
		c.add(slice)
	}
}

// template returns nil if there is none.
func (c *cluster) template(name string) *resourceapi.ResourceClaimTemplate {
	template, err := c.ResourceV1().ResourceClaimTemplates(namespace).Get(c.t.Context(), name, metav1.GetOptions{})
	if err != nil {
		return nil
	}
	return template
}

func (c *cluster) wantEvent(text string) {
	c.t.Helper()
	events, err := c.CoreV1().Events(namespace).List(c.t.Context(), metav1.ListOptions{})
	c.must(err)
	if !slices.ContainsFunc(events.Items, func(e corev1.Event) bool { return strings.Contains(e.Message, text) }) {
		c.t.Errorf("no Event says %q: %v", text, events.Items)
	}
}

func TestATemplateLastsWhileItIsUsed(t *testing.T) {
	inCluster(t, func(c *cluster) {
		c.add(&resourceapi.ResourceClaimTemplate{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "own"}})
		c.addPod("pod", tenGi)
		c.must(c.ResourceV1().ResourceClaimTemplates(namespace).Delete(c.t.Context(), tenGi, metav1.DeleteOptions{}))
		c.pass(2 * keepUnused)
		c.must(c.CoreV1().Pods(namespace).Delete(c.t.Context(), "pod", metav1.DeleteOptions{}))
		if c.pass(keepUnused - time.Minute); c.template(tenGi) == nil {
			c.t.Error("the template was not made again, or went too soon")
		}
		if c.pass(2 * time.Minute); c.template(tenGi) != nil || c.template("own") == nil {
			c.t.Error("want the unused template gone, and the tenant's own kept")
		}
	})
}

func TestASquattedNameIsTakenBack(t *testing.T) {
	inCluster(t, func(c *cluster) {
		c.add(&resourceapi.ResourceClaimTemplate{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: tenGi},
			Spec:       resourceapi.ResourceClaimTemplateSpec{Spec: objects.Claim("", objects.GPUs(8)).Spec},
		})
		c.addPod("pod", tenGi)
		got := c.template(tenGi).Spec.Spec.Devices.Requests[0].Exactly
		memory := got.Capacity.Requests[schema.CapacityMemory]
		if got.DeviceClassName != schema.ClassShare || memory.String() != "10Gi" {
			c.t.Errorf("the template asks for %v", got)
		}
	})
}

func TestATemplateThatAdmissionChangesIsKept(t *testing.T) {
	inCluster(t, func(c *cluster) {
		c.admit = func(template *resourceapi.ResourceClaimTemplate) error {
			template.Spec.Labels = map[string]string{"team": "a"}
			return nil
		}
		c.addPod("pod", tenGi)
		if slices.ContainsFunc(c.Actions(), func(a clienttesting.Action) bool { return a.GetVerb() == "delete" }) {
			c.t.Error("the template was replaced")
		}
	})
}

func TestARefusedTemplateIsReportedAndTriedAgain(t *testing.T) {
	inCluster(t, func(c *cluster) {
		until := time.Now().Add(time.Minute)
		c.admit = func(*resourceapi.ResourceClaimTemplate) error {
			if time.Now().Before(until) {
				return errors.New("exceeded quota")
			}
			return nil
		}
		c.addPod("pod", tenGi)
		c.wantEvent("exceeded quota")
		if c.pass(time.Minute + maxRetryDelay); c.template(tenGi) == nil {
			c.t.Error("there is no template")
		}
	})
}

func TestAFractionFollowsTheClustersGPUs(t *testing.T) {
	// The simulator needs a real clock.
	t4, h200 := objects.Machine(t, "{model: T4, count: 1}"), objects.Machine(t, "{model: H200, count: 1}")
	inCluster(t, func(c *cluster) {
		c.addPod("waiting", half)
		c.addPod("allocated", half)
		c.wantEvent("shares need a node whose mode is dra")
		c.addNode("small", t4)
		for name, allocation := range map[string]*resourceapi.AllocationResult{"waiting": nil, "allocated": {}} {
			c.add(&resourceapi.ResourceClaim{
				ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}, Spec: c.template(half).Spec.Spec,
				Status: resourceapi.ResourceClaimStatus{Allocation: allocation},
			})
		}
		c.addNode("large", h200)
		if got := c.template(half).Spec.Spec.Devices.Requests[0].FirstAvailable; len(got) != 2 {
			c.t.Errorf("got the alternatives %v, want one for each model", got)
		}
		claims, err := c.ResourceV1().ResourceClaims(namespace).List(c.t.Context(), metav1.ListOptions{})
		if err != nil || len(claims.Items) != 1 || claims.Items[0].Name != "allocated" {
			c.t.Errorf("got %v and %v, want only the allocated claim left", claims, err)
		}
	})
}

func TestAWholeGPUTakesAllOfItsEqualShares(t *testing.T) {
	const whole = "gpupack-share-whole"
	h100 := objects.Machine(t, "{model: H100-80GB, count: 1}")
	inCluster(t, func(c *cluster) {
		addDivided := func(node string, mode catalog.ShareMode) {
			c.add(objects.SlicesWithFaults(node, catalog.Inventory{Machine: h100, Mode: mode}, nil, true)[0])
		}
		wantAmounts := func(want ...string) {
			c.t.Helper()
			var got []string
			for _, alternative := range c.template(whole).Spec.Spec.Devices.Requests[0].FirstAvailable {
				amounts := alternative.Capacity.Requests
				got = append(got, fmt.Sprint(new(amounts[schema.CapacityMemory]), " in ", new(amounts[schema.CapacityShares])))
			}
			if !slices.Equal(got, want) {
				c.t.Errorf("the alternatives ask for %q, want %q", got, want)
			}
		}
		c.addPod("waiting", whole)
		c.add(&resourceapi.ResourceClaim{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "waiting"}, Spec: c.template(whole).Spec.Spec,
		})
		addDivided("quarters", 4)
		wantAmounts("81079Mi in 4")
		if _, err := c.ResourceV1().ResourceClaims(namespace).Get(c.t.Context(), "waiting", metav1.GetOptions{}); err == nil {
			c.t.Error("the claim that names no amount was kept")
		}
		addDivided("undivided", 1)
		wantAmounts("81079Mi in 1", "81079Mi in 4")
	})
}
