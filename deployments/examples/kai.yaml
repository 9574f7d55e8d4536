# A pod written for KAI, which gets a quarter of a GPU's memory. It can keep
# schedulerName: kai-scheduler if the chart value scheduler.aliases lists that.
apiVersion: v1
kind: Pod
metadata:
  name: kai
  annotations:
    gpu-fraction: "0.25"
spec:
  schedulerName: gpupack
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "env | grep GPU; sleep infinity"]
