# For kind, or any cluster without GPUs: every node gets eight simulated ones.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../k8s
patches:
  - target: {kind: DaemonSet}
    patch: |
      - op: remove
        path: /spec/template/spec/affinity
      - op: add
        path: /spec/template/spec/containers/0/env/-
        value: {name: SIMULATE, value: 8xa100-40gb}
