# docs/alerts.md has a runbook entry for each.
groups:
  - name: microgpu
    rules:
      - alert: MicrogpuDeviceUnhealthy
        expr: microgpu_device_health{state="unhealthy", verdict!="isolated"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.index }} of {{ $labels.instance }} is withdrawn: {{ $labels.reason }}"
      - alert: MicrogpuDeviceIsolated
        expr: microgpu_device_health{verdict="isolated"}
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "GPU {{ $labels.index }} of {{ $labels.instance }} is isolated: {{ $labels.reason }}"
      - alert: MicrogpuDeviceDegraded
        expr: microgpu_device_health{state="degraded"}
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "GPU {{ $labels.index }} of {{ $labels.instance }} is degraded: {{ $labels.reason }}"
      - alert: MicrogpuMostDevicesDown
        expr: avg by (instance) (microgpu_device_healthy) < 0.5 and count by (instance) (microgpu_device_healthy) > 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Most GPUs of {{ $labels.instance }} are down"
      - alert: MicrogpuHealthUnknown
        expr: microgpu_service_up{service="prober"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No one is watching the GPUs of {{ $labels.instance }}"
      - alert: MicrogpuNotReady
        expr: microgpu_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} serves no GPUs"
      - alert: MicrogpuPodOnDeadDevice
        expr: microgpu_allocated_units{state="device-lost"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.pod }} is on a dead GPU"
      - alert: MicrogpuAutomationPaused
        expr: microgpu_warning{topic=~"resets|evictions"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Automatic {{ $labels.topic }} are paused on {{ $labels.instance }}"
      - alert: MicrogpuLeftoverProcess
        expr: microgpu_warning{topic="leftovers"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A process without a right to it holds a GPU of {{ $labels.instance }}"
      - alert: MicrogpuConfigRefused
        expr: microgpu_warning{topic="config"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses its config"
      - alert: MicrogpuMirrorBehind
        expr: microgpu_mirror_lag_seconds > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The cluster Redis has no news of {{ $labels.instance }}"
