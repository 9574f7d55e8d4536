# A Job that fails at its first error, but goes on if its pod is evicted, as for a
# dead GPU.
apiVersion: batch/v1
kind: Job
metadata:
  name: survives-eviction
spec:
  backoffLimit: 0
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      schedulerName: gpupack
      restartPolicy: Never
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "ls /dev/nvidia*; exec sleep infinity"]
          resources:
            limits:
              nvidia.com/gpu: 1
