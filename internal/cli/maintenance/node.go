// Package maintenance takes a node's GPUs out of service and brings them back.
// It writes the GPUNode's spec, and reads from its status when the agent has acted.
package maintenance

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/gpupack/gpupack/api/v1alpha1"
	"github.com/gpupack/gpupack/internal/cli/repair"
	"github.com/gpupack/gpupack/internal/cli/screen"
	"github.com/gpupack/gpupack/internal/cli/snapshot"
)

// mostListed is how many nodes or pods an error names.
const mostListed = 20

// conflictBackoff retries for long, as a busy node's agent writes the status five times a second.
var conflictBackoff = wait.Backoff{Duration: 20 * time.Millisecond, Jitter: 4, Steps: 50}

// Operator acts on a cluster with the user's rights.
type Operator struct {
	Client *snapshot.Client
	// Kubectl writes the commands that messages suggest.
	Kubectl repair.Kubectl
	// Out gets the results, and ErrOut the warnings.
	Out, ErrOut io.Writer
}

// Node is one node under maintenance.
type Node struct {
	*Operator
	name string
	// object is the GPUNode as last seen.
	object *v1alpha1.GPUNode
}

// Node reads a node's GPUNode.
func (o *Operator) Node(ctx context.Context, name string) (*Node, error) {
	n := &Node{Operator: o, name: name}
	err := n.refresh(ctx)
	if apierrors.IsNotFound(err) {
		return nil, fmt.Errorf("there is no GPUNode %q; %s", name, o.describeNodes(ctx))
	}
	return n, err
}

func (o *Operator) describeNodes(ctx context.Context) string {
	var list v1alpha1.GPUNodeList
	switch err := o.Client.GPUNodes.Get().Resource(string(snapshot.GPUNodes)).Do(ctx).Into(&list); {
	case err != nil && !apierrors.IsNotFound(err):
		return "the others cannot be listed: " + err.Error()
	case len(list.Items) == 0:
		return "the cluster has none, so no agent of gpupack has found a GPU"
	}
	names := make([]string, len(list.Items))
	for i := range list.Items {
		names[i] = list.Items[i].Name
	}
	return "the nodes with GPUs are " + screen.Some(names, mostListed)
}

func (n *Node) refresh(ctx context.Context) error {
	var object v1alpha1.GPUNode
	err := n.Client.GPUNodes.Get().Resource(string(snapshot.GPUNodes)).Name(n.name).Do(ctx).Into(&object)
	if err != nil {
		return err
	}
	n.object = &object
	return nil
}

// specPatch is a merge patch that fails if the object has changed.
type specPatch struct {
	Metadata struct {
		ResourceVersion string `json:"resourceVersion"`
	} `json:"metadata"`
	// A nil field is written as null, which removes it.
	Spec struct {
		GPUs          []v1alpha1.GPUSpec `json:"gpus"`
		ReleaseDriver *bool              `json:"releaseDriver"`
	} `json:"spec"`
}

// edit changes the spec, again if another writer came first. It returns the
// object to which the change was made.
func (n *Node) edit(ctx context.Context, change func(*v1alpha1.GPUNodeSpec)) (before *v1alpha1.GPUNode, err error) {
	err = retry.RetryOnConflict(conflictBackoff, func() error {
		if err := n.refresh(ctx); err != nil {
			return err
		}
		before = n.object
		spec := before.Spec.DeepCopy()
		change(spec)
		if equality.Semantic.DeepEqual(spec, &before.Spec) {
			return nil
		}
		var patch specPatch
		patch.Metadata.ResourceVersion = before.ResourceVersion
		if len(spec.GPUs) > 0 {
			patch.Spec.GPUs = spec.GPUs
		}
		if spec.ReleaseDriver {
			patch.Spec.ReleaseDriver = &spec.ReleaseDriver
		}
		body, err := json.Marshal(patch)
		if err != nil {
			return err
		}
		n.object = &v1alpha1.GPUNode{}
		return n.Client.GPUNodes.Patch(types.MergePatchType).
			Resource(string(snapshot.GPUNodes)).Name(n.name).Body(body).Do(ctx).Into(n.object)
	})
	if errors.Is(err, context.DeadlineExceeded) {
		err = errors.New("timed out")
	}
	if err != nil {
		return nil, fmt.Errorf("changing GPUNode %s: %w", n.name, err)
	}
	return before, nil
}

// editGPUs changes the entries of some GPUs, and drops those of them that then say nothing.
func (n *Node) editGPUs(
	ctx context.Context, gpus []GPU, change func(GPU, *v1alpha1.GPUSpec),
) (before *v1alpha1.GPUNode, err error) {
	return n.edit(ctx, func(spec *v1alpha1.GPUNodeSpec) {
		for _, g := range gpus {
			entry := g.entryIn(spec)
			change(g, &entry)
			// Entries that differ in letter case are one GPU's, and the agent reads only the first.
			at := slices.IndexFunc(spec.GPUs, g.hasEntry)
			if at < 0 {
				at = len(spec.GPUs)
			}
			spec.GPUs = slices.DeleteFunc(spec.GPUs, g.hasEntry)
			if entry != (v1alpha1.GPUSpec{UUID: entry.UUID}) {
				spec.GPUs = slices.Insert(spec.GPUs, at, entry)
			}
		}
	})
}

// report prints a result as kubectl does: the object, and what became of it.
func (n *Node) report(words ...string) {
	n.say("gpunode/%s %s", n.name, strings.Join(words, " "))
}

func (o *Operator) say(format string, args ...any) {
	fmt.Fprintln(o.Out, screen.Escape(fmt.Sprintf(format, args...)))
}

func (o *Operator) warn(format string, args ...any) {
	fmt.Fprintln(o.ErrOut, "Warning: "+screen.Escape(fmt.Sprintf(format, args...)))
}
