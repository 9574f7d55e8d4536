{{/* The values that NVIDIA's charts have for one agent alone, as JSON. */}}
{{- define "gpupack.own.device-plugin" -}}
{{- with .Values.devicePlugin }}
{{- dict "hostNetwork" .enableHostNetwork "resources" .resources "env" ((.containers).main).env | toJson }}
{{- end }}
{{- end }}

{{- define "gpupack.own.dra-driver" -}}
{{- $plugin := default dict .Values.kubeletPlugin }}
{{- $container := default dict ($plugin.containers).gpus }}
{{- merge (pick $plugin "nodeSelector" "affinity" "tolerations" "priorityClassName" "podAnnotations") (pick $container "env" "resources") | toJson }}
{{- end }}

{{/*
The entries of files/nvidia-values.yaml whose value is set, as a JSON list. It
takes (dict "root" $ "list" NAME).
*/}}
{{- define "gpupack.nvidia.given" -}}
{{- $root := .root }}
{{- $given := list }}
{{- range $entry := get (.root.Files.Get "files/nvidia-values.yaml" | fromYaml) .list }}
{{- $value := $root.Values }}
{{- range splitList "." $entry.name }}
{{- if kindIs "map" $value }}{{ $value = index $value . }}{{ else }}{{ $value = "" }}{{ end }}
{{- end }}
{{- $set := and (not (kindIs "invalid" $value)) (or (kindIs "bool" $value) (not (empty $value))) }}
{{- if and $set (not (has (toString $value | lower) (default list $entry.except))) }}
{{- $given = append $given $entry }}
{{- end }}
{{- end }}
{{- toJson $given }}
{{- end }}
