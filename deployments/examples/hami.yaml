# A pod written for HAMi, which gets 2Gi of any GPU but a T4. Where pods are
# routed, it needs no schedulerName.
apiVersion: v1
kind: Pod
metadata:
  name: hami
  annotations:
    nvidia.com/nouse-gputype: T4
spec:
  schedulerName: gpupack
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "env | grep GPUPACK_; sleep infinity"]
      resources:
        limits:
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 2048
