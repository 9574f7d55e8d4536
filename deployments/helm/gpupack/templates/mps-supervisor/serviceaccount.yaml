{{- include "gpupack.values.tidy" . }}
{{- if include "gpupack.mps.installed" . }}
{{- $name := printf "%s-mps-supervisor" (include "gpupack.fullname" .) }}
{{- $labels := include "gpupack.labels" (dict "root" $ "component" "mps-supervisor") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ include "gpupack.namespace" . }}
  labels:
    {{- $labels | nindent 4 }}
automountServiceAccountToken: false
{{- if include "gpupack.onOpenShift" . }}
---
# No lesser constraint admits a privileged pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ include "gpupack.namespace" . }}
  labels:
    {{- $labels | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:openshift:scc:privileged
subjects:
- kind: ServiceAccount
  name: {{ $name }}
  namespace: {{ include "gpupack.namespace" . }}
{{- end }}
{{- end }}
