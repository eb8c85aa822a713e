# kubectl label node NODE nvidia.com/device-plugin.config=shared
apiVersion: v1
kind: ConfigMap
metadata:
  name: microgpu-config
  namespace: microgpu
data:
  default: |
    version: 1
    pools:
      - resource: nvidia.com/microgpu
  shared: |
    version: 1
    pools:
      - {resource: nvidia.com/gpu.shared, devices: 0, replicas: 4}
      - {resource: nvidia.com/gpu-mem, devices: 1, memoryUnit: 1GiB, mps: true}
      - resource: nvidia.com/microgpu
