package why

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	"k8s.io/utils/ptr"

	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
	"github.com/gpupack/gpupack/internal/cluster"
	"github.com/gpupack/gpupack/internal/schema"
)

// reasonClaimNotCreated is that of the claim controller's Event.
const reasonClaimNotCreated = "FailedResourceClaimCreation"

// missingClaims finds the claims and classes that the pod names in vain.
func (e *evidence) missingClaims(ctx context.Context) []Cause {
	var causes []Cause
	for i := range e.pod.Spec.ResourceClaims {
		reference := &e.pod.Spec.ResourceClaims[i]
		name, _, err := resourceclaim.Name(e.pod, reference)
		switch {
		case err != nil:
			causes = append(causes, e.claimNotCreated(ctx, ptr.Deref(reference.ResourceClaimTemplateName, reference.Name)))
		case name == nil || e.cluster.Gaps.Has(snapshot.Claims):
		case e.cluster.Claim(e.pod.Namespace, *name) == nil:
			c := causef(ClaimMissing, "Its claim %s does not exist.", *name)
			c.fix("Create it, or name one of these", e.command("get", "resourceclaims"))
			causes = append(causes, c)
		}
	}
	for _, claim := range e.cluster.ClaimsOf(e.pod) {
		for _, class := range snapshot.ClassesOf(claim) {
			if claim.Status.Allocation == nil && e.cluster.Class(class) == nil && !e.gaps.Has(snapshot.Classes) {
				c := causef(ClaimMissing, "The DeviceClass %s, which claim %s names, does not exist.", class, claim.Name)
				if class == schema.ClassGPU || class == schema.ClassMIG {
					c.fix("gpupack's chart creates it if draDriver.enabled and draDriver.deviceClasses are true", "")
				}
				c.fix("Create the claim again with one of these", e.Kubectl.Command("get", "deviceclasses"))
				causes = append(causes, c)
			}
		}
	}
	return causes
}

func (e *evidence) claimNotCreated(ctx context.Context, template string) Cause {
	event := latest(e.events, reasonClaimNotCreated)
	if event != nil && isQuotaError(event.Message) {
		return e.quotaCause(ctx, e.pod.Namespace, "its claim", event.Message)
	}
	c := causef(ClaimMissing, "Its claim has not been made from the template %s.", template)
	if event != nil {
		c.detailf("The controller says: %s", event.Message)
	}
	c.fix("Check that the template exists", e.command("get", "resourceclaimtemplate", template))
	return c
}

// noMatchingDevice explains a request that selects none of the nodes' devices.
func (s *survey) noMatchingDevice(supply *cluster.Supply, nodes []*candidate) Cause {
	c := causef(NoMatchingDevice, "No device matches its request %s.", supply.Request)
	for _, claim := range s.cluster.ClaimsOf(s.pod) {
		for _, request := range claim.Spec.Devices.Requests {
			if request.Name == resourceclaim.BaseRequestRef(supply.Request) && claim.Status.Allocation == nil {
				c.Details = append(c.Details, describeRequest(claim, &request)...)
			}
		}
	}
	models, profiles := sets.New[string](), sets.New[string]()
	for _, n := range nodes {
		for _, g := range n.Published() {
			for _, device := range g.Devices {
				parsed, _ := schema.ParseSliceDevice(device) // It is one of a GPU's.
				if parsed.Profile != "" {
					profiles.Insert(parsed.Profile)
				} else {
					product := ptr.Deref(device.Attributes[schema.AttributeProductName].StringValue, "")
					models.Insert(fmt.Sprintf("%q with %s", product, screen.Bytes(parsed.MemoryBytes)))
				}
			}
		}
	}
	if len(models)+len(profiles) == 0 {
		c.detailf("No node that the pod can use offers GPUs through DRA.")
		c.fix("Ask for "+string(schema.ResourceGPU)+" instead, or give a node to the DRA driver", s.Kubectl.Command("label", "node", "NODE", schema.LabelMode+"=dra", "--overwrite"))
		return c
	}
	if len(models) > 0 {
		c.detailf("GPUs on offer: %s.", screen.Some(sets.List(models), mostNamed))
	}
	if len(profiles) > 0 {
		c.detailf("MIG profiles on offer: %s.", screen.Some(sets.List(profiles), 2*mostNamed))
	}
	c.fix("Create the claim again to match what the devices have", s.Kubectl.Command("get", "resourceslices", "-o", "yaml"))
	return c
}

func describeRequest(claim *resourceapi.ResourceClaim, request *resourceapi.DeviceRequest) []string {
	options := request.FirstAvailable
	if r := request.Exactly; r != nil {
		options = []resourceapi.DeviceSubRequest{{DeviceClassName: r.DeviceClassName, Selectors: r.Selectors, Capacity: r.Capacity}}
	}
	var lines []string
	for _, option := range options {
		wants := []string{"class " + option.DeviceClassName}
		if option.Capacity != nil {
			for _, name := range slices.Sorted(maps.Keys(option.Capacity.Requests)) {
				amount := option.Capacity.Requests[name]
				wants = append(wants, fmt.Sprintf("%s of %s", &amount, name))
			}
		}
		for _, selector := range option.Selectors {
			if selector.CEL != nil {
				wants = append(wants, selector.CEL.Expression)
			}
		}
		lines = append(lines, fmt.Sprintf("Claim %s asks for %s", claim.Name, strings.Join(wants, " and ")))
	}
	return lines
}

// brokenClaim returns a cause if a claim is malformed, or a selector fails on
// some device. Either ends the scheduler's whole attempt.
func (s *survey) brokenClaim(nodes []*candidate) []Cause {
	if err := s.demand.Fault(); err != nil {
		return []Cause{causef(NoMatchingDevice, "No device can match one of its claims: %v.", err)}
	}
	for _, n := range nodes {
		for _, supply := range n.supplies {
			if supply.Err != nil {
				c := causef(NoMatchingDevice, "A selector of its request %s cannot be evaluated.", cmp.Or(supply.Request, string(supply.Resource)))
				c.detailf("On %s: %v", n.Name, supply.Err)
				c.fix("Create the claim again with an attribute that all devices of the class have, or test for it with has()", "")
				return []Cause{c}
			}
		}
	}
	return nil
}

// unmetConstraints explains a pod for which each request alone would find devices.
func (s *survey) unmetConstraints() Cause {
	c := causef(Scattered, "Each of its requests could be served, but no node can serve them together.")
	for _, claim := range s.cluster.ClaimsOf(s.pod) {
		for _, constraint := range claim.Spec.Devices.Constraints {
			if constraint.MatchAttribute != nil {
				c.detailf("Claim %s needs devices with one value of %s.", claim.Name, *constraint.MatchAttribute)
			}
			if ptr.Deref(constraint.MatchAttribute, "") == resourceapi.FullyQualifiedName(schema.AttributeNVLinkGroup) {
				c.Reason, c.Message = NoLinkedSet, "Enough GPUs are free, but not in one NVLink group."
			}
		}
	}
	return c
}
