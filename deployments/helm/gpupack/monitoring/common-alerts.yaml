groups:
- name: gpupack
  rules:
  - alert: GPUPackTargetDown
    expr: up{job="gpupack"} == 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A pod of gpupack cannot be scraped.
      description: "{{ $labels.pod }} on {{ $labels.node }} does not answer, so its other alerts cannot fire."
  - alert: GPUPackGPUSick
    # A driver that is away takes all GPUs with it, and is the next alert's matter.
    expr: |
      max by (node) (gpupack_gpus{state="sick"}) > 0
        unless on (node) gpupack_gpu_faults{reason="DriverUnavailable"}
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: A GPU is withdrawn because of a fault.
      description: "{{ $labels.node }} has {{ $value }} sick GPU(s). Run: kubectl describe gpunode {{ $labels.node }}"
  - alert: GPUPackAgentNotServing
    # The reasons left out are an operator's doing.
    expr: max by (node) (gpupack_agent_ready{reason!~"AwaitingHandover|Draining|DriverReleased|NVIDIAAgentServing"} == 0)
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: A node's GPUs are not being offered.
      description: "The agent on {{ $labels.node }} is not ready. Run: kubectl describe gpunode {{ $labels.node }}"
  - alert: GPUPackGPUsIdle
    # One alert for each namespace, since a team that forgets one notebook forgets several.
    expr: |
      sum by (tenant_namespace) (
        max by (tenant_namespace, tenant_pod, uuid) (gpupack_pod_allocated_gpus)
          and
        max by (tenant_namespace, tenant_pod, uuid) (gpupack_pod_gpu_idle_seconds) > 7200
      )
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Pods have held GPUs for hours without using them.
      description: >-
        Pods of {{ $labels.tenant_namespace }} leave {{ $value | printf "%.4g" }} GPU(s) idle.
        Run: kubectl gpu top --idle -n {{ $labels.tenant_namespace }}
  - alert: GPUPackShareOverrunStopped
    # A counter that is first scraped after a kill shows no increase.
    expr: |
      count by (tenant_namespace) (
        increase(gpupack_share_kills_total[15m]) > 0
          or
        (gpupack_share_kills_total > 0 unless last_over_time(gpupack_share_kills_total[1h] offset 15m))
      )
    labels:
      severity: warning
    annotations:
      summary: A process was killed for using more GPU memory than its share.
      description: "Run: kubectl get events -n {{ $labels.tenant_namespace }} --field-selector reason=GPUShareKilled"
  - alert: GPUPackWatchdogBlind
    expr: count by (node) (gpupack_watchdog_blind == 1)
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The watchdog cannot hold memory shares to their size.
      description: >-
        The agent on {{ $labels.node }} cannot see the processes of {{ $value }} GPU(s).
        Run: kubectl describe gpunode {{ $labels.node }}
