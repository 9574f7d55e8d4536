{{/*
Not empty if the class of GPUs serves nvidia.com/gpu limits. Unless asked for, that takes routing
in every namespace: the stock scheduler binds such pods to kubelets that cannot serve them, and
never binds one that has both a claim and a device plugin's GPU.
*/}}
{{- define "gpupack.draDriver.servesLimits" -}}
{{- $driver := .Values.draDriver }}
{{- $scheduler := .Values.scheduler }}
{{- if not (and $driver.enabled $driver.deviceClasses) }}
{{- else if kindIs "bool" $driver.extendedResources }}
{{- if $driver.extendedResources }}true{{ end }}
{{- else if and
  (semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version)
  (dig "DRAExtendedResource" true (default dict $scheduler.featureGates))
  (include "gpupack.scheduler.routingAPI" .)
  (not $scheduler.routing.namespaces) }}true
{{- end }}
{{- end }}

{{/* Not empty if the DRA driver runs claims under MPS, by our value or by NVIDIA's. */}}
{{- define "gpupack.draDriver.mps" -}}
{{- if and .Values.draDriver.enabled (or .Values.draDriver.mps (.Values.featureGates).MPSSupport) }}true{{ end }}
{{- end }}

{{/* The mode in which claims share GPUs, by NVIDIA's value or ours. It is empty if they do not. */}}
{{- define "gpupack.draDriver.shareMode" -}}
{{- $mode := coalesce .Values.consumableShares .Values.draDriver.consumableShares "memory" | toString }}
{{- if and .Values.draDriver.memoryShares (ne $mode "disabled") }}{{ $mode }}{{ end }}
{{- end }}
