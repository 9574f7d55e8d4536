{{- include "gpupack.values.tidy" . }}
{{- define "gpupack.draDriver.rules" }}
# The Node's UID makes it the owner of its slices.
- apiGroups: [""]
  resources: [nodes]
  verbs: [get]
# The kubelet names a claim, and its allocation comes from here.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get]
- apiGroups: [resource.k8s.io]
  resources: [resourceslices]
  verbs: [list, watch, create, update, delete, deletecollection]
{{- end }}
{{- if .Values.draDriver.enabled }}
{{- include "gpupack.agent.rbac" (dict "root" $ "component" "dra-driver" "rules" (include "gpupack.draDriver.rules" .)) }}
{{- end }}
