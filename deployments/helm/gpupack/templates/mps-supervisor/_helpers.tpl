{{/* Not empty if the values ask for MPS, for claims or in one of the config files that they hold. */}}
{{- define "gpupack.mps.asked" -}}
{{- $asked := include "gpupack.draDriver.mps" . }}
{{- range $file := .Values.config.map }}
{{- if kindIs "string" $file }}{{ $file = fromYaml $file }}{{ end }}
{{- if and $.Values.devicePlugin.enabled (kindIs "map" $file.sharing) $file.sharing.mps }}{{ $asked = "true" }}{{ end }}
{{- end }}
{{- $asked }}
{{- end }}

{{/* Not empty if a node may need the supervisor. The chart cannot read a ConfigMap of the user's own. */}}
{{- define "gpupack.mps.installed" -}}
{{- if or (include "gpupack.mps.asked" .) (and .Values.devicePlugin.enabled .Values.config.name) }}true{{ end }}
{{- end }}

{{- define "gpupack.mps.root" -}}
{{ default "/run/nvidia/mps" (.Values.mps).root | clean }}
{{- end }}
