# Keeps one GPU until it is deleted, so that you can find it in `microgpu allocations`.
apiVersion: v1
kind: Pod
metadata:
  name: gpu-long-running
spec:
  containers:
    - name: main
      image: debian:bookworm-slim
      command: [sh, -c, "trap 'exit 0' TERM; while :; do sleep 3600 & wait; done"]
      resources:
        limits: {nvidia.com/microgpu: 1}
