# A small chat model behind an OpenAI-style API. It needs a real GPU, and downloads the model.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: small-model
spec:
  selector:
    matchLabels: {app: small-model}
  strategy: {type: Recreate} # a second copy might find no free GPU
  template:
    metadata:
      labels: {app: small-model}
    spec:
      enableServiceLinks: false
      containers:
        - name: server
          image: vllm/vllm-openai:v0.10.2
          args: [--model=HuggingFaceTB/SmolLM2-135M-Instruct, --dtype=half, --max-model-len=2048]
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/microgpu: 1, memory: 8Gi}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: small-model
spec:
  selector: {app: small-model}
  ports:
    - {name: http, port: 8000, targetPort: http}
