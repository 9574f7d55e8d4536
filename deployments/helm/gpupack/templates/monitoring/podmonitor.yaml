{{- include "gpupack.values.tidy" . }}
{{- if .Values.monitoring.podMonitor.enabled }}
{{- $name := include "gpupack.fullname" . }}
{{- $reader := printf "%s-metrics-reader" $name }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ include "gpupack.namespace" $ }}
  labels:
    {{- include "gpupack.monitoring.labels" . | nindent 4 }}
spec:
  # The alerts and the dashboard look for job="gpupack", and for the label node.
  jobLabel: app.kubernetes.io/part-of
  selector:
    matchLabels:
      {{- omit (include "gpupack.selectorLabels" (dict "root" . "component" "any") | fromYaml) "app.kubernetes.io/component" | toYaml | nindent 6 }}
  podMetricsEndpoints:
  - port: metrics
    {{- with .Values.monitoring.podMonitor.interval }}
    interval: {{ quote . }}
    {{- end }}
    relabelings:
    - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
  {{- if .Values.scheduler.enabled }}
  - port: https
    {{- with .Values.monitoring.podMonitor.interval }}
    interval: {{ quote . }}
    {{- end }}
    relabelings:
    - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    scheme: https
    # Like kube-scheduler, it signs its own certificate.
    tlsConfig: {insecureSkipVerify: true}
    authorization:
      credentials: {name: {{ $reader }}, key: token}
---
# A PodMonitor cannot send Prometheus's own token, so it gets one that can only read metrics.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $reader }}
  namespace: {{ include "gpupack.namespace" $ }}
  labels:
    {{- include "gpupack.monitoring.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $reader }}
  namespace: {{ include "gpupack.namespace" $ }}
  labels:
    {{- include "gpupack.monitoring.labels" . | nindent 4 }}
  annotations:
    kubernetes.io/service-account.name: {{ $reader }}
type: kubernetes.io/service-account-token
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $reader }}
  labels:
    {{- include "gpupack.monitoring.labels" . | nindent 4 }}
rules:
- nonResourceURLs: [/metrics]
  verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $reader }}
  labels:
    {{- include "gpupack.monitoring.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $reader }}
subjects:
- kind: ServiceAccount
  name: {{ $reader }}
  namespace: {{ include "gpupack.namespace" $ }}
  {{- end }}
{{- end }}
