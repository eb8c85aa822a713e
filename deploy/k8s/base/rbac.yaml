apiVersion: v1
kind: ServiceAccount
metadata:
  name: microgpu-agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: microgpu-agent
rules:
  - apiGroups: [""] # the ledger
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [""] # drain, and automatic evictions
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [""] # labels and the present allocatable; patch only writes labels and annotations
    resources: [nodes]
    verbs: [get, list, watch, patch]
  - apiGroups: [""] # WARN_SCHEDULER, and the condition GPUsHealthy
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: microgpu-agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: microgpu-agent
subjects:
  - kind: ServiceAccount
    name: microgpu-agent
