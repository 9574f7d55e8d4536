groups:
- name: gpupack-scheduler
  rules:
  - alert: GPUPackSchedulerDown
    # Only the leader exports this.
    expr: absent(gpupack_scheduler_free_gpus)
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: No replica of topo-scorer is seen to lead.
      description: Pods whose schedulerName is gpupack stay Pending until one does.
  - alert: GPUPackPodsPendingBesideFreeGPUs
    # A few free GPUs are normal in a full cluster.
    expr: |
      max(gpupack_scheduler_longest_pending_seconds) > 1800
        and
      max(gpupack_scheduler_free_gpus) > (0.05 * sum(gpupack_gpus) or vector(0))
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: GPU pods wait while GPUs are free.
      description: "A GPU pod has waited for {{ $value | humanizeDuration }}. Run: kubectl gpu why POD"
  - alert: GPUPackMassGPUFailure
    expr: max(gpupack_mass_failure_gpus) > 0
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: Many GPUs failed together, so their pods are not evicted.
      description: "Recovery is paused for {{ $value }} dead GPUs. Run: kubectl get gpunodes"
  - alert: GPUPackPodsOnFailedGPUs
    expr: max(gpupack_pods_on_failed_gpus) > 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: Pods stay on dead GPUs.
      description: "{{ $value }} pod(s) have not been replaced. Run: kubectl get events -A --field-selector reason=GPUPodNotEvicted"
