{{- include "gpupack.values.tidy" . }}
{{- with .Values.draDriver }}
{{- if and .enabled .deviceClasses }}
{{- range $type := list "gpu" "mig" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $type }}.nvidia.com
  labels:
    {{- include "gpupack.labels" (dict "root" $ "component" "dra-driver") | nindent 4 }}
spec:
  selectors:
  - cel:
      expression: device.driver == "gpu.nvidia.com" && device.attributes["gpu.nvidia.com"].type == "{{ $type }}"
  {{- if and (eq $type "gpu") (include "gpupack.draDriver.servesLimits" $) }}
  extendedResourceName: nvidia.com/gpu
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
