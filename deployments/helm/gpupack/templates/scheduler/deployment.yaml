{{- include "gpupack.values.tidy" . }}
{{- if .Values.scheduler.enabled }}
{{- $scheduler := .Values.scheduler }}
{{- $name := include "gpupack.scheduler.name" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ include "gpupack.namespace" $ }}
  labels:
    {{- include "gpupack.scheduler.labels" . | nindent 4 }}
data:
  config.yaml: |
    {{- include "gpupack.scheduler.config" . | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ include "gpupack.namespace" $ }}
  labels:
    {{- include "gpupack.scheduler.labels" . | nindent 4 }}
spec:
  replicas: {{ $scheduler.replicas }}
  selector:
    matchLabels:
      {{- include "gpupack.scheduler.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gpupack.scheduler.labels" . | nindent 8 }}
      annotations:
        # The scheduler reads its config only when it starts.
        gpupack.io/config-checksum: {{ include "gpupack.scheduler.config" . | sha256sum }}
        {{- with $scheduler.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ quote $scheduler.priorityClassName }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        {{- /* OpenShift gives a pod a user from its namespace's range and refuses others, but not in its own namespaces. */}}
        {{- $unconstrained := list "default" "kube-public" "kube-system" "openshift" "openshift-infra" "openshift-node" }}
        {{- if or (not (include "gpupack.onOpenShift" .)) (has (include "gpupack.namespaceName" .) $unconstrained) }}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: topo-scorer
          image: {{ include "gpupack.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [/usr/bin/topo-scorer]
          args:
            - --config=/etc/gpupack/config.yaml
            # Metrics clients show a token, so kube-system's client CA is not read.
            - --authentication-skip-lookup
            {{- range include "gpupack.scheduler.controllerArgs" . | fromYamlArray }}
            - {{ . }}
            {{- end }}
            {{- range $gate, $on := $scheduler.featureGates }}
            - --feature-gates={{ $gate }}={{ $on }}
            {{- end }}
            {{- range $scheduler.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            # Keeps NVIDIA's container runtime from adding GPUs.
            - name: NVIDIA_VISIBLE_DEVICES
              value: void
          ports:
            - name: https
              containerPort: 10259
          startupProbe:
            httpGet: {scheme: HTTPS, port: https, path: /livez}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 150
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /livez}
            timeoutSeconds: 15
            failureThreshold: 8
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /readyz}
            periodSeconds: 5
            timeoutSeconds: 15
          resources:
            {{- toYaml $scheduler.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - name: config
              mountPath: /etc/gpupack
              readOnly: true
      volumes:
        - name: config
          configMap:
            name: {{ $name }}
      {{- with $scheduler.nodeSelector }}
      nodeSelector:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $scheduler.tolerations }}
      tolerations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      affinity:
        {{- if $scheduler.affinity }}
        {{- toYaml $scheduler.affinity | nindent 8 }}
        {{- else }}
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            # The agents write the first label. At a first install only the others can be there.
            - weight: 100
              preference:
                matchExpressions:
                  - {key: nvidia.com/gpu.count, operator: DoesNotExist}
                  - {key: nvidia.com/gpu.present, operator: NotIn, values: ["true"]}
                  - {key: feature.node.kubernetes.io/pci-10de.present, operator: DoesNotExist}
                  - {key: gpupack.io/mode, operator: DoesNotExist}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "gpupack.scheduler.selectorLabels" . | nindent 20 }}
        {{- end }}
{{- if gt (int $scheduler.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  namespace: {{ include "gpupack.namespace" $ }}
  labels:
    {{- include "gpupack.scheduler.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gpupack.scheduler.selectorLabels" . | nindent 6 }}
{{- end }}
{{- end }}
