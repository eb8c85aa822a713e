apiVersion: v1
kind: Namespace
metadata:
  name: microgpu
  labels:
    pod-security.kubernetes.io/enforce: privileged
