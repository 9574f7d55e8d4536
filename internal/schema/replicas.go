package schema

import (
	appsv1 "k8s.io/api/apps/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// ReplicaOwner returns the UID of the ReplicaSet or StatefulSet that controls a
// pod, or "". Such pods stand in for each other, so they should not fail together.
//
// A Deployment's revisions are apart: the old pods are about to go, and avoiding
// them could push the new ones onto one GPU.
func ReplicaOwner(pod metav1.Object) types.UID {
	owner := metav1.GetControllerOfNoCopy(pod)
	if owner == nil || pod.GetDeletionTimestamp() != nil || owner.APIVersion != appsv1.SchemeGroupVersion.String() ||
		owner.Kind != "ReplicaSet" && owner.Kind != "StatefulSet" {
		return ""
	}
	return owner.UID
}
