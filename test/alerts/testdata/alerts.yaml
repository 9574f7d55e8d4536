# Run by `promtool test rules`.
rule_files:
- ../../../deployments/helm/gpupack/monitoring/common-alerts.yaml
- ../../../deployments/helm/gpupack/monitoring/scheduler-alerts.yaml
tests:
- name: a target that stays down, not one that restarts or another job's
  interval: 1m
  input_series:
  - {series: 'up{job="gpupack", pod="stays", node="a"}', values: 0x20}
  - {series: 'up{job="gpupack", pod="restarts", node="b"}', values: 0x10 1x10}
  - {series: 'up{job="other", pod="other", node="c"}', values: 0x20}
  alert_rule_test:
  - {alertname: GPUPackTargetDown, eval_time: 10m}
  - alertname: GPUPackTargetDown
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: warning, job: gpupack, pod: stays, node: a}
      exp_annotations:
        summary: A pod of gpupack cannot be scraped.
        description: stays on a does not answer, so its other alerts cannot fire.

- name: a sick GPU, not a cordoned one or a missing driver
  interval: 1m
  input_series:
  - {series: 'gpupack_gpus{node="sick", state="sick"}', values: 2x10 0x10}
  - {series: 'gpupack_gpu_faults{node="sick", reason="XID"}', values: 2x10 stale}
  - {series: 'gpupack_gpus{node="cordoned", state="sick"}', values: 0x20}
  - {series: 'gpupack_gpus{node="cordoned", state="cordoned"}', values: 1x20}
  - {series: 'gpupack_gpus{node="driverless", state="sick"}', values: 8x20}
  - {series: 'gpupack_gpu_faults{node="driverless", reason="DriverUnavailable"}', values: 8x20}
  alert_rule_test:
  - {alertname: GPUPackGPUSick, eval_time: 4m}
  - alertname: GPUPackGPUSick
    eval_time: 6m
    exp_alerts:
    - exp_labels: {severity: warning, node: sick}
      exp_annotations:
        summary: A GPU is withdrawn because of a fault.
        description: "sick has 2 sick GPU(s). Run: kubectl describe gpunode sick"
  - {alertname: GPUPackGPUSick, eval_time: 12m}

- name: an agent that fails for changing reasons, beside one that stands by
  interval: 1m
  input_series:
  - {series: 'gpupack_agent_ready{node="a", pod="owner", reason="NoDriver"}', values: 0x7 stale}
  - {series: 'gpupack_agent_ready{node="a", pod="owner", reason="NotRegistered"}', values: _x8 0x12}
  - {series: 'gpupack_agent_ready{node="a", pod="other", reason="StandingBy"}', values: 1x20}
  - {series: 'gpupack_agent_ready{node="well", reason="Serving"}', values: 1x20}
  - {series: 'gpupack_agent_ready{node="draining", reason="Draining"}', values: 0x20}
  - {series: 'gpupack_agent_ready{node="draining", reason="AwaitingHandover"}', values: 0x20}
  - {series: 'gpupack_agent_ready{node="released", reason="DriverReleased"}', values: 0x20}
  - {series: 'gpupack_agent_ready{node="not-migrated", reason="NVIDIAAgentServing"}', values: 0x20}
  alert_rule_test:
  - {alertname: GPUPackAgentNotServing, eval_time: 14m}
  - alertname: GPUPackAgentNotServing
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: warning, node: a}
      exp_annotations:
        summary: A node's GPUs are not being offered.
        description: "The agent on a is not ready. Run: kubectl describe gpunode a"

- name: no leader, not a change of leader
  interval: 1m
  input_series:
  - {series: 'gpupack_scheduler_free_gpus{pod="first"}', values: 0x4 stale}
  - {series: 'gpupack_scheduler_free_gpus{pod="second"}', values: _x7 0x7 stale}
  alert_rule_test:
  - {alertname: GPUPackSchedulerDown, eval_time: 6m}
  - {alertname: GPUPackSchedulerDown, eval_time: 14m}
  - alertname: GPUPackSchedulerDown
    eval_time: 21m
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations:
        summary: No replica of topo-scorer is seen to lead.
        description: Pods whose schedulerName is gpupack stay Pending until one does.

- name: a long wait beside free GPUs, not a short one or one in a full cluster
  interval: 1m
  input_series:
  - {series: gpupack_scheduler_longest_pending_seconds, values: 0+60x60}
  - {series: gpupack_scheduler_free_gpus, values: 12x45 3x15}
  - {series: 'gpupack_gpus{state="allocated"}', values: 88x45 97x15}
  - {series: 'gpupack_gpus{state="free"}', values: 12x45 3x15}
  alert_rule_test:
  - {alertname: GPUPackPodsPendingBesideFreeGPUs, eval_time: 29m}
  - alertname: GPUPackPodsPendingBesideFreeGPUs
    eval_time: 40m
    exp_alerts: &pending
    - exp_labels: {severity: warning}
      exp_annotations:
        summary: GPU pods wait while GPUs are free.
        description: "A GPU pod has waited for 40m 0s. Run: kubectl gpu why POD"
  - {alertname: GPUPackPodsPendingBesideFreeGPUs, eval_time: 55m}

- name: a long wait where only the scheduler is installed
  interval: 1m
  input_series:
  - {series: gpupack_scheduler_longest_pending_seconds, values: 0+60x60}
  - {series: gpupack_scheduler_free_gpus, values: 1x45 0x15}
  alert_rule_test:
  - {alertname: GPUPackPodsPendingBesideFreeGPUs, eval_time: 40m, exp_alerts: *pending}
  - {alertname: GPUPackPodsPendingBesideFreeGPUs, eval_time: 55m}

- name: a mass failure, whatever the standby says, until it is mended
  interval: 1m
  input_series:
  - {series: 'gpupack_mass_failure_gpus{pod="leader"}', values: 0x4 70x10 0x5}
  - {series: 'gpupack_mass_failure_gpus{pod="standby"}', values: 0x20}
  alert_rule_test:
  - {alertname: GPUPackMassGPUFailure, eval_time: 4m}
  - alertname: GPUPackMassGPUFailure
    eval_time: 7m
    exp_alerts:
    - exp_labels: {severity: critical}
      exp_annotations:
        summary: Many GPUs failed together, so their pods are not evicted.
        description: "Recovery is paused for 70 dead GPUs. Run: kubectl get gpunodes"
  - {alertname: GPUPackMassGPUFailure, eval_time: 18m}

- name: a pod that stays on a dead GPU, not one that is replaced
  interval: 1m
  input_series:
  - {series: 'gpupack_pods_on_failed_gpus{pod="leader"}', values: 3x2 0x8 1x15}
  - {series: 'gpupack_pods_on_failed_gpus{pod="standby"}', values: 0x30}
  alert_rule_test:
  - {alertname: GPUPackPodsOnFailedGPUs, eval_time: 2m}
  - {alertname: GPUPackPodsOnFailedGPUs, eval_time: 15m}
  - alertname: GPUPackPodsOnFailedGPUs
    eval_time: 24m
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations:
        summary: Pods stay on dead GPUs.
        description: "1 pod(s) have not been replaced. Run: kubectl get events -A --field-selector reason=GPUPodNotEvicted"

- name: GPUs that are idle for hours, not a pause, a busy GPU of the same pod or one without a reading
  interval: 1m
  input_series:
  - {series: 'gpupack_pod_allocated_gpus{tenant_namespace="a", tenant_pod="half-busy", uuid="0"}', values: 1x140}
  - {series: 'gpupack_pod_gpu_idle_seconds{tenant_namespace="a", tenant_pod="half-busy", uuid="0"}', values: 0+60x130 0x10}
  - {series: 'gpupack_pod_allocated_gpus{tenant_namespace="a", tenant_pod="half-busy", uuid="1"}', values: 1x140}
  - {series: 'gpupack_pod_gpu_idle_seconds{tenant_namespace="a", tenant_pod="half-busy", uuid="1"}', values: 0x140}
  - {series: 'gpupack_pod_allocated_gpus{tenant_namespace="a", tenant_pod="share", uuid="2"}', values: 0.25x130 stale}
  - {series: 'gpupack_pod_gpu_idle_seconds{tenant_namespace="a", tenant_pod="share", uuid="2"}', values: 0+60x130 stale}
  - {series: 'gpupack_pod_allocated_gpus{tenant_namespace="b", tenant_pod="pauses", uuid="3"}', values: 1x140}
  - {series: 'gpupack_pod_gpu_idle_seconds{tenant_namespace="b", tenant_pod="pauses", uuid="3"}', values: 0+60x70 0+60x70}
  - {series: 'gpupack_pod_allocated_gpus{tenant_namespace="b", tenant_pod="unread", uuid="4"}', values: 1x140}
  alert_rule_test:
  - {alertname: GPUPackGPUsIdle, eval_time: 2h}
  - alertname: GPUPackGPUsIdle
    eval_time: 2h10m
    exp_alerts:
    - exp_labels: {severity: warning, tenant_namespace: a}
      exp_annotations:
        summary: Pods have held GPUs for hours without using them.
        description: "Pods of a leave 1.25 GPU(s) idle. Run: kubectl gpu top --idle -n a"
  - {alertname: GPUPackGPUsIdle, eval_time: 2h12m}

- name: a kill, even one before the first scrape, not an excess alone or an old kill
  interval: 1m
  input_series:
  - {series: 'gpupack_share_kills_total{tenant_namespace="again"}', values: 1x30 2x30}
  - {series: 'gpupack_share_kills_total{tenant_namespace="first"}', values: _x30 1x30}
  - {series: 'gpupack_share_kills_total{tenant_namespace="excess"}', values: _x30 0x30}
  - {series: 'gpupack_share_kills_total{tenant_namespace="old"}', values: 3x10 stale _x15 3x35}
  alert_rule_test:
  - alertname: GPUPackShareOverrunStopped
    eval_time: 32m
    exp_alerts:
    - exp_labels: {severity: warning, tenant_namespace: again}
      exp_annotations:
        summary: A process was killed for using more GPU memory than its share.
        description: "Run: kubectl get events -n again --field-selector reason=GPUShareKilled"
    - exp_labels: {severity: warning, tenant_namespace: first}
      exp_annotations:
        summary: A process was killed for using more GPU memory than its share.
        description: "Run: kubectl get events -n first --field-selector reason=GPUShareKilled"
  - {alertname: GPUPackShareOverrunStopped, eval_time: 50m}

- name: a watchdog that stays blind, not one that misses a few readings
  interval: 1m
  input_series:
  - {series: 'gpupack_watchdog_blind{node="a", uuid="0"}', values: 1x20}
  - {series: 'gpupack_watchdog_blind{node="a", uuid="1"}', values: 0x20}
  - {series: 'gpupack_watchdog_blind{node="b", uuid="2"}', values: 1x10 0x10}
  alert_rule_test:
  - {alertname: GPUPackWatchdogBlind, eval_time: 10m}
  - alertname: GPUPackWatchdogBlind
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: warning, node: a}
      exp_annotations:
        summary: The watchdog cannot hold memory shares to their size.
        description: "The agent on a cannot see the processes of 1 GPU(s). Run: kubectl describe gpunode a"
