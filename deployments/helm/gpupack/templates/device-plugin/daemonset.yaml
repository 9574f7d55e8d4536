{{- include "gpupack.values.tidy" . }}
{{- if .Values.devicePlugin.enabled }}
{{- include "gpupack.agent.daemonSet" (dict "root" $ "component" "device-plugin" "updateStrategy" .Values.updateStrategy "kubeletDirs" (list "device-plugins")) }}
{{- end }}
