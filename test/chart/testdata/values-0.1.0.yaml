# The defaults of the chart 0.1.0, which helm upgrade --reuse-values puts in the place of today's.
nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
image:
  repository: localhost/gpupack
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
crds:
  enabled: true
  keep: true
simulate:
  enabled: false
  machine: |
    model: H100-80GB
    count: 8
  hostDirectory: ""
nodeSelector: {}
affinity: {}
tolerations:
- key: CriticalAddonsOnly
  operator: Exists
- key: nvidia.com/gpu
  operator: Exists
  effect: NoSchedule
priorityClassName: system-node-critical
priorityClassQuota: false
runtimeClassName: null
podAnnotations: {}
podLabels: {}
podSecurityContext: {}
securityContext: {}
resources:
  requests:
    cpu: 10m
    memory: 64Mi
env: []
extraArgs: []
logVerbosity: 0
metricsPort: 9400
kubeletRoot: /var/lib/kubelet
nvidiaDriverRoot: /
nvidiaDevRoot: null
cdi:
  root: /var/run/cdi
  nvidiaHookPath: null
  featureFlags: null
config:
  name: ""
  map: {}
  default: ""
  fallbackStrategies: [named, single]
migStrategy: null
deviceListStrategy: null
deviceIDStrategy: null
deviceDiscoveryStrategy: null
sharedDevicesAllocationPolicy: null
compatWithCPUManager: null
gdrcopyEnabled: null
gdsEnabled: null
mofedEnabled: null
failOnInitError: false
gfd:
  enabled: true
  noTimestamp: null
updateStrategy:
  type: RollingUpdate
devicePlugin:
  enabled: true
  enableHostNetwork: false
draDriver:
  enabled: true
  deviceClasses: true
  extendedResources: false
  dynamicMIG: false
  memoryShares: true
  updateStrategy:
    type: RollingUpdate
scheduler:
  enabled: true
  replicas: 2
  policy: best-fit
  domainLabels: [topology.kubernetes.io/rack, topology.kubernetes.io/zone]
  routing:
    enabled: false
    namespaces: []
  featureGates: {}
  apiQPS: 200
  apiBurst: 400
  extraArgs: []
  priorityClassName: system-cluster-critical
  resources:
    requests:
      cpu: 100m
      memory: 128Mi
  podAnnotations: {}
  nodeSelector:
    kubernetes.io/os: linux
  tolerations: []
  affinity: {}
monitoring:
  labels: {}
  podMonitor:
    enabled: false
    interval: ""
  prometheusRule:
    enabled: false
  dashboard:
    enabled: false
