apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: microgpu-redis
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: microgpu
      app.kubernetes.io/component: redis
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: microgpu
        - namespaceSelector: # label your dashboards' namespace so
            matchLabels:
              microgpu-redis-client: "true"
      ports:
        - {port: 6379}
