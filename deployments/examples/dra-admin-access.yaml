# A monitor that sees every GPU of a node and holds none. Its namespace needs the
# label resource.kubernetes.io/admin-access=true.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: all-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            allocationMode: All
            adminAccess: true
            # Only the stock scheduler needs this. It would wait for all of each
            # GPU's memory.
            capacity:
              requests:
                memory: 0
---
apiVersion: v1
kind: Pod
metadata:
  name: monitor
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: all-gpus
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "ls /dev/nvidia*; exec sleep infinity"]
      resources:
        requests:
          cpu: 10m
        claims:
          - name: gpu
