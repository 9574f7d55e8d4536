{{- define "gpupack.shares.name" -}}
{{ include "gpupack.fullname" . }}-shares
{{- end }}

{{- define "gpupack.shares.labels" -}}
{{ include "gpupack.labels" (dict "root" . "component" "shares") }}
{{- end }}

{{/* Not empty if the release has the driver and the scheduler that serve one-line shares. */}}
{{- define "gpupack.shares.enabled" -}}
{{- if and .Values.scheduler.enabled .Values.draDriver.enabled (include "gpupack.draDriver.shareMode" .) }}true{{ end }}
{{- end }}

{{/* The schedulerNames of the pods that are gpupack's, as a CEL list. */}}
{{- define "gpupack.shares.schedulerNames" -}}
{{ .Values.scheduler.aliases | default list | toStrings | concat (list "gpupack") | toJson }}
{{- end }}

{{/* What both policies on pods match. Any other pod costs them one look at its names. */}}
{{- define "gpupack.shares.matchPods" -}}
matchConstraints:
  resourceRules:
    - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
matchConditions:
  - name: may-ask-for-a-share
    expression: >-
      (object.spec.containers + object.spec.?initContainers.orValue([])).exists(container,
        [container.?resources.?limits, container.?resources.?requests].exists(amounts, amounts.orValue({}).exists(name,
          name.startsWith('gpupack.io/') || name.startsWith('nvidia.com/gpumem') ||
          name in ['nvidia.com/gpucores', 'nvidia.com/priority', 'deviceclass.resource.kubernetes.io/share.gpupack.io'] ||
          name == 'nvidia.com/gpu' && object.metadata.?annotations.orValue({}).exists(key,
            key.startsWith('nvidia.com/') || key.startsWith('hami.io/'))))) ||
      object.metadata.?annotations.orValue({}).exists(key,
        key in ['gpu-fraction', 'gpu-memory', 'gpu-fraction-num-devices', 'gpupack.io/gpu-memory', 'gpupack.io/gpu-compute'] ||
        key.startsWith('nvidia.com/container.')) ||
      object.spec.?resourceClaims.orValue([]).exists(claim,
        claim.?resourceClaimTemplateName.orValue('').startsWith('gpupack-share-'))
{{- end }}

{{/* The start of a ValidatingAdmissionPolicy, after its binding. It takes a dict of root, name and action. */}}
{{- define "gpupack.shares.validatingPolicy" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ .name }}
  labels:
    {{- include "gpupack.shares.labels" .root | nindent 4 }}
spec:
  policyName: {{ .name }}
  validationActions: [{{ .action }}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .name }}
  labels:
    {{- include "gpupack.shares.labels" .root | nindent 4 }}
{{- end }}
