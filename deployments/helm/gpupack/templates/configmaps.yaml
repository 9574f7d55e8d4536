{{- include "gpupack.values.tidy" . }}
{{- $labels := include "gpupack.labels" (dict "root" $ "component" "agents") }}
{{- with .Values.config }}
{{- if .map }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpupack.fullname" $ }}-configs
  namespace: {{ include "gpupack.namespace" $ }}
  labels:
    {{- $labels | nindent 4 }}
data:
  {{- range $name, $file := .map }}
  {{- dict $name (kindIs "string" $file | ternary $file (toYaml $file)) | toYaml | nindent 2 }}
  {{- end }}
{{- end }}
{{- end }}
{{- if and .Values.simulate.enabled (not .Values.simulate.hostDirectory) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpupack.fullname" . }}-machine
  namespace: {{ include "gpupack.namespace" $ }}
  labels:
    {{- $labels | nindent 4 }}
data:
  {{- dict "machine.yaml" .Values.simulate.machine | toYaml | nindent 2 }}
{{- end }}
