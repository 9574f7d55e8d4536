package scenario

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	schedulingv1 "k8s.io/api/scheduling/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/gpupack/gpupack/test/lab"
	"github.com/gpupack/gpupack/test/objects"
)

func preemption() Case {
	return Case{
		Name:  "Preemption",
		Title: "On a full GPU, an urgent share of 40Gi preempts the one share that is in its way",
		Need:  lab.Need{DRA: 1, Machine: "model: H100-80GB\ncount: 1\n"},
		Run: func(e *lab.Env) {
			share := func(name, memory, class string) []client.Object {
				pod := lab.NewPod(name, lab.Packed, lab.Claim(name))
				pod.Spec.PriorityClassName = class
				return []client.Object{objects.Claim(name, objects.Share(memory)), pod}
			}
			urgent := &schedulingv1.PriorityClass{ObjectMeta: metav1.ObjectMeta{Name: e.Namespace}, Value: 1000}
			e.Create(urgent)
			start(e, slices.Concat(share("batch-50gi", "50Gi", ""), share("batch-20gi", "20Gi", ""))...)
			e.T.Logf("Then, with a higher priorityClassName:")
			wantGPUs(e, start(e, share("urgent-40gi", "40Gi", urgent.Name)...)[0], 1)
			e.WaitEvent("batch-50gi", "Preempted")
			e.T.Logf("%-11s %s", "batch-50gi", "Preempted")
			if e.Pod("batch-20gi").DeletionTimestamp != nil {
				e.T.Errorf("batch-20gi was preempted too")
			}
			show(e, "batch-20gi")
		},
	}
}

var advice = regexp.MustCompile(`(?m)^ +kubectl gpu (make-room .*)$`)

func makeRoom() Case {
	return Case{
		Name:  "MakeRoom",
		Title: "With 7 GPUs free on each of two nodes, an 8-GPU job waits until the advice of why is followed",
		Need:  lab.Need{Plugin: 2},
		Run: func(e *lab.Env) {
			example := e.Example("make-room.yaml")
			earlier, service, job := example[0], example[1], example[2]
			e.Create(earlier)
			e.WaitRunning(earlier.GetName())
			e.Create(service)
			showApp(e, "serve", 2)
			e.DeletePods(earlier.GetName())
			e.Create(job)

			answer := showCommand(e, "why job/train -n "+e.Namespace, "(Event FailedScheduling)")
			command := advice.FindStringSubmatch(answer)
			if command == nil {
				e.T.Fatalf("why does not point to make-room")
			}
			output, err := e.Kubectl(e.T.Context(), strings.Fields("gpu "+command[1])...)
			e.T.Logf("\n$ kubectl gpu %s\n%s", command[1], output)
			e.Must(err)
			showApp(e, "serve", 2)
			wantGPUs(e, showApp(e, "train", 1)[0], 8)
		},
	}
}

// showApp waits until so many pods with a label run, and shows them.
func showApp(e *lab.Env, app string, count int) []lab.Container {
	e.T.Helper()
	var pods corev1.PodList
	e.Eventually("the pods of "+app, func(ctx context.Context) error {
		err := e.Client.List(ctx, &pods, client.InNamespace(e.Namespace), client.MatchingLabels{"app": app})
		if err == nil && len(pods.Items) != count {
			return fmt.Errorf("there are %d, want %d", len(pods.Items), count)
		}
		return err
	})
	var containers []lab.Container
	for _, pod := range pods.Items {
		containers = append(containers, show(e, pod.Name))
	}
	return containers
}
