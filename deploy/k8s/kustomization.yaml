apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: microgpu
resources:
  - namespace.yaml
  - rbac.yaml
  - agent.yaml
  - mps.yaml
  - cluster-redis.yaml
  - dashboard.yaml
  - network-policy.yaml
images:
  - name: microgpu
    newName: localhost/microgpu # put here where you pushed it
    newTag: 0.1.0
