package deviceplugin

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node"
	"github.com/gpupack/gpupack/pkg/allocator"
	"github.com/gpupack/gpupack/pkg/gpu"
)

// replicaSeparator stands between a UUID and a replica's number in a device ID.
const replicaSeparator = "::"

// catalog is an immutable snapshot of everything that the node offers.
type catalog struct {
	machine   *gpu.Machine
	config    *config.Config
	wiring    *allocator.Wiring
	delivery  *delivery
	mps       mpsState
	offers    []config.Offer
	resources map[corev1.ResourceName]*resource
	// withdrawn has the devices that are not handed out, by UUID. The value is why
	// a healthy device is withheld, and nil for one with a fault.
	withdrawn map[string]*node.Problem
	// usedOutside has the GPUs that a process outside Kubernetes is using.
	usedOutside allocator.Set
	// undeliverable is why a container that started now would not get its devices.
	undeliverable *node.Problem
}

// resource is the devices of one extended resource.
type resource struct {
	listed []*pluginapi.Device
	byID   map[string]device
	ids    map[allocator.Device]string
}

// device is what one device ID stands for.
type device struct {
	offer *config.Offer
	at    allocator.Device
}

// newCatalog reuses as much of the previous catalog as still holds.
func newCatalog(previous *catalog, state *node.State, delivery *delivery, mps mpsState) *catalog {
	c := *previous
	c.mps = mps
	c.delivery, c.usedOutside = delivery, state.UsedOutsideByIndex()
	if c.machine != state.Machine || c.wiring == nil {
		c.machine, c.wiring, c.config = state.Machine, allocator.NewWiring(state.Machine), nil
	}
	if c.config != state.Config {
		c.config, c.offers, c.resources = state.Config, state.Config.Offers(state.Machine), nil
	}
	c.withdrawn = map[string]*node.Problem{}
	held := heldDevices(state.Pods)
	for i := range c.offers {
		offer := &c.offers[i]
		if hasFault(state, offer) {
			c.withdrawn[offer.UUID()] = nil
		} else if problem := cmp.Or(withhold(c.machine, offer, held, delivery), mps.withhold(offer)); problem != nil {
			c.withdrawn[offer.UUID()] = problem
		}
	}
	sameWithdrawn := maps.EqualFunc(c.withdrawn, previous.withdrawn, func(_, _ *node.Problem) bool { return true })
	if c.resources == nil || !sameWithdrawn {
		c.resources = map[corev1.ResourceName]*resource{}
		for i := range c.offers {
			c.add(&c.offers[i])
		}
	}
	return &c
}

func hasFault(state *node.State, offer *config.Offer) bool {
	if offer.MIG != nil {
		return state.Faults.OfSlices(offer.GPU.UUID, offer.MIG.Placement) != nil
	}
	return state.Faults.OfGPU(offer.GPU.UUID) != nil
}

func (c *catalog) add(offer *config.Offer) {
	r := c.resources[offer.Resource]
	if r == nil {
		r = &resource{byID: map[string]device{}, ids: map[allocator.Device]string{}}
		c.resources[offer.Resource] = r
	}
	health := pluginapi.Healthy
	if _, withdrawn := c.withdrawn[offer.UUID()]; withdrawn {
		health = pluginapi.Unhealthy
	}
	at := allocator.Device{GPU: offer.GPU.Index, Instance: allocator.WholeGPU}
	if offer.MIG != nil {
		at.Instance = offer.MIG.Index
	}
	for at.Replica = range max(offer.Replicas, 1) {
		listed := listedDevice(offer, at.Replica, health)
		r.listed = append(r.listed, listed)
		r.byID[listed.GetID()], r.ids[at] = device{offer: offer, at: at}, listed.GetID()
	}
}

// listedDevice is one replica of an offer, as the kubelet is told of it.
func listedDevice(offer *config.Offer, replica int, health string) *pluginapi.Device {
	listed := &pluginapi.Device{ID: deviceID(offer, replica), Health: health}
	if offer.GPU.NUMANode != gpu.NoNUMANode {
		listed.Topology = &pluginapi.TopologyInfo{Nodes: []*pluginapi.NUMANode{{ID: int64(offer.GPU.NUMANode)}}}
	}
	return listed
}

func deviceID(offer *config.Offer, replica int) string {
	if offer.Replicas == 0 {
		return offer.UUID()
	}
	return offer.UUID() + replicaSeparator + strconv.Itoa(replica)
}

// allocate returns what a container needs in order to use the devices.
func (c *catalog) allocate(name corev1.ResourceName, ids []string) (*pluginapi.ContainerAllocateResponse, error) {
	offers, err := c.resolve(name, ids)
	if err != nil {
		return nil, err
	}
	response := c.delivery.respond(offers)
	return response, c.mps.connect(response, offers)
}

// resolve returns the devices behind a container's IDs, each once, in index order.
func (c *catalog) resolve(name corev1.ResourceName, ids []string) ([]*config.Offer, error) {
	r := c.resources[name]
	if r == nil {
		return nil, errors.New("the node no longer offers it")
	}
	wanted := map[*config.Offer]bool{}
	for _, id := range ids {
		d, ok := r.byID[id]
		if !ok {
			return nil, fmt.Errorf("unknown device %q", id)
		}
		if _, withdrawn := c.withdrawn[d.offer.UUID()]; withdrawn {
			return nil, fmt.Errorf("device %s has just been withdrawn; the node's GPUNode says why", id)
		}
		if len(ids) > 1 && d.offer.Replicas > 0 && c.config.Sharing.Replication().FailRequestsGreaterThanOne {
			return nil, fmt.Errorf("request for %d replicas is too large: failRequestsGreaterThanOne allows 1",
				len(ids))
		}
		wanted[d.offer] = true
	}
	var offers []*config.Offer
	for i := range c.offers {
		if wanted[&c.offers[i]] {
			offers = append(offers, &c.offers[i])
		}
	}
	return offers, nil
}
