apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication:
  x509:
    clientCAFile: /etc/kubernetes/ca.crt
tlsCertFile: /etc/kubernetes/kubelet.crt
tlsPrivateKeyFile: /etc/kubernetes/kubelet.key
# Nothing answers there, but without one every pod gets a warning.
clusterDNS: [10.96.0.10]
volumePluginDir: /var/lib/kubelet/volume-plugins
maxPods: 250
# Two CPUs are left on any host, so that schedulers score alike on all.
systemReserved:
  cpu: "SPARE_CPUS"

# Each node has a cgroup namespace, so /kubepods is the node's own.
cgroupDriver: cgroupfs
cgroupsPerQOS: true

# The machine is the host's, and not the kubelet's to manage.
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard:
  memory.available: "0%"
  nodefs.available: "0%"
  nodefs.inodesFree: "0%"
  imagefs.available: "0%"

# Tests wait for these.
nodeStatusUpdateFrequency: STATUS_FREQUENCY
# It would follow the line above, and a kubelet would write its Node even when nothing has changed.
nodeStatusReportFrequency: 5m
syncFrequency: 5s
featureGates:
  KubeletCrashLoopBackOffMax: true
crashLoopBackOff:
  maxContainerRestartPeriod: 1s
logging:
  verbosity: 2
