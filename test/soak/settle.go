package soak

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/soak/check"
)

// What the DRA driver, and the kubelet, keep of a prepared claim.
const (
	checkpoints       = stateDir + "/dra/claims/*.json"
	markers           = stateDir + "/dra/mig/*/*"
	claimSpecs        = "/run/cdi/gpupack.io-claim*"
	kubeletCheckpoint = "/var/lib/kubelet/dra_manager_state"
)

// settle stops the faults and the turnover of jobs, and checks what must hold
// afterwards. It leaves the cluster idle.
func (s *soak) settle() {
	s.logf("Repairing everything")
	if s.switched != nil {
		s.switchBack()
	}
	for len(s.unhealthy) > 0 {
		s.repairAndWait(s.unhealthy[0])
	}
	// Jobs keep finishing during this wait, because a change of mode waits for the node's pods to end.
	s.waitFor("every node to be back in its mode", s.handovers)
	s.load.feed(nil)
	s.Must(s.WaitReady(s.T.Context()))
	s.logf("Waiting for every pod that fits")
	s.waitFor("every pod that fits to run", s.stuckJobs)

	// A GPU that can no longer be scheduled is noticed only when every GPU is requested.
	s.logf("Asking for every GPU")
	s.load.clear()
	for _, n := range s.nodes {
		name := fmt.Sprintf("all-of-%s-%d", n.Name, s.checker.Counts().Ran)
		all := newJob(name, shape{ask: check.Ask{Limit: true, GPUs: wholeGPUs}}, lab.OnNode(n.Node))
		all.mustRun = true
		s.load.submit(all)
	}
	s.waitFor("every GPU to be handed out", s.stuckJobs)

	s.logf("Deleting everything")
	s.load.clear()
	s.waitFor("nothing to be left", s.leftovers)
	s.logf("Nothing is left")
}

// handovers finds the nodes that are not yet back in their mode.
func (s *soak) handovers(ctx context.Context) error {
	var errs []error
	for _, n := range s.nodes {
		gpuNode, err := n.GPUNode(ctx)
		if err != nil {
			return err
		}
		if gpuNode.Status.Mode != n.Mode {
			errs = append(errs, check.FitsRuns.Violated("%s is in mode %s: %v",
				n.Name, gpuNode.Status.Mode, gpuNode.Status.Conditions))
		}
	}
	return errors.Join(errs...)
}

// stuckJobs finds the pods that should be running, or gone, and are not.
func (s *soak) stuckJobs(ctx context.Context) error {
	snapshots := map[*node]*check.Snapshot{}
	for _, n := range s.nodes {
		snapshot, err := n.snapshot(ctx)
		if err != nil {
			return err
		}
		snapshots[n] = snapshot
	}
	return s.load.stuck(func(j *job, needsDRA bool) (room int) {
		for n, snapshot := range snapshots {
			if isDRA := n.Mode == v1alpha1.ModeDRA; (isDRA || !needsDRA) && !s.load.isClosedTo(n.Name, j) {
				room += s.checker.Room(snapshot, j.ask, isDRA)
			}
		}
		return room
	})
}

func (l *load) stuck(room func(j *job, needsDRA bool) int) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	var errs []error
	for _, j := range l.jobs {
		if j.ending {
			errs = append(errs, check.NothingLeft.Violated("job %s has not ended", j.name))
			continue
		}
		var unbound []string
		for _, name := range j.pods {
			switch pod := l.pods[name]; {
			case l.checker.Running(name):
			case pod == nil:
				errs = append(errs, errors.Join(fmt.Errorf("pod %s does not exist", name), l.err))
			case pod.Spec.NodeName != "" || j.mustRun:
				errs = append(errs, check.FitsRuns.Violated("pod %s is %s", name, lab.Describe(pod)))
			default:
				unbound = append(unbound, name)
			}
		}
		// After a failed binding to a DRA node, a pod with a limit can only go to DRA nodes.
		needsDRA := slices.ContainsFunc(unbound, func(name string) bool {
			return l.pods[name].Status.ExtendedResourceClaimStatus != nil
		})
		if len(unbound) > 0 && room(j, needsDRA) >= len(unbound) {
			errs = append(errs, check.FitsRuns.Violated("there is room for %v, but the first is %s",
				unbound, lab.Describe(l.pods[unbound[0]])))
		}
	}
	return errors.Join(errs...)
}

// leftovers finds what remains of jobs that have all been deleted.
func (s *soak) leftovers(ctx context.Context) error {
	var claims resourceapi.ResourceClaimList
	errs := []error{
		s.stuckJobs(ctx), s.load.leftoverHolds(), s.Client.List(ctx, &claims, client.InNamespace(s.Namespace)),
	}
	for _, claim := range claims.Items {
		errs = append(errs, check.NothingLeft.Violated("claim %s exists", claim.Name))
	}
	for _, n := range s.nodes {
		left, err := n.leftovers(ctx)
		errs = append(errs, err)
		for _, what := range left {
			errs = append(errs, check.NothingLeft.Violated("%s has %s", n.Name, what))
		}
	}
	return errors.Join(errs...)
}

func (n *node) leftovers(ctx context.Context) ([]string, error) {
	snapshot, snapshotErr := n.snapshot(ctx)
	gpuNode, gpuNodeErr := n.GPUNode(ctx)
	files, err := n.files(ctx, checkpoints, stateDir+"/dra/claims/.*", markers, claimSpecs)
	if err := errors.Join(snapshotErr, gpuNodeErr, err); err != nil {
		return nil, err
	}
	var left []string
	if err := n.CheckSharingUndone(); err != nil {
		left = append(left, "what sharing changed: "+err.Error())
	}
	for _, file := range files {
		left = append(left, "the file "+filepath.Join(filepath.Base(filepath.Dir(file)), filepath.Base(file)))
	}
	// A kubelet that has prepared no claim may have no file.
	if entries, _ := os.ReadFile(n.DiskPath(kubeletCheckpoint)); strings.Contains(string(entries), n.namespace) {
		left = append(left, "a claim in "+kubeletCheckpoint)
	}
	for _, c := range snapshot.Containers {
		left = append(left, "a container of "+c.Pod)
	}
	for index, gpu := range snapshot.GPUs {
		if index < wholeGPUs && gpu.MIGEnabled || index == wholeGPUs && len(gpu.Instances) != fixedInstances {
			left = append(left, fmt.Sprintf("GPU %d in MIG mode with %d instances", index, len(gpu.Instances)))
		}
	}
	for i := range gpuNode.Status.GPUs {
		isHeld := func(d *v1alpha1.DeviceStatus) bool { return len(d.Holders) > 0 }
		if slices.ContainsFunc(schema.Devices(&gpuNode.Status.GPUs[i]), isHeld) {
			left = append(left, fmt.Sprintf("holders of GPU %d in its GPUNode", i))
		}
	}
	return left, nil
}
