# Needed only where NVIDIA's runtime is installed but is not the default, and CDI is off.
# Pods then add `runtimeClassName: nvidia`.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: nvidia
handler: nvidia
