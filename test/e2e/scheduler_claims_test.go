package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	noDevices = "cannot allocate all claims"
	oneH100   = "model: H100-80GB\ncount: 1\n"
	// slicedH100s has two GPUs that can be sliced on demand, and one fixed MIG device.
	slicedH100s = "model: H100-80GB\ncount: 3\ngpus: [{index: 2, mig: [3g.40gb]}]\n"
)

// Claims outlive each case, so each has nodes and claims of its own names.
func TestSchedulerAllocatesClaims(t *testing.T) {
	t.Parallel()
	// TestSchedulerOnAPINodes can hold the default folder for longer than a test waits for it.
	shared := apicluster.StartApart(t)
	limits := objects.Classes()[0]
	limits.Name, limits.Spec.ExtendedResourceName = "limits", new(string(schema.ResourceGPU))
	shared.Create(limits)
	allowAdminAccess(t, shared.Lab, apicluster.Namespace)
	for _, test := range []struct {
		name string
		run  func(apiNodes)
	}{
		{"after a double allocation", apiNodes.afterDoubleAllocation},
		{"share that is stored and in flight", apiNodes.shareStoredAndInFlight},
		{"beside a profile with the stock plugin", apiNodes.besideStockProfile},
		{"plugin GPU and a claim", apiNodes.pluginGPUAndClaim},
		{"gang with a shared claim", apiNodes.gangWithSharedClaim},
		{"linked gang with a stale claim", apiNodes.linkedGangWithStaleClaim},
		{"claim left by the last leader", apiNodes.claimLeftByLastLeader},
		{"many requests", apiNodes.manyRequests},
		{"no memory", apiNodes.noMemory},
		{"admin access", apiNodes.adminAccess},
		{"old kubelets", apiNodes.oldKubelets},
	} {
		t.Run(test.name, func(t *testing.T) { test.run(apiNodes{shared.Fresh(t), t}) })
	}
}

func allowAdminAccess(t *testing.T, l *lab.Lab, namespace string) {
	t.Helper()
	label := fmt.Appendf(nil, `{"metadata": {"labels": {%q: "true"}}}`, resourceapi.DRAAdminNamespaceLabelKey)
	_, err := l.Kube.CoreV1().Namespaces().Patch(t.Context(),
		namespace, types.MergePatchType, label, metav1.PatchOptions{})
	if err != nil {
		t.Fatal(err)
	}
}

func (c apiNodes) getClaim(name string) *resourceapi.ResourceClaim {
	c.t.Helper()
	claim, err := c.Kube.ResourceV1().ResourceClaims(apicluster.Namespace).Get(c.t.Context(), name, metav1.GetOptions{})
	c.Must(err)
	return claim
}

// createAllocated creates a claim that has a device to itself, and no pod.
func (c apiNodes) createAllocated(name, driver, node, device string) *resourceapi.ResourceClaim {
	c.t.Helper()
	claim := objects.Claim(name, objects.Devices(driver, 1))
	c.Create(claim)
	claim.Status.Allocation = &resourceapi.AllocationResult{
		Devices: resourceapi.DeviceAllocationResult{Results: []resourceapi.DeviceRequestAllocationResult{
			{Request: "r0", Driver: driver, Pool: node, Device: device},
		}},
		NodeSelector: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchFields: []corev1.NodeSelectorRequirement{
				{Key: metav1.ObjectNameField, Operator: corev1.NodeSelectorOpIn, Values: []string{node}},
			},
		}}},
	}
	c.Must(c.Client.Status().Update(c.t.Context(), claim))
	return claim
}

// wantClaim places a pod with a new claim of the same name, and checks its devices.
func (c apiNodes) wantClaim(node string, claim *resourceapi.ResourceClaim, devices string, options ...lab.PodOption) {
	c.t.Helper()
	c.Create(claim)
	c.want(node, claim.Name, append(options, lab.Claim(claim.Name))...)
	var want []string
	for device := range strings.FieldsSeq(devices) {
		want = append(want, node+"/"+device)
	}
	c.wantDevices(claim.Name, want...)
}

func (c apiNodes) wantClaimPending(reason string, claim *resourceapi.ResourceClaim) {
	c.t.Helper()
	c.Create(claim)
	c.wantPending(reason, claim.Name, lab.Claim(claim.Name))
}

// wantBoundAtOnce fails if a binding of one of the pods had to be tried again.
func (c apiNodes) wantBoundAtOnce(node string, pods ...string) {
	c.t.Helper()
	for _, pod := range pods {
		c.Must(lab.Poll(c.t.Context(), "the binding of pod "+pod, func(ctx context.Context) error {
			events, err := c.Kube.CoreV1().Events(apicluster.Namespace).List(ctx,
				metav1.ListOptions{FieldSelector: "involvedObject.name=" + pod})
			if err != nil {
				return err
			}
			err = errors.New("there is no Event yet")
			for _, event := range events.Items {
				if event.Reason != "Scheduled" {
					return lab.Abort(errors.New(event.Message))
				}
				err = nil
			}
			return err
		}))
		if got := c.WaitBound(pod); got != node {
			c.t.Errorf("pod %s went to %s, want %s", pod, got, node)
		}
	}
}

func (c apiNodes) afterDoubleAllocation() {
	c.addDRANodes("model: H100-80GB\ncount: 2\n", "double")
	running := c.createAllocated("double-running", schema.DriverName, "double", "gpu-0")
	refused := c.createAllocated("double-refused", schema.DriverName, "double", "gpu-0")
	c.Run(apicluster.Scheduler{})
	c.wantClaim("double", objects.Claim("double-other", objects.GPUs(1)), "gpu-1")

	c.Must(c.Client.Delete(c.t.Context(), refused))
	c.wantClaimPending(noDevices, objects.Claim("double-next", objects.GPUs(1)))
	c.Must(c.Client.Delete(c.t.Context(), running))
	c.WaitBound("double-next")
}

// While the first pod waits for its network card to be attached, its claim is
// stored in the API and still in flight in the scheduler.
func (c apiNodes) shareStoredAndInFlight() {
	c.addDRANodes(oneH100, "flight")
	nics := objects.NICSlice("flight")
	for i := range nics.Spec.Devices {
		device := &nics.Spec.Devices[i]
		device.BindingConditions, device.BindingFailureConditions = []string{"Attached"}, []string{"Failed"}
	}
	c.Create(nics, objects.Claim("flight", objects.Share("30Gi"), objects.Devices(objects.NICDriver, 1)),
		lab.NewPod("flight", lab.Packed, lab.Claim("flight")))
	c.Run(apicluster.Scheduler{})
	c.Must(lab.Poll(c.t.Context(), "the first allocation", func(context.Context) error {
		if c.getClaim("flight").Status.Allocation == nil {
			return errors.New("the claim has none")
		}
		return nil
	}))
	c.wantClaim("flight", objects.Claim("flight-rest", objects.Share("40Gi")), "gpu-0")
	c.wantClaimPending(noDevices, objects.Claim("flight-excess", objects.Share("20Gi")))

	// The deallocation wakes the waiting pod, but frees nothing until the binding has failed.
	c.Must(c.Kube.CoreV1().Pods(apicluster.Namespace).Delete(c.t.Context(), "flight", metav1.DeleteOptions{}))
	claim := c.getClaim("flight")
	claim.Status = resourceapi.ResourceClaimStatus{}
	c.Must(c.Client.Status().Update(c.t.Context(), claim))
	claim.Finalizers = nil
	c.Must(errors.Join(c.Client.Update(c.t.Context(), claim), c.Client.Delete(c.t.Context(), claim)))
	c.WaitBound("flight-excess")
}

// The other profile has no PreBind, so its allocation stays in flight.
func (c apiNodes) besideStockProfile() {
	c.addDRANodes(oneH100, "profiles")
	c.Run(apicluster.Scheduler{Config: `apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: false}
profiles:
- schedulerName: gpupack
- schedulerName: default-scheduler
  plugins:
    multiPoint: {disabled: [{name: GPUPack}]}
    preBind: {disabled: [{name: DynamicResources}]}
`})
	c.Create(objects.Claim("profiles-first", objects.GPUs(1)))
	c.Create(lab.NewPod("profiles-first", lab.Claim("profiles-first")))
	c.WaitBound("profiles-first")
	c.wantClaimPending(noDevices, objects.Claim("profiles-second", objects.GPUs(1)))
}

func (c apiNodes) pluginGPUAndClaim() {
	c.addPluginNodes(objects.Switched, "mixed")
	c.Create(objects.NICSlice("mixed"), objects.Gang("mixed", 2))
	c.Create(objects.Claim("mixed-nic", objects.Devices(objects.NICDriver, 1)),
		objects.Claim("mixed-gang", objects.Devices(objects.NICDriver, 1)))
	c.Create(lab.NewPod("mixed-a", lab.Packed, lab.GPUs(1), lab.Claim("mixed-gang"), inGroup("mixed")),
		lab.NewPod("mixed-b", lab.Packed, lab.GPUs(1), lab.Claim("mixed-gang"), inGroup("mixed")))
	c.Run(withGangs)
	c.want("mixed", "mixed-new", lab.GPUs(1), lab.Claim("mixed-nic"))
	c.want("mixed", "mixed-allocated", lab.GPUs(1), lab.Claim("mixed-nic"))
	c.wantBoundAtOnce("mixed", "mixed-a", "mixed-b")

	var claims resourceapi.ResourceClaimList
	c.Must(c.Client.List(c.t.Context(), &claims))
	for _, claim := range claims.Items {
		if strings.HasPrefix(claim.GenerateName, "mixed-") {
			c.t.Errorf("claim %s was made for a limit that the device plugin serves", claim.Name)
		}
	}
}

// The stock plugin writes the swapped allocations only if a later member stores
// the shared claim first. So the first member has other claims to store before it.
func (c apiNodes) gangWithSharedClaim() {
	c.addDRANodes(objects.Switched, "swap")
	for i, form := range []string{"swap-claim", "swap-limit"} {
		first := []lab.PodOption{lab.Packed, inGroup(form)}
		for _, name := range numbered(form+"-empty", 8) {
			c.Create(objects.Claim(name))
			first = append(first, lab.Claim(name))
		}
		c.Create(objects.Gang(form, 3), objects.Claim(form, objects.GPUs(1, objects.Index(7-i))))
		c.Create(lab.NewPod(form+"-0", append(first, lab.Claim(form))...))
		for member := 1; member <= 2; member++ {
			name, own := fmt.Sprint(form, "-", member), lab.GPUs(1)
			if form == "swap-claim" {
				c.Create(objects.Claim(name, objects.GPUs(1, objects.Index(member))))
				own = lab.Claim(name)
			}
			c.Create(lab.NewPod(name, lab.Packed, inGroup(form), lab.Claim(form), own))
		}
	}
	c.Run(withGangs)
	for _, name := range []string{"swap-claim-1", "swap-claim-2"} {
		c.WaitBound(name)
	}
	c.wantDevices("swap-claim", "swap/gpu-7")
	c.wantDevices("swap-claim-1", "swap/gpu-1")
	c.wantDevices("swap-claim-2", "swap/gpu-2")
	c.wantBoundAtOnce("swap", "swap-limit-1", "swap-limit-2",
		"swap-limit-0", "swap-claim-0", "swap-claim-1", "swap-claim-2")
	c.wantDevices("swap-limit", "swap/gpu-6")
	for _, name := range []string{"swap-claim", "swap-limit"} {
		if claim := c.getClaim(name); len(claim.Status.ReservedFor) != 3 || len(claim.Finalizers) != 1 {
			c.t.Errorf("claim %s is reserved for %v with finalizers %v, want all three members",
				name, claim.Status.ReservedFor, claim.Finalizers)
		}
	}
}

// This runs under the scheduler's own RBAC, and through the kubelet.
func TestGangSharesAClaim(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, "model: H100-80GB\ncount: 3\n")
	e.Create(objects.Gang("gang", 2), objects.Claim("shared", objects.GPUs(1, objects.Index(2))))
	members := numbered("member", 2)
	for i, name := range members {
		e.Create(objects.Claim(name, objects.GPUs(1, objects.Index(i))),
			lab.NewPod(name, lab.Packed, inGroup("gang"), lab.Claim("shared"), lab.Claim(name)))
	}
	for i, name := range members {
		e.wantGPUs(e.WaitRunning(name), i, 2)
	}
	var events corev1.EventList
	e.Must(e.Client.List(t.Context(), &events, client.InNamespace(e.Namespace),
		client.MatchingFields{"reason": "FailedScheduling"}))
	for _, event := range events.Items {
		if strings.Contains(event.Message, "PreBind") {
			t.Errorf("a binding of %s failed: %s", event.InvolvedObject.Name, event.Message)
		}
	}
}

// The pod's network card is on a node whose linked GPUs do not meet its
// constraint, so the card has to be given up for one on the other node.
func (c apiNodes) linkedGangWithStaleClaim() {
	const rail = "example.com/rail"
	for node, rails := range map[string]int64{"stale-old": 2, "stale-new": 4} {
		machine := objects.Machine(c.t, objects.OneBridge)
		gpus := objects.Slices(node, machine, false)[0]
		for i, device := range gpus.Spec.Devices {
			device.Attributes[rail] = resourceapi.DeviceAttribute{IntValue: new(int64(i) % rails)}
		}
		c.addDRANodes(objects.OneBridge, node)
		c.Must(c.Client.Delete(c.t.Context(), gpus.DeepCopy()))
		c.Create(gpus, objects.NICSlice(node))
	}
	c.createAllocated("stale-nic", objects.NICDriver, "stale-old", "nic-0")
	pair := objects.Claim("stale-pair", objects.GPUs(2))
	pair.Spec.Devices.Constraints = []resourceapi.DeviceConstraint{
		{DistinctAttribute: new(resourceapi.FullyQualifiedName(rail))},
	}
	c.Create(pair, objects.Gang("stale", 1))
	c.Run(withGangs)

	c.Place(lab.NewPod("stale", lab.Packed, inGroup("stale"), needsNVLink, lab.Claim("stale-nic"), lab.Claim("stale-pair")))
	allocation := c.getClaim("stale-nic").Status.Allocation
	if allocation != nil && allocation.Devices.Results[0].Pool == "stale-old" {
		c.t.Fatal("the gang was turned down, and its idle claim was not deallocated")
	}
	c.WaitBound("stale")
	c.wantDevices("stale-pair", "stale-new/gpu-1", "stale-new/gpu-3")
}

// Kubernetes' allocator, left to itself, times out on each of these pods.
func (c apiNodes) manyRequests() {
	c.addDRANodes(objects.Switched, "many-1", "many-2")
	shares := func(count int, memory string) []objects.Request {
		return slices.Repeat([]objects.Request{objects.Share(memory)}, count)
	}
	twoOrOne := objects.Claim("many-alternatives")
	for i := range 8 {
		twoOrOne.Spec.Devices.Requests = append(twoOrOne.Spec.Devices.Requests, resourceapi.DeviceRequest{
			Name: fmt.Sprint("r", i), FirstAvailable: []resourceapi.DeviceSubRequest{
				{Name: "two", DeviceClassName: schema.ClassGPU, Count: 2},
				{Name: "one", DeviceClassName: schema.ClassGPU, Count: 1},
			},
		})
	}
	tight := objects.Claim("many-tight", slices.Concat(shares(8, "30Gi"), shares(8, "45Gi"))...)
	c.Create(objects.Claim("many-unfit", shares(17, "30Gi")...), tight, twoOrOne)
	c.Create(objects.NICSlice("many-1"))
	c.createAllocated("many-nic", objects.NICDriver, "many-1", "nic-0")
	c.Run(apicluster.Scheduler{})

	c.wantPending("cannot allocate all claims", "unfit", lab.Claim("many-unfit"))
	c.wantPending("cannot allocate all claims", "unfit-with-nic", lab.Claim("many-nic"), lab.Claim("many-unfit"))
	c.want("many-1", "tight", lab.Claim(tight.Name))
	c.want("many-2", "alternatives", lab.Claim(twoOrOne.Name))
}

func (c apiNodes) noMemory() {
	c.addDRANodes(slicedH100s, "zero")
	nics := objects.NICSlice("zero")
	nics.Spec.Devices[0].Capacity = map[resourceapi.QualifiedName]resourceapi.DeviceCapacity{
		schema.CapacityMemory: {Value: objects.Count(1)},
	}
	c.Create(nics)
	c.Run(apicluster.Scheduler{})
	// Of a device that is not shared, the amount is only a minimum.
	nic, slice := objects.Share("0"), objects.Share("0")
	nic.DeviceClassName, slice.DeviceClassName = objects.NICDriver, schema.ClassMIG
	c.wantClaim("zero", objects.Claim("zero-nic", nic), "nic-1")
	c.Create(objects.Claim("zero-slice", slice))
	c.want("zero", "zero-slice", lab.Claim("zero-slice"))

	c.wantClaimPending("request r0: capacity.requests.memory must be more than 0",
		objects.Claim("zero", objects.Share("0")))
	c.Must(c.Client.Delete(c.t.Context(), c.getClaim("zero")))
	c.Create(objects.Claim("zero", objects.Share("1Gi")))
	c.WaitBound("zero")
}

// watching asks for admin access to all devices of a class.
func watching(class string) objects.Request {
	return objects.Request{
		DeviceClassName: class, AllocationMode: resourceapi.DeviceAllocationModeAll, AdminAccess: new(true),
	}
}

func (c apiNodes) adminAccess() {
	c.addDRANodes(objects.Pairs, "admin")
	c.Run(apicluster.Scheduler{})
	const all = "gpu-0 gpu-1 gpu-2 gpu-3"
	c.wantClaim("admin", objects.Claim("admin-whole", objects.GPUs(1, objects.Index(0))), "gpu-0")
	c.wantClaim("admin", objects.Claim("admin-monitor", watching(schema.ClassGPU)), all)

	// The pod's other requests are packed and checked as ever.
	c.wantClaim("admin", objects.Claim("admin-linked", watching(schema.ClassGPU), objects.GPUs(2)),
		"gpu-1 gpu-3 gpu-0 gpu-2 gpu-1 gpu-3", needsNVLink)
	c.wantClaim("admin", objects.Claim("admin-share", objects.Share("50Gi"), watching(schema.ClassGPU)),
		"gpu-2 gpu-2 gpu-0 gpu-1 gpu-3")
	c.wantClaimPending(noDevices,
		objects.Claim("admin-excess", watching(schema.ClassGPU), objects.Share("20Gi"), objects.Share("20Gi")))
	c.wantClaim("admin", objects.Claim("admin-rest", objects.Share("20Gi")), "gpu-2")
}

// A leader can end between creating the claim for a pod's limits and allocating it.
func (c apiNodes) claimLeftByLastLeader() {
	c.addDRANodes(oneH100, "left")
	pod, claim := lab.NewPod("left", lab.Packed, lab.GPUs(1)), objects.Claim("left-limits", objects.GPUs(1))
	c.Create(pod)
	claim.Annotations = map[string]string{resourceapi.ExtendedResourceClaimAnnotation: "true"}
	claim.OwnerReferences = []metav1.OwnerReference{
		*metav1.NewControllerRef(pod, corev1.SchemeGroupVersion.WithKind("Pod")),
	}
	c.Create(claim)
	c.Run(apicluster.Scheduler{})
	c.WaitBound("left")
}

func (c apiNodes) oldKubelets() {
	const implicit = corev1.ResourceName(resourceapi.ResourceDeviceClassPrefix + schema.ClassGPU)
	setKubelet := func(name, version string, features ...string) {
		node := &corev1.Node{}
		c.Must(c.Client.Get(c.t.Context(), client.ObjectKey{Name: name}, node))
		node.Status.NodeInfo.KubeletVersion, node.Status.DeclaredFeatures = version, features
		c.Must(c.Client.Status().Update(c.t.Context(), node))
	}
	on := func(name string) lab.PodOption { return lab.OnNode(&lab.Node{Name: name}) }
	c.addDRANodes(objects.Switched, "old-dra", "old-unknown")
	c.addPluginNodes(objects.Switched, "old-plugin")
	setKubelet("old-dra", "v1.35.4-eks-1234")
	setKubelet("old-plugin", "v1.35.4")
	setKubelet("old-unknown", "custom")

	stop := c.Run(apicluster.Scheduler{Flags: []string{"--feature-gates=DRAExtendedResource=true"}})
	c.want("old-dra", "old-vouched", lab.GPUs(1), on("old-dra"))
	stop()

	c.Run(apicluster.Scheduler{})
	c.wantPending("DRAExtendedResource", "old-limit", lab.GPUs(1), on("old-dra"))
	c.wantPending("DRAExtendedResource", "old-implicit", lab.Limit(implicit, 1), on("old-dra"))
	c.wantClaim("old-dra", objects.Claim("old-claim", objects.GPUs(1, objects.Index(7))), "gpu-7", on("old-dra"))
	c.want("old-plugin", "old-plugin", lab.GPUs(1), on("old-plugin"))
	c.want("old-unknown", "old-unknown", lab.GPUs(1), on("old-unknown"))

	setKubelet("old-dra", "v1.36.0-rc.1", "RestartAllContainersOnContainerExits")
	c.WaitBound("old-limit")
	c.WaitBound("old-implicit")
}
