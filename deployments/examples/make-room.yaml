# On two nodes of 8 GPUs, the first pod makes the service's replicas take one
# node each. After that pod has gone, 14 GPUs are free, yet the Job waits until
#   kubectl gpu make-room job/train --yes
apiVersion: v1
kind: Pod
metadata:
  name: earlier
spec:
  schedulerName: gpupack
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "ls /dev/nvidia*; exec sleep infinity"]
      resources:
        requests:
          cpu: 100m
        limits:
          nvidia.com/gpu: 7
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
spec:
  replicas: 2
  selector:
    matchLabels:
      app: serve
  template:
    metadata:
      labels:
        app: serve
    spec:
      schedulerName: gpupack
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "ls /dev/nvidia*; exec sleep infinity"]
          resources:
            requests:
              cpu: 100m
            limits:
              nvidia.com/gpu: 1
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  template:
    metadata:
      labels:
        app: train
    spec:
      schedulerName: gpupack
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "ls /dev/nvidia*; exec sleep infinity"]
          resources:
            requests:
              cpu: 100m
            limits:
              nvidia.com/gpu: 8
