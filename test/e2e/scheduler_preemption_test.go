package e2e

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	schedulingv1beta1 "k8s.io/api/scheduling/v1beta1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/apicluster"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

const (
	oneGPU  = "model: H100-80GB\ncount: 1\n"
	twoGPUs = "model: H100-80GB\ncount: 2\n"

	keptForNominee     = "kept their free devices for a pod that is nominated there"
	claimGoesElsewhere = "a pod that shares the claim is nominated to another node"
	awaitsClaims       = "waiting for the claims of pods that have ended to be deallocated"
)

var (
	urgent   = withPriority("preempting-urgent")
	middling = withPriority("preempting-middling")
	guarded  = labelled("preempting-guarded")
)

// withImpatientGangs shortens the back-off with which each wait of a gang ends.
var withImpatientGangs = apicluster.Scheduler{Flags: withGangs.Flags, Config: `apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
leaderElection: {leaderElect: false}
podMaxBackoffSeconds: 1
`}

func (c apiNodes) preemptingForClaims() {
	c.addPriorities()
	c.Run(withImpatientGangs)
	c.inArenas(
		arenaCase{"lowest", (*arena).lowestVictim},
		arenaCase{"fewest", (*arena).fewestVictims},
		arenaCase{"budget", (*arena).budgetComesFirst},
		arenaCase{"one large share", (*arena).oneLargeShare},
		arenaCase{"MIG", (*arena).migPlacement},
		arenaCase{"links", (*arena).linkedPair},
		arenaCase{"shared claim", (*arena).sharedClaim},
		arenaCase{"preemptors share a claim", (*arena).preemptorsShareAClaim},
		arenaCase{"claim ties preemptors", (*arena).sharedClaimTiesPreemptors},
		arenaCase{"claim is kept", (*arena).sharedClaimIsKept},
		arenaCase{"claim is let go", (*arena).jobOutlivesTheSharer},
		arenaCase{"no use", (*arena).evictionIsOfNoUse},
		arenaCase{"terminating", (*arena).terminatingVictim},
		arenaCase{"CPU", (*arena).preemptingForCPU},
		arenaCase{"MIG is kept", (*arena).migPlacementIsKept},
		arenaCase{"two at once", (*arena).twoPreemptors},
		arenaCase{"other driver", (*arena).otherDriversDevice},
		arenaCase{"job in a rack", (*arena).jobInRack},
		arenaCase{"gang of small pods", (*arena).gangOfSmallPods},
		arenaCase{"gang of shares", (*arena).gangOfShares},
		arenaCase{"gang in a rack", (*arena).linkedGangInRack},
		arenaCase{"gang with network cards", (*arena).gangWithNICs},
		arenaCase{"gang too large", (*arena).gangTooLarge},
		arenaCase{"gang as victim", (*arena).gangAsVictim},
	)
}

func (a *arena) lowestVictim() {
	a.addNodes(twoGPUs, "a", "b")
	a.run("a0", "a", whole(0), middling)
	a.run("a1", "a", whole(1), urgent)
	a.run("b0", "b", whole(0), middling)
	a.run("b1", "b", whole(1))
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent)
	a.wantPreempts("b", "b1")
}

func (a *arena) fewestVictims() {
	a.addNodes(objects.Pairs, "a", "b")
	for gpu := range 4 {
		a.run(fmt.Sprint("a", gpu), "a", whole(gpu))
	}
	a.run("pair", "b", whole(0, 1))
	a.run("b2", "b", whole(2))
	a.run("b3", "b", whole(3))
	a.sync()
	a.submit("urgent", objects.GPUs(2), urgent)
	a.wantPreempts("b", "pair")
}

func (a *arena) budgetComesFirst() {
	a.addNodes(twoGPUs, "a")
	a.run("guarded", "a", whole(0), guarded)
	a.run("middling-1", "a", shareOf(1, "40Gi"), middling)
	a.run("middling-2", "a", shareOf(1, "40Gi"), middling)
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent)
	a.wantPreempts("a", "middling-1", "middling-2")
}

// Upstream would spare the large share, which has run longest, and evict the four small ones.
func (a *arena) oneLargeShare() {
	a.addNodes(twoGPUs, "a")
	a.run("large", "a", shareOf(0, "60Gi"))
	a.patchStatus(a.pod(a.named("large")), `{"startTime": "2020-01-01T00:00:00Z"}`)
	a.run("beside", "a", shareOf(0, "20Gi"))
	for _, name := range numbered("small", 5) {
		a.run(name, "a", shareOf(1, "15Gi"))
	}
	a.sync()
	a.submit("urgent", objects.Share("55Gi"), urgent)
	a.wantPreempts("a", "large")
}

// migAt is the device of a profile that starts at a slice of GPU 0.
func (a *arena) migAt(profile string, start int) holding {
	prefix, suffix := "gpu-0-mig-"+strings.ReplaceAll(profile, ".", "")+"-", fmt.Sprint("-", start)
	for _, slice := range objects.Slices("any", objects.Machine(a.t, oneGPU), true) {
		for _, device := range slice.Spec.Devices {
			if strings.HasPrefix(device.Name, prefix) && strings.HasSuffix(device.Name, suffix) {
				return holding{devices: []string{device.Name}}
			}
		}
	}
	a.t.Fatalf("no device is named %s*%s", prefix, suffix)
	return holding{}
}

// Sparing the smallest pod first would cost the two on the GPU's other half.
func (a *arena) migPlacement() {
	a.addNodes(oneGPU, "a")
	a.run("left-1", "a", a.migAt("2g.20gb", 0))
	a.run("left-2", "a", a.migAt("2g.20gb", 2))
	a.run("right", "a", a.migAt("1g.10gb", 5))
	a.sync()
	a.submit("urgent", objects.MIG("3g.40gb"), urgent)
	a.wantPreempts("a", "right")
}

// GPUs 0 and 1 are free, but each is linked to one that is taken.
func (a *arena) linkedPair() {
	a.addNodes(objects.Pairs, "a")
	a.run("on-2", "a", whole(2), middling)
	a.run("on-3", "a", whole(3))
	a.sync()
	a.submit("urgent", objects.GPUs(2), urgent, needsNVLink)
	a.waitNominated("urgent")
	a.submit("first", objects.GPUs(1))
	a.wantOn("a", "first")
	a.wantDevices(a.named("first"), a.named("a/gpu-0"))
	a.submit("second", objects.GPUs(1))
	a.waitRefused("second", keptForNominee)
	a.wantPreempts("a", "on-3")
}

// A victim's replacement names the same claim, and would keep it allocated.
func (a *arena) sharedClaim() {
	a.addNodes(twoGPUs, "a")
	a.run("with-urgent", "a", whole(0))
	a.join("its-partner", "a", "with-urgent", urgent)
	a.run("shared-1", "a", whole(1), middling)
	a.join("shared-2", "a", "shared-1")
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent)
	a.waitNominated("urgent")
	a.Create(a.newPod("replacement", lab.Claim(a.named("shared-1"))))
	a.waitRefused("replacement", keptForNominee)
	a.wantPreempts("a", "shared-1", "shared-2")
}

// The claim needs one GPU, however many nominees name it.
func (a *arena) preemptorsShareAClaim() {
	a.addNodes(twoGPUs, "a")
	a.run("on-0", "a", whole(0))
	a.run("on-1", "a", whole(1), middling)
	a.sync()
	common := a.claiming("common", objects.GPUs(1))
	a.Create(a.newPod("first", urgent, common), a.newPod("second", urgent, common))
	a.waitNominated("first", "second")
	a.wantTerminating("on-0")
	a.end("on-0")()
	a.wantOn("a", "first", "second")
	a.wantTerminating()
}

// The second pod has a cheaper victim on node b, but the claim will be allocated on node a.
func (a *arena) sharedClaimTiesPreemptors() {
	a.addNodes(oneGPU, "a", "b")
	a.run("on-a", "a", whole(0))
	a.run("has-the-port", "a", holding{}, guarded, withHostPort)
	a.run("on-b", "b", whole(0), middling)
	a.sync()
	common := a.claiming("common", objects.GPUs(1))
	a.Create(a.newPod("first", urgent, common))
	a.waitNominated("first")
	a.Create(a.newPod("second", urgent, common, withHostPort))
	a.waitNominated("second")
	a.wantTerminating("has-the-port", "on-a")
	a.end("has-the-port", "on-a")()
	a.wantOn("a", "first", "second")
	a.wantTerminating()
}

// The other pods fit node b at once, but would take the claim to where the preemptor cannot go.
func (a *arena) sharedClaimIsKept() {
	a.addNodes(oneGPU, "a", "b")
	a.run("victim", "a", whole(0))
	a.run("has-the-port", "b", holding{}, urgent, withHostPort)
	a.sync()
	common := a.claiming("common", objects.GPUs(1))
	a.Create(a.newPod("urgent", urgent, common, withHostPort))
	a.waitNominated("urgent")
	a.Create(a.newPod("other", common), a.newPod("nominated-too", middling, common))
	a.waitRefused("other", claimGoesElsewhere)
	a.waitNominated("nominated-too")
	a.wantTerminating("victim")
	deallocate := a.end("victim")
	a.waitRefused("urgent", awaitsClaims)
	a.waitRefused("nominated-too", awaitsClaims)
	deallocate()
	a.wantOn("a", "urgent", "other", "nominated-too")
}

// Rack y has room, but the Job's claim is to be allocated in rack x until the preemptor is deleted.
func (a *arena) jobOutlivesTheSharer() {
	a.addNodes(oneGPU, "x1", "y1")
	a.run("victim", "x1", whole(0))
	a.run("has-the-port", "y1", holding{}, urgent, withHostPort)
	a.sync()
	common := a.claiming("common", objects.GPUs(1))
	a.Create(a.newPod("urgent", urgent, common, withHostPort))
	a.waitNominated("urgent")
	job := objects.Job(lab.NewPod(a.named("job"), withinRack), 2)
	a.Create(job)
	for _, name := range []string{"first", "second"} {
		a.Create(a.newPod(name, common, withinRack, objects.OwnedBy(job)))
		a.waitPod(name, "refused", func(pod *corev1.Pod) bool { return refusalOf(pod) != "" })
	}
	a.remove(a.named("urgent"))
	a.wantOn("y", "first", "second")
}

func withHostPort(pod *corev1.Pod) {
	pod.Spec.Containers[0].Ports = []corev1.ContainerPort{{ContainerPort: 8080, HostPort: 8080}}
}

// On each node something outlasts the pods of lower priority.
func (a *arena) evictionIsOfNoUse() {
	a.addNodes(twoGPUs, "equal", "reserved", "own")
	a.run("equal-0", "equal", whole(0))
	a.run("equal-1", "equal", shareOf(1, "1Gi"), urgent)
	a.run("reserved", "reserved", whole(0, 1))
	claim := a.claims[a.named("reserved")]
	claim.Status.ReservedFor = append(claim.Status.ReservedFor, resourceapi.ResourceClaimConsumerReference{
		APIGroup: schedulingv1.GroupName, Resource: "podgroups", Name: "group", UID: "group",
	})
	a.UpdateStatus(claim)
	a.run("own", "own", whole(0))
	a.run("beside-own", "own", whole(1), urgent)
	a.sync()
	a.submit("urgent", objects.GPUs(2), urgent)
	a.submit("joining", objects.GPUs(1), urgent, lab.Claim(a.named("own")))
	a.waitRefused("urgent", "cannot allocate all claims")
	a.waitRefused("joining", "cannot allocate all claims")
	for _, name := range []string{"urgent", "joining"} {
		if node := a.pod(a.named(name)).Status.NominatedNodeName; node != "" {
			a.t.Errorf("pod %s is nominated to %s", name, node)
		}
	}
	a.wantTerminating()
}

// Upstream would evict the running pod, whose priority is lower.
func (a *arena) terminatingVictim() {
	a.addNodes(twoGPUs, "a", "b")
	a.run("a", "a", whole(0, 1))
	a.run("leaving", "b", whole(0), middling)
	a.run("running", "b", whole(1))
	a.Must(a.Client.Delete(a.t.Context(), a.pod(a.named("leaving"))))
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent)
	a.wantPreempts("b", "leaving")
}

// The urgent pod needs one of the two free GPUs, so others may have one.
func (a *arena) preemptingForCPU() {
	a.addNodes(twoGPUs, "a")
	a.run("hog", "a", holding{}, withCPUs(40))
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent, withCPUs(30))
	a.waitNominated("urgent")
	a.wantTerminating("hog")
	noCPU := withCPUs(0)
	a.submit("first", objects.GPUs(1), noCPU)
	a.wantOn("a", "first")
	a.submit("second", objects.Share("1Gi"), noCPU)
	a.waitRefused("second", keptForNominee)

	// Its room is free again when it goes.
	a.remove(a.named("urgent"))
	a.wantOn("a", "second")
}

// What is kept overlaps the victim's device, which must not stop claims on the other GPU.
func (a *arena) migPlacementIsKept() {
	a.addNodes(twoGPUs, "a")
	a.run("victim", "a", a.migAt("1g.10gb", 0))
	a.sync()
	a.submit("urgent", objects.GPUs(1, objects.Index(0)), urgent)
	a.waitNominated("urgent")
	a.submit("other", objects.MIG("7g.80gb"))
	a.wantOn("a", "other")
	a.submit("small", objects.MIG("1g.10gb"))
	a.waitRefused("small", keptForNominee)
	a.wantPreempts("a", "victim")
}

func (a *arena) twoPreemptors() {
	a.addNodes(objects.Pairs, "a")
	for gpu, priority := range []lab.PodOption{withPriority(""), middling, withPriority(""), middling} {
		a.run(fmt.Sprint("on-", gpu), "a", whole(gpu), priority)
	}
	a.sync()
	a.Create(a.newPod("first", urgent, a.claiming("first", objects.GPUs(1))),
		a.newPod("second", urgent, a.claiming("second", objects.GPUs(1))))
	a.waitNominated("first", "second")
	a.wantTerminating("on-0", "on-2")
	a.end("on-0", "on-2")()
	a.wantOn("a", "first", "second")
	a.wantTerminating()
}

// The GPUs are free, and the network cards are not.
func (a *arena) otherDriversDevice() {
	a.addNodes(twoGPUs, "a")
	a.Create(objects.NICSlice(a.named("a")))
	a.runWithNIC("victim", "nic-0")
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent, a.claiming("nics", objects.Devices(objects.NICDriver, 2)))
	a.waitNominated("urgent")
	a.submit("other", objects.Devices(objects.NICDriver, 1))
	a.waitRefused("other", keptForNominee)
	a.wantPreempts("a", "victim")
}

// Rack x has the cheapest victim, but no room for both pods. Rack z has one node free, and a dear victim.
func (a *arena) jobInRack() {
	a.addNodes(oneGPU, "x1", "x2", "y1", "y2", "z1", "z2")
	a.run("x1", "x1", whole(0))
	a.run("x2", "x2", whole(0), urgent)
	a.run("y1", "y1", whole(0), middling)
	a.run("y2", "y2", whole(0))
	a.run("z2", "z2", whole(0), guarded)
	a.sync()
	job := objects.Job(lab.NewPod(a.named("job"), withinRack), 2)
	a.Create(job)
	for _, name := range []string{"first", "second"} {
		a.submitFromTemplate(name, objects.GPUs(1), urgent, withinRack, objects.OwnedBy(job))
	}
	a.waitNominated("first", "second")
	a.wantTerminating("y1", "y2")
	deallocate := a.end("y1", "y2")
	a.waitRefused("first", awaitsClaims)
	a.waitRefused("second", awaitsClaims)
	deallocate()
	a.wantOn("y", "first", "second")
	a.wantTerminating()
}

// For each pod alone, a victim of one GPU would be cheapest.
func (a *arena) gangOfSmallPods() {
	a.addNodes(objects.Pairs, "a", "b")
	for gpu := range 4 {
		a.run(fmt.Sprint("a", gpu), "a", whole(gpu))
	}
	a.run("b0", "b", whole(0))
	a.run("large", "b", whole(1, 2, 3))
	a.sync()
	a.wantGangPreempts(a.submitGang(3, objects.GPUs(1)), "b", "large")
}

func (a *arena) gangOfShares() {
	a.addNodes(twoGPUs, "a")
	for _, name := range numbered("small", 4) {
		a.run(name, "a", shareOf(0, "18Gi"))
	}
	a.run("large", "a", shareOf(1, "50Gi"))
	a.patchStatus(a.pod(a.named("large")), `{"startTime": "2020-01-01T00:00:00Z"}`)
	a.run("beside", "a", shareOf(1, "10Gi"))
	a.sync()
	pods := a.submitGang(2, objects.Share("30Gi"))
	a.waitNominated(pods...)
	a.submit("other", objects.Share("15Gi"))
	a.waitRefused("other", keptForNominee)
	a.wantGangPreempts(pods, "a", "large")
}

// Only GPUs 1 and 3 of a node are linked.
func (a *arena) linkedGangInRack() {
	a.addNodes(objects.OneBridge, "x1", "x2", "y1", "y2")
	a.run("x2", "x2", whole(3), middling)
	a.run("y1-0", "y1", whole(0))
	a.run("y1-1", "y1", whole(1))
	a.run("y2-2", "y2", whole(2))
	a.run("y2-3", "y2", whole(3))
	a.sync()
	a.wantGangPreempts(a.submitGang(2, objects.GPUs(2), needsNVLink, withinRack), "y", "y1-1", "y2-3")
}

// The model knows only GPUs, so the allocator must tell that the second pod needs the card's holder to go.
func (a *arena) gangWithNICs() {
	a.addNodes(objects.Pairs, "a")
	a.Create(objects.NICSlice(a.named("a")))
	a.run("on-0", "a", whole(0), middling)
	a.run("on-1", "a", whole(1), middling)
	a.run("on-2", "a", whole(2))
	a.runWithNIC("with-nic", "nic-0")
	a.run("bystander", "a", holding{})
	a.sync()
	a.wantGangPreempts(a.submitGangWithNICs(), "a", "on-2", "with-nic")
}

// Each of its pods alone would fit in the place of a victim.
func (a *arena) gangTooLarge() {
	a.addNodes(twoGPUs, "a")
	a.Create(objects.NICSlice(a.named("a")))
	a.run("on-0", "a", whole(0))
	a.run("on-1", "a", whole(1))
	a.runWithNIC("with-nic", "nic-0")
	a.runWithNIC("stays", "nic-1", urgent)
	a.sync()
	for _, pod := range a.submitGangWithNICs() {
		a.waitPod(pod, "refused", func(pod *corev1.Pod) bool { return refusalOf(pod) != "" })
		if node := a.pod(a.named(pod)).Status.NominatedNodeName; node != "" {
			a.t.Errorf("pod %s is nominated to %s", pod, node)
		}
	}
	a.wantTerminating()
}

// One pod of the gang would do, but takes the others along.
func (a *arena) gangAsVictim() {
	a.addNodes(oneGPU, "a", "b", "c", "d")
	gang := objects.Gang(a.named("gang"), 3)
	gang.Spec.DisruptionMode = &schedulingv1beta1.DisruptionMode{All: &schedulingv1beta1.AllDisruptionMode{}}
	a.Create(gang)
	for _, node := range []string{"a", "b", "c"} {
		a.run(node, node, whole(0), inGroup(gang.Name))
	}
	a.run("d1", "d", shareOf(0, "1Gi"))
	a.run("d2", "d", shareOf(0, "1Gi"))
	a.sync()
	a.submit("urgent", objects.GPUs(1), urgent)
	a.wantPreempts("d", "d1", "d2")
}

// These preemptors have limits that DRA serves.
func (c apiNodes) preemptingAcrossRestarts() {
	c.addPriorities()
	class := objects.Classes()[0]
	class.Name, class.Spec.ExtendedResourceName = "preempting", new(string(schema.ResourceGPU))
	c.Create(class)
	defer c.Delete(class)
	c.inArenas(arenaCase{"restart", (*arena).restart}, arenaCase{"gang restart", (*arena).gangRestart})
}

// The scheduler restarts while the victim terminates, and again while its claim outlasts it.
func (a *arena) restart() {
	a.addNodes(twoGPUs, "a", "b")
	a.run("victim", "a", whole(0))
	a.run("next-best", "b", whole(0, 1), middling)
	stop := a.Run(apicluster.Scheduler{})
	a.Create(a.newPod("urgent", urgent, lab.GPUs(2)))
	a.waitNominated("urgent")
	a.wantTerminating("victim")
	stop()

	a.submit("during-grace", objects.GPUs(1))
	stop = a.Run(apicluster.Scheduler{})
	a.waitRefused("during-grace", keptForNominee)
	stop()

	deallocate := a.end("victim")
	a.Create(a.newPod("after-grace", lab.GPUs(1)))
	a.Run(apicluster.Scheduler{})
	a.waitRefused("urgent", awaitsClaims)
	a.waitRefused("after-grace", keptForNominee)
	deallocate()
	a.wantOn("a", "urgent")
	a.wantTerminating()
}

// The gang's two pods have one GPU each, and share a claim for a third.
func (a *arena) gangRestart() {
	a.addNodes(objects.Pairs, "a")
	a.run("on-0", "a", whole(0))
	a.run("on-1", "a", whole(1), middling)
	a.run("on-2", "a", whole(2))
	stop := a.Run(withImpatientGangs)
	gang, pods := a.addGang(2)
	common := a.claiming("common", objects.GPUs(1))
	for _, name := range pods {
		a.Create(a.newPod(name, gang, common, lab.GPUs(1)))
	}
	a.waitNominated(pods...)
	a.wantTerminating("on-0", "on-2")
	stop()

	a.submit("other", objects.GPUs(1))
	a.Run(withImpatientGangs)
	a.waitRefused("other", keptForNominee)
	a.wantGangPreempts(pods, "a", "on-0", "on-2")
}

func urgentOn(e draEnv) lab.PodOption {
	name := e.Namespace + "-urgent"
	e.Create(&schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: name}, Value: 1000})
	e.Eventually("admission to know "+name, func(ctx context.Context) error {
		_, err := e.Kube.CoreV1().Pods(e.Namespace).Create(ctx, lab.NewPod("p", withPriority(name)),
			metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		return err
	})
	return withPriority(name)
}

// A Deployment has all GPUs through limits, and replaces each victim at once. Four urgent pods of four
// kinds need the GPUs of two of its pods.
func TestSchedulerPreemptsOnADRANode(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, objects.Switched)
	filler := lab.NewPod("filler", lab.Packed, lab.OnNode(e.DRA[0]), lab.GPUs(2), labelled("filler"))
	e.Create(&appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: filler.Name},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(4)), Selector: selecting("filler"),
			Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: filler.Labels}, Spec: filler.Spec},
		},
	})
	waitFillers := func(count int) (running []string) {
		e.Eventually(fmt.Sprint(count, " fillers to run"), func(ctx context.Context) error {
			pods, err := e.Kube.CoreV1().Pods(e.Namespace).List(ctx,
				metav1.ListOptions{LabelSelector: "app=filler", FieldSelector: "status.phase=Running"})
			if err != nil || len(pods.Items) != count {
				return errors.Join(err, errors.New("another number does"))
			}
			for i := range pods.Items {
				running = append(running, pods.Items[i].Name)
			}
			return nil
		})
		return running
	}
	before, isUrgent := waitFillers(4), urgentOn(e)

	e.submit("whole", draGPU(), lab.Packed, isUrgent)
	e.submit("share", draShare("10Gi"), lab.Packed, isUrgent)
	e.submit("slice", draSlice("1g.10gb"), lab.Packed, isUrgent)
	e.Create(lab.NewPod("limit", lab.Packed, lab.OnNode(e.DRA[0]), lab.GPUs(1), isUrgent))
	for _, name := range []string{"whole", "share", "slice", "limit"} {
		e.WaitRunning(name)
	}
	for _, name := range waitFillers(2) {
		if !slices.Contains(before, name) {
			t.Errorf("pod %s has taken the place of a victim that was not needed", name)
		}
	}
}

// `make test-skew` runs this on the oldest supported Kubernetes, which has neither shares nor gangs.
func TestSchedulerSkewPreemptsForAClaim(t *testing.T) {
	t.Parallel()
	e := newDRAEnv(t, twoGPUs)
	e.run("victim", draGPU("count: 2"), lab.Packed)
	e.submit("waiting", draGPU(), lab.Packed)
	e.WaitUnschedulable("waiting")
	e.run("urgent", draGPU("count: 2"), lab.Packed, urgentOn(e))
	if node := e.Pod("waiting").Spec.NodeName; node != "" {
		t.Errorf("the pod that waited first was given node %s", node)
	}
}
