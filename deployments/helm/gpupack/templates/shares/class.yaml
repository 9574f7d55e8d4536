{{- include "gpupack.values.tidy" . }}
{{- if include "gpupack.shares.enabled" . }}
{{- $scheduler := printf "system:serviceaccount:%s:%s" (include "gpupack.namespaceName" .) (include "gpupack.scheduler.name" .) }}
# One-line shares have a class of their own, so that a quota on GPUs does not count each as a GPU.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: share.gpupack.io
  labels:
    {{- include "gpupack.shares.labels" . | nindent 4 }}
spec:
  selectors:
    # Only a GPU that can be shared has this capacity. Any other would go whole to a claim for a part of it.
    - cel:
        expression: device.driver == "gpu.nvidia.com" && "compute" in device.capacity["gpupack.io"]
---
# A quota counts a claim of that class only by its pod's limit. So nobody may have one without such a pod.
{{ include "gpupack.shares.validatingPolicy" (dict "root" $ "name" (print (include "gpupack.shares.name" .) "-class") "action" "Deny") }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE], resources: [resourceclaimtemplates]}
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [resourceclaims, resourceclaims/status]}
  matchConditions:
    - name: has-the-class-or-a-reserved-name
      expression: >-
        request.kind.kind == 'ResourceClaimTemplate' && object.metadata.?name.orValue('').startsWith('gpupack-share-') ||
        dyn(object.spec).?spec.orValue(dyn(object.spec)).?devices.?requests.orValue([]).exists(ask,
          ask.?exactly.?deviceClassName.orValue('') == 'share.gpupack.io' ||
          ask.?firstAvailable.orValue([]).exists(option, option.deviceClassName == 'share.gpupack.io'))
  variables:
    - name: isTemplate
      expression: request.kind.kind == 'ResourceClaimTemplate'
    - name: owners
      expression: object.metadata.?ownerReferences.orValue([]).map(owner, string(owner.uid))
  validations:
    - expression: "!variables.isTemplate || request.userInfo.username == '{{ $scheduler }}'"
      reason: Forbidden
      message: >-
        the DeviceClass share.gpupack.io and the names gpupack-share-* are kept for the limit gpupack.io/gpu-memory.
        Use that limit, or the class gpu.nvidia.com and another name
    # Kubernetes' claim controller has a different name in each distribution, but always this right, which no tenant may have.
    - expression: >-
        variables.isTemplate || request.operation != 'CREATE' ||
        object.metadata.?ownerReferences.orValue([]).map(owner, owner.kind) == ['Pod'] &&
        'resource.kubernetes.io/pod-claim-name' in object.metadata.?annotations.orValue({}) &&
        authorizer.group('resource.k8s.io').resource('resourceclaims').subresource('status')
          .namespace(request.namespace).check('update').allowed()
      reason: Forbidden
      message: the DeviceClass share.gpupack.io is kept for the limit gpupack.io/gpu-memory. Use that limit, or the class gpu.nvidia.com
    # A second pod would keep the claim after the first, and its limit, have gone.
    - expression: >-
        request.operation != 'UPDATE' ||
        variables.owners.all(uid, oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.uid == uid)) &&
        dyn(object).?status.?reservedFor.orValue([]).all(user, user.uid in variables.owners ||
          dyn(oldObject).?status.?reservedFor.orValue([]).exists(earlier, earlier.uid == user.uid))
      reason: Forbidden
      message: the claim of a gpupack.io/gpu-memory limit serves only the pod that has the limit
{{- end }}
