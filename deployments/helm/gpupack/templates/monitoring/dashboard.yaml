{{- include "gpupack.values.tidy" . }}
{{- if .Values.monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpupack.fullname" . }}-dashboard
  namespace: {{ include "gpupack.namespace" $ }}
  labels:
    {{- merge (include "gpupack.monitoring.labels" . | fromYaml) (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  gpupack.json: |
    {{- .Files.Get "monitoring/dashboard.json" | trim | nindent 4 }}
{{- end }}
