{{- include "gpupack.values.tidy" . }}
{{- if .Values.priorityClassQuota }}
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ include "gpupack.fullname" . }}-critical-pods
  namespace: {{ include "gpupack.namespace" . }}
  labels:
    {{- include "gpupack.labels" (dict "root" $ "component" "quota") | nindent 4 }}
spec:
  # It is there to permit, and not to limit.
  hard:
    pods: 1M
  scopeSelector:
    matchExpressions:
    - scopeName: PriorityClass
      operator: In
      values: [system-node-critical, system-cluster-critical]
{{- end }}
