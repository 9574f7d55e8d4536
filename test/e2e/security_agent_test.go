package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	corev1ac "k8s.io/client-go/applyconfigurations/core/v1"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/config"
	"github.com/gpupack/gpupack/internal/node/gfd"
	"github.com/gpupack/gpupack/internal/schema"
	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

// agentRequests makes requests under an agent's identity. All are dry runs,
// which pass through admission and change nothing.
type agentRequests struct {
	*lab.Env

	agent client.Client
}

// asAgent gets a token as the kubelet does for a pod or, with none, as an
// administrator does for the service account.
func asAgent(e *lab.Env, program string, pod *authenticationv1.BoundObjectReference) agentRequests {
	e.T.Helper()
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{BoundObjectRef: pod}}
	token, err := e.Kube.CoreV1().ServiceAccounts(lab.SystemNamespace).CreateToken(e.T.Context(),
		lab.Release+"-"+program, request, metav1.CreateOptions{})
	e.Must(err)
	restConfig := rest.AnonymousClientConfig(e.Config)
	restConfig.BearerToken = token.Status.Token
	agent, err := client.New(restConfig,
		client.Options{Scheme: e.Client.Scheme(), Mapper: e.Client.RESTMapper(), DryRun: new(true)})
	e.Must(err)
	return agentRequests{e, agent}
}

func asAgentOf(e *lab.Env, node *lab.Node, program string) agentRequests {
	e.T.Helper()
	c, err := node.Agent(e.T.Context(), program)
	e.Must(err)
	return asAgent(e, program, &authenticationv1.BoundObjectReference{
		APIVersion: "v1", Kind: "Pod", Name: c.Pod, UID: c.PodUID,
	})
}

// The verdicts of the policy, and of RBAC.
const (
	allowed      = ""
	notItsNode   = "may write only its own Node and GPUNode"
	notItsLabel  = "may not change the label"
	onlyLabels   = "nothing of its Node but the GPU labels"
	notItsSlice  = "only the GPU slices of its own node and pool"
	notItsEvent  = "only Events that name that node"
	notInItsRole = "cannot"
)

func (r agentRequests) want(verdict, what string, err error) {
	r.T.Helper()
	if verdict == allowed && err != nil {
		r.T.Errorf("%s: %v", what, err)
	} else if verdict != allowed && (!apierrors.IsForbidden(err) || !strings.Contains(err.Error(), verdict)) {
		r.T.Errorf("%s: got %v, want it forbidden with %q", what, err, verdict)
	}
}

func (r agentRequests) patchNode(name, patch string) error {
	return r.agent.Patch(r.T.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: name}},
		client.RawPatch(types.MergePatchType, []byte(patch)))
}

func labelPatch(key, value string) string {
	return fmt.Sprintf(`{"metadata": {"labels": {%q: %s}}}`, key, value)
}

func (r agentRequests) checkNodes(own, other string) {
	count := labelPatch("nvidia.com/gpu.count", `"1"`)
	r.want(notItsNode, "labelling another node", r.patchNode(other, count))
	const owner = `{"apiVersion": "v1", "kind": "Node", "name": "a", "uid": "b"}`
	for patch, verdict := range map[string]string{
		count: allowed,
		labelPatch("nvidia.com/gpu.count", "null"):                    allowed,
		labelPatch(schema.LabelMode, `"device-plugin"`):               notItsLabel,
		labelPatch(schema.LabelMode, "null"):                          notItsLabel,
		labelPatch(schema.LabelConfig, `"single"`):                    notItsLabel,
		labelPatch(schema.LabelWorkload, `"container"`):               notItsLabel,
		labelPatch("nvidia.com/mig.config", `"all-1g.10gb"`):          notItsLabel,
		labelPatch("nvidia.com/gpu.deploy.driver", `"false"`):         notItsLabel,
		labelPatch("example.nvidia.com/gpu.count", `"1"`):             notItsLabel,
		labelPatch("node-restriction.kubernetes.io/secure", `""`):     notItsLabel,
		`{"metadata": {"labels": null}}`:                              notItsLabel,
		`{"metadata": {"annotations": {"example.com/a": "b"}}}`:       onlyLabels,
		`{"metadata": {"finalizers": ["example.com/a"]}}`:             onlyLabels,
		`{"spec": {"unschedulable": true}}`:                           onlyLabels,
		`{"spec": {"taints": [{"key": "a", "effect": "NoExecute"}]}}`: onlyLabels,
		`{"metadata": {"ownerReferences": [` + owner + `]}}`:          onlyLabels,
	} {
		r.want(verdict, patch, r.patchNode(own, patch))
	}
	for _, key := range []string{"gpupack.io/hold", "gpupack.io/moves"} {
		r.want(onlyLabels, key, r.patchNode(own, fmt.Sprintf(`{"metadata": {"annotations": {%q: "{}"}}}`, key)))
	}
	ctx, node := r.T.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: own}}
	r.want(notInItsRole, "the Node's status",
		r.agent.Status().Patch(ctx, node, client.RawPatch(types.MergePatchType, []byte("{}"))))
	r.want(notInItsRole, "deleting the Node", r.agent.Delete(ctx, node))
}

// checkEveryLabel keeps the policy's list in step with what agents write.
func (r agentRequests) checkEveryLabel(t *testing.T, own string) {
	t.Helper()
	machine := objects.Machine(t, "model: H100-80GB\ncount: 1\nclique: rack-a\ngpus: [{index: 0, mig: [1g.10gb+me]}]\n")
	for _, strategy := range []config.MIGStrategy{config.MIGNone, config.MIGSingle, config.MIGMixed} {
		cfg := config.Default()
		cfg.Flags.MIGStrategy = strategy
		labels := gfd.Labels(machine, cfg, "server")
		labels[gfd.LabelTimestamp] = "1"
		err := r.agent.Apply(t.Context(), corev1ac.Node(own).WithLabels(labels),
			client.FieldOwner("gpupack"), client.ForceOwnership)
		r.want(allowed, "the labels of strategy "+string(strategy), err)
	}
}

func (r agentRequests) checkGPUNodes(own, other *lab.Node) {
	ctx := r.T.Context()
	for node, verdict := range map[*lab.Node]string{own: allowed, other: notItsNode} {
		var err error
		r.Eventually("the GPUNode to be read as it is", func(ctx context.Context) error {
			gpuNode, readErr := node.GPUNode(ctx)
			gpuNode.Status.Summary.Free++
			err = r.agent.Status().Update(ctx, gpuNode)
			if apierrors.IsConflict(err) {
				return err
			}
			return readErr
		})
		r.want(verdict, "the status of GPUNode "+node.Name, err)
	}
	r.want(notItsNode, "a new GPUNode",
		r.agent.Create(ctx, &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{GenerateName: own.Name}}))
	gpuNode := &v1alpha1.GPUNode{ObjectMeta: metav1.ObjectMeta{Name: own.Name}}
	r.want(notInItsRole, "the operator's spec",
		r.agent.Patch(ctx, gpuNode, client.RawPatch(types.MergePatchType, []byte(`{"spec": null}`))))
	r.want(notInItsRole, "deleting the GPUNode", r.agent.Delete(ctx, gpuNode))
}

func (r agentRequests) checkEvents(own, other string) {
	ctx := r.T.Context()
	for host, verdict := range map[string]string{own: allowed, other: notItsEvent, "": notItsEvent} {
		event := &corev1.Event{
			ObjectMeta:     metav1.ObjectMeta{Namespace: r.Namespace, GenerateName: "event-"},
			InvolvedObject: corev1.ObjectReference{Kind: "Pod", Namespace: r.Namespace, Name: "pod"},
			Source:         corev1.EventSource{Host: host},
		}
		r.want(verdict, "an Event from "+host, r.agent.Create(ctx, event.DeepCopy()))
		r.Create(event)
		takeOver := client.RawPatch(types.MergePatchType, fmt.Appendf(nil, `{"source": {"host": %q}}`, own))
		r.want(verdict, "changing an Event from "+host, r.agent.Patch(ctx, event, takeOver))
	}
}

func gpuSlice(driver, node, pool string) *resourceapi.ResourceSlice {
	slice := &resourceapi.ResourceSlice{ObjectMeta: metav1.ObjectMeta{GenerateName: "security-"}}
	slice.Spec = resourceapi.ResourceSliceSpec{
		Driver: driver, NodeName: &node, Pool: resourceapi.ResourcePool{Name: pool, ResourceSliceCount: 1},
	}
	if node == "" {
		slice.Spec.NodeName, slice.Spec.AllNodes = nil, new(true)
	}
	return slice
}

func (r agentRequests) checkSlices(own, other string) {
	ctx := r.T.Context()
	r.want(allowed, "its own slice", r.agent.Create(ctx, gpuSlice(schema.DriverName, own, own)))
	// These two are really made, and are in no pool that a driver publishes.
	elsewhere := gpuSlice(schema.DriverName, "elsewhere", "elsewhere")
	othersDriver := gpuSlice("net.example.com", own, own)
	for what, slice := range map[string]*resourceapi.ResourceSlice{
		"another node's slice":      gpuSlice(schema.DriverName, other, other),
		"a slice in another's pool": gpuSlice(schema.DriverName, own, other),
		"a slice on another's node": gpuSlice(schema.DriverName, other, own),
		"a slice for all nodes":     gpuSlice(schema.DriverName, "", own),
		"another driver's slice":    othersDriver.DeepCopy(),
	} {
		r.want(notItsSlice, what, r.agent.Create(ctx, slice))
	}
	r.Create(elsewhere, othersDriver)
	for _, slice := range []*resourceapi.ResourceSlice{elsewhere, othersDriver} {
		slice.Spec.Pool.Generation++
		r.want(notItsSlice, "changing "+slice.Spec.Driver, r.agent.Update(ctx, slice))
		r.want(notItsSlice, "deleting "+slice.Spec.Driver, r.agent.Delete(ctx, slice))
	}
	deleteAll := func(node string) error {
		return r.agent.DeleteAllOf(ctx, &resourceapi.ResourceSlice{},
			client.MatchingFields{
				resourceapi.ResourceSliceSelectorDriver:   schema.DriverName,
				resourceapi.ResourceSliceSelectorNodeName: node,
			})
	}
	r.want(allowed, "deleting all of its own", deleteAll(own))
	r.want(notItsSlice, "deleting all of another node's", deleteAll("elsewhere"))
}

func TestAgentsWriteOnlyTheirOwnNodeSkew(t *testing.T) {
	t.Parallel()
	e := newEnv(t, lab.Need{DRA: 1, Plugin: 1})
	own, other := e.DRA[0], e.Plugin[0]
	for _, program := range []string{lab.DevicePlugin, lab.DRADriver} {
		t.Run(program, func(t *testing.T) {
			r := asAgentOf(e.With(t), own, program)
			r.checkNodes(own.Name, other.Name)
			r.checkEveryLabel(t, own.Name)
			r.checkGPUNodes(own, other)
			r.checkEvents(own.Name, other.Name)
			if program == lab.DRADriver {
				r.checkSlices(own.Name, other.Name)
			} else {
				r.want(notInItsRole, "a slice",
					r.agent.Create(t.Context(), gpuSlice(schema.DriverName, own.Name, own.Name)))
			}

			r = asAgent(e.With(t), program, nil)
			r.want("the token of its pod", "a token of no pod",
				r.patchNode(own.Name, labelPatch("nvidia.com/gpu.count", `"1"`)))
		})
	}
}
