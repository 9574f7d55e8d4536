{{- include "gpupack.values.tidy" . }}
{{- if or .Values.devicePlugin.enabled .Values.draDriver.enabled .Values.scheduler.enabled }}
{{- $name := include "gpupack.shares.name" . }}
{{- $enabled := include "gpupack.shares.enabled" . }}
# Refuses a pod whose share cannot be honoured, or has no claim: a kubelet would start it without a GPU.
{{ include "gpupack.shares.validatingPolicy" (dict "root" $ "name" $name "action" "Deny") }}
spec:
  failurePolicy: Fail
  {{- include "gpupack.shares.matchPods" . | nindent 2 }}
  variables:
    {{- include "gpupack.shares.variables" . | nindent 4 }}
    # The limits and annotations that ask for a share.
    - name: fields
      expression: >-
        (variables.kaiPodKeys + variables.kaiKey.filter(key, key != '' && !(key in variables.kaiPodKeys)) +
          ['gpupack.io/gpu-memory', 'gpupack.io/gpu-compute', 'nvidia.com/gpumem', 'nvidia.com/gpumem-percentage',
            'nvidia.com/gpucores'].filter(name, variables.limits.exists(limit, name in limit)) +
          (variables.selectionKeys + ['nvidia.com/numa-bind']).filter(key, key in variables.annotation)).join(', ')
    - name: unknownLimits
      expression: >-
        variables.limits.map(limit, limit.filter(name,
          name.startsWith('gpupack.io/') && !(name in ['gpupack.io/gpu-memory', 'gpupack.io/gpu-compute'])))
          .filter(names, size(names) > 0).map(names, string(names.min()))
    - name: limitsAsAnnotations
      expression: >-
        ['gpupack.io/gpu-memory', 'gpupack.io/gpu-compute'].filter(name,
          name in object.metadata.?annotations.orValue({}) && !variables.limits.exists(limit, name in limit))
  validations:
    # The first mistake would leave the pod Pending for good, and the second would start it without a GPU.
    - expression: size(variables.unknownLimits) == 0
      messageExpression: >-
        'there is no limit ' + variables.unknownLimits[0] + ': write gpupack.io/gpu-memory or gpupack.io/gpu-compute'
    - expression: size(variables.limitsAsAnnotations) == 0
      messageExpression: >-
        variables.limitsAsAnnotations[0] + ' is a limit, not an annotation: move it to resources.limits of a container'
  {{- if $enabled }}
    - expression: variables.fault == ''
      messageExpression: variables.fault
    - expression: >-
        !variables.isOurs || !variables.asks || variables.fault != '' ||
        !(true in variables.usesHAMi) && variables.currentTemplates == variables.templates &&
        variables.shareClaims.map(claim, claim.resourceClaimTemplateName) == variables.owners.map(i, variables.templates[i]) &&
        variables.counted.all(i, 'gpupack.io/gpu-memory' in variables.limits[i])
      messageExpression: >-
        variables.fields + ': the MutatingAdmissionPolicy {{ $name }} has not given the pod its claims. That needs Kubernetes 1.36, ' +
        'and with the plain manifest gpupack-routing.yaml too. Until then, ask with a claim that has capacity.requests.memory'
    - expression: >-
        variables.containers.all(container,
          !('deviceclass.resource.kubernetes.io/share.gpupack.io' in container.?resources.?requests.orValue({})))
      message: deviceclass.resource.kubernetes.io/share.gpupack.io cannot be requested. Use the limit gpupack.io/gpu-memory
  {{- else }}
    # Another release may serve shares, and its own policy then checks the pods that it has translated.
    - expression: size(variables.shareClaims) > 0 || !variables.asks || !variables.isOurs && !variables.usesOurNames
      messageExpression: >-
        variables.fields + ': shares of a GPU need the chart values scheduler.enabled, draDriver.enabled and ' +
        'draDriver.memoryShares. Until then, ask for nvidia.com/gpu alone'
  {{- end }}
{{- if and $enabled (not (include "gpupack.draDriver.mps" .)) }}
---
{{ include "gpupack.shares.validatingPolicy" (dict "root" $ "name" (print $name "-cores") "action" "Warn") }}
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  validations:
    - expression: >-
        !object.spec.?resourceClaims.orValue([]).exists(claim,
          claim.?resourceClaimTemplateName.orValue('').matches('^gpupack-share-.*-compute'))
      message: nvidia.com/gpucores is counted by the scheduler but not enforced, as the chart value draDriver.mps is off
{{- end }}
{{- end }}
