# A service whose two replicas each take 10Gi of a GPU, and never run on one
# node. A replica that finds no second node waits.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: share-10gi
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            capacity:
              requests:
                memory: 10Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: spread
spec:
  replicas: 2
  selector:
    matchLabels:
      app: spread
  template:
    metadata:
      labels:
        app: spread
    spec:
      schedulerName: gpupack
      terminationGracePeriodSeconds: 1
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app: spread
              # Only pods of one revision repel each other. Otherwise a rollout
              # would wait for a node that has no old replica.
              matchLabelKeys: [pod-template-hash]
      resourceClaims:
        - name: gpu
          resourceClaimTemplateName: share-10gi
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "ls /dev/nvidia*; exec sleep infinity"]
          resources:
            requests:
              cpu: 100m
            claims:
              - name: gpu
