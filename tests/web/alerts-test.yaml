# Node a has every trouble. Node b has only one dead GPU of one, which is not "most".
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'microgpu_device_health{instance="a", index="0", state="unhealthy", verdict="reset", reason="XID 48"}', values: 1+0x70}
      - {series: 'microgpu_device_health{instance="a", index="1", state="unhealthy", verdict="isolated", reason="worn"}', values: 1+0x70}
      - {series: 'microgpu_device_health{instance="a", index="2", state="degraded", reason="heat"}', values: 1+0x70}
      - {series: 'microgpu_device_healthy{instance="a", index="0"}', values: 0+0x70}
      - {series: 'microgpu_service_up{instance="a", service="prober"}', values: 0+0x70}
      - {series: 'microgpu_ready{instance="a"}', values: 0+0x70}
      - {series: 'microgpu_allocated_units{namespace="team", pod="p", state="device-lost"}', values: 1+0x70}
      - {series: 'microgpu_warning{instance="a", topic="resets"}', values: 1+0x70}
      - {series: 'microgpu_warning{instance="a", topic="leftovers"}', values: 1+0x70}
      - {series: 'microgpu_warning{instance="a", topic="config"}', values: 1+0x70}
      - {series: 'microgpu_mirror_lag_seconds{instance="a"}', values: 90+0x70}
      - {series: 'microgpu_device_healthy{instance="a", index="1"}', values: 0+0x70}
      - {series: 'microgpu_device_healthy{instance="b", index="0"}', values: 0+0x70}
      - {series: 'microgpu_device_health{instance="b", state="healthy"}', values: 1+0x70}
      - {series: 'microgpu_service_up{instance="b", service="prober"}', values: 1+0x70}
      - {series: 'microgpu_ready{instance="b"}', values: 1+0x70}
      - {series: 'microgpu_allocated_units{pod="q", state="active"}', values: 1+0x70}
      - {series: 'microgpu_mirror_lag_seconds{instance="b"}', values: 0.01+0x70}
    alert_rule_test:
      - {alertname: MicrogpuDeviceUnhealthy, eval_time: 9m, exp_alerts: []}
      - alertname: MicrogpuDeviceUnhealthy
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a", index: "0", state: "unhealthy", verdict: "reset", reason: "XID 48"}
            exp_annotations: {summary: "GPU 0 of a is withdrawn: XID 48"}
      - {alertname: MicrogpuDeviceIsolated, eval_time: 0m, exp_alerts: []}
      - alertname: MicrogpuDeviceIsolated
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a", index: "1", state: "unhealthy", verdict: "isolated", reason: "worn"}
            exp_annotations: {summary: "GPU 1 of a is isolated: worn"}
      - {alertname: MicrogpuDeviceDegraded, eval_time: 59m, exp_alerts: []}
      - alertname: MicrogpuDeviceDegraded
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: info, instance: "a", index: "2", state: "degraded", reason: "heat"}
            exp_annotations: {summary: "GPU 2 of a is degraded: heat"}
      - {alertname: MicrogpuMostDevicesDown, eval_time: 1m, exp_alerts: []}
      - alertname: MicrogpuMostDevicesDown
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: "Most GPUs of a are down"}
      - {alertname: MicrogpuHealthUnknown, eval_time: 4m, exp_alerts: []}
      - alertname: MicrogpuHealthUnknown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a", service: "prober"}
            exp_annotations: {summary: "No one is watching the GPUs of a"}
      - {alertname: MicrogpuNotReady, eval_time: 9m, exp_alerts: []}
      - alertname: MicrogpuNotReady
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: "a"}
            exp_annotations: {summary: "a serves no GPUs"}
      - {alertname: MicrogpuPodOnDeadDevice, eval_time: 9m, exp_alerts: []}
      - alertname: MicrogpuPodOnDeadDevice
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: "team", pod: "p", state: "device-lost"}
            exp_annotations: {summary: "team/p is on a dead GPU"}
      - {alertname: MicrogpuAutomationPaused, eval_time: 14m, exp_alerts: []}
      - alertname: MicrogpuAutomationPaused
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a", topic: "resets"}
            exp_annotations: {summary: "Automatic resets are paused on a"}
      - {alertname: MicrogpuLeftoverProcess, eval_time: 14m, exp_alerts: []}
      - alertname: MicrogpuLeftoverProcess
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a", topic: "leftovers"}
            exp_annotations: {summary: "A process without a right to it holds a GPU of a"}
      - {alertname: MicrogpuConfigRefused, eval_time: 4m, exp_alerts: []}
      - alertname: MicrogpuConfigRefused
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a", topic: "config"}
            exp_annotations: {summary: "a refuses its config"}
      - {alertname: MicrogpuMirrorBehind, eval_time: 4m, exp_alerts: []}
      - alertname: MicrogpuMirrorBehind
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, instance: "a"}
            exp_annotations: {summary: "The cluster Redis has no news of a"}
