{{- define "gpupack.name" -}}
{{- default .Chart.Name .Values.nameOverride | trunc 63 | trimSuffix "-" }}
{{- end }}

{{/* Short enough to leave room for a component's name. */}}
{{- define "gpupack.fullname" -}}
{{- $name := include "gpupack.name" . }}
{{- $full := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- default $full .Values.fullnameOverride | trunc 45 | trimSuffix "-" }}
{{- end }}

{{/* Quoted, since a namespace may be called 2024. */}}
{{- define "gpupack.namespace" -}}
{{ include "gpupack.namespaceName" . | quote }}
{{- end }}

{{- define "gpupack.namespaceName" -}}
{{ default .Release.Namespace .Values.namespaceOverride }}
{{- end }}

{{- define "gpupack.image" -}}
{{- $image := .Values.image }}
{{- $image.repository }}:{{ default .Chart.AppVersion $image.tag }}{{ with $image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* These two take (dict "root" $ "component" NAME). */}}
{{- define "gpupack.selectorLabels" -}}
app.kubernetes.io/name: {{ include "gpupack.name" .root | quote }}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "gpupack.labels" -}}
{{ include "gpupack.selectorLabels" . }}
app.kubernetes.io/part-of: gpupack
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .root.Chart.Name .root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Not empty on OpenShift, whose security context constraints decide which pods are admitted. */}}
{{- define "gpupack.onOpenShift" -}}
{{- if .Capabilities.APIVersions.Has "security.openshift.io/v1" }}true{{ end }}
{{- end }}
