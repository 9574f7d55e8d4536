{{- include "gpupack.values.tidy" . }}
{{- if .Values.devicePlugin.enabled }}
{{- include "gpupack.agent.rbac" (dict "root" $ "component" "device-plugin") }}
{{- end }}
