# Run by `promtool test rules`, once each expr has been replaced by the query of
# docs/monitoring.md that starts with that comment.
#
# In three hours:
# - red/train holds two H100s for two hours, and leaves one idle for the second.
# - red/chat holds a quarter of an A100 throughout, and is idle for the last two hours.
# - blue/train holds an H100 for an hour and a half, with no reading of its use.
#   Its agent is replaced halfway.
tests:
- interval: 1m
  input_series:
  - series: 'gpupack_allocated_gpus{tenant_namespace="red", node="h100"}'
    values: 2x119 stale
  - series: 'gpupack_allocated_gpus{tenant_namespace="red", node="a100"}'
    values: 0.25x179 stale
  - series: 'gpupack_allocated_gpus{tenant_namespace="blue", pod="old"}'
    values: 1x44 stale
  - series: 'gpupack_allocated_gpus{tenant_namespace="blue", pod="new"}'
    values: _x45 1x44 stale
  - series: 'gpupack_pod_allocated_gpus{tenant_namespace="red", tenant_pod="train", uuid="0", model="H100"}'
    values: 1x119 stale
  - series: 'gpupack_pod_gpu_idle_seconds{tenant_namespace="red", tenant_pod="train", uuid="0", model="H100"}'
    values: 0x119 stale
  - series: 'gpupack_pod_allocated_gpus{tenant_namespace="red", tenant_pod="train", uuid="1", model="H100"}'
    values: 1x119 stale
  - series: 'gpupack_pod_gpu_idle_seconds{tenant_namespace="red", tenant_pod="train", uuid="1", model="H100"}'
    values: 0x59 60+60x59 stale
  - series: 'gpupack_pod_allocated_gpus{tenant_namespace="red", tenant_pod="chat", uuid="2", model="A100"}'
    values: 0.25x179 stale
  - series: 'gpupack_pod_gpu_idle_seconds{tenant_namespace="red", tenant_pod="chat", uuid="2", model="A100"}'
    values: 0x59 60+60x119 stale
  - series: 'gpupack_pod_allocated_gpus{tenant_namespace="blue", tenant_pod="train", uuid="3", model="H100", pod="old"}'
    values: 1x44 stale
  - series: 'gpupack_pod_allocated_gpus{tenant_namespace="blue", tenant_pod="train", uuid="3", model="H100", pod="new"}'
    values: _x45 1x44 stale
  promql_expr_test:
  - expr: "# Allocated, by namespace"
    eval_time: 4h
    exp_samples:
    - {labels: '{tenant_namespace="red"}', value: 4.75}
    - {labels: '{tenant_namespace="blue"}', value: 1.5}
  - expr: "# Allocated, by pod"
    eval_time: 4h
    exp_samples:
    - {labels: '{tenant_namespace="red", tenant_pod="train"}', value: 4}
    - {labels: '{tenant_namespace="red", tenant_pod="chat"}', value: 0.75}
    - {labels: '{tenant_namespace="blue", tenant_pod="train"}', value: 1.5}
  - expr: "# Allocated, by model"
    eval_time: 4h
    exp_samples:
    - {labels: '{model="H100"}', value: 5.5}
    - {labels: '{model="A100"}', value: 0.75}
  - expr: "# Idle, by namespace"
    eval_time: 4h
    exp_samples:
    - {labels: '{tenant_namespace="red"}', value: 1.5}
  - expr: "# Idle, by pod"
    eval_time: 4h
    exp_samples:
    - {labels: '{tenant_namespace="red", tenant_pod="train"}', value: 1}
    - {labels: '{tenant_namespace="red", tenant_pod="chat"}', value: 0.5}
  - expr: "# Idle, by model"
    eval_time: 4h
    exp_samples:
    - {labels: '{model="H100"}', value: 1}
    - {labels: '{model="A100"}', value: 0.5}
