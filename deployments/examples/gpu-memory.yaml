# A service whose three replicas each take 10Gi of a GPU, in a namespace that may
# hold 40Gi. To change the amount, edit the limit and apply the file again.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpu-memory
spec:
  replicas: 3
  selector:
    matchLabels:
      app: gpu-memory
  template:
    metadata:
      labels:
        app: gpu-memory
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "env | grep GPUPACK_; sleep infinity"]
          resources:
            requests:
              cpu: 10m
            limits:
              gpupack.io/gpu-memory: 10Gi
---
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpu-memory
spec:
  hard:
    requests.gpupack.io/gpu-memory: 40Gi
