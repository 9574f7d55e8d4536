package prepare

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	"tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpupack/gpupack/internal/dra/catalog"
	"github.com/gpupack/gpupack/internal/mps"
	"github.com/gpupack/gpupack/pkg/gpu"
)

const (
	// daemonStartTimeout leaves room to undo the claim within the 45 seconds that the kubelet gives a call.
	daemonStartTimeout = 25 * time.Second
	// daemonEndTimeout leaves most of undoTimeout to the GPU. A daemon ends whether or not it is waited for.
	daemonEndTimeout = 3 * time.Second

	// readyFilePath is where a container has its daemon's [mps.Requests.ReadyFile].
	readyFilePath = "/dev/gpupack-mps-ready"
)

// mpsPreparer asks for the MPS daemons that claims need, and connects containers to them.
type mpsPreparer struct {
	requests *mps.Requests
	// locks is keyed by a daemon's name, and is held while its request is changed.
	locks   keyedMutex[string]
	machine func() *gpu.Machine
	// holders returns the claims that may be in use, and whether those are all.
	holders func() (claims []*Claim, complete bool)
}

// daemons lists the names of the daemons that a claim needs.
func (c *Claim) daemons() (names []string) {
	for i := range c.Grants {
		if client := c.Grants[i].MPS; client != nil && !slices.Contains(names, client.Daemon) {
			names = append(names, client.Daemon)
		}
	}
	return names
}

func (p *mpsPreparer) apply(ctx context.Context, c *call, claim *Claim) error {
	requests, err := p.ask(ctx, c, claim)
	deadline := time.Now().Add(daemonStartTimeout)
	for i := 0; err == nil && i < len(requests); i++ {
		err = p.requests.Await(ctx, requests[i], time.Until(deadline))
	}
	return err
}

func (p *mpsPreparer) ask(ctx context.Context, c *call, claim *Claim) (requests []*mps.Request, err error) {
	for _, name := range claim.daemons() {
		if err := p.locks.lock(ctx, name); err != nil {
			return nil, err
		}
		request, err := p.requestFor(c.MPSHost, claim, name)
		if err == nil {
			request, err = p.requests.Ask(ctx, *request)
		}
		p.locks.unlock(name)
		if err != nil {
			return nil, err
		}
		requests = append(requests, request)
	}
	return requests, nil
}

func (p *mpsPreparer) requestFor(host mps.Host, claim *Claim, name string) (*mps.Request, error) {
	request, standing := &mps.Request{Name: name, Host: host}, p.requests.Get(name)
	if standing != nil {
		request.Host.Root = standing.Host.Root // Containers have its folders, wherever new ones go.
	}
	for i := range claim.Grants {
		grant := &claim.Grants[i]
		if grant.MPS == nil || grant.MPS.Daemon != name {
			continue
		}
		parent, present := findGPU(p.machine(), grant.GPU)
		device := mps.Device{UUID: grant.GPU, MemoryMiB: grant.MPS.MemoryMiB}
		request.ThreadPercent, request.MultiUser = grant.MPS.ThreadPercent, grant.MPS.MultiUser
		switch instance, exists := grant.Instance(&parent); {
		case !present:
			return nil, fmt.Errorf("device %s: %w", grant.Device, errGPUMissing)
		case grant.MPS.OfGPU && standing != nil:
			device, request.ThreadPercent = standing.Devices[0], mps.AllThreads
		case grant.MPS.OfGPU:
			// A limit of all the memory is still read back, and so shows if a tenant has lowered it.
			device.MemoryMiB, request.ThreadPercent = parent.UsableBytes()/mps.Mebibyte, mps.AllThreads
		case grant.Kind == catalog.WholeGPU:
		case !exists:
			return nil, fmt.Errorf("device %s: the MIG instance does not exist", grant.Device)
		default:
			device.UUID = instance.UUID
		}
		request.Devices = append(request.Devices, device)
	}
	return request, nil
}

func (p *mpsPreparer) edits(_ context.Context, _ *call, grant *Grant) (specs.ContainerEdits, error) {
	if grant.MPS == nil {
		return specs.ContainerEdits{}, nil
	}
	request := p.requests.Get(grant.MPS.Daemon)
	if request == nil {
		return specs.ContainerEdits{}, errors.New("the request for its MPS daemon is missing")
	}
	mount := func(hostPath, containerPath, access string) *specs.Mount {
		return &specs.Mount{
			HostPath: hostPath, ContainerPath: containerPath, Type: "bind", Options: []string{"bind", access},
		}
	}
	edits := specs.ContainerEdits{
		Env: []string{mps.EnvPipeDirectory + "=" + request.ContainerPipeDir()},
		Mounts: []*specs.Mount{
			mount(request.PipeDir(), request.ContainerPipeDir(), "rw"),
			mount(request.SharedMemoryDir(), mps.SharedMemoryPath, "rw"),
			// The kubelet restarts a container without asking the driver.
			mount(p.requests.ReadyFile(request.Name), readyFilePath, "ro"),
		},
	}
	if grant.MPS.ThreadPercent < mps.AllThreads {
		edits.Env = append(edits.Env, mps.EnvThreadPercentage+"="+strconv.Itoa(grant.MPS.ThreadPercent))
	}
	if grant.MPS.OfGPU && grant.MPS.MemoryMiB > 0 {
		edits.Env = append(edits.Env, fmt.Sprintf("%s=0=%dM", mps.EnvMemoryLimit, grant.MPS.MemoryMiB))
	}
	return edits, nil
}

// withoutMPSMounts leaves the edits that name the NVIDIA driver's files.
func withoutMPSMounts(edits specs.ContainerEdits) specs.ContainerEdits {
	edits.Mounts = slices.DeleteFunc(slices.Clone(edits.Mounts), func(m *specs.Mount) bool {
		return slices.Contains([]string{mps.ClaimPipePath, mps.SharedMemoryPath, readyFilePath}, m.ContainerPath)
	})
	return edits
}

// undo waits a little for the daemons to end, since a MIG instance cannot be destroyed under a server.
func (p *mpsPreparer) undo(ctx context.Context, _ *call, claim *Claim) error {
	for _, name := range claim.daemons() {
		if err := p.withdrawIfUnneeded(ctx, name); err != nil {
			return err
		}
	}
	deadline := time.Now().Add(daemonEndTimeout)
	for _, name := range claim.daemons() {
		p.requests.AwaitEnd(ctx, name, time.Until(deadline))
	}
	return nil
}

func (p *mpsPreparer) withdrawIfUnneeded(ctx context.Context, name string) error {
	if err := p.locks.lock(ctx, name); err != nil {
		return err
	}
	defer p.locks.unlock(name)
	claims, complete := p.holders()
	if !complete || slices.ContainsFunc(claims, func(c *Claim) bool { return slices.Contains(c.daemons(), name) }) {
		return nil
	}
	return p.requests.Withdraw(ctx, name)
}

// reconcileDaemons withdraws the requests that no claim needs, makes those that
// are missing, and reports what has happened to the daemons. It waits for no GPU.
func (l *Ledger) reconcileDaemons(ctx context.Context) {
	p, logger := l.mps, klog.FromContext(ctx)
	err := p.requests.ClearAbandoned()
	for _, request := range p.requests.List() {
		err = errors.Join(err, p.withdrawIfUnneeded(ctx, request.Name))
	}
	if err != nil {
		logger.Error(err, "Cannot clean up after MPS daemons")
	}
	incidents := p.requests.NewIncidents()
	claims, _ := p.holders()
	for _, claim := range claims {
		for _, name := range claim.daemons() {
			if incident, ok := incidents[name]; ok {
				l.opts.Events.Event(claimReference(claim.Ref), corev1.EventTypeWarning, mps.ReasonIncident,
					"The MPS daemon: "+incident)
			}
		}
		if slices.ContainsFunc(claim.daemons(), func(name string) bool { return p.requests.Get(name) == nil }) {
			inBackground(ctx, l, &l.claimLocks, claim.UID, func(ctx context.Context, c *call) {
				if l.lookUp(claim.UID) != claim || !c.hasHardware() {
					return
				}
				if _, err := p.ask(ctx, c, claim); err != nil {
					logger.V(2).Info("Cannot ask for an MPS daemon again yet", "claim", claim.String(), "err", err)
				}
			})
		}
	}
	for name, incident := range incidents {
		l.opts.Events.Eventf(l.opts.Node, corev1.EventTypeWarning, mps.ReasonIncident, "The MPS daemon %s: %s", name, incident)
	}
}
