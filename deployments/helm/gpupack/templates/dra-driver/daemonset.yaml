{{- include "gpupack.values.tidy" . }}
{{- if .Values.draDriver.enabled }}
{{- if dig "rollingUpdate" "maxSurge" 0 (default dict .Values.draDriver.updateStrategy) | toString | trimSuffix "%" | ne "0" }}
{{- fail "draDriver.updateStrategy.rollingUpdate.maxSurge must be 0: a node's new pod is not ready until the old one has gone" }}
{{- end }}
{{- $args := list
  (printf "--dynamic-mig=%t" .Values.draDriver.dynamicMIG)
  (printf "--memory-shares=%t" .Values.draDriver.memoryShares) }}
{{- include "gpupack.agent.daemonSet" (dict
  "root" $
  "component" "dra-driver"
  "updateStrategy" .Values.draDriver.updateStrategy
  "args" $args
  "kubeletDirs" (list "plugins/gpupack.io" "plugins_registry")) }}
{{- end }}
