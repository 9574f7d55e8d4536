// Package chart tests what the Helm chart renders. It needs helm, and no cluster.
package chart

import (
	"bytes"
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/yaml"
	"k8s.io/client-go/kubernetes/scheme"
)

const (
	chartDir  = "../../deployments/helm/gpupack"
	namespace = "release-namespace"

	devicePlugin = "device-plugin"
	draDriver    = "dra-driver"
	scheduler    = "scheduler"
)

var agents = []string{devicePlugin, draDriver}

// helm runs helm with no cluster to talk to. The error is what it complained of.
func helm(t *testing.T, stdin string, args ...string) (string, error) {
	t.Helper()
	if _, err := exec.LookPath("helm"); err != nil && os.Getenv("CI") != "true" {
		t.Skip("helm is not in PATH; make test-unit builds it")
	}
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), "helm", args...)
	cmd.Env = append(os.Environ(), "KUBECONFIG="+os.DevNull, "KUBERNETES_SERVICE_HOST=")
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", errors.Join(err, errors.New(stderr.String()))
	}
	return string(out), nil
}

func template(t *testing.T, values string, args ...string) (string, error) {
	t.Helper()
	return helm(t, values,
		append([]string{"template", "gpupack", chartDir, "--namespace=" + namespace, "--values=-"}, args...)...)
}

// manifest is a rendered release.
type manifest []*unstructured.Unstructured

// render fails the test unless the chart renders, with no field that Kubernetes
// does not know.
func render(t *testing.T, values string, args ...string) manifest {
	t.Helper()
	text, err := template(t, values, args...)
	if err != nil {
		t.Fatal(err)
	}
	return decode(t, text)
}

func decode(t *testing.T, text string) manifest {
	t.Helper()
	var objects manifest
	for decoder := yaml.NewYAMLToJSONDecoder(strings.NewReader(text)); ; {
		object := &unstructured.Unstructured{}
		if err := decoder.Decode(object); errors.Is(err, io.EOF) {
			return objects
		} else if err != nil {
			t.Fatal(err)
		}
		if len(object.Object) == 0 {
			continue
		}
		if typed, err := scheme.Scheme.New(object.GroupVersionKind()); err == nil {
			convert(t, object, typed)
		}
		objects = append(objects, object)
	}
}

func convert(t *testing.T, from *unstructured.Unstructured, to runtime.Object) {
	t.Helper()
	if err := runtime.DefaultUnstructuredConverter.FromUnstructuredWithValidation(from.Object, to, true); err != nil {
		t.Fatalf("%s %s: %v", from.GetKind(), from.GetName(), err)
	}
}

// find returns nil if there is no such object.
func (m manifest) find(kind, name string) *unstructured.Unstructured {
	for _, object := range m {
		if object.GetKind() == kind && object.GetName() == name {
			return object
		}
	}
	return nil
}

// pod returns the pod template of a component.
func (m manifest) pod(t *testing.T, component string) *corev1.PodTemplateSpec {
	t.Helper()
	if object := m.find("DaemonSet", "gpupack-"+component); object != nil {
		var daemonSet appsv1.DaemonSet
		convert(t, object, &daemonSet)
		return &daemonSet.Spec.Template
	}
	object := m.find("Deployment", "gpupack-"+component)
	if object == nil {
		t.Fatalf("nothing runs %s", component)
	}
	var deployment appsv1.Deployment
	convert(t, object, &deployment)
	return &deployment.Spec.Template
}

// hostPaths maps a pod's mount points to the node's folders behind them.
func hostPaths(pod *corev1.PodTemplateSpec) map[string]string {
	paths := map[string]string{}
	for _, mount := range pod.Spec.Containers[0].VolumeMounts {
		for _, volume := range pod.Spec.Volumes {
			if volume.Name == mount.Name && volume.HostPath != nil {
				paths[mount.MountPath] = volume.HostPath.Path
			}
		}
	}
	return paths
}

func notes(t *testing.T, values string, args ...string) string {
	t.Helper()
	install := []string{"install", "gpupack", chartDir, "--dry-run=client", "--namespace=" + namespace, "--values=-"}
	out, err := helm(t, values, append(install, args...)...)
	if err != nil {
		t.Fatal(err)
	}
	_, text, _ := strings.Cut(out, "\nNOTES:\n")
	return text
}

func readFile(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(name)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func wantAll(t *testing.T, text string, wants ...string) {
	t.Helper()
	for _, want := range wants {
		if !strings.Contains(text, want) {
			t.Errorf("%q is not in:\n%s", want, text)
		}
	}
}

func wantRefusal(t *testing.T, values string, wants ...string) {
	t.Helper()
	_, err := template(t, values)
	if err == nil {
		t.Fatalf("the chart took %s", values)
	}
	wantAll(t, err.Error(), wants...)
}
