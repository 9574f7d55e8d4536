{{- include "gpupack.values.tidy" . }}
{{- if or .Values.devicePlugin.enabled .Values.draDriver.enabled .Values.scheduler.enabled }}
# What `kubectl gpu why` reads outside a tenant's namespace. The chart binds it to
# nobody. GPUNodes, claims, Events and leases name pods, so it leaves them out.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "gpupack.fullname" . }}-tenant-viewer
  labels:
    {{- include "gpupack.labels" (dict "root" $ "component" "viewer") | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceslices]
    verbs: [get, list, watch]
{{- end }}
