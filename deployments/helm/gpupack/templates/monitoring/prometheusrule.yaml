{{- include "gpupack.values.tidy" . }}
{{- if .Values.monitoring.prometheusRule.enabled }}
{{- $groups := (.Files.Get "monitoring/common-alerts.yaml" | fromYaml).groups }}
{{- if .Values.scheduler.enabled }}
{{- $groups = concat $groups (.Files.Get "monitoring/scheduler-alerts.yaml" | fromYaml).groups }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gpupack.fullname" . }}
  namespace: {{ include "gpupack.namespace" $ }}
  labels:
    {{- include "gpupack.monitoring.labels" . | nindent 4 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
