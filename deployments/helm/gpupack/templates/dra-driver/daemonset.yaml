{{- include "gpupack.values.tidy" . }}
{{- if .Values.draDriver.enabled }}
{{- if dig "rollingUpdate" "maxSurge" 0 (default dict .Values.draDriver.updateStrategy) | toString | trimSuffix "%" | ne "0" }}
{{- fail "draDriver.updateStrategy.rollingUpdate.maxSurge must be 0: a node's new pod is not ready until the old one has gone" }}
{{- end }}
{{- $shareMode := include "gpupack.draDriver.shareMode" . }}
{{- $enforcement := default "protect" .Values.draDriver.enforcement }}
{{- $mps := include "gpupack.draDriver.mps" . | empty | not }}
{{- $args := list
  (printf "--mps=%t" $mps)
  (printf "--enforcement=%s" $enforcement)
  (printf "--dynamic-mig=%t" .Values.draDriver.dynamicMIG)
  (printf "--consumable-shares=%s" (default "memory" $shareMode))
  (printf "--memory-shares=%t" (not (empty $shareMode))) }}
{{- include "gpupack.agent.daemonSet" (dict
  "root" $
  "component" "dra-driver"
  "updateStrategy" .Values.draDriver.updateStrategy
  "args" $args
  "kills" (ne $enforcement "report")
  "mpsRoot" ($mps | ternary (include "gpupack.mps.root" .) "")
  "kubeletDirs" (list "plugins/gpupack.io" "plugins_registry")) }}
{{- end }}
