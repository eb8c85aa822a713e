apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - base
images:
  - name: microgpu
    newName: localhost/microgpu # put here where you pushed it
    newTag: 0.1.0
