{{- include "gpupack.values.tidy" . }}
{{- /* A template, because Helm never upgrades what is in a chart's crds folder. */}}
{{- if .Values.crds.enabled }}
{{- $crd := .Files.Get "files/gpupack.io_gpunodes.yaml" | fromYaml }}
{{- $_ := set $crd.metadata "labels" (include "gpupack.labels" (dict "root" $ "component" "api") | fromYaml) }}
{{- if .Values.crds.keep }}
{{- $_ := set $crd.metadata.annotations "helm.sh/resource-policy" "keep" }}
{{- end }}
{{- toYaml $crd }}
{{- end }}
