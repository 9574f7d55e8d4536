package objects

import (
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// Deployment returns a Deployment, named as the pod is, that runs so many like it. Their label app has that name.
func Deployment(pod *corev1.Pod, replicas int) *appsv1.Deployment {
	template := corev1.PodTemplateSpec{
		ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels, Annotations: pod.Annotations}, Spec: pod.Spec,
	}
	metav1.SetMetaDataLabel(&template.ObjectMeta, "app", pod.Name)
	return &appsv1.Deployment{
		ObjectMeta: metav1.ObjectMeta{Name: pod.Name},
		Spec: appsv1.DeploymentSpec{
			Replicas: new(int32(replicas)), Template: template,
			Selector: &metav1.LabelSelector{MatchLabels: map[string]string{"app": pod.Name}},
		},
	}
}
