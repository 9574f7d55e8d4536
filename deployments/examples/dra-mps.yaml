# Two containers run on one GPU at the same time, each with half of its threads and
# at most 10Gi of its memory. It needs the chart value draDriver.mps.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mps-halves
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: GpuConfig
              sharing:
                strategy: MPS
                mpsConfig:
                  defaultActiveThreadPercentage: 50
                  defaultPinnedDeviceMemoryLimit: 10Gi
---
apiVersion: v1
kind: Pod
metadata:
  name: mps-halves
spec:
  terminationGracePeriodSeconds: 1
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: mps-halves
  containers:
    - name: first
      image: ubuntu:24.04
      command: [sh, -c, "env | grep CUDA_MPS; exec sleep infinity"]
      resources:
        requests:
          cpu: 10m
        claims:
          - name: gpu
    - name: second
      image: ubuntu:24.04
      command: [sh, -c, "env | grep CUDA_MPS; exec sleep infinity"]
      resources:
        requests:
          cpu: 10m
        claims:
          - name: gpu
