{{- include "gpupack.values.tidy" . }}
{{- if .Values.devicePlugin.enabled }}
{{- $strategy := default dict .Values.updateStrategy | deepCopy }}
{{- $rolling := default dict $strategy.rollingUpdate }}
{{- $asksForSurge := default 0 $rolling.maxSurge | toString | trimSuffix "%" | ne "0" }}
{{- if and $asksForSurge (default 0 $rolling.maxUnavailable | toString | trimSuffix "%" | ne "0") }}
{{- fail "updateStrategy.rollingUpdate: a DaemonSet cannot have both maxSurge and maxUnavailable; remove one" }}
{{- end }}
{{- if .Values.devicePlugin.enableHostNetwork }}
{{- if $asksForSurge }}
{{- fail "updateStrategy.rollingUpdate.maxSurge must be 0 with devicePlugin.enableHostNetwork: two pods of a node cannot both have metricsPort" }}
{{- end }}
{{- else if and (default "RollingUpdate" $strategy.type | eq "RollingUpdate") (kindIs "invalid" $rolling.maxUnavailable) }}
{{- /* The kubelet fails the GPU pods that arrive while a node has no plugin, and most schedulers cannot tell. */}}
{{- $surge := kindIs "invalid" $rolling.maxSurge | ternary 1 $rolling.maxSurge }}
{{- if toString $surge | trimSuffix "%" | ne "0" }}
{{- $strategy = dict "type" "RollingUpdate" "rollingUpdate" (dict "maxSurge" $surge "maxUnavailable" 0) }}
{{- end }}
{{- end }}
{{- include "gpupack.agent.daemonSet" (dict "root" $ "component" "device-plugin" "updateStrategy" $strategy "kubeletDirs" (list "device-plugins")) }}
{{- end }}
