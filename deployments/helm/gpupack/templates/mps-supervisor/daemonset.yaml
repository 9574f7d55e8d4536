{{- include "gpupack.values.tidy" . }}
{{- if include "gpupack.mps.installed" . }}
{{- $v := .Values }}
{{- $own := default dict $v.mps }}
{{- $component := dict "root" $ "component" "mps-supervisor" }}
{{- $name := printf "%s-mps-supervisor" (include "gpupack.fullname" .) }}
{{- $kubeletRoot := clean $v.kubeletRoot }}
{{- /* Simulated GPUs keep their state beside the agents'. */}}
{{- $stateDir := printf "%s/%s" $kubeletRoot ($v.simulate.enabled | ternary "gpupack" "gpupack/mps") }}
{{- $nodeSelector := merge (dict) (default dict $v.nodeSelector) (dict "kubernetes.io/os" "linux") }}
{{- if or $v.gfd.enabled (not (include "gpupack.mps.asked" .)) }}
{{- $_ := set $nodeSelector "nvidia.com/mps.capable" "true" }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ include "gpupack.namespace" . }}
  labels:
    {{- include "gpupack.labels" $component | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gpupack.selectorLabels" $component | nindent 6 }}
  # A new pod starts beside the old one, and takes over each daemon when that has no container left.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  minReadySeconds: 2
  template:
    metadata:
      labels:
        {{- merge (include "gpupack.labels" $component | fromYaml) (default dict $v.podLabels) | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      # A year: the pod ends by itself, as soon as no container uses its daemons.
      terminationGracePeriodSeconds: 31536000
      # A daemon knows its clients by their PIDs.
      hostPID: {{ ne (toString $own.enableHostPID) "false" }}
      {{- if $own.enableHostNetwork }}
      hostNetwork: true
      {{- end }}
      nodeSelector:
        {{- toYaml $nodeSelector | nindent 8 }}
      # A taint must not end the daemons under pods that tolerate it.
      tolerations:
      - operator: Exists
      {{- range $key := list "priorityClassName" "runtimeClassName" "imagePullSecrets" }}
      {{- with get $v $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      containers:
      - name: mps-supervisor
        image: {{ include "gpupack.image" . | quote }}
        imagePullPolicy: {{ $v.image.pullPolicy }}
        command: [/usr/bin/device-plugin, mps-supervisor]
        args:
        - {{ printf "--kubelet-root=%s" $kubeletRoot | quote }}
        - --proc-root=/host/proc
        {{- if $v.simulate.enabled }}
        - --simulate=/simulate/machine.yaml
        {{- end }}
        env:
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        - name: NVIDIA_VISIBLE_DEVICES
          value: void
        resources:
          {{- pick (default dict $own.resources) "requests" "limits" | toYaml | nindent 10 }}
        terminationMessagePolicy: FallbackToLogsOnError
        securityContext:
          runAsUser: 0
          readOnlyRootFilesystem: true
          # It mounts the daemons' folders for the host, and its servers open the GPUs.
          privileged: true
        volumeMounts:
        - {name: state, mountPath: {{ quote $stateDir }}}
        - {name: mps-root, mountPath: {{ include "gpupack.mps.root" . | quote }}, mountPropagation: Bidirectional}
        {{- include "gpupack.agent.hardwareMounts" . | trim | nindent 8 }}
      volumes:
      - name: state
        hostPath: {path: {{ quote $stateDir }}, type: DirectoryOrCreate}
      - name: mps-root
        hostPath: {path: {{ include "gpupack.mps.root" . | quote }}, type: DirectoryOrCreate}
      {{- include "gpupack.agent.hardwareVolumes" . | trim | nindent 6 }}
{{- end }}
